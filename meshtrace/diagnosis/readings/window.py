"""What the samples say about some stretches of time."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from operator import attrgetter

from meshtrace.performance.intervals import merged, overlap_ns
from meshtrace.records.hardware import EngineLoad, GpuReading, ProcessReading, Readings, Sample
from meshtrace.records.timeline import Interval
from meshtrace.units import NS_PER_S

Reader = Callable[[Sample], "float | None"]
_AT = attrgetter("at_ns")


class Window:
    def __init__(self, readings: Readings, intervals: Iterable[Interval]) -> None:
        self.readings = readings
        self.intervals = merged(intervals)
        self.duration_s = sum(end_ns - start_ns for start_ns, end_ns in self.intervals) / NS_PER_S
        self.ticks = list(_ticks(readings.samples, self.intervals))

    def per_second(self, counter: Reader) -> float | None:
        """A running total's rate. Ticks that lie mostly outside the window barely count."""
        weighted = weights = 0.0
        for before, after, inside_s in self.ticks:
            rate = rate_between(before, after, counter)
            if rate is not None:
                weight = inside_s * (inside_s * NS_PER_S / (after.at_ns - before.at_ns)) ** 2
                weighted += rate * weight
                weights += weight
        return weighted / weights if weights else None

    def growth(self, counter: Reader) -> float | None:
        """How much a running total grew in all the ticks that touch the window."""
        pairs = [(counter(before), counter(after)) for before, after, _ in self.ticks]
        steps = [last - first for first, last in pairs if first is not None and last is not None]
        return sum(max(step, 0) for step in steps) if steps else None

    def process(self, counter: str) -> Reader:
        """Reads one counter of the engine's own process."""
        engine = self.readings.engine
        return lambda sample: getattr(sample.processes.get(engine), counter, None)

    def engine_process(self) -> ProcessReading | None:
        samples = self.around()
        return samples[-1].processes.get(self.readings.engine) if samples else None

    def load_growth(self, counter: str) -> float | None:
        """How much a total on the engine's metrics page grew. A busy engine may miss some of our asks."""
        totals = [
            (sample.at_ns, total)
            for sample in self.readings.samples
            if (total := getattr(sample.loads.get(self.readings.engine), counter, None)) is not None
        ]
        steps = [
            max(after - before, 0)
            for (start_ns, before), (end_ns, after) in pairwise(totals)
            if overlap_ns([(start_ns, end_ns)], self.intervals)
        ]
        return sum(steps) if steps else None

    def inside(self, settle_s: float = 0) -> list[Sample]:
        """The samples taken within the window, at least `settle_s` into a stretch of it."""
        samples = self.readings.samples
        found: list[Sample] = []
        for start_ns, end_ns in self.intervals:
            first = bisect_left(samples, start_ns + settle_s * NS_PER_S, key=_AT)
            found += samples[first : bisect_right(samples, end_ns, key=_AT)]
        return found

    def around(self) -> list[Sample]:
        """The samples within the window, or else the first after it: for figures that change slowly."""
        return self.inside() or [after for _, after, _ in self.ticks[-1:]]

    def gpu(self, uuid: str, settle_s: float = 0) -> list[GpuReading]:
        return [gpu for sample in self.inside(settle_s) for gpu in sample.gpus if gpu.uuid == uuid]

    def loads(self) -> list[EngineLoad]:
        return [load for sample in self.inside() if (load := sample.loads.get(self.readings.engine))]


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def rate_between(before: Sample, after: Sample, counter: Reader) -> float | None:
    first, last = counter(before), counter(after)
    if first is None or last is None or last < first:
        return None
    return (last - first) * NS_PER_S / (after.at_ns - before.at_ns)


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
