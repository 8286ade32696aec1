"""Learns how long a model's steps and prompt tokens take when a call runs alone and undisturbed."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from statistics import linear_regression, median

from meshtrace.records.conditions import Usual

_KEPT_CALLS = 9  # For each doubling of the context. Few enough to follow a host whose speed drifts.
_SHORTEST_CONTEXT = 128  # Shorter ones all cost the same.
_LONGEST_CONTEXT = 2**24
_FEWEST_CALLS_TO_WARN = 5
_SLOWER_RATIO = 1.5
# A regression is not learnt at once, or its warning would stop within a few calls.
_CALLS_TO_ACCEPT_A_REGRESSION = 100
_LEAST_SPREAD = 0.03


def is_slower_than_usual(ratio: float, usual: Usual) -> bool:
    return usual.calls >= _FEWEST_CALLS_TO_WARN and ratio >= max(_SLOWER_RATIO, 1 + 6 * usual.spread)


@dataclass
class Observations:
    points: list[tuple[float, float]] = field(default_factory=list)  # Context and seconds, oldest first.
    slower_calls: int = 0  # In a row.

    def add(self, context_tokens: float, seconds: float, usual: Usual | None) -> None:
        band = _band(context_tokens)
        alike = [point for point in self.points if _band(point[0]) == band]
        if usual and alike and is_slower_than_usual(seconds / usual.at(context_tokens), usual):
            self.slower_calls += 1
            if self.slower_calls < _CALLS_TO_ACCEPT_A_REGRESSION:
                return
            self.points, alike = [], []
        self.slower_calls = 0
        if len(alike) >= _KEPT_CALLS:
            self.points.remove(alike[0])
        self.points.append((context_tokens, seconds))

    def usual(self) -> Usual | None:
        """A straight line through each band's median. Attention makes it straight."""
        points = [point for point in self.points if point[1] > 0]
        if not points:
            return None
        bands: dict[int, list[tuple[float, float]]] = {}
        for point in points:
            bands.setdefault(_band(point[0]), []).append(point)
        contexts, times_s = (
            [median(point[part] for point in band) for band in bands.values()] for part in (0, 1)
        )
        slope = 0.0
        if max(contexts) > 1.5 * min(contexts) + _SHORTEST_CONTEXT:  # Else noise would decide it.
            # An empty context cannot cost less than a tenth of the cheapest.
            steepest = min(
                (seconds - min(times_s) / 10) / max(at, 1)
                for at, seconds in zip(contexts, times_s, strict=True)
            )
            slope = min(max(linear_regression(contexts, times_s).slope, 0), steepest)
        intercept = max(median(seconds - slope * at for at, seconds in points), min(times_s) / 10)
        spread = median(abs(seconds / (intercept + slope * at) - 1) for at, seconds in points)
        covered = [at for at, _ in points]
        return Usual(intercept, slope, max(spread, _LEAST_SPREAD), min(covered), max(covered), len(points))


def _band(context_tokens: float) -> int:
    return int(math.log2(min(max(context_tokens, _SHORTEST_CONTEXT), _LONGEST_CONTEXT)))
