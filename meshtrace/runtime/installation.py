"""meshtrace's life in a process: from `init()`, through forks, to the exit."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING

from meshtrace import faults, stderr, tracing
from meshtrace.integrations.installer import Integrations
from meshtrace.settings import Settings
from meshtrace.tracing import context
from meshtrace.tracing.recorder import Recorder

if TYPE_CHECKING:
    from meshtrace.export.http_server import WsgiApp
    from meshtrace.export.sink import Subscriber
    from meshtrace.runtime.services import Services

EXIT_TIMEOUT_S = 1.5
Importing = Callable[[], AbstractContextManager[object]]


class Installation:
    current: Installation | None = None
    _hooked = False

    def __init__(
        self,
        settings: Settings,
        *,
        unasked: bool = False,
        at_once: bool = True,
        importing: Importing = nullcontext,
    ) -> None:
        """Unless `at_once`, threads and outputs wait for a request, or for a server to load its app."""
        self.settings = settings
        self.unasked = unasked  # Started from outside the app's code, which may yet call `init()` itself.
        self._importing = importing
        self._recorder = self._new_recorder()
        self._services: Services | None = None
        self.subscribers: list[Subscriber] = []  # Beside the configured outputs.
        if at_once:
            self._start()
        else:
            self._recorder.on_first_request = faults.guarded(self._start)
        self._integrations = Integrations(settings.instrument, importing)
        self._exit_budget_s = EXIT_TIMEOUT_S
        self._said_what_was_lost = False
        tracing.active, Installation.current = self._recorder, self
        atexit.register(self._at_exit)
        if not Installation._hooked:  # Neither hook can be removed, so each is added once.
            Installation._hooked = True
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_child=_after_fork)
            with suppress(AttributeError, RuntimeError):
                threading._register_atexit(_before_exit_handlers)  # type: ignore[attr-defined]

    def pages(self) -> WsgiApp:
        assert self._services
        return self._services.metrics.pages()

    def start_now(self) -> None:
        self._recorder.start_services()

    def flush(self, timeout_s: float) -> bool:
        return self._services is None or self._services.flush(timeout_s)

    def shutdown(self, timeout_s: float, *, at_exit: bool = False) -> bool:
        if Installation.current is not self:
            return True
        tracing.active = Installation.current = None
        atexit.unregister(self._at_exit)
        self._integrations.remove()
        self._recorder.end_open_requests("cancelled")
        try:
            flushed = self.flush(timeout_s)
            if at_exit:
                self._say_what_is_lost()
            return flushed
        finally:
            self._recorder.close()
            if self._services:
                self._services.close()

    def drain(self) -> None:
        """Hands the last requests to the app's providers, before their own exit handlers close them."""
        if self._services:
            began = time.monotonic()
            self._services.drain(self._exit_budget_s)
            self._exit_budget_s -= time.monotonic() - began

    def begin_again_in_child(self) -> None:
        """The parent's threads are gone. Most children only exec, so new ones wait for a first request."""
        services, self._services = self._services, None
        self._recorder.close()
        faults.reset()
        context.forget()
        if services:
            services.abandon()
        self._exit_budget_s, self._said_what_was_lost = EXIT_TIMEOUT_S, False
        self._recorder = tracing.active = self._new_recorder()
        self._recorder.on_first_request = faults.guarded(lambda: self._start(forked=True))

    def _new_recorder(self) -> Recorder:
        recorder = Recorder()
        recorder.flush_before_death = self._flush_before_death
        return recorder

    def _start(self, *, forked: bool = False) -> None:
        with self._importing():
            from meshtrace.runtime.services import Services

            self._services = Services(self.settings, self._recorder, self.subscribers, forked=forked)

    @faults.guarded
    def _flush_before_death(self) -> None:
        if self._services:
            if not self.flush(max(self._exit_budget_s, 0)):
                self._exit_budget_s = 0  # Should the exit handler run after all, it need not wait again.
            self._say_what_is_lost()

    def _say_what_is_lost(self) -> None:
        if self._services and not self._said_what_was_lost and (lost := self._services.undelivered()):
            self._said_what_was_lost = True
            stderr.write(
                f"meshtrace: data was lost when process {os.getpid()} ended: {'; '.join(lost)}.\n", 0
            )

    @faults.guarded
    def _at_exit(self) -> None:
        self.shutdown(max(self._exit_budget_s, 0), at_exit=True)


@faults.guarded
def _after_fork() -> None:
    if Installation.current:
        Installation.current.begin_again_in_child()


@faults.guarded
def _before_exit_handlers() -> None:
    if Installation.current:
        Installation.current.drain()
