"""Feeds the one table of metrics to Prometheus and to OpenTelemetry."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from meshtrace import faults, gil
from meshtrace.export import gauges, names
from meshtrace.export.measurements import Measurements
from meshtrace.export.names import Labels, Point
from meshtrace.export.otel_metrics import OtelMetrics
from meshtrace.export.prometheus import PrometheusMetrics
from meshtrace.export.providers import Providers
from meshtrace.export.siblings import Siblings
from meshtrace.export.sink import Sink
from meshtrace.records.hardware import HardwareState
from meshtrace.records.timeline import Outcome
from meshtrace.records.verdict import FinishedRequest
from meshtrace.settings import Settings
from meshtrace.version import __version__

# A derived bandwidth describes one decode. It is shown for long enough to be scraped or exported once.
_DERIVED_SHOWN_S = 120


class Metrics(Sink):
    def __init__(
        self, settings: Settings, providers: Providers, hardware: Callable[[], HardwareState]
    ) -> None:
        self._hardware = hardware
        self._info: Point = names.INFO, (__version__, settings.bundle or ""), 1
        self._measurements = Measurements()
        self._derived: dict[Labels, tuple[float, float]] = {}  # Each with the time when it was worked out.
        self._derived_changed = False
        self._dropped: Mapping[str, int] = {}
        self._ticking = threading.RLock()
        self._siblings: Siblings | None = None
        if settings.prometheus_port:
            self._siblings = Siblings(
                f"{providers.service} {settings.prometheus_host}:{settings.prometheus_port}"
            )
        elif settings.metrics:
            self._siblings = Siblings(f"{providers.service} {settings.metrics.endpoint}")
        self._prometheus = PrometheusMetrics(settings, providers.service, self._gauges, self._siblings)
        self._otel = OtelMetrics(settings.metrics, providers, self._gauges)

    def write(self, reports: Sequence[FinishedRequest]) -> None:
        self._otel.follow_provider()
        for report in reports:
            gil.give_way()
            self._record(list(self._measurements.of_request(report.assessment)), report)
            if report.local_engine:
                for labels, value in gauges.derived_labels(report.assessment.usage):
                    self._derived = {**self._derived, labels: (time.monotonic(), value)}
                    self._derived_changed = True

    def count_unassessed(self, counts: Mapping[tuple[str, Outcome], int]) -> None:
        self._record([self._measurements.of_unassessed(*key, count) for key, count in counts.items()])

    def tick(self) -> None:
        with self._ticking:
            self._otel.follow_provider()
            before, self._dropped = self._dropped, faults.dropped()
            grown = ((reason, count - before.get(reason, 0)) for reason, count in self._dropped.items())
            self._record([(names.DROPPED, (reason,), more) for reason, more in grown if more > 0])
            if self._siblings and self._derived_changed and not self._siblings.leads():
                self._derived_changed = False
                self._siblings.publish("derived", list(self._derived.items()))
            self._prometheus.tick()

    def flush(self, timeout_s: float) -> bool:
        self.tick()
        return self._otel.flush(timeout_s)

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
            self._prometheus.record(points, report)
            self._otel.record(points, report)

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
