"""Threads that the app never meets: they take no signal, and `threading.enumerate()` does not list them."""

from __future__ import annotations

import _thread
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from meshtrace.probe import context


def are_greenlets() -> bool:
    """Once gevent or eventlet has patched the process, a new thread is a greenlet."""
    return str(getattr(threading.get_ident, "__module__", "")).startswith(("gevent", "eventlet"))


@contextlib.contextmanager
def apart_from_the_app() -> Iterator[None]:
    """A thread that is started in here inherits neither a request nor the app's signals."""
    before, mask = context.get_current(), None
    try:
        context.attach(context.EMPTY)
        if hasattr(signal, "pthread_sigmask"):
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        yield
    finally:
        if mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        context.attach(before)


class Background:
    """Calls `step` again and again. Each time it says how long to sleep."""

    def __init__(self, step: Callable[[], float]) -> None:
        self.is_running = False
        self._step = step
        # A bare lock, since a finaliser or a signal's handler may wake it while another wake is under way.
        self._asleep = _thread.allocate_lock()
        self._asleep.acquire()

    def start(self) -> None:
        # At the interpreter's exit no thread can be started. Whoever waits then does the work.
        with apart_from_the_app():
            self.is_running = True
            try:
                _thread.start_new_thread(self._run, ())
            except RuntimeError:
                self.is_running = False

    def wake(self) -> None:
        if self._asleep.locked():
            with contextlib.suppress(RuntimeError):  # Another thread has just done so.
                self._asleep.release()

    def stop(self) -> None:
        self.is_running = False
        self.wake()

    def _run(self) -> None:
        listed: dict[int, object] = getattr(threading, "_active", {})
        while self.is_running:
            sleep_s = self._step()
            listed.pop(threading.get_ident(), None)  # `logging` lists any thread that it is called on.
            self._asleep.acquire(True, sleep_s)
