"""The totals and the gauges as the SDK's metric data, sent at each interval."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from opentelemetry.sdk.metrics import Exemplar
from opentelemetry.sdk.metrics import export as sdk
from opentelemetry.sdk.resources import Resource

from meshtrace import faults
from meshtrace.export import names
from meshtrace.export.names import Metric, Point
from meshtrace.export.otlp import variables
from meshtrace.export.otlp.sender import SCOPE, Sender, encodable_values
from meshtrace.export.shipper import Shipper
from meshtrace.export.sink import FlushWait, Sink
from meshtrace.export.totals import Series, Snapshot, Totals
from meshtrace.settings import OtlpTarget

_NOT_KEPT: Any = None  # A histogram's least and greatest value are optional in OTLP.


class OtlpMetrics(Sink):
    def __init__(
        self,
        target: OtlpTarget,
        resource: Resource,
        service: str,
        totals: Totals,
        gauges: Callable[[], Iterable[Point]],
    ) -> None:
        """`gauges` is called in this sink's own thread."""
        self._sender = Sender(target)
        self._resource = Resource(encodable_values(resource.attributes), resource.schema_url)
        self._service = service
        self._totals, self._gauges = totals, gauges
        self._delta = variables.wants_deltas()
        self._since_ns = time.time_ns()
        self._sent: Snapshot = {}
        self._sent_changes = 0
        self._shipper = Shipper("otlp-metrics", self._ship, variables.interval_s("metrics"))

    def ask_to_flush(self) -> FlushWait:
        return self._shipper.ask_to_flush()

    def undelivered(self) -> str:
        is_behind = self._sent_changes != self._totals.changes
        return "the last metrics had not reached the Collector" if is_behind else ""

    def close(self) -> None:
        self._sender.stop()
        self._shipper.stop()

    def _ship(self) -> bool:
        changes, now_ns = self._totals.changes, time.time_ns()
        totals = self._totals.snapshot()
        if not (points := self._points(totals, self._gauges(), now_ns)):  # The app's own provider has them.
            return True
        scope = sdk.ScopeMetrics(SCOPE, [self._metric(*one) for one in points.items()], names.SCHEMA_URL)
        data = sdk.MetricsData([sdk.ResourceMetrics(self._resource, [scope], self._resource.schema_url)])
        lost = self._sender.send(data, sum(map(len, points.values())))
        # An export that timed out may have arrived, so a delta is never sent again as a part of the next.
        if self._delta:
            self._sent, self._since_ns = totals, now_ns
        if not lost:
            self._sent, self._sent_changes = totals, changes
        elif not self._shipper.stopped.is_set():
            faults.drop("otlp_metric_export")
        return not lost

    def _points(self, totals: Snapshot, gauges: Iterable[Point], now_ns: int) -> dict[Metric, list[Any]]:
        points: dict[Metric, list[Any]] = defaultdict(list)
        for (metric, labels), total in totals.items():
            series = total.since(self._sent.get((metric, labels)), delta=self._delta)
            common = encodable_values(names.attributes(metric, labels, self._service)), self._since_ns, now_ns
            points[metric].append(
                sdk.NumberDataPoint(*common, series.sum)
                if metric.kind == "counter"
                else _histogram_point(common, metric, series)
            )
        for metric, labels, value in gauges:
            attributes = encodable_values(names.attributes(metric, labels, self._service))
            points[metric].append(sdk.NumberDataPoint(attributes, 0, now_ns, value))
        return points

    def _metric(self, metric: Metric, points: list[Any]) -> sdk.Metric:
        temporality = sdk.AggregationTemporality["DELTA" if self._delta else "CUMULATIVE"]
        data: sdk.DataT = sdk.Gauge(points)
        if metric.kind == "counter":
            data = sdk.Sum(points, temporality, is_monotonic=True)
        elif metric.kind == "histogram":
            data = sdk.Histogram(points, temporality)
        return sdk.Metric(metric.name, metric.description, metric.unit, data)


def _histogram_point(
    common: tuple[dict[str, Any], int, int], metric: Metric, series: Series
) -> sdk.HistogramDataPoint:
    exemplars = [
        Exemplar({}, float(value), round(at_s * 1e9), span_id, trace_id)
        for value, (trace_id, span_id, at_s) in series.exemplars.values()
    ]
    return sdk.HistogramDataPoint(
        *common,
        sum(series.counts),
        series.sum,
        series.counts,
        metric.buckets,
        _NOT_KEPT,
        _NOT_KEPT,
        exemplars,
    )
