"""Arithmetic on intervals of time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from meshtrace.records.timeline import Interval


def merged(intervals: Iterable[Interval]) -> list[Interval]:
    joined: list[Interval] = []
    for start_ns, end_ns in sorted(intervals):
        if joined and start_ns <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end_ns, joined[-1][1]))
        else:
            joined.append((start_ns, end_ns))
    return joined


def overlap_ns(first: Iterable[Interval], second: Sequence[Interval]) -> int:
    """The time that lies in both. The intervals within each must not overlap."""
    return sum(max(min(one[1], other[1]) - max(one[0], other[0]), 0) for one in first for other in second)


def without(intervals: Iterable[Interval], holes: Sequence[Interval]) -> list[Interval]:
    """Both are in order, and neither overlaps itself."""
    left, position = [], 0
    for start_ns, end_ns in intervals:
        while position < len(holes) and holes[position][0] < end_ns:
            hole_start_ns, hole_end_ns = holes[position]
            if hole_start_ns > start_ns:
                left.append((start_ns, hole_start_ns))
            start_ns = max(start_ns, hole_end_ns)
            if hole_end_ns > end_ns:
                break
            position += 1
        if start_ns < end_ns:
            left.append((start_ns, end_ns))
    return left
