"""Gives every nanosecond of a request to exactly one span."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from meshtrace.records.timeline import Interval, Span

_START = attrgetter("start_ns")
_END = attrgetter("end_ns")


class Segment(NamedTuple):
    """A part of the critical path, and the index of the span that owns it."""

    span: int
    start_ns: int
    end_ns: int


class _ActivePart:
    """An interval in which one span ran without a pause."""

    __slots__ = ("children", "earliest_from", "end_ns", "span", "start_ns")

    def __init__(self, span: int, start_ns: int, end_ns: int) -> None:
        self.span = span
        self.start_ns = start_ns
        self.end_ns = end_ns
        self.children: list[_ActivePart] = []
        self.earliest_from: list[_ActivePart] = []  # [i] is the first to start among children[i:].

    def order_children(self) -> None:
        self.children.sort(key=lambda child: (child.end_ns, -child.start_ns))
        earliest = self.children[-1]
        for child in reversed(self.children):
            if child.start_ns < earliest.start_ns:
                earliest = child
            self.earliest_from.append(earliest)
        self.earliest_from.reverse()


def critical_path(spans: Sequence[Span]) -> tuple[Segment, ...]:
    """Segments in order, which tile the first span with no gap and no overlap."""
    awaited, background = _nest(spans)
    path: list[Segment] = []
    for segment in _walk(awaited, awaited.start_ns, awaited.end_ns):
        # The request did not wait for the end of unfinished work, so that only fills its idle time.
        if segment.span == 0 and background.children:
            path.extend(_walk(background, segment.start_ns, segment.end_ns))
        else:
            path.append(segment)
    return tuple(sorted(path, key=_START))


def critical_times_ns(spans: Sequence[Span]) -> tuple[int, ...]:
    owned_ns = [0] * len(spans)
    for index, start_ns, end_ns in critical_path(spans):
        owned_ns[index] += end_ns - start_ns
    return tuple(owned_ns)


def active_intervals(span: Span) -> Iterator[Interval]:
    start_ns = span.start_ns
    for pause_start_ns, pause_end_ns in span.pauses:
        if pause_start_ns >= span.end_ns:
            break
        if pause_start_ns > start_ns:
            yield start_ns, pause_start_ns
        start_ns = max(start_ns, pause_end_ns)
    if start_ns < span.end_ns:
        yield start_ns, span.end_ns


def _nest(spans: Sequence[Span]) -> tuple[_ActivePart, _ActivePart]:
    """Hangs each part under the nearest ancestor that was running throughout it."""
    root = spans[0]
    awaited = _ActivePart(0, root.start_ns, root.end_ns)
    background = _ActivePart(0, root.start_ns, root.end_ns)
    parts: list[list[_ActivePart]] = [[awaited]]
    for index, span in enumerate(spans[1:], 1):
        parts.append([])
        for start_ns, end_ns in active_intervals(span):
            part = _ActivePart(index, max(start_ns, root.start_ns), min(end_ns, root.end_ns))
            if part.start_ns >= part.end_ns:
                continue
            parent = _enclosing_part(part, spans, parts) or awaited
            if span.unfinished and part.end_ns == root.end_ns and not spans[parent.span].unfinished:
                parent = background
            parent.children.append(part)
            parts[index].append(part)
    return awaited, background


def _enclosing_part(
    part: _ActivePart, spans: Sequence[Span], parts: list[list[_ActivePart]]
) -> _ActivePart | None:
    ancestor = spans[part.span].parent
    while ancestor:
        position = bisect_right(parts[ancestor], part.start_ns, key=_START)
        if position and parts[ancestor][position - 1].end_ns >= part.end_ns:
            return parts[ancestor][position - 1]
        ancestor = spans[ancestor].parent
    return None


def _walk(top: _ActivePart, start_ns: int, end_ns: int) -> Iterator[Segment]:
    """Walks back from the end: whatever finished last is what the next thing was waiting for."""
    pending = [(top, start_ns, end_ns)]
    while pending:
        part, floor_ns, cursor_ns = pending.pop()
        if part.children and not part.earliest_from:
            part.order_children()
        while cursor_ns > floor_ns:
            finished = bisect_right(part.children, cursor_ns, key=_END)
            last = part.children[finished - 1] if finished else None
            owner: _ActivePart | None = None
            if last and last.end_ns == cursor_ns:
                owner, reach_ns = last, max(last.start_ns, floor_ns)
            else:
                # Back to that child's end, the time goes to a child that ran on past the cursor, if any.
                reach_ns = max(last.end_ns, floor_ns) if last else floor_ns
                if finished < len(part.children) and part.earliest_from[finished].start_ns < cursor_ns:
                    owner = part.earliest_from[finished]
                    reach_ns = max(reach_ns, owner.start_ns)
            if owner:
                pending.append((owner, reach_ns, cursor_ns))
            else:
                yield Segment(part.span, reach_ns, cursor_ns)
            cursor_ns = reach_ns
