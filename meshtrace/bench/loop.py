"""One event loop for all the cells, since an async agent's clients belong to a loop."""

from __future__ import annotations

import asyncio
import signal
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class Loop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Ctrl-C is raised here. Inside a task, it would be raised again by whatever awaits that task."""
        task, woken = self._loop.create_task(work), self._loop.create_future()
        task.add_done_callback(lambda _: woken.cancel())
        interrupted = False

        def interrupt(*_: object) -> None:
            nonlocal interrupted
            interrupted = True
            signal.signal(signal.SIGINT, signal.default_int_handler)  # A second one breaks a blocked agent.
            self._loop.call_soon_threadsafe(woken.cancel)

        is_main = threading.current_thread() is threading.main_thread()
        if ours := is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, interrupt)
        try:
            self._loop.run_until_complete(asyncio.wait([woken]))
        finally:
            if ours:
                signal.signal(signal.SIGINT, signal.default_int_handler)
        if interrupted:
            raise KeyboardInterrupt
        return task.result()

    def close(self) -> None:
        while pending := asyncio.all_tasks(self._loop):  # Before 3.12, `wait_for` can swallow a cancellation.
            for task in pending:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(pending, timeout=0.1))
        self._loop.close()
