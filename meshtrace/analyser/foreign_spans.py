"""Merges other instrumentations' spans into a request, so that nothing is missed and nothing counts twice."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from operator import attrgetter

from meshtrace.records.events import ForeignRecord, RequestEnded, SpanRecord
from meshtrace.records.timeline import APP_PHASES

_START = attrgetter("start_ns")
_NEIGHBOURS = 8  # Two spans of one event begin within a few spans of each other.


class ForeignSpans:
    def __init__(self, request: RequestEnded, records: Sequence[SpanRecord]) -> None:
        self.records = records
        self.twins: dict[SpanRecord, ForeignRecord] = {}  # By our span for the same event.
        self.parents: dict[SpanRecord, SpanRecord] = {}  # Where an adopted span comes in between.
        self._root, self._is_tentative = request.spans[0], request.tentative
        self._claimed: dict[ForeignRecord, SpanRecord] = {}
        self._inside = request.foreign
        around = self._root.began_in
        if self._inside or around:
            self._merge([*(around.lineage() if around else ()), *self._inside])

    def _merge(self, spans: list[ForeignRecord]) -> None:
        theirs: dict[tuple[str | None, str], list[ForeignRecord]] = defaultdict(list)
        for span in sorted(spans, key=_START):
            role = span.role
            theirs[role, span.name if role in ("tool", "service") else ""].append(span)
        if self._is_tentative and theirs["agent", ""]:
            self.twins[self._root] = theirs["agent", ""][0]

        calls = [record for record in self.records if record.call_id]
        for call in calls:
            inside = call.began_in
            if inside and inside.role == "model":  # Shared by the attempts of one call.
                self._pair(call, inside)
            else:
                self._match(call, theirs["model", ""])
        for record in self.records:
            if record.kind == "tool":
                self._match(record, theirs["tool", record.name])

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
        self.records = sorted([*new, *self.records], key=_START)
        adopted = set(new)
        for record in self.records:
            nearest = self.twins[record].parent if record in adopted else record.began_in
            ancestors = (self._claimed.get(one) for one in (nearest.lineage() if nearest else ()))
            between = next((one for one in ancestors if one in adopted), None)
            if between and between.parent is record.parent:
                self.parents[record] = between

    def _unseen_services(
        self, theirs: dict[tuple[str | None, str], list[ForeignRecord]]
    ) -> list[ForeignRecord]:
        """The outermost of those that describe no HTTP call of ours."""
        seen: set[ForeignRecord] = set()
        for call in (record for record in self.records if record.server):
            inside = call.began_in
            twin = inside if inside and inside.role == "service" else None
            twin = twin or self._nearest(call, theirs["service", call.server], seen)
            if twin and not call.call_id and twin not in seen:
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

    def _match(self, record: SpanRecord, candidates: Sequence[ForeignRecord]) -> None:
        if span := self._nearest(record, candidates, self._claimed):
            self._pair(record, span)

    def _nearest(
        self, record: SpanRecord, candidates: Sequence[ForeignRecord], taken: Container[ForeignRecord]
    ) -> ForeignRecord | None:
        position = bisect_left(candidates, record.start_ns, key=_START)
        near: Iterable[ForeignRecord] = candidates[max(position - _NEIGHBOURS, 0) : position + _NEIGHBOURS]
        end_ns = record.end_ns or self._root.end_ns
        near = [
            span
            for span in near
            if span not in taken and span.start_ns <= end_ns and record.start_ns <= (span.end_ns or end_ns)
        ]
        return min(near, key=lambda span: abs((span.end_ns or end_ns) - end_ns), default=None)

    def _pair(self, record: SpanRecord, span: ForeignRecord) -> None:
        self.twins[record], self._claimed[span] = span, record

    def _adopt(self, span: ForeignRecord) -> SpanRecord:
        host = self._inside.get(span, self._root)
        if span.role == "tool":
            record = host.new_child("tool", "tool", span.name)
        elif span.role == "service":
            record = host.new_child("dependency", host.phase, span.name)
        else:
            record = host.new_child("marker", "model_unsplit", span.name)
        record.start_ns, record.end_ns = max(span.start_ns, self._root.start_ns), span.end_ns
        record.outcome = "error" if span.failed else "accepted"
        self._pair(record, span)
        return record


def _holds(span: ForeignRecord, starts_ns: Sequence[int]) -> bool:
    position = bisect_left(starts_ns, span.start_ns)
    return position < len(starts_ns) and (not span.end_ns or starts_ns[position] <= span.end_ns)
