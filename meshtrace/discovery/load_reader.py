"""Reads what engines say of their load while they have work, for an analyser and for a monitor alike."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from itertools import chain, pairwise
from time import monotonic_ns, thread_time_ns
from typing import NamedTuple, TypeVar

from meshtrace import faults
from meshtrace.calls.untraced import NewPrompts, PromptCount
from meshtrace.discovery.engine_load import has_restarted, parse_load
from meshtrace.discovery.slots import Slot, parse_slots, prompts_between
from meshtrace.engines import UNKNOWN
from meshtrace.engines.engine import Engine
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
_CHECK_S = 0.1  # While it has work. The end of a call wakes it sooner.
_TIMEOUT_S = 120.0  # llama-server answers only between steps, and a CPU can take a minute over one.
_COST_MULTIPLE = 30  # So that a host's long table of sockets takes at most 3% of a core.
_FIRST_PAUSE_NS = 5 * NS_PER_S
_LONGEST_PAUSE_NS = 600 * NS_PER_S
_SKIP_NS = 60 * NS_PER_S
_T = TypeVar("_T")


class Activity(NamedTuple):
    """The generating calls of all workers to one endpoint."""

    in_flight: bool = False
    last_end_ns: int = 0
    since_ns: int = 0  # When the oldest call in flight began.
    protocol: str = ""  # Of a call in flight whose request names a model.


class _Reading(NamedTuple):
    """The page was made at some time between these two."""

    asked_ns: int
    answered_ns: int
    load: EngineLoad
    prompts: PromptCount | None  # Evaluated since the reading before, by the engine's slots.


def _ended(load: EngineLoad) -> float | None:
    """A total that grows whenever a call ends."""
    return load.output_tokens if load.finished is None else load.finished


class LoadReader:
    """One engine's page. It has a thread of its own, so that a slow engine delays nothing else."""

    def __init__(
        self,
        metadata: Metadata,
        activity: Callable[[], Activity],
        clock: Callable[[], int] = monotonic_ns,
        *,
        engine: Engine = UNKNOWN,
        connections: Callable[[], int | None] | None = None,
    ) -> None:
        """`connections` counts those of other processes. It stands in for an engine that has no page."""
        self.problem = ""  # Why the last read gave nothing.
        self._engine = engine
        self._connections = connections
        self._slots: tuple[Slot, ...] | None = None
        self._skipped_until_ns: dict[str, int] = {}  # For a page that is off, while the other one answers.
        self._metadata = metadata
        self._activity = activity
        self._clock = clock
        self._readings: deque[_Reading] = deque(maxlen=MOST_SAMPLES)
        self._asked_ns = 0
        self._waiting = False  # True while a request for the page is unanswered.
        self._resting = False  # Its thread sleeps until it is woken.
        self._credit = float(_BURST_READS)
        self._pause_ns = _FIRST_PAUSE_NS
        self._paused_until_ns = 0
        self._changed = threading.Condition()
        self._wake = threading.Event()
        self._stopped = False

    def recognise(self, engine: Engine) -> None:
        """A remote endpoint's engine is known only after its first reply."""
        if engine.slots_page and engine is not self._engine:
            self._engine, self._paused_until_ns = engine, 0

    def start(self) -> None:
        try:
            threading.Thread(target=self._run, name="meshtrace-engine-metrics", daemon=True).start()
        except RuntimeError:  # The interpreter is exiting.
            self._stopped = True

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def wake(self) -> None:
        """It is called for every call, so the thread is woken only if that makes a difference."""
        if not self._waiting and (self._has_work() if self._resting else self._is_due()):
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

    def new_prompts(self, start_ns: int, end_ns: int) -> list[NewPrompts]:
        found = []
        with self._changed:
            for later, earlier in pairwise(chain(reversed(self._readings), [None])):
                if later is None or later.answered_ns <= start_ns:
                    break
                after_ns = earlier.answered_ns if earlier else start_ns
                if later.prompts and any(later.prompts) and after_ns < end_ns:
                    found.append(NewPrompts(later.prompts, after_ns, later.asked_ns, later.answered_ns))
        return found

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
        if self._is_due():
            self._credit = self._credit_now() - 1
            self.read()

    def read(self) -> EngineLoad | None:
        with self._changed:
            self._asked_ns, self._waiting = self._clock(), True
        load = prompts = None
        try:
            load, prompts = (self._count(self._connections), None) if self._connections else self._ask()
        finally:
            with self._changed:
                self._keep(load, prompts)
                self._waiting = False
                self._changed.notify_all()
        return load

    def _count(self, connections: Callable[[], int | None]) -> EngineLoad | None:
        began_ns = thread_time_ns()
        count = connections()
        self._paused_until_ns = self._clock() + _COST_MULTIPLE * (thread_time_ns() - began_ns)
        return None if count is None else EngineLoad(connections=count)

    def _ask(self) -> tuple[EngineLoad | None, PromptCount | None]:
        load, page = self._page("/metrics", parse_load), self._engine.slots_page
        slots = self._page(page, parse_slots) if page else None
        earlier, self._slots = self._slots, slots
        if not (load or slots):  # The engine may be starting, so both are tried after the pause.
            self._skipped_until_ns.clear()
        if not slots:
            return load, None
        running = sum(slot.is_busy for slot in slots)
        return replace(load or EngineLoad(), running=running), prompts_between(earlier, slots)

    def _page(self, path: str, parse: Callable[[str], _T | None]) -> _T | None:
        if self._clock() < self._skipped_until_ns.get(path, 0):
            return None
        try:
            if found := parse(self._metadata.page(path, _TIMEOUT_S)):
                return found
            self.problem = "it has none of a known engine's series"
        except OSError as error:
            self.problem = str(error)
        self._skipped_until_ns[path] = self._clock() + _SKIP_NS
        return None

    def _keep(self, load: EngineLoad | None, prompts: PromptCount | None) -> None:
        now_ns = self._clock()
        if load and self._readings and has_restarted(self._readings[-1].load, load):
            # Or a balancer gave another replica's page. Either way, the totals cannot be compared.
            self._readings.clear()
            load, self.problem = None, "its totals fell: it has restarted, or several replicas answer"
        if load:
            self._readings.append(_Reading(self._asked_ns, now_ns, load, prompts))
            self.problem = ""
            return
        if now_ns - self._paused_until_ns > _LONGEST_PAUSE_NS:
            self._pause_ns = _FIRST_PAUSE_NS
        self._paused_until_ns = now_ns + self._pause_ns
        self._pause_ns = min(self._pause_ns * 4, _LONGEST_PAUSE_NS)

    def _credit_now(self) -> float:
        return min(
            self._credit + MOST_READS_PER_S * (self._clock() - self._asked_ns) / NS_PER_S, _BURST_READS
        )

    def _is_due(self) -> bool:
        now_ns = self._clock()
        if now_ns < self._paused_until_ns or self._credit_now() < 1:
            return False
        activity = self._activity()
        return self._has_ended(activity) or (activity.in_flight and now_ns - self._asked_ns >= PERIOD_NS)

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
            self._resting = True  # Before it looks, so that work which comes meanwhile wakes it.
            self._resting = not self._has_work()
            if not (self._stopped or self._is_due()):
                self._wake.wait(None if self._resting else _CHECK_S)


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
