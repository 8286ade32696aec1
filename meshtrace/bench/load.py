"""Holds one load steady.

Only the requests in the middle are measured. Those before them bring the engine up to the load, and those
after them keep it there.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from meshtrace.units import NS_PER_S

MOST_IN_FLIGHT = 1024
_PACED_WARM_UP_S = 2.0
_STAGGER_S = 0.004  # Callers that began together would go on arriving together.

# Takes a request's number, the time when it was due, and whether it is measured. It must not raise.
Attempt = Callable[[int, int, bool], Awaitable[None]]


@dataclass(frozen=True)
class Load:
    callers: int | None = None  # A closed loop: each asks again as soon as it has its answer.
    per_s: float | None = None  # Or arrivals at this pace, however slow the answers are.

    @property
    def label(self) -> str:
        return f"{self.callers} at once" if self.callers else f"{self.per_s:g} a second"


class Drive:
    def __init__(self, load: Load, measured: int, attempt: Attempt) -> None:
        self._load = load
        self._attempt = attempt
        warm_up = load.callers or max(min(round((load.per_s or 0) * _PACED_WARM_UP_S), measured), 1)
        self._measured = range(warm_up, warm_up + measured)
        self._left = measured
        self._done = asyncio.Event()

    async def run(self) -> None:
        await (self._closed(self._load.callers) if self._load.callers else self._paced(self._load.per_s or 1))

    async def _make(self, number: int, due_ns: int) -> None:
        measured = number in self._measured
        await self._attempt(number, due_ns, measured)
        self._left -= measured
        if not self._left:
            self._done.set()

    async def _closed(self, callers: int) -> None:
        numbers = itertools.count()

        async def call(delay_s: float) -> None:
            await asyncio.sleep(delay_s)
            while not self._done.is_set():
                number = next(numbers)
                await self._make(number, time.monotonic_ns())
                if number >= self._measured.stop:  # A fast failure must not spin while a measured one hangs.
                    await asyncio.sleep(_STAGGER_S)

        await asyncio.gather(*(call(caller * _STAGGER_S) for caller in range(callers)))

    async def _paced(self, per_s: float) -> None:
        room, calls, first_ns = asyncio.Semaphore(MOST_IN_FLIGHT), [], time.monotonic_ns()

        async def call(number: int, due_ns: int) -> None:
            async with room:
                await self._make(number, due_ns)

        # Past an engine's capacity the queue only grows, so the arrivals after the measured ones are limited.
        for number in range(self._measured.stop + len(self._measured)):
            due_ns = first_ns + round(number / per_s * NS_PER_S)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._done.wait(), (due_ns - time.monotonic_ns()) / NS_PER_S)
            if self._done.is_set():
                break
            calls.append(asyncio.create_task(call(number, due_ns)))
        await asyncio.gather(*calls)
