"""The event loops on which requests run, and what was seen of each."""

from __future__ import annotations

import sys
import threading
import weakref
from collections import deque
from dataclasses import dataclass, field
from time import monotonic_ns, thread_time_ns
from typing import Any, Literal

from meshtrace import faults
from meshtrace.records.timeline import Function, GilKeeper

_REMEMBERED_BLOCKS = 256
_REMEMBERED_TURNS = 4096

TaskRef = weakref.ref[Any]


@dataclass
class Holder:
    """What had the loop, from this time until the next holder's."""

    start_ns: int
    task: TaskRef | None = None
    span: Any = None  # The task's innermost span, if it has one.
    function: Function | None = None
    gil_kept_by: GilKeeper | None = None
    unseen: Literal["on_the_loop", "elsewhere"] | None = None  # Where it ran, if no more is known.


@dataclass
class Beat:
    """A callback that was posted to a loop. One that had to wait has holders."""

    posted_ns: int
    answered_ns: int = 0
    holders: list[Holder] = field(default_factory=list)

    @faults.guarded
    def answer(self) -> None:
        self.answered_ns = self.answered_ns or monotonic_ns()


class LoopLog:
    def __init__(self, loop: Any) -> None:
        self.loop = weakref.ref(loop)
        self.native_id = threading.get_native_id()
        self.first_cpu_ns = thread_time_ns()
        self.beat: Beat | None = None
        self.blocks: deque[Beat] = deque(maxlen=_REMEMBERED_BLOCKS)
        # Each time that a task was seen running, and the id of its request.
        self.turns: deque[tuple[int, int]] = deque(maxlen=_REMEMBERED_TURNS)


by_thread: dict[int, LoopLog] = {}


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
    return log
