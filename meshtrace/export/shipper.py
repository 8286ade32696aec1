"""An output's own thread, so that a slow disk, pipe or network holds up neither the worker nor the exit."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable

from meshtrace import faults, gil

_OUTBOX_BYTES = 8 * 2**20


class Shipper:
    """Calls `work` at each interval, and on demand. `work` says whether all went."""

    def __init__(self, name: str, work: Callable[[], bool], interval_s: float | None = None) -> None:
        self.stopped = threading.Event()
        self._interval_s = interval_s
        self._work = work
        self._changed = threading.Condition()
        self._awaited = threading.Event()
        self._asked = self._served = 0
        self._delivered = True
        threading.Thread(target=self._run, name=f"meshtrace-{name}", daemon=True).start()

    def hurry(self) -> int:
        with self._changed:
            self._asked += 1
            self._changed.notify_all()
            return self._asked

    def ask_to_flush(self) -> Callable[[float], bool]:
        """Gives the wait for it, so that several outputs can work at once."""
        self._awaited.set()
        turn = self.hurry()

        def wait(timeout_s: float) -> bool:
            with self._changed:
                return self._changed.wait_for(lambda: self._served >= turn, timeout_s) and self._delivered

        return wait

    def stop(self) -> None:
        self.stopped.set()
        self.hurry()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._asked > self._served, self._interval_s)
                turn, due_ns = self._asked, time.monotonic_ns()
            if self.stopped.is_set():
                break
            with gil.patiently(due_ns, self._awaited):
                delivered = bool(faults.guarded(self._work)())
            with self._changed:
                self._served, self._delivered = turn, delivered
                if self._asked == turn:
                    self._awaited.clear()
                self._changed.notify_all()


class Outbox:
    """Records that wait, within a bound, for a `write` that may block. That gives the number that it lost."""

    def __init__(self, name: str, write: Callable[[list[bytes]], int]) -> None:
        self._name = name
        self._write = write
        self._records: deque[bytes] = deque()
        self._added_bytes = self._gone_bytes = 0  # One thread writes each.
        self.shipper = Shipper(name, self._ship)

    def __len__(self) -> int:
        return len(self._records)

    def add(self, records: list[bytes]) -> None:
        if self._added_bytes - self._gone_bytes > _OUTBOX_BYTES:
            faults.drop(self._name, len(records))
        else:
            self._added_bytes += sum(map(len, records))
            self._records += records
        self.shipper.hurry()

    def _ship(self) -> bool:
        records = list(self._records.copy())
        try:
            lost = self._write(records) if records else 0
        finally:
            self._gone_bytes += sum(len(self._records.popleft()) for _ in records)
        if lost:
            faults.drop(self._name, lost)
        return not lost
