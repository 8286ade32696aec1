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
from meshtrace.discovery.load_reader import Activity, LoadReader, LoadReaders
from meshtrace.engines import PROGRAMS, UNKNOWN, look_up
from meshtrace.engines.metadata import Metadata
from meshtrace.export import names
from meshtrace.export.gauges import hardware_points
from meshtrace.export.http_server import metrics_app
from meshtrace.export.prometheus import gauge_families
from meshtrace.hardware import host_sources
from meshtrace.hardware.calibration import StoredCeilings
from meshtrace.hardware.host.processes import ProcessSource
from meshtrace.hardware.sampler import Sampler
from meshtrace.settings import EngineKeys
from meshtrace.units import NS_PER_S
from meshtrace.version import __version__

SERVICE = "meshtrace-monitor"
_POLL_S = 0.5
_DISCOVER_S = 5.0
_FRESH_NS = NS_PER_S // 50  # However many apps ask, they force no more than fifty samples a second.


class Monitor(Collector):
    def __init__(
        self, named_urls: Sequence[str], token: str | None, interval_s: float, keys: EngineKeys
    ) -> None:
        self._keys = keys
        self.engines: list[snapshot.MonitoredEngine] = []
        self._named_urls = named_urls
        self._token = token
        self._run_id = uuid.uuid4().hex
        self._processes, self._loads = ProcessSource(), LoadReaders()
        self._sampler = Sampler([self._processes, self._loads, *host_sources()], interval_s)
        self._ceilings = StoredCeilings()
        self._metadata: dict[tuple[str, int | None], Metadata] = {}
        self._metrics_app = metrics_app(self)

    def start(self) -> None:
        self.discover()
        self._sampler.stay_eager(math.inf)  # It cannot know when a request begins.
        self._sampler.start()

    def watch(self, stopped: threading.Event) -> None:
        discovered_at = time.monotonic()
        while not stopped.wait(_POLL_S):
            self._sampler.check_for_hang()
            self._loads.wake()
            if time.monotonic() - discovered_at >= _DISCOVER_S:
                discovered_at = time.monotonic()
                self.discover()
        self._loads.stop()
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
            api_key = self._keys.for_url(url)
            metadata[key] = self._metadata.get(key) or (
                listener.metadata(url, api_key) if listener else Metadata(url, api_key=api_key)
            )
            if key not in self._metadata and (kind.load_series or kind is UNKNOWN):
                self._loads.add(url, LoadReader(metadata[key], lambda: Activity(in_flight=True)))
            if listener:
                self._processes.watch(url, listener.pid)
            # Most engines name a model's file, which only this host can read.
            facts = None if kind.serves_model_facts else look_up(kind, metadata[key], "")
            engines.append(snapshot.MonitoredEngine(url, kind.name, port, facts))
        for url in {url for url, _ in self._metadata} - {url for url, _ in metadata}:
            self._loads.remove(url)
        self.engines, self._metadata = engines, metadata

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
