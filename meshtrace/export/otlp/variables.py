"""The standard variables that no exporter reads, or whose wrong values make one raise."""

from __future__ import annotations

import importlib
import os

from meshtrace.settings import Signal, ignore, otlp_variable

_INTERVALS_MS = {
    "traces": ("OTEL_BSP_SCHEDULE_DELAY", 5_000),
    "metrics": ("OTEL_METRIC_EXPORT_INTERVAL", 60_000),
}
_LARGEST = 2**31 - 1  # The specification's bound for a number.


def import_the_sdk() -> None:
    """Its import raises for a wrong value of this variable, which does not apply to our spans."""
    name = "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT"
    value = os.environ.get(name, "")
    if value and not value.strip().isdecimal():
        ignore(name, "a whole number", "Using no limit")
        del os.environ[name]
        try:
            importlib.import_module("opentelemetry.sdk.trace")
        finally:
            os.environ[name] = value


def interval_s(signal: Signal) -> float:
    name, default_ms = _INTERVALS_MS[signal]
    return _positive(name, os.environ.get(name, "").strip(), default_ms) / 1000


def timeout_s(signal: Signal) -> float:
    """The Python exporters read seconds, though the specification says milliseconds."""
    return _positive(*otlp_variable(signal, "TIMEOUT"), 10)


def compression(signal: Signal) -> str:
    name, value = otlp_variable(signal, "COMPRESSION")
    if value.lower() in ("gzip", "deflate"):
        return value.lower()
    if value.lower() not in ("", "none"):
        ignore(name, "none, gzip or deflate", "Using none")
    return "none"


def wants_deltas() -> bool:
    """The exporter warns of a wrong value itself."""
    preference = os.environ.get("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "")
    return preference.strip().lower() in ("delta", "lowmemory")


def _positive(name: str, value: str, default: int) -> float:
    if value.replace(".", "", 1).isdecimal() and 0 < float(value) <= _LARGEST:
        return float(value)
    if value:
        ignore(name, "a positive number", f"Using {default}")
    return default
