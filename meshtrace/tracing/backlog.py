"""What waits for the worker, within one budget of memory.

Nothing here blocks the app, and the lock is re-entrant: the garbage collector can end a span at any moment.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from time import monotonic_ns

from meshtrace import faults, limits
from meshtrace.records.activity import Tally
from meshtrace.tracing.calls import WireCall
from meshtrace.tracing.spans import LiveRequest
from meshtrace.units import NS_PER_S

SPAN_BYTES = 1000  # Roughly what a span costs, with its call's figures.
_LONGEST_DEFERRAL_S = 120  # Well within the history of readings.
_MOST_TALLIES = 100_000


class Backlog:
    def __init__(self) -> None:
        self.deferring = False  # Finished requests then wait for the worker for as long as they safely can.
        self.wanted = threading.Event()  # Wakes the worker.
        self.awaited = threading.Event()  # Set while somebody waits for it.
        self.tally: Callable[[LiveRequest], Tally | None] = lambda _: None
        self.open_bytes = 0  # Of the open requests, at the worker's last look.
        self.enqueued = self.completed = 0
        self._awaited_count = 0
        self._progress = threading.Condition(threading.Lock())  # eventlet cannot patch a condition's RLock.
        self._lock = threading.RLock()
        self._requests: deque[LiveRequest] = deque()
        self._calls: deque[WireCall] = deque()
        self._tallies: list[Tally] = []
        self._queued_bytes = self._call_bytes = 0

    def __len__(self) -> int:
        return len(self._requests)

    @property
    def held_bytes(self) -> int:
        return self.open_bytes + self._queued_bytes + self._call_bytes

    # In the app's threads

    def add_call(self, call: WireCall) -> None:
        """One that has just ended. While it ran, the app held its prompt anyway."""
        with self._lock:
            if self._call_bytes + call.unread_bytes > limits.PROMPT_BYTES and not self.deferring:
                call.forget_the_prompt()
            if self.held_bytes + call.unread_bytes > limits.MEMORY_BYTES:
                call.request.over_budget = True
                call.forget_the_reply()
            else:
                call.counted_bytes = call.unread_bytes
                self._call_bytes += call.counted_bytes
                self._calls.append(call)

    def give_back(self, call: WireCall) -> None:
        with self._lock:
            self._call_bytes -= call.counted_bytes
            call.counted_bytes = 0

    def add(self, request: LiveRequest) -> None:
        request.held_bytes, request.queued_ns = SPAN_BYTES * (len(request.spans) + 1), monotonic_ns()
        with self._lock:
            if not self._requests or self.held_bytes + request.held_bytes <= limits.MEMORY_BYTES:
                self._queued_bytes += request.held_bytes
                self.enqueued += 1
                self._requests.append(request)
                return
            if found := self.tally(request):
                faults.drop("queue_full")
                if len(self._tallies) < _MOST_TALLIES:
                    self._tallies.append(found)
        self.release(request)

    def release(self, request: LiveRequest) -> None:
        for span in () if request.aside else request.spans:
            if isinstance(span, WireCall) and not span.taken:
                self.give_back(span)
                span.forget_the_reply()
        request.release()

    def wait_until_assessed(self, timeout_s: float) -> bool:
        """Waits for every request that has finished so far."""
        target = self._awaited_count = self.enqueued
        if self.completed < target:
            self.awaited.set()
        self.wanted.set()
        with self._progress:
            return self._progress.wait_for(lambda: self.completed >= target, timeout_s)

    # In the worker

    @property
    def is_awaited(self) -> bool:
        return self.completed < self._awaited_count

    @property
    def has_work(self) -> bool:
        return bool(self._requests or self._calls)

    @property
    def is_deferred(self) -> bool:
        is_safe = self.held_bytes < limits.MEMORY_BYTES / 2 and self.longest_wait_s < _LONGEST_DEFERRAL_S
        return self.deferring and is_safe

    @property
    def longest_wait_s(self) -> float:
        return (monotonic_ns() - self._requests[0].queued_ns) / NS_PER_S if self._requests else 0

    def take(self, most: int) -> list[LiveRequest]:
        with self._lock:
            taken = [self._requests.popleft() for _ in range(min(most, len(self._requests)))]
            self._queued_bytes -= sum(request.held_bytes for request in taken)
        return taken

    def take_calls_of_open_requests(self, most: int) -> list[WireCall]:
        taken: list[WireCall] = []
        while self._calls and len(taken) < most:
            call = self._calls.popleft()
            if not (call.taken or call.request.end_ns):
                taken.append(call)
        return taken

    def take_tallies(self) -> list[Tally]:
        with self._lock:
            taken, self._tallies = self._tallies, []
        return taken

    def complete(self, requests: list[LiveRequest]) -> None:
        for request in requests:
            self.release(request)
        while self._calls and self._calls[0].taken:
            self._calls.popleft()
        with self._progress:
            self.completed += len(requests)
            if not self.is_awaited:
                self.awaited.clear()
            self._progress.notify_all()
