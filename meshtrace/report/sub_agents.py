"""An agent's time in sub-agents: in its own process, or in another service whose journal was read."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from meshtrace.json_fields import Json, children, count, figure, name
from meshtrace.records.journal import Line
from meshtrace.report.requests import subject_of

_MOST_CALLS = 500_000  # Between services, on each side.
_MOST_ROWS, _MOST_LISTED = 1000, 10
OUTSIDE = (
    "outside_the_service"  # The caller's time beyond the other service's own: the network, or its server.
)

_Blame = tuple[str, str, str, str]  # A phase, a domain, a cause and its subject.


class _Served(NamedTuple):
    """A request that another service asked for."""

    service: str
    agent: str
    duration_s: float
    parts: tuple[tuple[_Blame, float], ...]


class _Sent(NamedTuple):
    caller: str
    span_id: str
    duration_s: float
    critical_s: float


@dataclass(slots=True)
class _Total:
    calls: int = 0
    seconds: float = 0
    blames: dict[_Blame, float] = field(default_factory=lambda: defaultdict(float))


class SubAgents:
    def __init__(self) -> None:
        self._served: dict[str, _Served | None] = {}  # By the caller's span.
        self._sent: list[_Sent] = []
        self._totals: dict[str, dict[tuple[str | None, str], _Total]] = defaultdict(dict)

    def add_callee(self, line: Line) -> None:
        stored, request = line.to_json(), line.header
        if (span_id := name(stored, "parent_span_id")) is None or len(self._served) >= _MOST_CALLS:
            return
        verdict, subject = request.diagnosis, subject_of(line)
        parts = (
            tuple(
                ((one.phase, one.domain, one.cause, subject * (one.cause == verdict.cause)), one.seconds)
                for one in verdict.breakdown[:3]
            )
            if verdict
            else ()
        )
        served = _Served(request.service, request.name, request.duration_s, parts)
        # An app that forwards one header on several calls leaves open which was which.
        self._served[span_id] = served if self._served.get(span_id, served) == served else None

    def add_caller(self, line: Line) -> None:
        spans, caller = children(line.to_json(), "spans"), line.header.name
        if not any("sent_span_id" in span or span.get("kind") == "request" for span in spans[1:]):
            return
        parents = [min(count(span, "parent") or 0, max(at - 1, 0)) for at, span in enumerate(spans)]
        in_tool = [False] * len(spans)
        for at in range(1, len(spans)):
            in_tool[at] = in_tool[parents[at]] or spans[parents[at]].get("kind") == "tool"
        critical_s = [figure(span, "critical_s") or 0 for span in spans]
        for at in range(len(spans) - 1, 0, -1):  # Children come after their parents.
            span = spans[at]
            if span.get("kind") == "request" and in_tool[at]:
                self._count(caller, None, name(span, "name") or "request", critical_s[at])
                continue  # So that a sub-agent's time leaves out that of its own sub-agents.
            if (span_id := name(span, "sent_span_id")) and len(self._sent) < _MOST_CALLS:
                self._sent.append(_Sent(caller, span_id, figure(span, "duration_s") or 0, critical_s[at]))
            critical_s[parents[at]] += critical_s[at]

    def finish(self) -> None:
        """After the last line of the last journal."""
        for sent in self._sent:
            if (served := self._served.get(sent.span_id)) and sent.duration_s:
                total = self._count(sent.caller, served.service, served.agent, sent.critical_s)
                scale = sent.critical_s / max(sent.duration_s, served.duration_s)
                outside = ("transport", "unknown", OUTSIDE, ""), max(sent.duration_s - served.duration_s, 0)
                for blame, spent_s in (*served.parts, outside):
                    total.blames[blame] += spent_s * scale

    def of(self, agent: str, total_s: float) -> list[Json]:
        largest = sorted(self._totals[agent].items(), key=lambda item: -item[1].seconds)[:_MOST_LISTED]
        return [
            {
                "name": callee,
                "service": service,
                "calls": total.calls,
                "seconds": total.seconds,
                "share": total.seconds / (total_s or 1),
                "verdict": _verdict(total),
            }
            for (service, callee), total in largest
        ]

    def _count(self, caller: str, service: str | None, callee: str, critical_s: float) -> _Total:
        if caller not in self._totals and len(self._totals) >= _MOST_ROWS:
            return _Total()
        totals = self._totals[caller]
        key = (
            (service, callee) if (service, callee) in totals or len(totals) < _MOST_ROWS else (None, "_other")
        )
        total = totals.setdefault(key, _Total())
        total.calls += 1
        total.seconds += critical_s
        return total


def _verdict(total: _Total) -> Json | None:
    """None where more of the time is unexplained, as it is when the other service's analyser fell behind."""
    blame = max(total.blames, key=total.blames.__getitem__, default=None)
    if blame is None or total.blames[blame] <= max(total.seconds - sum(total.blames.values()), 0):
        return None
    named = dict(zip(("phase", "domain", "cause", "subject"), blame, strict=True))
    return {**named, "share": total.blames[blame] / total.seconds}
