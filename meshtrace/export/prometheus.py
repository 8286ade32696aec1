"""The Prometheus route: a port of our own, or the app's default registry."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import prometheus_client
from prometheus_client.core import Exemplar, GaugeMetricFamily
from prometheus_client.core import Metric as Family
from prometheus_client.registry import Collector

from meshtrace import faults
from meshtrace.export import names
from meshtrace.export.http_server import HttpServer, metrics_app
from meshtrace.export.names import Labels, Metric, Point
from meshtrace.export.siblings import Siblings
from meshtrace.records.verdict import FinishedRequest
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
        self, settings: Settings, service: str, gauges: Callable[[], list[Point]], siblings: Siblings | None
    ) -> None:
        self._service = service
        self._gauges = gauges
        self._instruments = {metric: _instrument(metric) for metric in _COUNTED.values()}
        self._series: dict[tuple[Metric, Labels], Callable[..., None]] = {}
        self._address = settings.prometheus_host, settings.prometheus_port or 0
        self._siblings = siblings if settings.prometheus_port else None
        self._listener: HttpServer | None = None
        self._inherited: _Totals = {}  # The counts of workers that have ended.
        self._unpublished = False
        self._merging = threading.Lock()
        if self._siblings:
            self.tick()
            return
        _DEFAULT_ENTRY.target = self
        if not _DEFAULT_ENTRY.registered:
            _DEFAULT_ENTRY.registered = True
            prometheus_client.REGISTRY.register(_DEFAULT_ENTRY)

    def record(self, points: Sequence[Point], report: FinishedRequest | None) -> None:
        exemplar = {"trace_id": f"{report.trace_id:032x}"} if report and report.sampled else None
        for metric, labels, value in points:
            add = self._series.get((metric, labels))
            if add is None:
                child = self._instruments[metric].labels(*labels, self._service)
                add = self._series[metric, labels] = child.inc if metric.kind == "counter" else child.observe
            add(value, exemplar if metric.has_exemplars else None)
        self._unpublished = True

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
        if self._unpublished and not siblings.alone:
            with self._merging:
                self._publish(siblings)
        if self._listener is None and siblings.leads():
            try:
                self._listener = HttpServer(*self._address, metrics_app(self))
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
                    _add(self._inherited if has_ended else living, _from_rows(rows or ()))
                    ended += [other] if has_ended else []
                for other in ended:
                    siblings.forget(other)
                if ended:
                    self._publish(siblings)
            return _add(self._own_totals(), living.items())

    def _own_totals(self) -> _Totals:
        totals = dict(self._inherited)
        for metric, instrument in self._instruments.items():
            samples = (sample for family in instrument.collect() for sample in family.samples)
            own = (
                ((metric.name, s.name, tuple(s.labels.items())), (s.value, s.exemplar))
                for s in samples
                if not s.name.endswith("_created")  # OTLP has no such series.
            )
            _add(totals, own)
        return totals

    def _publish(self, siblings: Siblings) -> None:
        self._unpublished = False
        siblings.publish("counts", list(self._own_totals().items()))


def _instrument(metric: Metric) -> Any:
    arguments = metric.prometheus_name, metric.description, _label_names(metric)
    if metric.kind == "counter":
        return prometheus_client.Counter(*arguments, registry=None)
    return prometheus_client.Histogram(*arguments, registry=None, buckets=metric.buckets)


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
