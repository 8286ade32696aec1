"""Sends to a Collector from a thread of its own, so that nothing ever waits for the network.

The SDK's batch processor and periodic reader would do, but they ignore timeouts and count no failures.
"""

from __future__ import annotations

import contextlib
import importlib
import logging
import random
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Literal

from meshtrace import faults, gil
from meshtrace.settings import OtlpTarget

Signal = Literal["traces", "metrics"]

_THREAD = "meshtrace-otlp"
_PACKAGE = "opentelemetry.exporter.otlp"
_EXPORTERS = {
    "traces": ("trace_exporter", "OTLPSpanExporter"),
    "metrics": ("metric_exporter", "OTLPMetricExporter"),
}


class Shipper:
    """Calls `work` at each interval, and on demand. `work` sends through `export`, and says if all went."""

    def __init__(self, signal: Signal, target: OtlpTarget, work: Callable[[], bool]) -> None:
        # Imported now: the first export may come while the interpreter is shutting down.
        self._exporter_class = _exporter_class(signal, target)
        if target.protocol != "grpc":  # It imports its HTTP library only when one is made.
            with contextlib.suppress(Exception):
                self._exporter_class().shutdown()
        _tame_exporters()
        self._exporter: Any = None  # Made late, so that a parent which only forks opens no connection.
        self._signal = signal
        self._interval_s = target.interval_s
        self._work = work
        self._changed = threading.Condition()
        self._awaited = threading.Event()
        self._asked = self._served = 0
        self._delivered = True
        self._stopped = False
        threading.Thread(target=self._run, name=f"{_THREAD}-{signal}", daemon=True).start()

    def export(self, payload: Any) -> bool:
        try:
            self._exporter = self._exporter or self._exporter_class()
            sent = bool(self._exporter.export(payload).name == "SUCCESS")
        except Exception:  # Some releases let a connection error through.
            sent = False
        if not sent and not self._stopped:
            faults.warn_once(
                f"otlp {self._signal}",
                f"the OTLP endpoint did not accept the {self._signal}. Run `meshtrace doctor` to check it. "
                "Losses are counted in meshtrace_dropped_total.",
            )
        return sent

    def hurry(self) -> int:
        with self._changed:
            self._asked += 1
            self._changed.notify_all()
            return self._asked

    def flush(self, timeout_s: float) -> bool:
        with self._changed:
            self._awaited.set()
            turn = self.hurry()
            return self._changed.wait_for(lambda: self._served >= turn, timeout_s) and self._delivered

    def stop(self) -> None:
        self._stopped = True
        self.hurry()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._asked > self._served or self._stopped, self._interval_s)
                turn, due_ns = self._asked, 0 if self._awaited.is_set() else time.monotonic_ns()
                self._awaited.clear()
            if self._stopped:
                break
            with gil.patiently(due_ns, self._awaited):
                delivered = bool(faults.guarded(self._work)())
            with self._changed:
                self._served, self._delivered = turn, delivered
                self._changed.notify_all()
        if self._exporter:
            faults.guarded(self._exporter.shutdown)()


def answers(signal: Signal, target: OtlpTarget) -> bool:
    """Whether the endpoint takes an empty export, with the configured headers and certificates."""
    from opentelemetry.sdk.metrics.export import MetricsData

    try:
        exporter = _exporter_class(signal, target)(timeout=2)
        return bool(exporter.export([] if signal == "traces" else MetricsData([])).name == "SUCCESS")
    except Exception:
        return False


def _exporter_class(signal: Signal, target: OtlpTarget) -> Any:
    module, class_name = _EXPORTERS[signal]
    transport = "grpc" if target.protocol == "grpc" else "http"
    return getattr(importlib.import_module(f"{_PACKAGE}.proto.{transport}.{module}"), class_name)


def _not_ours(record: logging.LogRecord) -> bool:
    return not (record.threadName or "").startswith(_THREAD)


def _tame_exporters() -> None:
    """They log every retry with the endpoint's URL, and draw their jitter from the app's `random`."""
    for name, module in tuple(sys.modules.items()):
        if name.startswith(_PACKAGE):
            logging.getLogger(name).addFilter(_not_ours)
            if getattr(module, "random", None) is random:
                vars(module)["random"] = random.Random()
