"""The one thread that reads every source."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from meshtrace import faults
from meshtrace.hardware.history import History
from meshtrace.hardware.source import AbsentError, DownError, Fields, Source
from meshtrace.records.hardware import Ceilings, HardwareState, Sample
from meshtrace.units import NS_PER_S

IDLE_INTERVAL_S = 2.0
HUNG_AFTER_S = 5.0
RETRY_AFTER_S = 30.0
_GAUGE_WINDOW_NS = 10 * NS_PER_S  # About one scrape interval.


@dataclass
class SourceHealth:
    source: Source
    opened: bool = False
    up: bool | None = None  # None: absent, or not tried yet.
    problem: str = ""
    retry_at: float = 0.0
    called_at: float | None = None  # Set while a call into the source has not returned.


class Sampler:
    def __init__(
        self, sources: Sequence[Source], interval_s: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._clock = clock
        self.history = History()
        self.health = [SourceHealth(source) for source in sources]
        self._interval_s = interval_s
        self._eager_until = 0.0
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._thread = threading.Thread(target=self._run, name="meshtrace-sampler", daemon=True)
        self._thread.start()

    def stop(self, timeout_s: float = 0) -> None:
        thread, self._thread = self._thread, None
        self._wake.set()
        if thread:
            thread.join(timeout_s)

    def stay_eager(self, duration_s: float = 1.0) -> None:
        """Samples at the full rate for a while. An idle app is sampled seldom."""
        was_idle = self._clock() > self._eager_until
        self._eager_until = self._clock() + duration_s
        if was_idle:
            self._wake.set()

    def sample_soon(self) -> None:
        self._wake.set()

    def catch_up(self, at_ns: int, timeout_s: float) -> None:
        """Returns once there is a sample from `at_ns` or later."""
        if self._thread and not self.history.wait_for(at_ns, 0):
            self._wake.set()
            self.history.wait_for(at_ns, timeout_s)

    def check_for_hang(self) -> None:
        """A call into a driver cannot be interrupted, so a new thread goes on without that source."""
        for health in self.health:
            called_at = health.called_at
            if called_at and self._clock() - called_at > HUNG_AFTER_S and health.problem != "it hangs":
                health.up, health.problem = False, "it hangs"
                faults.drop("sampler_hung")
                faults.warn_once(
                    health.source.name,
                    f"the {health.source.name} readings have taken over {HUNG_AFTER_S:g} s. "
                    "Verdicts go without them until they are back.",
                )
                if self._thread:
                    self.start()

    def state(self, ceilings: Ceilings) -> HardwareState:
        now_ns = time.monotonic_ns()
        up = {health.source.name: health.up for health in self.health if health.up is not None}
        return HardwareState(self.history.covering(now_ns - _GAUGE_WINDOW_NS, now_ns), ceilings, up)

    def sample_twice(self) -> Sample:
        """For one look without the thread: a GPU's measured rates need an earlier sample."""
        if self.sample().gpus:
            time.sleep(0.2)
        return self.sample()

    def sample(self) -> Sample:
        # Stamped first: the counters are read at once, and a GPU's figures take tens of milliseconds.
        at_ns = time.monotonic_ns()
        fields: Fields = {}
        for health in self.health:
            if health.called_at is None and self._clock() >= health.retry_at:
                found = _read(health, self._clock())
                fields |= found | {"gpus": (*fields.get("gpus", ()), *found.get("gpus", ()))}
        return Sample(at_ns, **fields)

    def _run(self) -> None:
        me = threading.current_thread()
        while self._thread is me:
            self._wake.clear()
            started = self._clock()
            sample = faults.guarded(self.sample)()
            if sample and self._thread is me:
                self.history.add(sample)
                eager = self._clock() < self._eager_until
                interval_s = self._interval_s if eager else max(self._interval_s, IDLE_INTERVAL_S)
                self._wake.wait(max(interval_s - (self._clock() - started), interval_s / 2))
            elif not sample:
                self._wake.wait(RETRY_AFTER_S)
        if self._thread is None:
            for health in self.health:
                if health.called_at is None:
                    faults.guarded(health.source.close)()


def _read(health: SourceHealth, now: float) -> Fields:
    health.called_at = now
    try:
        if not health.opened:
            health.source.open()
            health.opened = True
        fields = health.source.read()
        health.up, health.problem = True, ""
        return fields
    except AbsentError as absence:
        health.problem, health.retry_at = str(absence), float("inf")
    except Exception as error:
        health.up, health.opened, health.retry_at = False, False, now + RETRY_AFTER_S
        health.problem = str(error)
        if not isinstance(error, DownError):
            faults.contain(f"the {health.source.name} sampler")
        else:
            faults.warn_once(health.source.name, f"no readings from {health.source.name}: {error}")
    finally:
        health.called_at = None
    return {}
