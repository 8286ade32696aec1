"""Traces as Jaeger's page and its query API export them."""

from __future__ import annotations

from dataclasses import dataclass

from meshtrace.json_fields import Json, children
from meshtrace.records.codec import decode
from meshtrace.report.formats.traces import KEPT_ATTRIBUTES, SavedSpan


@dataclass(frozen=True, slots=True)
class _JaegerSpan:
    traceID: str
    spanID: str
    startTime: int  # Both in microseconds.
    duration: int
    operationName: str = ""
    references: tuple[Json, ...] = ()
    tags: tuple[Json, ...] = ()


def spans_in(export: Json) -> list[SavedSpan] | None:
    traces = [one for one in children(export, "data") or [export] if "traceID" in one and "spans" in one]
    return [
        _saved(span) for one in traces for span in decode(list[_JaegerSpan], one["spans"], "spans")
    ] or None


def _saved(span: _JaegerSpan) -> SavedSpan:
    tags = {str(tag.get("key")): tag.get("value") for tag in span.tags}
    parents = (str(one.get("spanID")) for one in span.references if one.get("refType") == "CHILD_OF")
    return SavedSpan(
        span.traceID,
        span.spanID,
        next(parents, ""),
        span.operationName,
        span.startTime * 1000,
        (span.startTime + span.duration) * 1000,
        tags.get("error") in (True, "true") or tags.get("otel.status_code") == "ERROR",
        {key: value for key, value in tags.items() if KEPT_ATTRIBUTES.match(key)},
    )
