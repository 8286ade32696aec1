"""meshtrace's life in a process: from `init()`, through forks, to the exit."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from meshtrace import faults, tracing
from meshtrace.integrations.installer import Integrations
from meshtrace.settings import Settings
from meshtrace.tracing import context
from meshtrace.tracing.recorder import Recorder

if TYPE_CHECKING:
    from meshtrace.export.sink import Subscriber
    from meshtrace.runtime.services import Services

EXIT_TIMEOUT_S = 1.5


class Installation:
    current: Installation | None = None
    _hooked = False

    def __init__(self, settings: Settings, *, unasked: bool = False, at_once: bool = True) -> None:
        self.settings = settings
        self.unasked = unasked  # Started from outside the app's code, which may yet call `init()` itself.
        self._recorder = self._new_recorder()
        self._services: Services | None = None
        self.subscribers: list[Subscriber] = []  # Beside the configured outputs.
        if at_once:
            self._start()
        else:
            self._recorder.on_first_request = faults.guarded(self._start)
        self._integrations = Integrations(settings.instrument)
        self._exit_budget_s = EXIT_TIMEOUT_S
        tracing.active, Installation.current = self._recorder, self
        atexit.register(self._at_exit)
        if not Installation._hooked:  # Neither hook can be removed, so each is added once.
            Installation._hooked = True
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_child=_after_fork)
            with suppress(AttributeError, RuntimeError):
                threading._register_atexit(_before_exit_handlers)  # type: ignore[attr-defined]

    def flush(self, timeout_s: float) -> bool:
        return self._services is None or self._services.flush(timeout_s)

    def shutdown(self, timeout_s: float) -> bool:
        if Installation.current is not self:
            return True
        tracing.active = Installation.current = None
        atexit.unregister(self._at_exit)
        self._integrations.remove()
        self._recorder.end_open_requests("cancelled")
        try:
            return self.flush(timeout_s)
        finally:
            self._recorder.close()
            if self._services:
                self._services.close()

    def _flush_before_death(self) -> None:
        if not self.flush(self._exit_budget_s):
            self._exit_budget_s = 0  # Should the exit handler run after all, it need not wait again.

    def drain(self) -> None:
        """Hands the last requests to the app's providers, before their own exit handlers close them."""
        if self._services:
            self._exit_budget_s -= self._recorder.seconds_to_drain(self._exit_budget_s)

    def begin_again_in_child(self) -> None:
        """The parent's threads are gone. Most children only exec, so new ones wait for a first request."""
        services, self._services = self._services, None
        self._recorder.close()
        faults.reset()
        context.forget()
        if services:
            services.abandon()
        self._recorder = tracing.active = self._new_recorder()
        self._recorder.on_first_request = faults.guarded(lambda: self._start(forked=True))

    def _new_recorder(self) -> Recorder:
        recorder = Recorder()
        recorder.flush_before_death = faults.guarded(self._flush_before_death)
        return recorder

    def _start(self, *, forked: bool = False) -> None:
        from meshtrace.runtime.services import Services

        self._services = Services(self.settings, self._recorder, self.subscribers, forked=forked)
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
def _before_exit_handlers() -> None:
    if Installation.current:
        Installation.current.drain()
