"""The OpenTelemetry route for metrics: the app's meter provider, or else OTLP from our own totals."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opentelemetry import trace
from opentelemetry.metrics import Observation

from meshtrace import faults, gil
from meshtrace.export import names
from meshtrace.export.names import Labels, Metric, Point
from meshtrace.export.providers import Providers, app_meter_provider
from meshtrace.export.shipper import Shipper
from meshtrace.export.sink import Wait
from meshtrace.export.totals import Snapshot, Totals
from meshtrace.export.waiting import within
from meshtrace.records.verdict import FinishedRequest
from meshtrace.settings import OtlpTarget
from meshtrace.version import __version__


class OtelMetrics:
    # A provider keeps the first callback that an instrument was given, across `shutdown`, `init` and forks.
    _current: OtelMetrics | None = None

    def __init__(
        self,
        target: OtlpTarget | None,
        providers: Providers,
        totals: Totals,
        gauges: Callable[[], list[Point]],
    ) -> None:
        self._service = providers.service
        self._gauges = gauges
        self._joined: Any = None
        self._adders: dict[Metric, Callable[..., None]] = {}
        self._attributes: dict[tuple[Metric, Labels], dict[str, str | int]] = {}
        self._pusher: _Pusher | None = None
        OtelMetrics._current = self
        self.follow_provider()
        if target and not self._joined:
            self._pusher = _Pusher(target, providers, totals, gauges)

    def follow_provider(self) -> None:
        if not self._joined and (provider := app_meter_provider()):
            self._joined = provider
            self._use(provider)
            if self._pusher:
                self._pusher.hand_over()

    def record(self, points: Sequence[Point], report: FinishedRequest | None) -> None:
        if not self._adders:
            return
        exemplar = None
        if report and report.sampled:
            flags = trace.TraceFlags(trace.TraceFlags.SAMPLED)
            root = trace.SpanContext(report.trace_id, report.identities[0].span_id, False, flags)
            exemplar = trace.set_span_in_context(trace.NonRecordingSpan(root))
        if report and _calls_are_metered(report):
            points = [point for point in points if not point[0].name.startswith("gen_ai.")]
        for metric, labels, value in points:
            gil.give_way()
            attributes = self._attributes.get((metric, labels))
            if attributes is None:
                attributes = self._attributes[metric, labels] = names.attributes(
                    metric, labels, self._service
                )
            self._adders[metric](value, attributes, exemplar if metric.has_exemplars else None)

    def ask_to_flush(self) -> Wait:
        own = self._pusher.shipper.ask_to_flush() if self._pusher else None
        theirs = partial(within, force_flush=getattr(self._joined, "force_flush", None))
        return own if own and not self._joined else theirs

    @property
    def is_behind(self) -> bool:
        return self._pusher is not None and self._pusher.is_behind

    def close(self) -> None:
        self.abandon()
        if self._pusher:
            self._pusher.shipper.stop()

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
            Observation(value, names.attributes(one, labels, self._service))
            for one, labels, value in points
            if one is metric
        ]


class _Pusher:
    def __init__(
        self, target: OtlpTarget, providers: Providers, totals: Totals, gauges: Callable[[], list[Point]]
    ) -> None:
        from meshtrace.export import otlp, otlp_messages  # Only an app that uses OTLP pays for protobuf.

        self._encode = partial(
            otlp_messages.metrics_request, providers.resource.attributes, providers.service
        )
        self._sender = otlp.Sender("metrics", target)
        self._totals, self._gauges = totals, gauges
        preference = os.environ.get("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "")
        self._delta = preference.strip().lower() in ("delta", "lowmemory")
        self._since_ns = time.time_ns()
        self._sent: Snapshot = {}
        self._sent_changes = 0
        self._last: Snapshot | None = None
        self.shipper = Shipper("otlp-metrics", self._ship, target.interval_s)

    @property
    def is_behind(self) -> bool:
        return self._last is None and self._sent_changes != self._totals.changes

    def hand_over(self) -> None:
        """What was counted before the app set its provider goes out one last time."""
        self._last = self._totals.snapshot()
        self.shipper.hurry()

    def _ship(self) -> bool:
        last, changes, taken_ns = self._last, self._totals.changes, time.time_ns()
        if last is not None and self._sent is last:
            return True
        now = self._totals.snapshot() if last is None else last
        totals = {key: series.since(self._sent.get(key), delta=self._delta) for key, series in now.items()}
        message = self._encode(totals, self._gauges() if last is None else (), self._since_ns, self._delta)
        if not self._sender.send(message, self.shipper.stopped):
            faults.drop("otlp_metric_export")
            return False
        self._sent, self._sent_changes = now, changes
        self._since_ns = taken_ns if self._delta else self._since_ns
        return True


def _calls_are_metered(report: FinishedRequest) -> bool:
    spans = zip(report.assessment.timeline.spans, report.identities, strict=True)
    return any(identity.metered for span, identity in spans if span.call)
