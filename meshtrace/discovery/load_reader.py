"""Reads engines' metrics pages while they have work, for the app and for the monitor alike."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from time import monotonic_ns
from typing import NamedTuple

from meshtrace import faults
from meshtrace.discovery.engine_load import has_restarted, parse_load
from meshtrace.engines.metadata import Metadata
from meshtrace.hardware.history import MOST_SAMPLES
from meshtrace.hardware.source import Fields, Source
from meshtrace.records.hardware import LOAD_GAUGES, EngineLoad
from meshtrace.units import NS_PER_S

PERIOD_NS = NS_PER_S // 2
# A page costs vLLM's API server about 10 ms, for each process that reads it.
MOST_READS_PER_S = 4
_BURST_READS = 8
_FRESH_NS = PERIOD_NS * 3 // 2
_CHECK_S = 0.02
_TIMEOUT_S = 15.0  # llama-server answers only between batches, and a CPU takes seconds over one.
_FIRST_PAUSE_NS = 5 * NS_PER_S
_LONGEST_PAUSE_NS = 600 * NS_PER_S


class Activity(NamedTuple):
    in_flight: bool = False
    last_end_ns: int = 0
    since_ns: int = 0  # When the oldest call in flight began.


class _Reading(NamedTuple):
    """The page was made at some time between these two."""

    asked_ns: int
    answered_ns: int
    load: EngineLoad


def _ended(load: EngineLoad) -> float | None:
    """A total that grows whenever a call ends."""
    return load.output_tokens if load.finished is None else load.finished


class LoadReader:
    """One engine's page. It has a thread of its own, so that a slow engine delays nothing else."""

    def __init__(
        self, metadata: Metadata, activity: Callable[[], Activity], clock: Callable[[], int] = monotonic_ns
    ) -> None:
        self.problem = ""  # Why the last read gave nothing.
        self._metadata = metadata
        self._activity = activity
        self._clock = clock
        self._readings: deque[_Reading] = deque(maxlen=MOST_SAMPLES)
        self._asked_ns = 0
        self._waiting = False  # For the page that was asked for last.
        self._credit = float(_BURST_READS)
        self._pause_ns = _FIRST_PAUSE_NS
        self._paused_until_ns = 0
        self._changed = threading.Condition()
        self._wake = threading.Event()
        self._stopped = False

    def start(self) -> None:
        try:
            threading.Thread(target=self._run, name="meshtrace-engine-metrics", daemon=True).start()
        except RuntimeError:  # The interpreter is exiting.
            self._stopped = True

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def wake(self) -> None:
        if self._has_work():
            self._wake.set()

    def current(self) -> EngineLoad | None:
        """What is true now. While the next page is late, only the running totals still hold."""
        with self._changed:
            if not self._readings:
                return None
            last = self._readings[-1]
            if self._clock() - last.answered_ns <= _FRESH_NS:
                return last.load
            if self._waiting and self._asked_ns - last.answered_ns <= _FRESH_NS:
                return replace(last.load, **dict.fromkeys(LOAD_GAUGES))
            return None

    def around(self, start_ns: int, end_ns: int) -> tuple[EngineLoad, EngineLoad] | None:
        """Two readings between which a call finished, as close together as they can be.

        The earlier may be from within the call: compare only what an engine adds as a call ends.
        """
        with self._changed:
            after = None
            for reading in reversed(self._readings):
                if reading.asked_ns >= end_ns:
                    after = reading.load
                elif after is None:
                    return None
                elif reading.answered_ns <= start_ns or (
                    reading.answered_ns < end_ns and _ended(reading.load) != _ended(after)
                ):
                    return reading.load, after
        return None

    def catch_up(self, at_ns: int, timeout_s: float) -> None:
        """Waits for a reading from `at_ns` or later, unless none is to be expected in that time."""

        def is_settled() -> bool:
            now_ns = self._clock()
            late = self._waiting and now_ns - self._asked_ns > timeout_s * NS_PER_S
            answered = bool(self._readings) and self._readings[-1].asked_ns >= at_ns
            return answered or late or not (self._waiting or self._has_work())

        self.wake()
        with self._changed:
            self._changed.wait_for(is_settled, timeout_s)

    def read_if_due(self) -> None:
        now_ns, activity = self._clock(), self._activity()
        since_ns = now_ns - self._asked_ns
        credit = min(self._credit + MOST_READS_PER_S * since_ns / NS_PER_S, _BURST_READS)
        due = self._has_ended(activity) or (activity.in_flight and since_ns >= PERIOD_NS)
        if due and credit >= 1 and now_ns >= self._paused_until_ns:
            self._credit = credit - 1
            self.read()

    def read(self) -> EngineLoad | None:
        with self._changed:
            self._asked_ns, self._waiting = self._clock(), True
        load = None
        try:
            load = parse_load(self._metadata.page("/metrics", _TIMEOUT_S))
            self.problem = "" if load else "it has none of a known engine's series"
        except OSError as error:
            self.problem = str(error)
        finally:
            with self._changed:
                self._keep(load)
                self._waiting = False
                self._changed.notify_all()
        return load

    def _keep(self, load: EngineLoad | None) -> None:
        now_ns = self._clock()
        if load and self._readings and has_restarted(self._readings[-1].load, load):
            # Or a balancer gave another replica's page. Either way, the totals cannot be compared.
            self._readings.clear()
            load, self.problem = None, "its totals fell: it has restarted, or several replicas answer"
        if load:
            self._readings.append(_Reading(self._asked_ns, now_ns, load))
            return
        if now_ns - self._paused_until_ns > _LONGEST_PAUSE_NS:
            self._pause_ns = _FIRST_PAUSE_NS
        self._paused_until_ns = now_ns + self._pause_ns
        self._pause_ns = min(self._pause_ns * 4, _LONGEST_PAUSE_NS)

    def _has_ended(self, activity: Activity) -> bool:
        """Whether a call has just ended, after the last read."""
        return activity.last_end_ns > max(self._asked_ns, self._clock() - _FIRST_PAUSE_NS, 0)

    def _has_work(self) -> bool:
        activity = self._activity()
        paused = self._stopped or self._clock() < self._paused_until_ns
        return not paused and (activity.in_flight or self._has_ended(activity))

    def _run(self) -> None:
        while not self._stopped:
            self._wake.clear()
            faults.guarded(self.read_if_due)()
            if not self._stopped:
                self._wake.wait(_CHECK_S if self._has_work() else None)


class LoadReaders(Source):
    """Gives each sample the engines' own figures, by the key of each engine."""

    name = "engine"

    def __init__(self) -> None:
        self._readers: dict[str, LoadReader] = {}  # Replaced whole: the sampler may be reading it.
        self._stopped = False

    def get(self, key: str) -> LoadReader | None:
        return self._readers.get(key)

    def add(self, key: str, reader: LoadReader) -> None:
        self.remove(key)
        self._readers = {**self._readers, key: reader}
        if not self._stopped:
            reader.start()

    def remove(self, key: str) -> None:
        if reader := self._readers.get(key):
            self._readers = {other: kept for other, kept in self._readers.items() if other != key}
            reader.stop()

    def wake(self) -> None:
        for reader in self._readers.values():
            reader.wake()

    def stop(self) -> None:
        self._stopped = True
        for reader in self._readers.values():
            reader.stop()

    def read(self) -> Fields:
        return {"loads": {key: load for key, reader in self._readers.items() if (load := reader.current())}}
