"""The event loops on which requests run, and what was seen of each."""

from __future__ import annotations

import contextvars
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import monotonic_ns, thread_time_ns
from typing import Any

from meshtrace import faults
from meshtrace.records.events import LoopHold
from meshtrace.records.timeline import Function
from meshtrace.units import to_ns

TICK_S = 0.05
_BEATS_UNASKED = 3
_REMEMBERED_BLOCKS = 256
_REMEMBERED_TURNS = 4096
_FEWEST_TURNS = 4

TaskRef = weakref.ref[Any]


@dataclass
class Holder:
    """What had the loop, from this time until the next holder's."""

    start_ns: int
    task: TaskRef | None = None
    span: Any = None  # The task's innermost span, if it has one.
    function: Function | None = None


@dataclass
class Beat:
    """A timer on a loop. One that was overdue for long has holders."""

    due_ns: int
    answered_ns: int = 0
    holders: list[Holder] = field(default_factory=list)


class LoopLog:
    def __init__(self, loop: Any) -> None:
        self.loop = weakref.ref(loop)
        self.native_id = threading.get_native_id()
        self.first_cpu_ns = thread_time_ns()
        self.beat: Beat | None = None
        self.blocks: deque[Beat] = deque(maxlen=_REMEMBERED_BLOCKS)
        # Each time that a task was seen running, and the id of its request.
        self.turns: deque[tuple[int, int]] = deque(maxlen=_REMEMBERED_TURNS)
        self.beats_left = 0

    def keep_beating(self) -> bool:
        """Gives whether the beat has stopped, and must be started on the loop's own thread."""
        self.beats_left = _BEATS_UNASKED
        return self.beat is None

    @faults.guarded
    def next_beat(self, last: Beat | None = None) -> None:
        """A timer shows a block that began while the watcher could not run, as in one long call into C."""
        now_ns, loop = monotonic_ns(), self.loop()
        if last:
            last.answered_ns = last.answered_ns or now_ns
        if self.beat is last:
            self.beat, self.beats_left = None, self.beats_left - 1
            if loop and self.beats_left >= 0:
                beat = Beat(now_ns + to_ns(TICK_S))
                loop.call_later(TICK_S, self.next_beat, beat, context=contextvars.Context())
                self.beat = beat


by_thread: dict[int, LoopLog] = {}
are_watched = False


def running_task() -> Any:
    asyncio = sys.modules.get("asyncio")
    try:
        loop = asyncio and asyncio._get_running_loop()
        return asyncio.current_task(loop) if asyncio and loop else None
    except AttributeError:  # asyncio is only half imported.
        return None


def log_of(task: Any) -> LoopLog:
    loop, log = task.get_loop(), by_thread.get(threading.get_ident())
    if log is None or log.loop() is not loop:
        log = by_thread[threading.get_ident()] = LoopLog(loop)
    if are_watched and log.keep_beating():
        log.next_beat()
    return log


def holds_of(span: Any) -> Iterator[LoopHold]:
    """Each time that another task held a span's loop. Its own work does not block it, in whichever task."""
    for beat in reversed(span.loop.blocks.copy()) if span.loop and span.loop.blocks else ():
        block = beat.due_ns, beat.answered_ns or monotonic_ns()
        if block[1] <= span.start_ns:
            break
        if block[0] < (span.end_ns or block[1]):
            holders = list(beat.holders)
            ends_ns = [*(holder.start_ns for holder in holders[1:]), block[1]]
            for holder, end_ns in zip(holders, ends_ns, strict=True):
                is_its_task = holder.task is not None and holder.task is span.task  # It has one reference.
                if not (is_its_task or (holder.span and holder.span.descends_from(span))):
                    yield LoopHold((holder.start_ns, max(end_ns, holder.start_ns)), block, holder.function)


def share_of(span: Any) -> float:
    """Of the times that a task was seen running during a span, the share that were its own request's."""
    turns = span.loop.turns
    if not turns or turns[-1][0] < span.start_ns or span.slices:
        return 1
    seen = [request for at_ns, request in turns.copy() if span.start_ns <= at_ns <= span.end_ns]
    return seen.count(id(span.request)) / len(seen) if len(seen) >= _FEWEST_TURNS else 1
