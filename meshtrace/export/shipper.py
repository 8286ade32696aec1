"""An output's own thread, so that a slow disk, pipe or network holds up neither the analysis nor the exit."""

from __future__ import annotations

import threading
from collections.abc import Callable

from meshtrace import faults
from meshtrace.export.sink import FlushWait


class Shipper:
    """Calls `work` at each interval, and on demand. `work` says whether all went."""

    def __init__(self, name: str, work: Callable[[], bool], interval_s: float | None = None) -> None:
        self.stopped = threading.Event()
        self._interval_s = interval_s
        self._work = work
        self._changed = threading.Condition()
        self._asked = self._served = 0
        self._delivered = True
        threading.Thread(target=self._run, name=f"meshtrace-{name}", daemon=True).start()

    def hurry(self) -> int:
        with self._changed:
            self._asked += 1
            self._changed.notify_all()
            return self._asked

    def ask_to_flush(self) -> FlushWait:
        """Gives the wait for it, so that several outputs can work at once."""
        turn = self.hurry()

        def wait(timeout_s: float) -> bool | None:
            with self._changed:
                is_served = self._changed.wait_for(lambda: self._served >= turn, timeout_s)
                return self._delivered if is_served else None

        return wait

    def stop(self) -> None:
        self.stopped.set()
        self.hurry()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._asked > self._served, self._interval_s)
                turn = self._asked
            if self.stopped.is_set():
                break
            delivered = bool(faults.guarded(self._work)())
            with self._changed:
                self._served, self._delivered = turn, delivered
                self._changed.notify_all()
