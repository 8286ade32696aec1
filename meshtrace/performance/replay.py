"""Replays a request with some of its work made faster or slower. Another branch may then be the longest.

A timeline has times, not dependencies. A span is taken to have waited for every sibling that had ended
before it began, so a gain is never overstated for work that ran in parallel.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property

from meshtrace.records.timeline import Span
from meshtrace.units import NS_PER_S

_SLACK_NS = 1000  # Stored times are rounded.


class Replay:
    def __init__(self, spans: Sequence[Span], critical_ns: Sequence[int]) -> None:
        self._spans = spans
        self._critical_ns = critical_ns
        self._children: list[list[int]] = [[] for _ in spans]
        for index, span in enumerate(spans):
            if span.parent is not None and not span.unfinished:  # Nothing waited for an unfinished one.
                self._children[span.parent].append(index)
        self._sequential = not any(span.unfinished for span in spans) and all(
            below
            or span.end_ns - span.start_ns <= owned_ns
            or span.duration_s - span.paused_s <= (owned_ns + _SLACK_NS) / NS_PER_S
            for span, below, owned_ns in zip(spans, self._children, critical_ns, strict=True)
        )

    def saved_s(self, shares: Mapping[int, float]) -> float:
        """`shares` gives, by a span's index, how much of its own time goes."""
        if self._sequential:
            return sum([self._critical_ns[index] * share for index, share in shares.items()]) / NS_PER_S
        return (self._unchanged_ns - self._length_ns(shares)) / NS_PER_S

    @cached_property
    def _unchanged_ns(self) -> float:
        return self._length_ns({})

    def _length_ns(self, shares: Mapping[int, float]) -> float:
        spans, lengths_ns = self._spans, [0.0] * len(self._spans)
        for index in reversed(range(len(spans))):  # Children come after their parents.
            span, own = spans[index], 1 - shares.get(index, 0)
            if below := [(spans[child], lengths_ns[child]) for child in self._children[index]]:
                if own != 1 and span.paused_s:
                    own += (1 - own) * _paused_share(span, [child for child, _ in below])
                lengths_ns[index] = _with_children(span, own, below)
            else:
                length_ns = span.end_ns - span.start_ns
                paused_ns = min(span.paused_s * NS_PER_S, length_ns) if own != 1 else 0
                lengths_ns[index] = (length_ns - paused_ns) * own + paused_ns
        return lengths_ns[0]


def _paused_share(span: Span, children: list[Span]) -> float:
    """How much of the time between its children is its consumer's, which no change to it makes shorter."""
    between_s = _with_children(span, 1, [(child, 0) for child in children]) / NS_PER_S
    paused_s = span.paused_s - sum(child.paused_s for child in children)
    return min(max(paused_s, 0) / between_s, 1) if between_s > 0 else 0


def _with_children(span: Span, own: float, children: list[tuple[Span, float]]) -> float:
    length_ns = span.end_ns - span.start_ns
    events = sorted(
        (max(child.start_ns - span.start_ns, 0), max(child.end_ns - span.start_ns, 0), number)
        for number, (child, _) in enumerate(children)
        if child.end_ns <= span.end_ns + _SLACK_NS  # One that outlived its parent did not hold it up.
    )
    by_end = sorted(events, key=lambda event: event[1])
    ends_ns = [event[1] for event in by_end]

    new_ends_ns: dict[int, float] = {}
    old_ns = new_ns = 0.0  # When the last child to have ended did so, on each clock.
    passed = 0
    for start_ns, _, number in [*events, (length_ns, length_ns, -1)]:
        for _, end_ns, earlier in by_end[passed : bisect_right(ends_ns, start_ns + _SLACK_NS)]:
            if earlier not in new_ends_ns:
                break
            old_ns, new_ns, passed = end_ns, max(new_ns, new_ends_ns[earlier]), passed + 1
        new_start_ns = new_ns + max(start_ns - old_ns, 0) * own
        new_ends_ns[number] = new_start_ns + (children[number][1] if number >= 0 else 0)
    return new_ends_ns[-1]
