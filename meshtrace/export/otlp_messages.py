"""Spans and metrics as OTLP's own messages."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, InstrumentationScope, KeyValue
from opentelemetry.proto.metrics.v1 import metrics_pb2
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import ScopeSpans, Span, SpanFlags, Status

from meshtrace.export import names
from meshtrace.export.attributes import Described
from meshtrace.export.names import Labels, Metric, Point
from meshtrace.export.totals import Series, Snapshot
from meshtrace.records.verdict import FinishedRequest
from meshtrace.version import __version__

_SCOPE = InstrumentationScope(name=names.SCOPE, version=__version__)
_LOCAL_PARENT = SpanFlags.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK
_REMOTE_PARENT = _LOCAL_PARENT | SpanFlags.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK
_SHORT_CHARS = 64  # Longer texts hold one request's figures, and never come again.


def spans(report: FinishedRequest, described: Iterable[Described]) -> tuple[bytes, int]:
    """Also gives their number. The bytes of several requests can be joined."""
    timeline, found = report.assessment.timeline, ScopeSpans()
    offset_ns, add = timeline.started_unix_ns - timeline.root.start_ns, found.spans.add
    trace_id, state = (
        report.trace_id.to_bytes(16, "big"),
        report.trace_state and report.trace_state.to_header(),
    )
    for span, identity, name, attributes, is_client in described:
        built = add(
            trace_id=trace_id,
            span_id=identity.span_id.to_bytes(8, "big"),
            parent_span_id=identity.parent_id.to_bytes(8, "big") if identity.parent_id else None,
            trace_state=state or None,
            flags=_REMOTE_PARENT if report.remote_parent and span.parent is None else _LOCAL_PARENT,
            name=name,
            kind=Span.SPAN_KIND_CLIENT if is_client else Span.SPAN_KIND_INTERNAL,
            start_time_unix_nano=max(span.start_ns + offset_ns, 0),
            end_time_unix_nano=max(span.end_ns + offset_ns, 0),
        )
        _add_attributes(built.attributes, attributes)
        if span.outcome in ("error", "timeout"):
            built.status.code = Status.STATUS_CODE_ERROR
    return found.SerializeToString(), len(found.spans)


def trace_request(resource: Mapping[str, Any], encoded: Iterable[bytes]) -> bytes:
    request = ExportTraceServiceRequest()
    owner = request.resource_spans.add(resource=_resource(resource))
    owner.scope_spans.add(scope=_SCOPE, schema_url=names.SCHEMA_URL).MergeFromString(b"".join(encoded))
    return bytes(request.SerializeToString())


def metrics_request(
    resource: Mapping[str, Any],
    service: str,
    totals: Snapshot,
    gauges: Iterable[Point],
    since_ns: int,
    delta: bool,
) -> bytes:
    request, now_ns = ExportMetricsServiceRequest(), time.time_ns()
    owner = request.resource_metrics.add(resource=_resource(resource))
    listed = owner.scope_metrics.add(scope=_SCOPE, schema_url=names.SCHEMA_URL).metrics
    found: dict[Metric, Any] = {}

    def point(metric: Metric, labels: Labels) -> Any:
        if metric not in found:
            made = listed.add(name=metric.name, description=metric.description, unit=metric.unit)
            data = found[metric] = getattr(made, "sum" if metric.kind == "counter" else metric.kind)
            if metric.kind != "gauge":
                data.aggregation_temporality = (
                    metrics_pb2.AGGREGATION_TEMPORALITY_DELTA
                    if delta
                    else metrics_pb2.AGGREGATION_TEMPORALITY_CUMULATIVE
                )
            if metric.kind == "counter":
                data.is_monotonic = True
        start_ns = None if metric.kind == "gauge" else since_ns
        added = found[metric].data_points.add(start_time_unix_nano=start_ns, time_unix_nano=now_ns)
        _add_attributes(added.attributes, names.attributes(metric, labels, service))
        return added

    for (metric, labels), series in totals.items():
        if metric.kind == "counter":
            _set_number(point(metric, labels), series.sum)
        else:
            _set_histogram(point(metric, labels), metric, series)
    for metric, labels, value in gauges:
        _set_number(point(metric, labels), value)
    return bytes(request.SerializeToString())


def _set_number(point: Any, value: float) -> None:
    setattr(point, "as_int" if isinstance(value, int) else "as_double", value)


def _set_histogram(point: Any, metric: Metric, series: Series) -> None:
    point.count, point.sum = sum(series.counts), series.sum
    point.bucket_counts.extend(series.counts)
    point.explicit_bounds.extend(metric.buckets)
    for value, (trace_id, span_id, at_s) in series.exemplars.values():
        ids = {"trace_id": trace_id.to_bytes(16, "big"), "span_id": span_id.to_bytes(8, "big")}
        point.exemplars.add(as_double=value, time_unix_nano=round(at_s * 1e9), **ids)


def _resource(attributes: Mapping[str, Any]) -> Resource:
    resource = Resource()
    _add_attributes(resource.attributes, attributes)
    return resource


def _add_attributes(field: Any, attributes: Mapping[str, Any]) -> None:
    field.extend(
        [
            _repeated(key, value)
            if type(value) is int or (type(value) is str and len(value) < _SHORT_CHARS)
            else _pair(key, value)
            for key, value in attributes.items()
        ]
    )


def _pair(key: str, value: Any) -> KeyValue:
    pair = KeyValue(key=key)
    if type(value) is float:
        pair.value.double_value = value
    else:
        pair.value.CopyFrom(_value(value))
    return pair


_repeated = lru_cache(maxsize=2048)(_pair)


def _value(value: Any) -> AnyValue:
    if isinstance(value, str):
        return AnyValue(string_value=value if value.isascii() else value.encode(errors="replace").decode())
    if isinstance(value, bool):
        return AnyValue(bool_value=value)
    if isinstance(value, int):
        return AnyValue(int_value=value)
    if isinstance(value, float):
        return AnyValue(double_value=value)
    return AnyValue(array_value=ArrayValue(values=[_value(one) for one in value]))
