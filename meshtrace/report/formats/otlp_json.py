"""OTLP JSON, as a Collector's file exporter writes it, and as Tempo exports it."""

from __future__ import annotations

import base64
import re
from dataclasses import dataclass, field
from typing import Any

from meshtrace.json_fields import Json, child, children
from meshtrace.records.codec import DecodeError, decode
from meshtrace.report.formats.traces import KEPT_ATTRIBUTES, SavedSpan


@dataclass(frozen=True, slots=True)
class _OtlpSpan:
    traceId: str
    spanId: str
    startTimeUnixNano: Any  # OTLP writes a 64-bit integer as text, and Tempo as a number.
    endTimeUnixNano: Any
    parentSpanId: str = ""
    name: str = ""
    status: Json = field(default_factory=dict)
    attributes: tuple[Json, ...] = ()


def spans_in(export: Json) -> list[SavedSpan] | None:
    export = child(export, "trace") or child(export, "result") or export  # Tempo's and Jaeger's newer APIs.
    if export.keys().isdisjoint(("resourceSpans", "batches", "resourceMetrics", "resourceLogs")):
        return None
    resources = children(export, "resourceSpans") or children(export, "batches")
    scopes = [
        scope
        for resource in resources
        for scope in children(resource, "scopeSpans") or children(resource, "instrumentationLibrarySpans")
    ]
    if "batches" in export and not scopes:  # A latency file may have such a field too.
        return None
    return [
        _saved(span) for scope in scopes for span in decode(list[_OtlpSpan], scope.get("spans", []), "spans")
    ]


def _saved(span: _OtlpSpan) -> SavedSpan:
    is_base64 = re.fullmatch(r"[\w+/]{22}==", span.traceId, re.ASCII) and "_" not in span.traceId
    return SavedSpan(
        base64.b64decode(span.traceId).hex() if is_base64 else span.traceId,
        span.spanId,
        span.parentSpanId,
        span.name,
        _integer(span.startTimeUnixNano, "startTimeUnixNano"),
        _integer(span.endTimeUnixNano, "endTimeUnixNano"),
        span.status.get("code") in (2, "2", "STATUS_CODE_ERROR", "ERROR", "Error"),
        {
            key: _value(child(one, "value"))
            for one in span.attributes
            if KEPT_ATTRIBUTES.match(key := str(one.get("key")))
        },
    )


def _integer(value: Any, name: str) -> int:
    if not isinstance(value, str):
        return decode(int, value, name)
    if not re.fullmatch(r"-?[0-9]{1,20}", value):
        raise DecodeError("is not a whole number", name)
    return int(value)


def _value(held: Json) -> Any:
    if "arrayValue" in held:
        return [next(iter(one.values()), None) for one in children(child(held, "arrayValue"), "values")]
    return _integer(held["intValue"], "intValue") if "intValue" in held else next(iter(held.values()), None)
