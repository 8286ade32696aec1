"""The OpenTelemetry route for metrics: the app's meter provider, or one of our own with OTLP behind it."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opentelemetry import trace
from opentelemetry.metrics import Observation

from meshtrace import faults, gil
from meshtrace.export import names
from meshtrace.export.names import Labels, Metric, Point
from meshtrace.export.otlp import Shipper
from meshtrace.export.providers import Providers, app_meter_provider
from meshtrace.export.waiting import within
from meshtrace.records.verdict import FinishedRequest
from meshtrace.settings import OtlpTarget
from meshtrace.version import __version__


class OtelMetrics:
    # A provider keeps the first callback that an instrument was given, across `shutdown`, `init` and forks.
    _current: OtelMetrics | None = None

    def __init__(
        self, target: OtlpTarget | None, providers: Providers, gauges: Callable[[], list[Point]]
    ) -> None:
        self._service = providers.service
        self._gauges = gauges
        self._joined: Any = None
        self._adders: dict[Metric, Callable[..., None]] = {}
        self._attributes: dict[tuple[Metric, Labels], dict[str, str | int]] = {}
        self._reader: Any = None
        self._shipper: Shipper | None = None
        OtelMetrics._current = self
        self.follow_provider()
        if target and not self._joined:
            self._reader = _reader()
            self._own = _own_provider(providers, self._reader)
            self._use(self._own)
            self._shipper = Shipper("metrics", target, self._ship)

    def follow_provider(self) -> None:
        if not self._joined and (provider := app_meter_provider()):
            self._joined = provider
            self._use(provider)

    def record(self, points: Sequence[Point], report: FinishedRequest | None) -> None:
        if not self._adders:
            return
        exemplar = None
        if report and report.sampled:
            flags = trace.TraceFlags(trace.TraceFlags.SAMPLED)
            root = trace.SpanContext(report.trace_id, report.identities[0].span_id, False, flags)
            exemplar = trace.set_span_in_context(trace.NonRecordingSpan(root))
        if report and self._joined and _calls_are_metered(report):
            points = [point for point in points if not point[0].name.startswith("gen_ai.")]
        for metric, labels, value in points:
            gil.give_way()
            attributes = self._attributes.get((metric, labels))
            if attributes is None:
                attributes = self._attributes[metric, labels] = self._attributes_of(metric, labels)
            self._adders[metric](value, attributes, exemplar if metric.has_exemplars else None)

    def flush(self, timeout_s: float) -> bool:
        if self._shipper and not self._joined:
            return self._shipper.flush(timeout_s)
        return within(timeout_s, getattr(self._joined, "force_flush", None))

    def close(self) -> None:
        self.abandon()
        if self._shipper:
            self._shipper.stop()

    def abandon(self) -> None:
        if OtelMetrics._current is self:
            OtelMetrics._current = None

    def _use(self, provider: Any) -> None:
        meter = provider.get_meter(names.SCOPE, __version__, names.SCHEMA_URL)
        adders = {}
        for metric in names.METRICS:
            described = {"unit": metric.unit, "description": metric.description}
            if metric.kind == "counter":
                adders[metric] = meter.create_counter(metric.name, **described).add
            elif metric.kind == "histogram":
                bounds = {"explicit_bucket_boundaries_advisory": metric.buckets}
                adders[metric] = meter.create_histogram(metric.name, **described, **bounds).record
            else:
                meter.create_observable_gauge(
                    metric.name, [partial(OtelMetrics._observe, metric)], **described
                )
        self._adders = adders

    @staticmethod
    def _observe(metric: Metric, _: object) -> list[Observation]:
        self = OtelMetrics._current
        points = self and faults.guarded(self._gauges)()
        if not self or not points:
            return []
        return [
            Observation(value, self._attributes_of(one, labels))
            for one, labels, value in points
            if one is metric
        ]

    def _attributes_of(self, metric: Metric, labels: Labels) -> dict[str, str | int]:
        pairs = zip((*metric.labels, names.SERVICE), (*labels, self._service), strict=True)
        return {name: int(text) if name == names.SERVER_PORT else text for name, text in pairs if text}

    def _ship(self) -> bool:
        if self._joined and not self._reader:
            return True
        data = self._reader.get_metrics_data()
        if self._joined:  # What was counted before the app set its provider goes out this one last time.
            self._reader = None
        if data is None or self._shipper is None or self._shipper.export(data):
            return True
        faults.drop("otlp_metric_export")
        return False


def _calls_are_metered(report: FinishedRequest) -> bool:
    spans = zip(report.assessment.timeline.spans, report.identities, strict=True)
    return any(identity.metered for span, identity in spans if span.call)


def _reader() -> Any:
    from opentelemetry.sdk.metrics import Counter, Histogram
    from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader

    preference = os.environ.get("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "").strip().lower()
    deltas: list[type] = [Counter, Histogram] if preference in ("delta", "lowmemory") else []
    return InMemoryMetricReader(dict.fromkeys(deltas, AggregationTemporality.DELTA))


def _own_provider(providers: Providers, reader: Any) -> Any:
    from opentelemetry.sdk.metrics import MeterProvider

    return MeterProvider([reader], providers.resource, shutdown_on_exit=False)
