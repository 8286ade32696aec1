"""meshtrace's life in a process: from `init()`, through forks, to the exit."""

from __future__ import annotations

import atexit
import os
import signal
import sys
from functools import partial
from time import monotonic
from urllib.parse import unquote

from meshtrace import faults, probe, stderr, units
from meshtrace.probe import app_providers, app_registry, context, launch
from meshtrace.probe.channel import Channel
from meshtrace.probe.integrations.installer import Integrations
from meshtrace.probe.integrations.patches import Patches
from meshtrace.probe.reporter import Reporter
from meshtrace.records.events import Ask, Flush, Reach
from meshtrace.records.replies import Flushed
from meshtrace.settings import Settings

EXIT_TIMEOUT_S = 1.5
START_TIMEOUT_S = 10.0  # An analyser starts in a fraction of a second, but not on a machine that is swamped.
_ANSWER_S = 0.3  # Of a flush's timeout, for the answer's way back on a busy machine.
_SCRAPE_TIMEOUT_S = 2.0


class Installation:
    current: Installation | None = None
    _has_fork_hook = False

    def __init__(self, settings: Settings, *, unasked: bool = False) -> None:
        self.settings = settings
        self.unasked = unasked  # Started from outside the app's code, which may yet call `init()` itself.
        self._service: str | None = None
        self._analyser_name: str | None = None
        self._begin()
        self._integrations = Integrations(settings.instrument)
        self._patches = Patches()
        if os.getpid() == 1:
            from meshtrace.probe.first_process import hide_the_analyser

            hide_the_analyser(self._patches)
        probe.running = Installation.current = self
        atexit.register(self._at_exit)
        if not Installation._has_fork_hook and hasattr(os, "register_at_fork"):  # It cannot be removed.
            Installation._has_fork_hook = True
            os.register_at_fork(after_in_child=_after_fork)

    @faults.guarded
    def connect(self, *, with_thread: bool = True) -> None:
        """So that the first request is sampled, and the metrics are served before it."""
        self.reporter.start(with_thread=with_thread)
        self._wait_for_the_start()

    def flush(self, timeout_s: float, reach: Reach = "outputs", *, providers_too: bool = True) -> Flushed:
        reporter, deadline = self.reporter, monotonic() + timeout_s
        if reporter.channel is None:
            return Flushed(not reporter.unsent_requests)
        if reach == "exit" and hasattr(signal, "SIGCONT"):  # Stopped, it would outlive the app.
            reporter.channel.signal(signal.SIGCONT)
        asked = partial(Flush, timeout_s=max(timeout_s - _ANSWER_S, timeout_s / 2), reach=reach)
        answer: Flushed = reporter.ask(asked, timeout_s) or Flushed(False, answered=False)
        done = reporter.providers.ask_to_flush(deadline - monotonic(), their_exporters_too=providers_too)
        reporter.wait_until(lambda: bool(done) and reporter.has_printed_all, deadline - monotonic())
        return answer._replace(delivered=answer.delivered and done == [True] and reporter.has_printed_all)

    def shutdown(self, timeout_s: float, *, providers_too: bool = True) -> Flushed:
        if Installation.current is not self:
            return Flushed(True)
        probe.active = probe.running = Installation.current = None
        atexit.unregister(self._at_exit)
        self._integrations.remove()
        app_registry.hide()
        self._patches.undo()
        self.reporter.recorder.cancel_open_requests()
        try:
            return self.flush(timeout_s, "exit", providers_too=providers_too)
        finally:
            self.reporter.close()

    @faults.guarded
    def end_with_the_process(self, *, providers_too: bool = True) -> None:
        if Installation.current is self:
            self._wait_for_the_start()
            self._say_what_is_lost(self.shutdown(EXIT_TIMEOUT_S, providers_too=providers_too))

    @faults.guarded
    def flush_before_death(self) -> None:
        """For a process that may be about to end without its exit handlers."""
        self._wait_for_the_start()
        self._say_what_is_lost(self.flush(EXIT_TIMEOUT_S, "death"))

    def begin_again_in_child(self) -> None:
        self.reporter.close()
        faults.reset()
        context.forget()
        self._begin()

    def _begin(self) -> None:
        reporter = self.reporter = Reporter(self.settings, self._open_channel)
        reporter.on_new_provider, reporter.on_unseen_fork = self._exit_first, self.begin_again_in_child
        self._said_what_was_lost = False
        probe.active = reporter.recorder
        if self.settings.prometheus_port is None:
            app_registry.show(lambda: reporter.ask(lambda at: Ask(at, "families"), _SCRAPE_TIMEOUT_S))

    def _open_channel(self) -> Channel:
        """Forked children keep the name, whatever they do to their stderr or their arguments."""
        self._service = self._service or self.settings.service_name or _service_name()
        if self.settings.analysis == "process" and hasattr(os, "posix_spawn"):
            self._analyser_name = self._analyser_name or launch.name_for(self.settings, self._service)
        return Channel(self.settings, self._service, self._analyser_name)

    def _wait_for_the_start(self) -> None:
        if channel := self.reporter.channel:
            self.reporter.wait_until(lambda: channel.welcome is not None, START_TIMEOUT_S)

    def _exit_first(self) -> None:
        """Exit handlers run last to first, and ours must feed the app's providers before they close."""
        if Installation.current is self:
            atexit.register(self._at_exit)

    def _say_what_is_lost(self, flushed: Flushed) -> None:
        reporter, lost, dropped = self.reporter, list(flushed.lost), faults.dropped()
        if waiting := reporter.unsent_requests + (
            reporter.channel.uncounted_requests if reporter.channel else 0
        ):
            lost.insert(0, f"{units.plural(waiting, 'request')} had not been analysed")
        if waiting := reporter.providers.waiting_spans:
            lost.append(f"{units.plural(waiting, 'span')} had not reached the app's tracer provider")
        if count := dropped.get("analyser_lost"):
            lost.append(f"{units.plural(count, 'request')} had been lost with the analyser")
        if (lost or not flushed.answered) and not self._said_what_was_lost:
            self._said_what_was_lost, verb = True, "was" if lost else "may have been"
            what = "; ".join(lost) or "the analyser had not confirmed that all was delivered"
            stderr.write(f"meshtrace: data {verb} lost when process {os.getpid()} ended: {what}.\n")

    def _at_exit(self) -> None:
        self.end_with_the_process(providers_too=False)  # Their own exit handlers flush them.


@faults.guarded
def _after_fork() -> None:
    if Installation.current:
        Installation.current.begin_again_in_child()


def _service_name() -> str:
    """That of the app's own resource, or else of its script."""
    resource = getattr(getattr(app_providers.tracer_provider(), "resource", None), "attributes", {})
    listed = dict(
        pair.partition("=")[::2] for pair in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "").split(",")
    )
    named = (
        resource.get("service.name", ""),
        *(unquote(v) for k, v in listed.items() if k.strip() == "service.name"),
    )
    script = os.path.basename("".join(sys.argv[:1])).removesuffix(".py")
    default = script if script.isprintable() and script[:1].isalnum() else "unknown_service"
    return next(
        (str(one).strip() for one in named if one and not str(one).startswith("unknown_service")), default
    )
