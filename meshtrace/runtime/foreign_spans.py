"""Merges other instrumentations' spans into a request, so that nothing is missed and nothing counts twice."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from operator import attrgetter

from meshtrace.records.timeline import APP_PHASES
from meshtrace.tracing import foreign
from meshtrace.tracing.calls import LiveCall
from meshtrace.tracing.foreign import ForeignSpan
from meshtrace.tracing.http_calls import HttpCall, ServiceCall
from meshtrace.tracing.spans import LiveRequest, LiveSpan

_START = attrgetter("start_ns")
_NEIGHBOURS = 8  # Two spans of one event begin within a few spans of each other.


class ForeignSpans:
    def __init__(self, request: LiveRequest, lives: Sequence[LiveSpan]) -> None:
        self.lives = lives
        self.twins: dict[int, ForeignSpan] = {}  # By the id of our span for the same event.
        self.parents: dict[int, LiveSpan] = {}  # Where an adopted span comes between ours and its parent.
        self._request = request
        self._claimed: dict[ForeignSpan, LiveSpan] = {}
        self._inside = (request.foreign or {}).copy()
        around = foreign.current_in(request.outer)
        if self._inside or around:
            self._merge([*(around.lineage() if around else ()), *self._inside])

    def _merge(self, spans: list[ForeignSpan]) -> None:
        request = self._request
        theirs: dict[tuple[str | None, str], list[ForeignSpan]] = defaultdict(list)
        for span in sorted(spans, key=_START):
            role = span.role
            theirs[role, span.name if role in ("tool", "service") else ""].append(span)
        if request.tentative and theirs["agent", ""]:
            self.twins[id(request)] = theirs["agent", ""][0]

        calls = [live for live in self.lives if isinstance(live, LiveCall)]
        for call in calls:
            inside = foreign.current_in(call.outer)
            if inside and inside.role == "model":  # Shared by the attempts of one call.
                self._pair(call, inside)
            else:
                self._match(call, theirs["model", ""])
        for live in self.lives:
            if live.kind == "tool":
                self._match(live, theirs["tool", live.name])

        call_starts = sorted(map(_START, calls))
        new = [
            self._adopt(span)
            for span in self._inside
            if span not in self._claimed
            and (
                span.role == "tool"
                or (span.role == "model" and span.generates and not _holds(span, call_starts))
            )
        ]
        new += map(self._adopt, self._unseen_services(theirs))
        self.lives = sorted([*new, *self.lives], key=_START)
        adopted = set(map(id, new))
        for live in self.lives:
            nearest = self.twins[id(live)].parent if id(live) in adopted else foreign.current_in(live.outer)
            ancestors = (self._claimed.get(one) for one in (nearest.lineage() if nearest else ()))
            between = next((one for one in ancestors if id(one) in adopted), None)
            if between and between.parent is live.parent:
                self.parents[id(live)] = between

    def _unseen_services(self, theirs: dict[tuple[str | None, str], list[ForeignSpan]]) -> list[ForeignSpan]:
        """The outermost of those that describe no HTTP call of ours."""
        seen: set[ForeignSpan] = set()
        for call in (live for live in self.lives if isinstance(live, HttpCall)):
            inside = foreign.current_in(call.outer)
            twin = inside if inside and inside.role == "service" else None
            twin = twin or self._nearest(call, theirs["service", call.server], seen)
            if twin and isinstance(call, ServiceCall) and twin not in seen:
                self._pair(call, twin)
            seen.update(twin.lineage() if twin else ())
        return [
            span
            for span, host in self._inside.items()
            if span.role == "service"
            and span not in seen
            and host.phase in (*APP_PHASES, "tool")
            and not (span.parent and any(one.role in ("service", "model") for one in span.parent.lineage()))
        ]

    def _match(self, live: LiveSpan, candidates: Sequence[ForeignSpan]) -> None:
        if span := self._nearest(live, candidates, self._claimed):
            self._pair(live, span)

    def _nearest(
        self, live: LiveSpan, candidates: Sequence[ForeignSpan], taken: Container[ForeignSpan]
    ) -> ForeignSpan | None:
        position = bisect_left(candidates, live.start_ns, key=_START)
        near: Iterable[ForeignSpan] = candidates[max(position - _NEIGHBOURS, 0) : position + _NEIGHBOURS]
        end_ns = live.end_ns or self._request.end_ns
        near = [
            span
            for span in near
            if span not in taken and span.start_ns <= end_ns and live.start_ns <= (span.end_ns or end_ns)
        ]
        return min(near, key=lambda span: abs((span.end_ns or end_ns) - end_ns), default=None)

    def _pair(self, live: LiveSpan, span: ForeignSpan) -> None:
        self.twins[id(live)], self._claimed[span] = span, live

    def _adopt(self, span: ForeignSpan) -> LiveSpan:
        host = self._inside.get(span, self._request)
        if span.role == "tool":
            live = LiveSpan("tool", "tool", span.name, host, host.outer)
        elif span.role == "service":
            live = LiveSpan("dependency", host.phase, span.name, host, host.outer)
        else:
            live = LiveSpan("marker", "model_unsplit", span.name, host, host.outer)
        live.start_ns, live.end_ns = max(span.start_ns, self._request.start_ns), span.end_ns
        live.task, live.loop = host.task, host.loop
        live.outcome = "error" if span.failed else "accepted"
        self._pair(live, span)
        return live


def _holds(span: ForeignSpan, starts_ns: Sequence[int]) -> bool:
    position = bisect_left(starts_ns, span.start_ns)
    return position < len(starts_ns) and (not span.end_ns or starts_ns[position] <= span.end_ns)
