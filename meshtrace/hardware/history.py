"""The most recent samples of one host."""

from __future__ import annotations

import threading
from bisect import bisect_left, bisect_right
from operator import attrgetter

from meshtrace.records.hardware import Sample

MOST_SAMPLES = 4096  # Seventeen minutes at the default interval.
_AT = attrgetter("at_ns")


class History:
    def __init__(self) -> None:
        self._samples: list[Sample] = []
        self._changed = threading.Condition()

    @property
    def latest(self) -> Sample | None:
        with self._changed:
            return self._samples[-1] if self._samples else None

    def add(self, sample: Sample) -> None:
        with self._changed:
            if self._samples and sample.at_ns <= self._samples[-1].at_ns:
                return
            self._samples.append(sample)
            del self._samples[:-MOST_SAMPLES]
            self._changed.notify_all()

    def covering(self, start_ns: int, end_ns: int) -> tuple[Sample, ...]:
        """The samples of an interval, and the nearest on either side."""
        with self._changed:
            first = max(bisect_right(self._samples, start_ns, key=_AT) - 1, 0)
            return tuple(self._samples[first : bisect_left(self._samples, end_ns, key=_AT) + 1])

    def wait_for(self, at_ns: int, timeout_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(
                lambda: bool(self._samples) and self._samples[-1].at_ns >= at_ns, timeout_s
            )
