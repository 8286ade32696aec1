"""Feeds the one table of metrics to Prometheus and to OpenTelemetry."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from meshtrace import faults, gil
from meshtrace.export import gauges, names
from meshtrace.export.http_server import WsgiApp
from meshtrace.export.live import Live
from meshtrace.export.measurements import Measurements
from meshtrace.export.names import Labels, Point
from meshtrace.export.otel_metrics import OtelMetrics
from meshtrace.export.prometheus import PrometheusMetrics
from meshtrace.export.providers import Providers
from meshtrace.export.siblings import Siblings, master_of_run
from meshtrace.export.sink import Sink, Wait
from meshtrace.export.totals import Totals
from meshtrace.records.activity import Activity, Tally
from meshtrace.records.hardware import HardwareState
from meshtrace.records.verdict import FinishedRequest
from meshtrace.settings import Settings
from meshtrace.version import __version__

# A derived bandwidth describes one decode. It is shown for long enough to be scraped or exported once.
_DERIVED_SHOWN_S = 120
_BY_NAME = {metric.name: metric for metric in names.METRICS}


class Metrics(Sink):
    def __init__(
        self, settings: Settings, providers: Providers, hardware: Callable[[], HardwareState]
    ) -> None:
        self._hardware = hardware
        self._info: Point = names.INFO, (__version__, settings.bundle or ""), 1
        self._measurements = Measurements(settings.objectives)
        self._totals = Totals()
        self._activity: list[Point] = []
        self._derived: dict[Labels, tuple[float, float]] = {}  # Each with the time when it was worked out.
        self._derived_changed = False
        self._dropped: Mapping[str, int] = {}
        self._ticking = threading.RLock()
        self._siblings: Siblings | None = None
        if settings.prometheus_port:
            self._siblings = Siblings(
                f"{providers.service} {settings.prometheus_host}:{settings.prometheus_port}", master_of_run()
            )
        elif settings.metrics:
            self._siblings = Siblings(f"{providers.service} {settings.metrics.endpoint}")
        shared = self._siblings if settings.prometheus_port else None
        self._live = Live(providers.service, settings.bundle, settings.monitor_token, shared)
        self._is_served = bool(settings.prometheus_port)
        self._prometheus = PrometheusMetrics(
            settings, providers.service, self._totals, self._scraped_gauges, self._siblings, self._live
        )
        self._otel = OtelMetrics(settings.metrics, providers, self._totals, self._pushed_gauges)

    def write(self, reports: Sequence[FinishedRequest]) -> None:
        self._otel.follow_provider()
        if self._is_served:
            self._live.add(reports)
        for report in reports:
            gil.give_way()
            self._record(list(self._measurements.of_request(report.assessment)), report)
            if report.local_engine:
                for labels, value in gauges.derived_labels(report.assessment.usage):
                    self._derived = {**self._derived, labels: (time.monotonic(), value)}
                    self._derived_changed = True

    def pages(self) -> WsgiApp:
        """For a server that has a port of its own."""
        self._is_served = True
        return self._prometheus.pages()

    def count(self, tallies: Iterable[Tally]) -> None:
        self._record([point for tally in tallies for point in self._measurements.of_tally(tally)])

    def note_activity(self, activity: Activity) -> None:
        with self._ticking:
            self._live.note_open(activity.requests)
            before, self._activity = self._activity, self._measurements.of_activity(activity)
            if self._siblings and self._prometheus.is_shared and self._activity != before:
                self._siblings.publish("activity", [(one.name, *rest) for one, *rest in self._activity])

    def tick(self) -> None:
        with self._ticking:
            self._otel.follow_provider()
            before, self._dropped = self._dropped, faults.dropped()
            grown = ((reason, count - before.get(reason, 0)) for reason, count in self._dropped.items())
            self._record([(names.DROPPED, (reason,), more) for reason, more in grown if more > 0])
            if self._siblings and self._derived_changed and not self._siblings.leads():
                self._derived_changed = False
                self._siblings.publish("derived", list(self._derived.items()))
            if self._siblings:
                self._siblings.tend(keeps_the_ended=self._prometheus.is_shared)
            self._prometheus.tick()

    def ask_to_flush(self) -> Wait:
        self.tick()
        return self._otel.ask_to_flush()

    def undelivered(self) -> str:
        return "the latest metrics had not reached the Collector" if self._otel.is_behind else ""

    def close(self) -> None:
        self._otel.close()
        self._prometheus.close()
        if self._siblings:
            self._siblings.leave()

    def abandon(self) -> None:
        self._otel.abandon()
        self._prometheus.abandon()
        if self._siblings:
            self._siblings.abandon()

    def _record(self, points: Sequence[Point], report: FinishedRequest | None = None) -> None:
        if points:
            exemplar = None
            if report and report.sampled:
                exemplar = report.trace_id, report.identities[0].span_id, time.time()
            self._totals.add(points, exemplar)
            self._otel.record(points, report)

    def _pushed_gauges(self) -> list[Point]:
        """By OTLP, each worker has series of its own."""
        return [*self._gauges(), *self._activity]

    def _scraped_gauges(self) -> list[Point]:
        figures = {(metric, labels): value for metric, labels, value in self._activity}
        if self._siblings and self._prometheus.is_shared:
            with self._ticking:
                theirs = [
                    row
                    for _, rows, ended in self._siblings.read("activity")
                    if not ended
                    for row in rows or ()
                ]
            for name, labels, value in theirs:
                if metric := _BY_NAME.get(name):
                    known = figures.get(key := (metric, tuple(labels)))
                    figures[key] = value if known is None else metric.merge(known, value)
        return [*self._gauges(), *((metric, labels, value) for (metric, labels), value in figures.items())]

    def _gauges(self) -> list[Point]:
        """Only the leader reports the hardware, which all the workers of a host share."""
        derived: Iterable[tuple[Sequence[str], Sequence[float]]] = self._derived.items()
        if self._siblings:
            with self._ticking:
                if not self._siblings.leads():
                    return [self._info]
                theirs = [
                    entry for _, entries, _ in self._siblings.read("derived") for entry in entries or ()
                ]
            derived = [*derived, *theirs]
        recent = {
            tuple(labels): value
            for labels, (at, value) in sorted(derived, key=lambda entry: entry[1][0])
            if time.monotonic() - at < _DERIVED_SHOWN_S
        }
        derived_points = [(names.BANDWIDTH, labels, value) for labels, value in recent.items()]
        return [self._info, *gauges.hardware_points(self._hardware()), *derived_points]
