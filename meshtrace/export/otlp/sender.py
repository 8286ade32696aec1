"""Exports through an official exporter, and adds what the OTLP specification asks of a client."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from opentelemetry import context
from opentelemetry.sdk.metrics.export import MetricsData
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from meshtrace import faults
from meshtrace.export import names
from meshtrace.export.otlp import variables
from meshtrace.export.otlp.receipt import Receipt, StopRetrying
from meshtrace.settings import OtlpTarget
from meshtrace.version import __version__

SCOPE = InstrumentationScope(names.SCOPE, __version__, names.SCHEMA_URL)
_THROTTLED_ATTEMPTS = 6  # As many as an exporter makes after other failures.
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 3600
_CHECK_TIMEOUT_S = 2
_OURS = context.create_key("meshtrace export")
_COMMON_LOGGERS = ("opentelemetry.exporter.otlp.proto.common._internal", "opentelemetry.util.re")


class Sender:
    """For one thread. It blocks while the exporter retries, and while the endpoint asks for a pause."""

    def __init__(self, target: OtlpTarget, timeout_s: float | None = None) -> None:
        if target.protocol == "grpc":
            from meshtrace.export.otlp import over_grpc as transport
        else:
            from meshtrace.export.otlp import over_http as transport  # type: ignore[no-redef]

        for name in (*transport.LOGGERS, *_COMMON_LOGGERS):
            logging.getLogger(name).addFilter(_is_not_our_export)
        self.receipt = Receipt(threading.Event())
        self._signal = target.signal
        self._timeout_s = timeout_s or variables.timeout_s(target.signal)
        compression = variables.compression(target.signal)
        self._connect = partial(transport.exporter, target, self._timeout_s, compression, self.receipt)
        self._exporter: Any = None  # Made late, so that a parent which only forks opens no connection.
        self._paused_until = 0.0

    def send(self, data: Any, count: int) -> int:
        """Gives how many of the `count` spans or data points were not delivered."""
        receipt, lost = self.receipt, count
        for _ in range(_THROTTLED_ATTEMPTS):
            if receipt.stopped.wait(max(self._paused_until - time.monotonic(), 0)):
                break
            if self.export(data):
                lost = min(receipt.rejected, count)
            if receipt.retry_after_s is None:
                break
            pause_s = min(max(receipt.retry_after_s, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
            self._paused_until = time.monotonic() + pause_s
        if lost and not receipt.stopped.is_set():
            faults.warn_once(
                f"otlp {self._signal}",
                f"the OTLP endpoint did not accept the {self._signal} ({receipt.problem}). "
                "Run `meshtrace doctor` to check it. Losses are counted in meshtrace_dropped_total.",
            )
        return lost

    def export(self, data: Any) -> bool:
        self.receipt.problem, self.receipt.retry_after_s = "they could not be encoded", None
        # As under the SDK's own processors, the app's instrumentations do not trace the export.
        quiet = context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True, context.Context())
        token = context.attach(context.set_value(_OURS, True, quiet))
        try:
            self._exporter = self._exporter or self._connect()
            self.receipt.deadline_s = time.monotonic() + self._timeout_s
            with contextlib.suppress(StopRetrying):
                return bool(self._exporter.export(data).name == "SUCCESS")
        except Exception as error:  # An exporter raises for some wrong variables, files and headers.
            self.receipt.problem = type(error).__name__
        finally:
            context.detach(token)
        return False

    def stop(self) -> None:
        self.receipt.stopped.set()


def problem_with(target: OtlpTarget) -> str:
    """Why the endpoint does not take an empty export with the configured headers and certificates, or ""."""
    sender = Sender(target, _CHECK_TIMEOUT_S)
    empty: Any = [] if target.signal == "traces" else MetricsData([])
    return "" if sender.export(empty) else sender.receipt.problem


def without_surrogates(value: Any) -> Any:
    """Protobuf refuses a lone surrogate, and with it the whole batch."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="replace").decode()
    return list(map(without_surrogates, value)) if isinstance(value, (list, tuple)) else value


def encodable_values(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {key: without_surrogates(value) for key, value in attributes.items()}


def _is_not_our_export(_: logging.LogRecord) -> bool:
    """The exporters log every retry, with the endpoint's URL, and a malformed header with its value."""
    return not context.get_value(_OURS)
