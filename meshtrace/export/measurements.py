"""What each request adds to the counters and histograms, under a bounded set of labels."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from urllib.parse import urlsplit

from meshtrace import faults
from meshtrace.export import names
from meshtrace.export.names import Point
from meshtrace.records.timeline import IN_PROCESS, ModelCall, Outcome, Span
from meshtrace.records.verdict import Assessment
from meshtrace.units import NS_PER_S

MOST_LABEL_VALUES = 100  # Of each label that the app names: agents, tools, models, servers and error types.
OVERFLOW = "_other"


class Measurements:
    def __init__(self) -> None:
        self._seen: dict[str, set[str]] = {}

    def of_request(self, assessment: Assessment) -> Iterator[Point]:
        timeline, diagnosis = assessment.timeline, assessment.diagnosis
        root = timeline.root
        agent = self._bounded("agent", root.name)
        yield names.REQUESTS, (agent, root.outcome), 1
        yield names.REQUEST_DURATION, (agent, root.outcome), root.duration_s
        if timeline.first_useful_s is not None:
            yield names.FIRST_USEFUL_TIME, (agent,), timeline.first_useful_s
        for phase, spent_ns in assessment.phases_ns.items():
            yield names.PHASE_DURATION, (agent, phase), spent_ns / NS_PER_S
        verdict = (agent, diagnosis.phase, diagnosis.domain, diagnosis.cause)
        yield names.BOTTLENECK_REQUESTS, verdict, 1
        yield names.BOTTLENECK_TIME, verdict, assessment.phases_ns.get(diagnosis.phase, 0) / NS_PER_S
        for part in diagnosis.breakdown:
            yield names.CAUSE_TIME, (agent, part.phase, part.domain, part.cause), part.seconds
        for warning in diagnosis.warnings:
            yield names.WARNING_COUNT, (agent, warning), 1
        for span in timeline.spans:
            if span.kind == "tool":
                yield names.TOOL_DURATION, (self._bounded("tool", span.name),), span.duration_s
            elif span.kind == "model_call" and span.call:
                yield from self._of_call(span, span.call)

    def of_unassessed(self, name: str, outcome: Outcome, count: int) -> Point:
        return names.REQUESTS, (self._bounded("agent", name or OVERFLOW), outcome), count

    def _of_call(self, span: Span, call: ModelCall) -> Iterator[Point]:
        address, port = server_of(call.endpoint)
        if self._bounded("server", f"{address}:{port}") == OVERFLOW:
            address, port = OVERFLOW, None
        labels = (call.operation, call.provider, self._bounded("model", call.model), address, str(port or ""))
        error = span.error_type or ("cancelled" if span.outcome == "cancelled" else "")
        yield names.OPERATION_DURATION, (*labels, self._bounded("error", error)), span.duration_s
        for kind, tokens in (("input", call.input_tokens), ("output", call.output_tokens)):
            if tokens is not None:
                yield names.TOKEN_USAGE, (*labels, kind), tokens

    def _bounded(self, label: str, value: str) -> str:
        seen = self._seen.setdefault(label, {"", OVERFLOW})
        if value not in seen:
            if len(seen) - 2 >= MOST_LABEL_VALUES:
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
