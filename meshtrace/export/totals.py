"""The counters and histograms. Each figure is added once, here, and both routes read it."""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field

from meshtrace.export.names import Labels, Metric, Point

Exemplar = tuple[int, int, float]  # A trace's id, its root's id, and the Unix time.


@dataclass(slots=True)
class Series:
    sum: float = 0
    counts: list[int] = field(default_factory=list)  # A histogram's: for each bound, and above the last.
    exemplars: dict[int, tuple[float, Exemplar]] = field(default_factory=dict)  # The latest of each bucket.

    def since(self, earlier: Series | None, *, delta: bool) -> Series:
        """Without the exemplars that were there already."""
        if earlier is None:
            return self
        fresh = {at: one for at, one in self.exemplars.items() if earlier.exemplars.get(at) is not one}
        if not delta:
            return Series(self.sum, self.counts, fresh)
        counts = [now - then for now, then in zip(self.counts, earlier.counts, strict=True)]
        return Series(self.sum - earlier.sum, counts, fresh)


Snapshot = dict[tuple[Metric, Labels], Series]


class Totals:
    def __init__(self) -> None:
        self.changes = 0
        self._series: Snapshot = {}
        self._lock = threading.RLock()

    def add(self, points: Iterable[Point], exemplar: Exemplar | None = None) -> None:
        known = self._series
        with self._lock:
            self.changes += 1
            for metric, labels, value in points:
                series = known.get((metric, labels))
                if series is None:
                    buckets = len(metric.buckets) + 1 if metric.kind == "histogram" else 0
                    series = known[metric, labels] = Series(counts=[0] * buckets)
                series.sum += value
                if series.counts:
                    bucket = bisect_left(metric.buckets, value)
                    series.counts[bucket] += 1
                    if exemplar and metric.has_exemplars:
                        series.exemplars[bucket] = value, exemplar

    def snapshot(self) -> Snapshot:
        with self._lock:
            return {
                key: Series(one.sum, one.counts.copy(), one.exemplars.copy())
                for key, one in self._series.items()
            }
