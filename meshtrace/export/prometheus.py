"""The Prometheus route: a port of our own, or the app's default registry."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import prometheus_client
from prometheus_client.core import Exemplar, GaugeMetricFamily
from prometheus_client.core import Metric as Family
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from meshtrace import faults
from meshtrace.export import names
from meshtrace.export.http_server import HttpServer, WsgiApp, metrics_app
from meshtrace.export.live import Live
from meshtrace.export.names import Labels, Metric, Point
from meshtrace.export.siblings import Siblings
from meshtrace.export.totals import Series, Totals
from meshtrace.settings import Settings

# A sample's metric, its own name and its labels; then its value, and its exemplar's labels, value and time.
_Key = tuple[str, str, tuple[tuple[str, str], ...]]
_Totals = dict[_Key, tuple[float, Any]]
_COUNTED = {metric.name: metric for metric in names.METRICS if metric.kind != "gauge"}


def gauge_families(service: str, points: Iterable[Point]) -> Iterable[Family]:
    families: dict[Metric, GaugeMetricFamily] = {}
    for metric, labels, value in points:
        if metric not in families:
            families[metric] = GaugeMetricFamily(metric.prometheus_name, metric.description)
        present = {
            name: text for name, text in zip(_label_names(metric), (*labels, service), strict=True) if text
        }
        families[metric].add_sample(metric.prometheus_name, present, value)
    return families.values()


def _label_names(metric: Metric) -> list[str]:
    return [names.prometheus_label(name) for name in (*metric.labels, names.SERVICE)]


class _DefaultRegistryEntry(Collector):
    """Registered once. A forked child points it at its own metrics, without taking the registry's lock."""

    target: PrometheusMetrics | None = None
    registered = False

    def describe(self) -> Iterable[Family]:
        return ()

    def collect(self) -> Iterable[Family]:
        return self.target.collect() if self.target else ()


_DEFAULT_ENTRY = _DefaultRegistryEntry()


class PrometheusMetrics(Collector):
    def __init__(
        self,
        settings: Settings,
        service: str,
        totals: Totals,
        gauges: Callable[[], list[Point]],
        siblings: Siblings | None,
        live: Live,
    ) -> None:
        self._service = service
        self._gauges = gauges
        self._totals = totals
        self._live = live
        self._address = settings.prometheus_host, settings.prometheus_port or 0
        self._siblings = siblings if settings.prometheus_port else None
        self._listener: HttpServer | None = None
        self._inherited: _Totals = {}  # The counts of workers that have ended.
        self._published = 0, 0  # The totals' changes, and the folder's generation.
        self._last_seen: dict[str, Any] = {}  # Each living worker's rows, should the folder be deleted.
        self._merging = threading.Lock()
        if self._siblings:
            self.tick()
            return
        _DEFAULT_ENTRY.target = self
        if not _DEFAULT_ENTRY.registered:
            _DEFAULT_ENTRY.registered = True
            prometheus_client.REGISTRY.register(_DEFAULT_ENTRY)

    def pages(self) -> WsgiApp:
        return self._live.beside(metrics_app(self))

    @property
    def is_shared(self) -> bool:
        return self._siblings is not None

    def collect(self) -> Iterable[Family]:
        try:
            return [*_families(self._all_totals()), *gauge_families(self._service, self._gauges())]
        except Exception:  # This may be running in the app's own /metrics handler.
            faults.contain("a Prometheus scrape")
            return []

    def tick(self) -> None:
        siblings = self._siblings
        if siblings is None:
            return
        if self._published != (self._totals.changes, siblings.generation) and not siblings.alone:
            with self._merging:
                self._publish(siblings)
        if self._listener is not None and siblings.has_ended_members():
            self._all_totals()  # Takes over their counts, and removes their files.
        if self._listener is None and siblings.leads():
            try:
                self._listener = HttpServer(*self._address, self.pages())
            except OSError as error:
                host, port = self._address
                reason = error.strerror or error
                faults.warn_once(
                    "port", f"cannot serve metrics on {host}:{port} ({reason}); will keep trying"
                )

    def close(self) -> None:
        self._siblings = None
        if self._listener:
            self._listener.stop()
        if _DEFAULT_ENTRY.target is self:
            _DEFAULT_ENTRY.target, _DEFAULT_ENTRY.registered = None, False
            prometheus_client.REGISTRY.unregister(_DEFAULT_ENTRY)

    def abandon(self) -> None:
        if self._listener:
            self._listener.abandon()
        _DEFAULT_ENTRY.target = None

    def _all_totals(self) -> _Totals:
        with self._merging:
            living: _Totals = {}
            if siblings := self._siblings:
                ended = []
                for other, rows, has_ended in siblings.read("counts"):
                    self._last_seen[other] = rows or self._last_seen.get(other, ())
                    ended += [other] if has_ended else []
                for other in ended:
                    _add(self._inherited, _from_rows(self._last_seen.pop(other)))
                    siblings.forget(other)
                for rows in self._last_seen.values():
                    _add(living, _from_rows(rows))
                if ended:
                    self._publish(siblings)
            return _add(self._own_totals(), living.items())

    def _own_totals(self) -> _Totals:
        totals = dict(self._inherited)
        for (metric, labels), series in self._totals.snapshot().items():
            _add(totals, _samples(metric, (*labels, self._service), series))
        return totals

    def _publish(self, siblings: Siblings) -> None:
        self._published = self._totals.changes, siblings.generation
        siblings.publish("counts", list(self._own_totals().items()))


def _samples(metric: Metric, values: Labels, series: Series) -> Iterator[tuple[_Key, tuple[float, Any]]]:
    name, labels = metric.prometheus_name, tuple(zip(_label_names(metric), values, strict=True))
    if metric.kind == "counter":
        yield (metric.name, name, labels), (float(series.sum), None)
        return
    so_far = 0.0
    for bucket, (bound, count) in enumerate(zip((*metric.buckets, math.inf), series.counts, strict=True)):
        so_far, exemplar = so_far + count, None
        if bucket in series.exemplars:
            value, (trace_id, _, at_s) = series.exemplars[bucket]
            exemplar = {"trace_id": f"{trace_id:032x}"}, value, at_s
        limit = ("le", floatToGoString(bound))  # type: ignore[no-untyped-call]
        yield (metric.name, f"{name}_bucket", (*labels, limit)), (so_far, exemplar)
    yield (metric.name, f"{name}_count", labels), (so_far, None)
    yield (metric.name, f"{name}_sum", labels), (float(series.sum), None)


def _from_rows(rows: Iterable[Any]) -> Iterator[tuple[_Key, tuple[float, Any]]]:
    for (metric, sample, labels), (value, exemplar) in rows:
        yield (metric, sample, tuple(map(tuple, labels))), (value, exemplar)


def _add(totals: _Totals, more: Iterable[tuple[_Key, tuple[float, Any]]]) -> _Totals:
    for key, (value, exemplar) in more:
        if key in totals:
            so_far, other = totals[key]
            value += so_far
            exemplar = max(filter(None, (exemplar, other)), key=lambda one: one[2], default=None)
        totals[key] = value, exemplar
    return totals


def _families(totals: _Totals) -> Iterable[Family]:
    families: dict[str, Family] = {}
    for (name, sample, labels), (value, exemplar) in totals.items():
        if metric := _COUNTED.get(name):  # A sibling may run a newer release.
            if name not in families:
                base = metric.prometheus_name.removesuffix("_total")
                families[name] = Family(base, metric.description, metric.kind)
            present = {label: text for label, text in labels if text}
            families[name].add_sample(sample, present, value, exemplar=exemplar and Exemplar(*exemplar))
    return families.values()
