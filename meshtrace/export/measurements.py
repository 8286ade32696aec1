"""What each request adds to the metrics, under a bounded set of labels."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from urllib.parse import urlsplit

from meshtrace import faults
from meshtrace.diagnosis.rule import instruction
from meshtrace.export import names
from meshtrace.export.names import Labels, Metric, Point
from meshtrace.records import objectives
from meshtrace.records.activity import OpenRequest, Silence
from meshtrace.records.objectives import Objective
from meshtrace.records.timeline import (
    EMBEDDINGS,
    FAILED_OUTCOMES,
    IN_PROCESS,
    PULL,
    UNKNOWN_ENGINE,
    ModelCall,
    Outcome,
    Timeline,
)
from meshtrace.records.verdict import Action, Assessment, Diagnosis
from meshtrace.units import NS_PER_S, encodable

MOST_LABEL_VALUES = 100  # Of each label that the app names: agents, tools, models, servers and error types.
OVERFLOW = "_other"
_REMEMBERED_ANSWERS = 256
_REASON = re.compile(r": (?![^(]*\))")  # A colon inside brackets starts none.
_CALLS_FAILED = "model_calls_failed"  # The one warning that needs no explanation.


class Measurements:
    def __init__(self, targets: Mapping[str, Objective]) -> None:
        self._objectives = targets
        self._seen: dict[str, set[str]] = defaultdict(lambda: {"", OVERFLOW})
        self._engines: dict[Labels, str] = {}  # By the server's labels. A failed call's reply names none.
        self._silences_s: dict[Labels, deque[float]] = defaultdict(lambda: deque(maxlen=_REMEMBERED_ANSWERS))

    def of_facts(self, timeline: Timeline) -> Iterator[Point]:
        """These are counted for every request, explained or not."""
        root, first_useful_s = timeline.root, timeline.first_useful_s
        agent = self._bounded("agent", root.name)
        yield names.REQUESTS, (agent, root.outcome), 1
        yield names.REQUEST_DURATION, (agent, root.outcome), root.duration_s
        if timeline.has_traced_caller:
            yield names.INNER_REQUESTS, (agent,), 1
        if first_useful_s is not None:
            yield names.FIRST_USEFUL_TIME, (agent,), first_useful_s
        if objective := objectives.of_agent(self._objectives, root.name):
            for kind, met in objective.judge(root.outcome, root.duration_s, first_useful_s):
                # Both series exist from the start, since a rate misses the count that a series is born with.
                yield names.OBJECTIVE_REQUESTS, (agent, kind, "true"), int(met)
                yield names.OBJECTIVE_REQUESTS, (agent, kind, "false"), int(not met)
        for span in timeline.spans:
            if span.kind == "tool":
                yield names.TOOL_DURATION, (self._bounded("tool", span.name),), span.duration_s
        if any(span.call and span.outcome in FAILED_OUTCOMES for span in timeline.spans):
            yield names.WARNING_COUNT, (agent, _CALLS_FAILED), 1

    def of_verdict(self, assessment: Assessment) -> Iterator[Point]:
        diagnosis = assessment.diagnosis
        agent = self._bounded("agent", assessment.timeline.root.name, counted=False)
        for phase, spent_ns in assessment.phases_ns.items():
            yield names.PHASE_DURATION, (agent, phase), spent_ns / NS_PER_S
        verdict = (agent, diagnosis.phase, diagnosis.domain, diagnosis.cause)
        yield names.BOTTLENECK_REQUESTS, verdict, 1
        yield names.BOTTLENECK_TIME, verdict, assessment.phases_ns.get(diagnosis.phase, 0) / NS_PER_S
        if diagnosis.subject:
            subject = self._bounded("subject", diagnosis.subject)
            yield names.SUBJECT_REQUESTS, (agent, diagnosis.cause, subject), 1
        if action := first_fix(diagnosis):
            yield names.FIX_REQUESTS, (agent, diagnosis.cause, action.kind or "", self._fix(action)), 1
        for delay in diagnosis.delays:
            if delay.agent != assessment.timeline.root.name:
                ahead = self._bounded("agent", delay.agent, counted=False)
                yield names.DELAY_CAUSED, (ahead, *self._server(delay.endpoint)), delay.seconds
        for part in diagnosis.breakdown:
            yield names.CAUSE_TIME, (agent, part.phase, part.domain, part.cause), part.seconds
        for warning in diagnosis.warnings:
            if warning != _CALLS_FAILED:
                yield names.WARNING_COUNT, (agent, warning), 1

    def of_call(
        self, call: ModelCall, engine: str, duration_s: float, outcome: Outcome, error_type: str | None
    ) -> Iterator[Point]:
        if call.operation == PULL:
            return
        server = self._server(call.endpoint)
        if engine != UNKNOWN_ENGINE:
            self._engines[server] = engine
        if outcome == "accepted" and call.operation != EMBEDDINGS:
            self._silences_s[server].append(call.first_token_s or duration_s)
        # As the GenAI conventions ask, an unrecognised server goes by the API that it speaks.
        provider = self._engines.get(server, call.protocol or engine) if engine == UNKNOWN_ENGINE else engine
        labels = (call.operation, provider, self._bounded("model", encodable(call.model)), *server)
        error = error_type or ("cancelled" if outcome == "cancelled" else "")
        yield names.OPERATION_DURATION, (*labels, self._bounded("error", error)), duration_s
        if call.first_token_s is not None:
            yield names.FIRST_CHUNK_TIME, labels, call.first_token_s
        for kind, tokens in (("input", call.input_tokens), ("output", call.output_tokens)):
            if tokens is not None:
                yield names.TOKEN_USAGE, (*labels, kind), tokens

    def of_use(self, agent: str, call: ModelCall) -> Iterator[Point]:
        """What one of an agent's calls took of an engine and of its cache."""
        agent = self._bounded("agent", encodable(agent), counted=False)
        if call.engine_s is not None:
            yield names.ENGINE_TIME, (agent, *self._server(call.endpoint)), call.engine_s
        if cache := call.cache:
            yield names.PROMPT_TOKENS, (agent, "hit"), cache.hit_tokens
            yield names.PROMPT_TOKENS, (agent, "miss"), cache.miss_tokens
            yield names.PROMPT_TOKENS, (agent, "new"), cache.new_tokens
            if cache.miss_tokens:
                yield names.MISSED_TOKENS, (agent, cache.reason or "unknown"), cache.miss_tokens

    def of_activity(self, requests: Iterable[OpenRequest], silences: Iterable[Silence]) -> list[Point]:
        """An agent that has been seen keeps its series, at zero."""
        figures: dict[tuple[Metric, Labels], float] = defaultdict(int)
        for agent in self._seen["agent"] - {"", OVERFLOW}:
            figures[names.IN_FLIGHT, (agent,)] = figures[names.OLDEST_AGE, (agent,)] = 0

        def keep_longest(metric: Metric, labels: Labels, seconds: float) -> None:
            figures[metric, labels] = max(float(figures[metric, labels]), seconds)

        for one in requests:
            agent = self._bounded("agent", one.name, counted=False)
            target = self._bounded("tool" if one.waits_for == "tool" else "target", one.target, counted=False)
            figures[names.IN_FLIGHT, (agent,)] += 1
            keep_longest(names.OLDEST_AGE, (agent,), one.age_s)
            keep_longest(names.LONGEST_WAIT, (agent, one.waits_for, target), one.waited_s)
        for silence in silences:
            server = self._server(silence.endpoint)
            figures[names.ENGINE_SILENCE, server] = silence.seconds
            figures[names.CALLS_IN_FLIGHT, server] += silence.calls
            if usual_s := self._silences_s.get(server):
                figures[names.USUAL_SILENCE, server] = max(usual_s)
        return [(metric, labels, value) for (metric, labels), value in figures.items()]

    def _fix(self, action: Action) -> str:
        """Without the reason, which may hold one request's figures. Past the limit, only what to change."""
        text = instruction(action.setting) if action.setting else _REASON.split(action.text)[0]
        if (fix := self._bounded("fix", encodable(text), counted=False)) != OVERFLOW:
            return fix
        return f"Change {action.setting.name}" if action.setting else action.id.partition(":")[0]

    def _server(self, endpoint: str) -> tuple[str, str]:
        address, port = server_of(endpoint)
        if self._bounded("server", f"{address}:{port}") == OVERFLOW:
            return OVERFLOW, ""
        return address, str(port or "")

    def _bounded(self, label: str, value: str, *, counted: bool = True) -> str:
        seen = self._seen[label]
        if value not in seen:
            if len(seen) - 2 >= MOST_LABEL_VALUES:
                if counted:
                    faults.drop("label_limit")
                return OVERFLOW
            seen.add(value)
        return value


def first_fix(diagnosis: Diagnosis) -> Action | None:
    """None where the first action asks for no change."""
    return next((action for action in diagnosis.actions[:1] if action.kind), None)


@lru_cache(maxsize=256)
def server_of(endpoint: str) -> tuple[str, int | None]:
    if endpoint == IN_PROCESS:
        return "", None
    parts = urlsplit(endpoint)
    return parts.hostname or "", parts.port
