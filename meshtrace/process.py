"""meshtrace's life in a process: from `init()`, through forks, to the exit."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from meshtrace import faults
from meshtrace.integrations.installer import Integrations
from meshtrace.settings import Settings
from meshtrace.tracing import context, switch
from meshtrace.tracing.recorder import Recorder

if TYPE_CHECKING:
    from meshtrace.wiring import Runtime

EXIT_TIMEOUT_S = 1.5


class Installation:
    current: Installation | None = None
    _hooked = False

    def __init__(self, settings: Settings, *, unasked: bool = False, at_once: bool = True) -> None:
        self.settings = settings
        self.unasked = unasked  # Started from outside the app's code, which may yet call `init()` itself.
        self._recorder = Recorder()
        self._runtime: Runtime | None = None
        if at_once:
            self._start()
        else:
            self._recorder.on_first_request = faults.guarded(self._start)
        self._integrations = Integrations(settings.instrument)
        self._exit_budget_s = EXIT_TIMEOUT_S
        switch.recorder, Installation.current = self._recorder, self
        atexit.register(self._at_exit)
        if not Installation._hooked:  # Neither hook can be removed, so each is added once.
            Installation._hooked = True
            switch.last_flush = _last_flush
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_child=_after_fork)
            with suppress(AttributeError, RuntimeError):
                threading._register_atexit(_before_exit_handlers)  # type: ignore[attr-defined]

    def flush(self, timeout_s: float) -> bool:
        return self._runtime is None or self._runtime.flush(timeout_s)

    def shutdown(self, timeout_s: float) -> bool:
        if Installation.current is not self:
            return True
        switch.recorder = Installation.current = None
        atexit.unregister(self._at_exit)
        self._integrations.remove()
        self._recorder.end_open_requests("cancelled")
        try:
            return self.flush(timeout_s)
        finally:
            self._recorder.close()
            if self._runtime:
                self._runtime.close()

    def flush_before_death(self) -> None:
        if not self.flush(self._exit_budget_s):
            self._exit_budget_s = 0  # Should the exit handler run after all, it need not wait again.

    def drain(self) -> None:
        """Hands the last requests to the app's providers, before their own exit handlers close them."""
        if self._runtime:
            self._exit_budget_s -= self._recorder.seconds_to_drain(self._exit_budget_s)

    def begin_again_in_child(self) -> None:
        """The parent's threads are gone. Most children only exec, so new ones wait for a first request."""
        runtime, self._runtime = self._runtime, None
        self._recorder.close()
        faults.reset()
        context.forget()
        if runtime:
            runtime.abandon()
        self._recorder = switch.recorder = Recorder()
        self._recorder.on_first_request = faults.guarded(lambda: self._start(forked=True))

    def _start(self, *, forked: bool = False) -> None:
        from meshtrace.wiring import Runtime

        self._runtime = Runtime(self.settings, self._recorder, forked=forked)
        multiprocessing = sys.modules.get("multiprocessing")
        if multiprocessing and multiprocessing.parent_process() is not None:
            from multiprocessing.util import Finalize

            Finalize(None, self._at_exit, exitpriority=0)  # A forked worker skips `atexit`.

    @faults.guarded
    def _at_exit(self) -> None:
        self.shutdown(max(self._exit_budget_s, 0))


@faults.guarded
def _after_fork() -> None:
    if Installation.current:
        Installation.current.begin_again_in_child()


@faults.guarded
def _last_flush() -> None:
    if Installation.current:
        Installation.current.flush_before_death()


@faults.guarded
def _before_exit_handlers() -> None:
    if Installation.current:
        Installation.current.drain()
