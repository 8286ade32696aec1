"""Runs beside an engine: serves the host's gauges to Prometheus, and its recent readings to apps."""

from __future__ import annotations

import hmac
import math
import threading
import time
import uuid
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import parse_qs, urlsplit

from prometheus_client.core import Metric as Family
from prometheus_client.registry import Collector

from meshtrace import faults
from meshtrace.discovery import ports, snapshot
from meshtrace.discovery.engine_load import parse_load
from meshtrace.engines import PROGRAMS, UNKNOWN, look_up, named
from meshtrace.engines.metadata import Metadata, fetch
from meshtrace.export import names
from meshtrace.export.gauges import hardware_points
from meshtrace.export.http_server import metrics_app
from meshtrace.export.prometheus import gauge_families
from meshtrace.hardware import host_sources
from meshtrace.hardware.calibration import StoredCeilings
from meshtrace.hardware.host.processes import ProcessSource
from meshtrace.hardware.sampler import Sampler
from meshtrace.hardware.source import Fields, Source
from meshtrace.records.hardware import EngineLoad
from meshtrace.units import NS_PER_S
from meshtrace.version import __version__

SERVICE = "meshtrace-monitor"
_POLL_S = 0.5
_DISCOVER_S = 5.0
_FRESH_NS = NS_PER_S // 50  # However many apps ask, they force no more than fifty samples a second.


class _Loads(Source):
    """The engines' own figures, fetched on another thread: a busy engine may be slow to answer."""

    name = "engine"

    def __init__(self) -> None:
        self.latest: dict[str, EngineLoad] = {}

    def read(self) -> Fields:
        return {"loads": self.latest}


class Monitor(Collector):
    def __init__(self, named_urls: Sequence[str], token: str | None, interval_s: float) -> None:
        self.engines: list[snapshot.MonitoredEngine] = []
        self._named_urls = named_urls
        self._token = token
        self._run_id = uuid.uuid4().hex
        self._processes, self._loads = ProcessSource(), _Loads()
        self._sampler = Sampler([self._processes, self._loads, *host_sources()], interval_s)
        self._ceilings = StoredCeilings()
        self._metadata: dict[tuple[str, int | None], Metadata] = {}
        self._without_metrics: set[str] = set()
        self._metrics_app = metrics_app(self)

    def start(self) -> None:
        self.discover()
        self._sampler.stay_eager(math.inf)  # It cannot know when a request begins.
        self._sampler.start()

    def watch(self, stopped: threading.Event) -> None:
        discovered_at = time.monotonic()
        while not stopped.wait(_POLL_S):
            self._sampler.check_for_hang()
            if time.monotonic() - discovered_at >= _DISCOVER_S:
                discovered_at = time.monotonic()
                self.discover()
            self._poll_loads()
        self._sampler.stop()

    @faults.guarded
    def discover(self) -> None:
        seen = ports.all_listeners(PROGRAMS, in_containers=True)
        # An engine that listens on two addresses is still one engine.
        found = {one.url: one for one in {(one.pid, one.port): one for one in seen}.values()}
        seen_ports = {listener.port for listener in seen}
        engines, metadata = [], {}
        for url in (*found, *(url for url in self._named_urls if urlsplit(url).port not in seen_ports)):
            listener, port = found.get(url), urlsplit(url).port or 80
            kind = PROGRAMS[listener.program] if listener else UNKNOWN
            key = url, listener.pid if listener else None
            metadata[key] = self._metadata.get(key) or Metadata(url, listener.resolve if listener else None)
            if listener:
                self._processes.watch(url, listener.pid)
            # Most engines name a model's file, which only this host can read.
            facts = None if kind.serves_model_facts else look_up(kind, metadata[key], "")
            engines.append(snapshot.MonitoredEngine(url, kind.name, port, facts))
        self.engines, self._metadata, self._without_metrics = engines, metadata, set()

    def collect(self) -> Iterable[Family]:
        points = hardware_points(self._sampler.state(self._ceilings.current()))
        return gauge_families(SERVICE, [(names.INFO, (__version__, ""), 1), *points])

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        received_ns, path = time.monotonic_ns(), environ["PATH_INFO"]
        status, body, kind = (
            "404 Not Found",
            f"There are /metrics and {snapshot.ROUTE}.\n".encode(),
            "text/plain",
        )
        offered = environ.get("HTTP_AUTHORIZATION", "").encode("latin-1")
        if path == "/healthz":
            status, body = "200 OK", b"ok\n"
        elif self._token and not hmac.compare_digest(offered, f"Bearer {self._token}".encode()):
            status, body = "401 Unauthorized", b"Send the monitor's token as a bearer token.\n"
        elif path == "/metrics":
            return self._metrics_app(environ, start_response)
        elif path == snapshot.ROUTE:
            try:
                latest = self._snapshot(received_ns, parse_qs(environ.get("QUERY_STRING", "")))
                status, body, kind = "200 OK", snapshot.encode(latest), "application/json"
            except (ValueError, OverflowError):
                status, body = "400 Bad Request", b"back_s must be a number of seconds.\n"
        start_response(status, [("Content-Type", kind), ("Content-Length", str(len(body)))])
        return [body]

    def _snapshot(self, received_ns: int, query: dict[str, list[str]]) -> snapshot.MonitorSnapshot:
        start_ns = received_ns - round(float(query.get("back_s", ["10"])[0]) * NS_PER_S)
        run_id, _, after = query.get("after", [""])[0].partition(".")
        after_ns = int(after) if run_id == self._run_id else 0
        self._sampler.catch_up(received_ns - _FRESH_NS, timeout_s=0.25)
        samples = [
            one
            for one in self._sampler.history.covering(start_ns, time.monotonic_ns())
            if one.at_ns > after_ns
        ]
        return snapshot.MonitorSnapshot(
            received_ns, 0, self._run_id, samples, self.engines, self._ceilings.current()
        )

    @faults.guarded
    def _poll_loads(self) -> None:
        loads = {}
        for url in (
            one.key for one in self.engines if named(one.engine).load_series or named(one.engine) is UNKNOWN
        ):
            if url in self._without_metrics:
                continue
            try:
                status, page = fetch(f"{url}/metrics")
            except OSError:
                continue
            if status == 200 and (load := parse_load(page.decode(errors="replace"))):
                loads[url] = load
            else:
                self._without_metrics.add(url)
        self._loads.latest = loads
