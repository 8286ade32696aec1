"""Joins the parts for one process."""

from __future__ import annotations

import contextlib
import importlib
import time
from collections.abc import Sequence

from meshtrace import faults
from meshtrace.discovery.service import Discovery
from meshtrace.export.console import Console
from meshtrace.export.journal import Journal
from meshtrace.export.metrics import Metrics
from meshtrace.export.providers import Providers, app_meter_provider, app_tracer_provider
from meshtrace.export.sink import Sink, Subscriber
from meshtrace.export.traces import Traces
from meshtrace.hardware import calibration, gpu
from meshtrace.runtime.baseline_store import BaselineStore
from meshtrace.runtime.watcher import Watcher
from meshtrace.runtime.worker import Worker
from meshtrace.settings import Settings
from meshtrace.tracing.recorder import Recorder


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
        traces = Traces(settings, providers)
        metrics = Metrics(settings, providers, lambda: discovery.sampler.state(discovery.ceilings.current()))
        self._sinks: list[Sink] = [Console(lambda: _wants_console(settings)), traces, metrics]
        if settings.journal:
            self._sinks.insert(0, Journal(settings.journal, providers.service, settings.bundle))
        recorder.identifiers.sampler = traces.sample
        cache = calibration.path()
        self._baselines = BaselineStore(
            cache.with_name(cache.name.replace("calibration", "baselines")), providers.service
        )
        self._worker = Worker(recorder, discovery, self._baselines, metrics, self._sinks, subscribers)
        _import_for_the_threads(settings)
        discovery.start()
        self._worker.thread.start()
        self._watcher = Watcher(recorder)
        self._watcher.thread.start()

    def flush(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        results = [self._recorder.wait_until_assessed(timeout_s)]
        for position, sink in enumerate(self._sinks):
            # A Collector that is down for traces must leave the metrics their turn.
            last = position == len(self._sinks) - 1
            left_s = max(deadline - time.monotonic(), 0)
            results.append(bool(faults.guarded(sink.flush)(left_s if last else left_s * 0.75)))
        return all(results)

    def close(self) -> None:
        self._watcher.stop()
        self._worker.stop()
        self._discovery.stop()
        faults.guarded(self._baselines.save)()
        for sink in self._sinks:
            faults.guarded(sink.close)()

    def abandon(self) -> None:
        for sink in self._sinks:
            faults.guarded(sink.abandon)()


def _import_for_the_threads(settings: Settings) -> None:
    """A fork during an import in one of our threads would leave the child, and its app, half a module."""
    protocols = {target.protocol for target in (settings.traces, settings.metrics) if target}
    modules = ["encodings.idna"]
    modules += list(gpu.LIBRARIES) if settings.sample_interval_s else []
    modules += ["grpc._channel" if protocol == "grpc" else "netrc" for protocol in protocols]
    for module in modules:
        with contextlib.suppress(Exception):  # The part that needs it says what is wrong.
            importlib.import_module(module)


def _wants_console(settings: Settings) -> bool:
    if settings.console is not None:
        return settings.console
    outputs = (settings.journal, settings.prometheus_port, settings.traces, settings.metrics)
    return not (any(outputs) or app_tracer_provider() or app_meter_provider())
