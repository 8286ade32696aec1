"""The totals and the gauges as Prometheus reads them, and the port that serves them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.core import Exemplar
from prometheus_client.core import Metric as Family
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from meshtrace import faults
from meshtrace.export import names
from meshtrace.export.http_server import HttpServer
from meshtrace.export.names import Labels, Metric, Point
from meshtrace.export.sink import Sink
from meshtrace.export.totals import Series, Totals
from meshtrace.export.wsgi import WsgiApp

# A sample's name, labels and value, and its exemplar's labels, value and time.
_Sample = tuple[str, dict[str, str], float, Any]
Rows = list[tuple[str, str, str, list[_Sample]]]  # Each family's name, description, type and samples.


def rows(service: str, totals: Totals, gauges: Iterable[Point]) -> Rows:
    """As plain data, which a worker can put into its own registry."""
    samples: dict[Metric, list[_Sample]] = {}
    for (metric, labels), series in totals.snapshot().items():
        samples.setdefault(metric, []).extend(_samples(metric, _labels(metric, labels, service), series))
    for metric, labels, value in gauges:
        samples.setdefault(metric, []).append(
            (metric.prometheus_name, _labels(metric, labels, service), value, None)
        )
    return [
        (metric.prometheus_name.removesuffix("_total"), metric.description, metric.kind, found)
        for metric, found in samples.items()
    ]


def page(service: str, totals: Totals, gauges: Callable[[], Iterable[Point]]) -> WsgiApp:
    class Source(Collector):
        def collect(self) -> Iterator[Family]:
            for name, description, kind, samples in rows(service, totals, gauges()):
                family = Family(name, description, kind)
                for sample, labels, value, exemplar in samples:
                    family.add_sample(sample, labels, value, exemplar=exemplar and Exemplar(*exemplar))
                yield family

    registry = CollectorRegistry()
    registry.register(Source())
    app: WsgiApp = make_wsgi_app(registry)
    return app


class Port(Sink):
    def __init__(self, host: str, port: int, pages: WsgiApp, token: str | None) -> None:
        self._address, self._pages, self._token = (host, port), pages, token
        self._listener: HttpServer | None = None
        self._is_closed = False
        self.tick()

    def tick(self) -> None:
        try:
            if self._listener is None and not self._is_closed:
                self._listener = HttpServer(*self._address, self._pages, self._token)
        except OSError as error:
            host, port = self._address
            faults.warn_once(
                "port", f"cannot serve metrics on {host}:{port} ({error.strerror or error}); will keep trying"
            )

    def close(self) -> None:
        self._is_closed = True
        if self._listener:
            self._listener.stop()

    def abandon(self) -> None:
        if self._listener:
            self._listener.abandon()


def _labels(metric: Metric, values: Labels, service: str) -> dict[str, str]:
    found = names.attributes(metric, values, service)
    return {names.prometheus_label(name): str(value) for name, value in found.items()}


def _samples(metric: Metric, labels: dict[str, str], series: Series) -> Iterator[_Sample]:
    name = metric.prometheus_name
    if metric.kind == "counter":
        yield name, labels, float(series.sum), None
        return
    so_far = 0.0
    for bucket, (bound, count) in enumerate(zip((*metric.buckets, math.inf), series.counts, strict=True)):
        so_far, exemplar = so_far + count, None
        if bucket in series.exemplars:
            value, (trace_id, _, at_s) = series.exemplars[bucket]
            exemplar = {"trace_id": f"{trace_id:032x}"}, value, at_s
        yield f"{name}_bucket", {**labels, "le": floatToGoString(bound)}, so_far, exemplar  # type: ignore[no-untyped-call]
    yield f"{name}_count", labels, so_far, None
    yield f"{name}_sum", labels, float(series.sum), None
