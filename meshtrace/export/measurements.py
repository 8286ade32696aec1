"""What each request adds to the metrics, under a bounded set of labels."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from functools import lru_cache
from urllib.parse import urlsplit

from meshtrace import faults
from meshtrace.export import names
from meshtrace.export.names import Labels, Metric, Point
from meshtrace.records import objectives
from meshtrace.records.activity import Activity, Tally
from meshtrace.records.objectives import Objective
from meshtrace.records.timeline import IN_PROCESS, ModelCall, Outcome, Span
from meshtrace.records.verdict import Assessment
from meshtrace.units import NS_PER_S

MOST_LABEL_VALUES = 100  # Of each label that the app names: agents, tools, models, servers and error types.
OVERFLOW = "_other"
_REMEMBERED_ANSWERS = 256


class Measurements:
    def __init__(self, targets: Mapping[str, Objective]) -> None:
        self._objectives = targets
        self._seen: dict[str, set[str]] = {"agent": {"", OVERFLOW}}
        self._providers: dict[str, str] = {}  # By the server's label.
        self._silences_s: dict[Labels, deque[float]] = {}

    def of_request(self, assessment: Assessment) -> Iterator[Point]:
        timeline, diagnosis = assessment.timeline, assessment.diagnosis
        root = timeline.root
        agent = self._bounded("agent", root.name)
        yield from self._of_ending(root.name, agent, root.outcome, root.duration_s, timeline.first_useful_s)
        for phase, spent_ns in assessment.phases_ns.items():
            yield names.PHASE_DURATION, (agent, phase), spent_ns / NS_PER_S
        verdict = (agent, diagnosis.phase, diagnosis.domain, diagnosis.cause)
        yield names.BOTTLENECK_REQUESTS, verdict, 1
        yield names.BOTTLENECK_TIME, verdict, assessment.phases_ns.get(diagnosis.phase, 0) / NS_PER_S
        if diagnosis.subject:
            subject = self._bounded("subject", diagnosis.subject)
            yield names.SUBJECT_REQUESTS, (agent, diagnosis.cause, subject), 1
        for part in diagnosis.breakdown:
            yield names.CAUSE_TIME, (agent, part.phase, part.domain, part.cause), part.seconds
        for warning in diagnosis.warnings:
            yield names.WARNING_COUNT, (agent, warning), 1
        for span in timeline.spans:
            if span.kind == "tool":
                yield names.TOOL_DURATION, (self._bounded("tool", span.name),), span.duration_s
            elif span.kind == "model_call" and span.call:
                yield from self._of_call(span, span.call)

    def of_tally(self, tally: Tally) -> Iterator[Point]:
        agent = self._bounded("agent", tally.name)
        yield from self._of_ending(tally.name, agent, tally.outcome, tally.duration_s, tally.first_useful_s)
        for name, duration_s in tally.tools:
            yield names.TOOL_DURATION, (self._bounded("tool", name),), duration_s
        for call in tally.calls:
            server = self._server(call.endpoint)
            provider = self._providers.get(":".join(server), call.protocol) if server[0] else call.protocol
            labels = (call.operation, provider, self._bounded("model", call.model), *server)
            yield names.OPERATION_DURATION, (*labels, self._bounded("error", call.error)), call.duration_s
        if any(call.error not in ("", "cancelled") for call in tally.calls):
            yield names.WARNING_COUNT, (agent, "model_calls_failed"), 1

    def of_activity(self, activity: Activity) -> list[Point]:
        """An agent that has been seen keeps its series, at zero."""
        figures: dict[tuple[Metric, Labels], float] = {
            (metric, (agent,)): 0
            for agent in self._seen["agent"] - {"", OVERFLOW}
            for metric in (names.IN_FLIGHT, names.OLDEST_AGE)
        }

        def note(metric: Metric, labels: Labels, value: float) -> None:
            figures[metric, labels] = metric.merge(figures.get((metric, labels), value * 0), value)

        for one in activity.requests:
            agent = self._bounded("agent", one.name, counted=False)
            target = self._bounded("tool" if one.waits_for == "tool" else "target", one.target, counted=False)
            note(names.IN_FLIGHT, (agent,), 1)
            note(names.OLDEST_AGE, (agent,), one.age_s)
            note(names.LONGEST_WAIT, (agent, one.waits_for, target), one.waited_s)
        for silence in activity.silences:
            server = self._server(silence.endpoint)
            figures[names.ENGINE_SILENCE, server] = silence.seconds
            note(names.CALLS_IN_FLIGHT, server, silence.calls)
            if usual_s := self._silences_s.get(server):
                figures[names.USUAL_SILENCE, server] = max(usual_s.copy())
        return [(metric, labels, value) for (metric, labels), value in figures.items()]

    def _of_ending(
        self, name: str, agent: str, outcome: Outcome, duration_s: float, first_useful_s: float | None
    ) -> Iterator[Point]:
        yield names.REQUESTS, (agent, outcome), 1
        yield names.REQUEST_DURATION, (agent, outcome), duration_s
        if first_useful_s is not None:
            yield names.FIRST_USEFUL_TIME, (agent,), first_useful_s
        if objective := objectives.of_agent(self._objectives, name):
            for kind, met in objective.judge(outcome, duration_s, first_useful_s):
                # Both series exist from the start, since a rate misses the count that a series is born with.
                yield names.OBJECTIVE_REQUESTS, (agent, kind, "true"), int(met)
                yield names.OBJECTIVE_REQUESTS, (agent, kind, "false"), int(not met)

    def _of_call(self, span: Span, call: ModelCall) -> Iterator[Point]:
        server = self._server(call.endpoint)
        if span.outcome == "accepted":
            self._providers[":".join(server)] = call.provider
            if span.generates:
                silences_s = self._silences_s.setdefault(server, deque(maxlen=_REMEMBERED_ANSWERS))
                silences_s.append(call.first_token_s or span.duration_s)
        labels = (call.operation, call.provider, self._bounded("model", call.model), *server)
        error = span.error_type or ("cancelled" if span.outcome == "cancelled" else "")
        yield names.OPERATION_DURATION, (*labels, self._bounded("error", error)), span.duration_s
        if call.first_token_s is not None:
            yield names.FIRST_CHUNK_TIME, labels, call.first_token_s
        for kind, tokens in (("input", call.input_tokens), ("output", call.output_tokens)):
            if tokens is not None:
                yield names.TOKEN_USAGE, (*labels, kind), tokens

    def _server(self, endpoint: str) -> tuple[str, str]:
        address, port = server_of(endpoint)
        if self._bounded("server", f"{address}:{port}") == OVERFLOW:
            return OVERFLOW, ""
        return address, str(port or "")

    def _bounded(self, label: str, value: str, *, counted: bool = True) -> str:
        seen = self._seen.get(label) or self._seen.setdefault(label, {"", OVERFLOW})
        if value not in seen:
            if len(seen) - 2 >= MOST_LABEL_VALUES:
                if counted:
                    faults.drop("label_limit")
                return OVERFLOW
            seen.add(value)
        return value


@lru_cache(maxsize=256)
def server_of(endpoint: str) -> tuple[str, int | None]:
    if endpoint == IN_PROCESS:
        return "", None
    parts = urlsplit(endpoint)
    return parts.hostname or "", parts.port
