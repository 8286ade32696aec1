"""Runs beside an engine: serves the host's gauges to Prometheus, and its recent readings to apps."""

from __future__ import annotations

import math
import threading
import time
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import parse_qs

from meshtrace import faults
from meshtrace.discovery import ports, snapshot
from meshtrace.discovery.load_reader import Activity
from meshtrace.discovery.local_host import LocalHost
from meshtrace.engines import UNKNOWN, look_up, named
from meshtrace.engines.engine import Engine
from meshtrace.engines.metadata import Metadata
from meshtrace.export import names, prometheus
from meshtrace.export.gauges import hardware_points
from meshtrace.export.totals import Totals
from meshtrace.export.wsgi import carries_token, respond
from meshtrace.records.model import ModelFacts
from meshtrace.settings import EngineKeys, origin
from meshtrace.units import NS_PER_S
from meshtrace.version import __version__

SERVICE = "meshtrace-monitor"
_POLL_S = 0.25
_LOOK_UP_EVERY_NS = 5 * NS_PER_S
_SCAN_COST_MULTIPLE = 100  # Scans take 1% of a core, unless that would leave more than 5 s between them.
_FRESH_NS = NS_PER_S // 50  # However many apps ask, they force no more than fifty samples a second.
_NEEDS_A_TOKEN = b"Send the monitor's token as a bearer token.\n"
_ROUTES = f"There are /metrics and {snapshot.ROUTE}.\n".encode()


class Monitor:
    def __init__(
        self,
        named_urls: Sequence[str],
        token: str | None,
        interval_s: float,
        keys: EngineKeys,
        *,
        only_named: bool = False,
    ) -> None:
        """With `only_named`, it looks only for the engines that `named_urls` lead to, and asks no other."""
        self._host = LocalHost(interval_s, keys, whole_host=True, memory_counters=True)
        self._named = {url: Metadata(url, api_key=keys.for_url(url)) for url in named_urls}
        self._only_at = (
            [(ports.addresses_of(host), port) for _, host, port in map(origin, named_urls)]
            if only_named
            else None
        )
        self._token = token
        self._run_id = uuid.uuid4().hex
        self._facts: dict[str, ModelFacts | None] = {}
        self._scraped: set[str] = set()  # The engines that are read between calls too.
        self._scanned_ns = self._looked_up_ns = 0
        self._metrics_app = prometheus.page(SERVICE, Totals(), self._gauges)

    @property
    def engines(self) -> list[snapshot.SeenEngine]:
        seen = [one for one in self._host.engines if not one.ended]
        taken = {one.port for one in seen}
        unseen = (snapshot.SeenEngine(url, UNKNOWN.name, origin(url)[2]) for url in self._named)
        engines = (*seen, *(one for one in unseen if one.port not in taken))
        return [replace(one, facts=self._facts.get(one.key)) for one in engines]

    def start(self) -> None:
        self._discover()
        self._host.sampler.stay_eager(math.inf)  # It cannot know when a request begins.
        self._host.sampler.start()

    def watch(self, stopped: threading.Event) -> None:
        while not stopped.wait(_POLL_S):
            self._host.sampler.check_for_hang()
            self._host.loads.wake()
            gap_ns = min(_SCAN_COST_MULTIPLE * self._host.scan_cost_ns, _LOOK_UP_EVERY_NS)
            if time.monotonic_ns() - self._scanned_ns >= gap_ns:
                self._discover()
        self._host.stop()

    def _gauges(self) -> list[names.Point]:
        points = hardware_points(self._host.sampler.state(self._host.ceilings.current()))
        return [(names.INFO, (__version__, ""), 1), *points]

    @faults.guarded
    def _discover(self) -> None:
        host = self._host
        self._scanned_ns = time.monotonic_ns()
        changed = host.scan(self._only_at, relays=any(host.is_working(one.key) for one in host.engines))
        host.watch([one.key for one in host.engines])
        if not changed and self._looked_up_ns and self._scanned_ns - self._looked_up_ns < _LOOK_UP_EVERY_NS:
            return
        self._looked_up_ns, facts = self._scanned_ns, {}
        for one in filter(self._may_ask, self.engines):
            engine = named(one.engine)
            if metadata := host.metadata(one.key) or self._named.get(one.key):
                if engine.load_series or engine is UNKNOWN:
                    self._find_metrics(one.key, engine, metadata)
                    host.read_metrics(one.key, metadata, engine, partial(self._activity, one.key))
                # Most engines name a model's file, which only this host can read.
                facts[one.key] = None if engine.serves_model_facts else look_up(engine, metadata, "")
        self._facts = facts

    def _find_metrics(self, key: str, engine: Engine, metadata: Metadata) -> None:
        if key in self._scraped or metadata.may_sleep:
            return
        if not engine.slots_page or metadata.text("/metrics"):
            self._scraped.add(key)

    def _activity(self, key: str) -> Activity:
        """An idle llama-server logs each request for its slots, so it is left alone unless metrics are on."""
        return Activity(in_flight=key in self._scraped or self._host.is_working(key))

    def _may_ask(self, engine: snapshot.SeenEngine) -> bool:
        if self._only_at is None or engine.key in self._named:
            return True
        return any(
            engine.key == self._host.key_at(addresses, port) or port in engine.relay_ports
            for addresses, port in self._only_at
        )

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        received_ns, path = time.monotonic_ns(), environ["PATH_INFO"]
        if path == "/healthz":
            return respond(start_response, "200 OK", b"ok\n")
        if self._token and not carries_token(environ.get("HTTP_AUTHORIZATION", ""), self._token):
            return respond(start_response, "401 Unauthorized", _NEEDS_A_TOKEN)
        if path == "/metrics":
            return self._metrics_app(environ, start_response)
        if path != snapshot.ROUTE:
            return respond(start_response, "404 Not Found", _ROUTES)
        try:
            body = snapshot.encode(self._snapshot(received_ns, parse_qs(environ.get("QUERY_STRING", ""))))
        except (ValueError, OverflowError):
            return respond(start_response, "400 Bad Request", b"back_s must be a number of seconds.\n")
        return respond(start_response, "200 OK", body, "application/json")

    def _snapshot(self, received_ns: int, query: dict[str, list[str]]) -> snapshot.MonitorSnapshot:
        start_ns = received_ns - round(float(query.get("back_s", ["10"])[0]) * NS_PER_S)
        run_id, _, after = query.get("after", [""])[0].partition(".")
        after_ns = int(after) if run_id == self._run_id else 0
        self._host.sampler.catch_up(received_ns - _FRESH_NS, timeout_s=0.25)
        samples = [
            one
            for one in self._host.sampler.history.covering(start_ns, time.monotonic_ns())
            if one.at_ns > after_ns
        ]
        return snapshot.MonitorSnapshot(
            received_ns, 0, self._run_id, samples, self.engines, self._host.ceilings.current()
        )
