"""multiprocessing.Pool. Its `with` block ends the workers by SIGTERM, which skips every exit handler.

We catch that signal only while a worker is between tasks, so a worker that is stuck still dies at once.
"""

from __future__ import annotations

import functools
import os
import pickle
import signal
import threading
from typing import Any

from meshtrace import faults, tracing
from meshtrace.integrations.patches import Patches

_WAKE_S = 0.2


def install(pool: Any, patches: Patches) -> None:
    original = pool.worker

    @functools.wraps(original)  # A plain function: under "spawn" it is pickled, by its name.
    def worker(tasks: Any, results: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is threading.main_thread():  # A ThreadPool uses this function too.
            faults.guarded(_Idle)(tasks, results)
        return original(tasks, results, *args, **kwargs)

    patches.replace(pool, "worker", worker)


class _Idle:
    def __init__(self, tasks: Any, results: Any) -> None:
        self._get, self._put = tasks.get, results.put
        self._lock, self._pipe = tasks._rlock, tasks._reader
        self._armed = self._leaving = self._terminated = False
        tasks.get, results.put = self.get, self.put

    def put(self, result: Any) -> None:
        has_work = tracing.active is not None and tracing.active.enqueued
        if has_work and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            self._armed = True
            signal.signal(signal.SIGTERM, self._on_terminate)
        self._put(result)

    def get(self) -> Any:
        task = self._get_wakefully() if self._armed else self._get()
        if self._armed and task is None:  # The pool's word to stop. The signal may follow at any moment.
            self._leave()
        self._disarm()
        return task

    def _get_wakefully(self) -> Any:
        """A handler runs only once the main thread wakes. A signal that another thread took won't wake it."""
        while not self._lock.acquire(timeout=_WAKE_S):
            pass
        try:
            while not self._pipe.poll(_WAKE_S):
                pass
            data = self._pipe.recv_bytes()
        finally:
            self._lock.release()
        return pickle.loads(data)

    def _on_terminate(self, *_: object) -> None:
        self._terminated = True
        if not self._leaving:
            self._leave()
            self._disarm()

    def _leave(self) -> None:
        self._leaving = True
        if tracing.active:
            tracing.active.flush_before_death()

    def _disarm(self) -> None:
        if self._armed:
            self._armed = False
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self._terminated:
            os.kill(os.getpid(), signal.SIGTERM)
