"""Joins the parts for one process."""

from __future__ import annotations

import contextlib
import importlib
import sys
import time
from collections.abc import Sequence

from meshtrace import faults, units
from meshtrace.discovery.service import Discovery
from meshtrace.export.console import Console
from meshtrace.export.journal import Journal
from meshtrace.export.metrics import Metrics
from meshtrace.export.providers import Providers, app_meter_provider, app_tracer_provider
from meshtrace.export.sink import Sink, Subscriber
from meshtrace.export.traces import Traces
from meshtrace.hardware import calibration, gpu
from meshtrace.integrations import child_processes
from meshtrace.integrations.child_processes import ParentListener
from meshtrace.runtime import greenlets
from meshtrace.runtime.baseline_store import BaselineStore
from meshtrace.runtime.watcher import Watcher
from meshtrace.runtime.worker import Worker
from meshtrace.settings import Settings
from meshtrace.tracing.recorder import Recorder

_LOSSES = {"span": ["otlp_span"], "journal line": ["journal"], "verdict": ["verdict", "queue_full"]}


class Services:
    """The threads and outputs behind a recorder."""

    def __init__(
        self,
        settings: Settings,
        recorder: Recorder,
        subscribers: Sequence[Subscriber],
        *,
        forked: bool = False,
    ) -> None:
        self._recorder = recorder
        self._discovery = discovery = Discovery(settings, recorder.traffic)
        providers = Providers(settings, forked=forked)
        traces = self._traces = Traces(settings, providers)
        metrics = self.metrics = Metrics(
            settings, providers, lambda: discovery.sampler.state(discovery.ceilings.current())
        )
        self._sinks: list[Sink] = [traces, metrics]
        if _wants_console(settings):
            self._sinks.insert(0, Console(lambda: _wants_console(settings)))
        if settings.journal:
            self._sinks.insert(
                0, Journal(settings.journal, providers.service, settings.bundle, settings.objectives)
            )
        recorder.identifiers.sampler, recorder.identifiers.are_exported = traces.sample, traces.has_a_route
        cache = calibration.path()
        self._baselines = BaselineStore(
            cache.with_name(cache.name.replace("calibration", "baselines")), providers.service
        )
        self._watcher = Watcher(recorder)
        self._worker = Worker(
            recorder,
            self._watcher,
            discovery,
            self._baselines,
            metrics,
            self._sinks,
            subscribers,
            lambda: traces.through_the_app.cpu_s,
        )
        _import_for_the_threads(settings)
        discovery.start()
        self._worker.thread.start()
        if not greenlets.are_in_use():  # A greenlet runs only while the code that it would watch does not.
            self._watcher.thread.start()
        self._parent_listener = _listen_to_the_parent(recorder)

    def flush(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        results = [self._recorder.wait_until_assessed(timeout_s)]
        self._worker.note_activity()
        # All at once: a Collector that is down for traces must not keep the others from their turn.
        waits = [faults.guarded(sink.ask_to_flush)() for sink in self._sinks]
        results += [
            bool(wait and faults.guarded(wait)(max(deadline - time.monotonic(), 0))) for wait in waits
        ]
        return all(results)

    def drain(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        self._recorder.wait_until_assessed(timeout_s)
        self._traces.through_the_app.shipper.ask_to_flush()(max(deadline - time.monotonic(), 0))

    def undelivered(self) -> list[str]:
        backlog, dropped = self._recorder.backlog, faults.dropped()
        waiting = backlog.enqueued - backlog.completed
        found = [f"{units.plural(waiting, 'request')} had not been analysed"] if waiting else []
        found += filter(None, (sink.undelivered() for sink in self._sinks))
        lost = {what: sum(dropped.get(one, 0) for one in reasons) for what, reasons in _LOSSES.items()}
        return found + [f"{units.plural(n, what)} had been dropped" for what, n in lost.items() if n]

    def close(self) -> None:
        if self._parent_listener:
            self._parent_listener.stop()
        self._watcher.stop()
        self._worker.stop()
        self._discovery.stop()
        faults.guarded(self._baselines.save)()
        for sink in self._sinks:
            faults.guarded(sink.close)()

    def abandon(self) -> None:
        if self._parent_listener:
            self._parent_listener.abandon()
        for sink in self._sinks:
            faults.guarded(sink.abandon)()


def _listen_to_the_parent(recorder: Recorder) -> ParentListener | None:
    if child_processes.is_a_child() and sys.platform == "linux":
        with contextlib.suppress(OSError):
            return ParentListener(lambda: recorder.flush_before_death())
    return None


def _import_for_the_threads(settings: Settings) -> None:
    """A fork during an import in one of our threads would leave the child, and its app, half a module."""
    modules = ["encodings.idna"]
    modules += list(gpu.LIBRARIES) if settings.sample_interval_s else []
    for module in modules:
        with contextlib.suppress(Exception):  # The part that needs it says what is wrong.
            importlib.import_module(module)


def _wants_console(settings: Settings) -> bool:
    if settings.console is not None:
        return settings.console
    outputs = (settings.journal, settings.prometheus_port, settings.traces, settings.metrics)
    return not (any(outputs) or app_tracer_provider() or app_meter_provider())
