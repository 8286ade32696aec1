"""The watcher's clock. How late it wakes, and how often it had to ask for the GIL, say what held it up."""

from __future__ import annotations

import gc
import sys
import threading
from time import monotonic_ns, process_time_ns, thread_time_ns
from typing import NamedTuple

from meshtrace.units import NS_PER_S

TICK_NS = NS_PER_S // 20
SHORTEST_BLOCK_NS = 9 * TICK_NS // 5  # Two ticks, as asyncio's own limit for a slow callback is.
_FEWEST_WAKEUPS_PER_INTERVAL = 0.25  # On a busy machine, each wake-up waits for a core too.
_MOST_WAKEUPS_PER_INTERVAL = 1.1
_WAKEUPS_AT_THE_HANDOVER = 6  # The sleep's own end, and other threads' turns once the GIL is let go.
_MOST_OF_A_CORE_WITHOUT_SLEEP = 0.05


class Tick(NamedTuple):
    at_ns: int
    length_ns: int
    late_ns: int
    process_ns: int
    gc_ns: int
    gil_was_held: bool
    gil_was_kept: bool | None  # Without a break, for as long as a block. None where that cannot be told.


class _Counters(NamedTuple):
    at_ns: int
    process_ns: int
    thread_ns: int
    full_collections: int
    wakeups: int


class Ticker:
    """Each tick begins where the last one ended, since the GIL can also be lost between two sleeps."""

    def __init__(self, stopped: threading.Event) -> None:
        self._stopped = stopped
        self._last = _read()

    def wait(self) -> Tick | None:
        """None once it is stopped."""
        last, asleep_ns = self._last, monotonic_ns()
        sleep_ns = 0 if _was_held_up_since(last) else TICK_NS
        if self._stopped.wait(sleep_ns / NS_PER_S):
            return None
        now = self._last = _read()
        length_ns = now.at_ns - last.at_ns
        late_ns = length_ns - sleep_ns
        overslept_ns = now.at_ns - asleep_ns - sleep_ns if sleep_ns else late_ns
        return Tick(
            now.at_ns,
            length_ns,
            late_ns,
            now.process_ns - last.process_ns,
            # A collection holds the GIL, its finalizers apart, so it keeps this thread waiting too.
            gc_ns=late_ns if now.full_collections > last.full_collections else 0,
            gil_was_held=overslept_ns > sys.getswitchinterval() * NS_PER_S / 2,
            gil_was_kept=late_ns >= SHORTEST_BLOCK_NS and was_kept(late_ns, now.wakeups - last.wakeups),
        )


def was_kept(late_ns: int, wakeups: int) -> bool | None:
    """A thread that waits for the GIL wakes once in each switch interval to ask for it.

    It wakes more often where the GIL is let go and taken back at once, as by a busy event loop, and hardly
    at all in a frozen process.
    """
    if not wakeups:
        return None
    intervals = late_ns / NS_PER_S / sys.getswitchinterval()
    most = _MOST_WAKEUPS_PER_INTERVAL * intervals + _WAKEUPS_AT_THE_HANDOVER
    return _FEWEST_WAKEUPS_PER_INTERVAL * intervals <= wakeups <= most


def _was_held_up_since(last: _Counters) -> bool:
    """Then whatever did it is still on its thread's stack, and would be gone after a sleep."""
    passed_ns = monotonic_ns() - last.at_ns
    return (
        passed_ns >= SHORTEST_BLOCK_NS
        and thread_time_ns() - last.thread_ns < _MOST_OF_A_CORE_WITHOUT_SLEEP * passed_ns
    )


def _read() -> _Counters:
    collections = int(gc.get_stats()[-1]["collections"])
    return _Counters(monotonic_ns(), process_time_ns(), thread_time_ns(), collections, _wakeups())


if sys.platform == "linux":
    import resource

    def _wakeups() -> int:
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw

else:

    def _wakeups() -> int:
        return 0
