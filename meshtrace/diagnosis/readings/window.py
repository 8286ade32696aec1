"""What the samples say about some intervals of time."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from operator import attrgetter
from typing import Any

from meshtrace.performance.intervals import merged, overlap_ns
from meshtrace.records.hardware import EngineLoad, GpuReading, Readings, Sample
from meshtrace.records.timeline import Interval
from meshtrace.units import NS_PER_S

_Weighted = tuple[Any, Any, float, float]  # Two readings, the seconds between them, and their weight.
_AT = attrgetter("at_ns")


class Window:
    def __init__(self, readings: Readings, intervals: Iterable[Interval]) -> None:
        self.readings = readings
        self.intervals = merged(intervals)
        self.duration_s = sum(end_ns - start_ns for start_ns, end_ns in self.intervals) / NS_PER_S
        self.ticks = list(_ticks(readings.samples, self.intervals))
        self.inside = self.settled(0)
        # For figures that change slowly, the first sample after the window stands in where none is inside.
        self.around = self.inside or [after for _, after, _ in self.ticks[-1:]]
        self.engine_process = self.around[-1].processes.get(readings.engine) if self.around else None
        self._host: list[_Weighted] = []
        self._engine: list[_Weighted] = []
        for before, after, inside_s in self.ticks:
            tick_s = (after.at_ns - before.at_ns) / NS_PER_S
            weight = inside_s * (inside_s / tick_s) ** 2  # Ticks that lie mostly outside barely count.
            self._host.append((before, after, tick_s, weight))
            first, last = before.processes.get(readings.engine), after.processes.get(readings.engine)
            if first and last:
                self._engine.append((first, last, tick_s, weight))
        self._loads = [
            (sample.at_ns, load) for sample in readings.samples if (load := sample.loads.get(readings.engine))
        ]

    def host_rate(self, counter: str) -> float | None:
        """By how much a running total of the host grew in each second."""
        return _rate(self._host, counter)

    def engine_rate(self, counter: str) -> float | None:
        """The same for the engine's own process."""
        return _rate(self._engine, counter)

    def engine_cpu_s(self) -> float | None:
        """In all the ticks that touch the window."""
        steps_s = [last.cpu_s - first.cpu_s for first, last, _, _ in self._engine]
        return sum(step_s for step_s in steps_s if step_s > 0) if steps_s else None

    def load_growth(self, counter: str) -> float | None:
        """How much a total on the engine's metrics page grew. A busy engine may miss some of our asks."""
        totals = [
            (at_ns, total) for at_ns, load in self._loads if (total := getattr(load, counter)) is not None
        ]
        steps = [
            max(after - before, 0)
            for (start_ns, before), (end_ns, after) in pairwise(totals)
            if overlap_ns([(start_ns, end_ns)], self.intervals)
        ]
        return sum(steps) if steps else None

    def settled(self, settle_s: float) -> list[Sample]:
        """The samples taken within the window, at least `settle_s` into one of its intervals."""
        samples = self.readings.samples
        found: list[Sample] = []
        for start_ns, end_ns in self.intervals:
            first = bisect_left(samples, start_ns + settle_s * NS_PER_S, key=_AT)
            found += samples[first : bisect_right(samples, end_ns, key=_AT)]
        return found

    def gpu(self, uuid: str, settle_s: float = 0) -> list[GpuReading]:
        samples = self.settled(settle_s) if settle_s else self.inside
        return [gpu for sample in samples for gpu in sample.gpus if gpu.uuid == uuid]

    def loads(self) -> list[EngineLoad]:
        return [load for sample in self.inside if (load := sample.loads.get(self.readings.engine))]


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def _rate(ticks: Iterable[_Weighted], counter: str) -> float | None:
    weighted = weights = 0.0
    for before, after, tick_s, weight in ticks:
        first, last = getattr(before, counter), getattr(after, counter)
        if first is not None and last is not None and last >= first:
            weighted += (last - first) / tick_s * weight
            weights += weight
    return weighted / weights if weights else None


def _ticks(samples: Sequence[Sample], intervals: list[Interval]) -> Iterator[tuple[Sample, Sample, float]]:
    """Each pair of neighbouring samples that overlaps the intervals, with the overlap in seconds."""
    overlaps_ns: dict[int, int] = {}
    for start_ns, end_ns in intervals:
        index = max(bisect_right(samples, start_ns, key=_AT), 1)
        while index < len(samples) and samples[index - 1].at_ns < end_ns:
            overlap_ns = min(end_ns, samples[index].at_ns) - max(start_ns, samples[index - 1].at_ns)
            if overlap_ns > 0:
                overlaps_ns[index] = overlaps_ns.get(index, 0) + overlap_ns
            index += 1
    for index, overlap_ns in overlaps_ns.items():
        yield samples[index - 1], samples[index], overlap_ns / NS_PER_S
