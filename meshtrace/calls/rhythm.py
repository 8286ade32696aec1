"""Keeps enough of a stream's rhythm, in bounded memory, to tell a slow decode from one that stood still."""

from __future__ import annotations

from collections.abc import Sequence
from operator import sub
from statistics import median

from meshtrace.records.timeline import Interval, Rhythm
from meshtrace.units import NS_PER_S

LONG_GAP_RATIO = 2  # Steps of one decode differ by less, whatever the context grows to.
_SHORTEST_LONG_GAP_NS = 10_000_000  # The client's own scheduler can delay a read by less than this.
_MOST_LONG_GAPS = 32
_MOST_SAMPLED_GAPS = 256
_FEWEST_GAPS = 4


class RhythmTracker:
    def __init__(self) -> None:
        self.waits = self.waited_ns = 0
        self._sampled_ns: list[int] = []
        self._usual_ns = 0.0  # Their median.
        self._stride = 1
        self._long: list[Interval] = []
        self._more_ns = 0

    def add(self, starts_ns: Sequence[int], ends_ns: Sequence[int]) -> None:
        """Takes some more waits for a token."""
        gaps_ns = list(map(sub, ends_ns, starts_ns))
        self.waits += len(gaps_ns)
        self.waited_ns += sum(gaps_ns)
        self._sampled_ns += gaps_ns[:: self._stride]
        while len(self._sampled_ns) > _MOST_SAMPLED_GAPS:
            self._sampled_ns, self._stride = self._sampled_ns[::2], self._stride * 2
        if not gaps_ns:
            return
        self._usual_ns = median(self._sampled_ns)
        # A stall among the first few gaps is their median too, so all of those are kept.
        least_ns = self._least_long_ns() if len(self._sampled_ns) > _MOST_LONG_GAPS else 0
        if max(gaps_ns) > least_ns:
            self._long = [(start, end) for start, end in self._long if end - start > least_ns]
            self._long += [
                (end - gap, end) for end, gap in zip(ends_ns, gaps_ns, strict=True) if gap > least_ns
            ]
            self._long.sort(key=lambda gap: gap[0] - gap[1])
            usual_ns = round(self._usual_ns)
            self._more_ns += sum(end - start - usual_ns for start, end in self._long[_MOST_LONG_GAPS:])
            del self._long[_MOST_LONG_GAPS:]

    def rhythm(self, first_token_ns: int, last_token_ns: int) -> Rhythm | None:
        if len(self._sampled_ns) < _FEWEST_GAPS:
            return None
        least_ns = self._least_long_ns()
        long_gaps = sorted(
            (start, end)
            for start, end in self._long
            if first_token_ns <= start and end <= last_token_ns and end - start > least_ns
        )
        return Rhythm(self._usual_ns / NS_PER_S, tuple(long_gaps), self._more_ns / NS_PER_S)

    def _least_long_ns(self) -> float:
        return max(LONG_GAP_RATIO * self._usual_ns, self._usual_ns + _SHORTEST_LONG_GAP_NS)
