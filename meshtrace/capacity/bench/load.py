"""Holds one load steady. Only the requests in the middle are measured: those before them bring the engine up
to the load, and those after them keep it there.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from meshtrace.records import NS_PER_S

MOST_IN_FLIGHT = 1024
_PACED_WARM_UP_S = 2.0

# Makes request number n, which was due at this time. It must not raise.
Attempt = Callable[[int, int, bool], None]


@dataclass(frozen=True)
class Load:
    callers: int | None = None  # A closed loop: each asks again as soon as it has its answer.
    per_s: float | None = None  # Or arrivals at this pace, however slow the answers are.

    @property
    def label(self) -> str:
        return f"{self.callers} at once" if self.callers else f"{self.per_s:g} a second"


class Drive:
    """`attempt` gets each request's number, the time when it was due, and whether it is measured."""

    def __init__(self, load: Load, measured: int, attempt: Attempt) -> None:
        self._load = load
        self._attempt = attempt
        warm_up = load.callers or max(min(round((load.per_s or 0) * _PACED_WARM_UP_S), measured), 1)
        self._measured = range(warm_up, warm_up + measured)
        self._finished = itertools.count(1)
        self._done = threading.Event()

    def run(self) -> None:
        try:
            threads = (
                self._closed(self._load.callers) if self._load.callers else self._paced(self._load.per_s or 1)
            )
            for thread in threads:
                thread.join()
        finally:
            self._done.set()

    def _make(self, number: int, due_ns: int) -> None:
        measured = number in self._measured
        try:
            self._attempt(number, due_ns, measured)
        finally:
            if measured and next(self._finished) == len(self._measured):
                self._done.set()

    def _closed(self, callers: int) -> list[threading.Thread]:
        numbers = itertools.count()

        def call() -> None:
            while not self._done.is_set():
                number = next(numbers)
                self._make(number, time.monotonic_ns())
                if number >= self._measured.stop:  # A fast failure must not spin while a measured one hangs.
                    self._done.wait(0.001)

        return [_started(call) for _ in range(callers)]

    def _paced(self, per_s: float) -> list[threading.Thread]:
        room, threads, first_ns = threading.Semaphore(MOST_IN_FLIGHT), [], time.monotonic_ns()

        def call(number: int, due_ns: int) -> None:
            try:
                self._make(number, due_ns)
            finally:
                room.release()

        # Past an engine's capacity the queue only grows, so the arrivals after the measured ones are limited.
        for number in range(self._measured.stop + len(self._measured)):
            due_ns = first_ns + round(number / per_s * NS_PER_S)
            if self._done.wait(max(due_ns - time.monotonic_ns(), 0) / NS_PER_S):
                break
            room.acquire()
            threads.append(_started(call, number, due_ns))
        return threads


def _started(function: Callable[..., None], *arguments: int) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)  # So that Ctrl-C need not wait.
    thread.start()
    return thread
