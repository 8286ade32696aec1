"""Off the request's path: where each engine runs, what its hardware did, and what its models are."""

from __future__ import annotations

import os
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

from meshtrace import faults
from meshtrace.discovery import replicas
from meshtrace.discovery.endpoint import Endpoint, Server, may_have_metrics
from meshtrace.discovery.load_reader import Activity
from meshtrace.discovery.local_host import LocalHost
from meshtrace.discovery.monitor_client import MonitorClient
from meshtrace.engines import UNKNOWN, identify, named
from meshtrace.engines.engine import Engine
from meshtrace.protocols.request_body import fingerprint
from meshtrace.records.hardware import EngineLoad, ProcessReading, Readings, Sample
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import IN_PROCESS, Interval, Timeline
from meshtrace.settings import Settings
from meshtrace.tracing.calls import Traffic, WireCall
from meshtrace.units import NS_PER_S

_LOOKUP_WAIT_S = 1.0  # The longest that a verdict waits for an engine's or a monitor's answer.
_SAMPLE_WAIT_S = 0.5
_LOAD_WAIT_S = 0.15
_MOST_ENDPOINTS = 64
# Of a request's time at one endpoint. A call that is too short for a sample has no known server.
_MOST_UNATTRIBUTED_SHARE = 0.2


class Discovery:
    """Only the worker calls it. Whatever may wait for the network runs on a thread of its own."""

    def __init__(self, settings: Settings, traffic: Mapping[str, Traffic]) -> None:
        self._settings = settings
        self._traffic = traffic
        self._local = local = LocalHost(settings.sample_interval_s, settings.engine_keys)
        local.processes.watch(IN_PROCESS, os.getpid(), children=False)
        self.sampler, self.ceilings = local.sampler, local.ceilings
        self._monitors = [MonitorClient(address, settings.monitor_token) for address in settings.monitors]
        self._endpoints: dict[str, Endpoint] = {}
        self._callers: dict[str, frozenset[str]] = {}  # The endpoints that lead to each page that is read.
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], threading.Event] | None] = (
            queue.SimpleQueue()
        )
        self._last_job = threading.Event()
        self._last_job.set()
        self._overdue = False

    def start(self) -> None:
        threading.Thread(target=self._run, name="meshtrace-discovery", daemon=True).start()
        if self._settings.sample_interval_s:
            self.sampler.start()

    def stop(self) -> None:
        self._jobs.put(None)
        self._local.stop()

    def notice(self, urls: Iterable[str]) -> None:
        """Starts to look for an engine as soon as it is called, so that its first call has readings."""
        for url in urls:
            if endpoint := self._endpoints.get(url):
                if self._last_job.is_set() and endpoint.needs_scan(self._activity_at(url)):
                    self._look_for_engines(endpoint, endpoint.scan)
            elif url != IN_PROCESS and len(self._endpoints) < _MOST_ENDPOINTS:
                endpoint = self._endpoints[url] = Endpoint(url, self._settings, self._local, self._monitors)
                self._look_for_engines(endpoint, endpoint.locate)
        self._local.loads.wake()

    def catch_up(self, earliest_ns: int, end_ns: int, urls: Iterable[str], *, urgent: bool) -> None:
        """Gets the readings for requests that ran between these two times."""
        endpoints = [endpoint for url in urls if (endpoint := self._endpoints.get(url))]
        if self._last_job.is_set():
            for endpoint in endpoints:
                if endpoint.needs_locating():
                    self._look_for_engines(endpoint, endpoint.locate)
        self._wait()
        if self._last_job.is_set():
            for endpoint in endpoints:
                self._choose_pages(endpoint)
            for monitor in {endpoint.monitor for endpoint in endpoints if endpoint.monitor}:
                self._submit(partial(monitor.pull, earliest_ns))
        for key, callers in self._callers.items():
            if any(one.url in callers for one in endpoints) and (reader := self._local.loads.get(key)):
                reader.catch_up(min(self._activity(key).last_end_ns, end_ns), _LOAD_WAIT_S)
        # A sample from just before the end serves as well, unless somebody is waiting anyway.
        slack_ns = 0 if urgent else round(self._settings.sample_interval_s * NS_PER_S / 2)
        self.sampler.catch_up(end_ns - slack_ns, _SAMPLE_WAIT_S)
        self._wait()

    # About one call

    def claim(self, url: str, request_body: bytes | None) -> None:
        """In case the endpoint is `meshtrace proxy`."""
        endpoint = self._endpoints.get(url)
        if endpoint and endpoint.may_be_our_proxy:
            endpoint.claims.waiting.append(fingerprint(request_body))
            self._submit(endpoint.claims.send)

    def engine_at(self, url: str, start_ns: int = 0, end_ns: int = 0) -> Engine:
        """The engine that is known to be behind an endpoint, whatever its replies say."""
        endpoint = self._endpoints.get(url)
        if endpoint is None:
            return UNKNOWN
        return endpoint.engine(self._server(url, (start_ns, end_ns)) if end_ns else None)

    def known_facts(self, url: str, model: str) -> ModelFacts | None:
        """What was last found out about a model there. It asks nothing."""
        endpoint = self._endpoints.get(url)
        return endpoint.latest_facts.get(model) if endpoint else None

    def loads_around(self, url: str, start_ns: int, end_ns: int) -> tuple[EngineLoad, EngineLoad] | None:
        """The engine's own figures from before a call had ended, and from after."""
        server, endpoint, loads = (
            self._server(url, (start_ns, end_ns)),
            self._endpoints.get(url),
            self._local.loads,
        )
        if endpoint is None:
            return None
        known = [server.engine.key] if server else [one.key for one in endpoint.local_engines()]
        if len(known) == 1 and url in self._callers.get(known[0], ()):
            reader = loads.get(known[0])
        else:
            reader = None if endpoint.has_replicas else loads.get(url)
        return reader.around(start_ns, end_ns) if reader else None

    def samples(self, url: str, start_ns: int, end_ns: int) -> list[tuple[int, ProcessReading]]:
        """The engine's process, from a little before a call to its end. Empty where it is not seen."""
        server = self._server(url, (start_ns, end_ns))
        if server is None:
            return []
        samples = server.host.samples(start_ns - NS_PER_S, end_ns)
        return [(one.at_ns, process) for one in samples if (process := one.processes.get(server.engine.key))]

    def newest_child_ns(self, url: str, start_ns: int, end_ns: int) -> int | None:
        """When the process that holds the call's model was started, where that is not the one called."""
        server = self._server(url, (start_ns, end_ns))
        if server is None:
            return None
        if (started_ns := server.engine.started_ns) and start_ns <= started_ns <= end_ns:
            return started_ns
        seen = self.samples(url, start_ns, end_ns)
        if not seen or seen[-1][0] < start_ns:
            return None
        births = [process.newest_child_ns for _, process in seen if process.newest_child_ns]
        return max((birth for birth in births if birth <= end_ns), default=None)

    # About one request

    def readings(self, timeline: Timeline) -> dict[str, Readings]:
        during = timeline.root.start_ns, timeline.root.end_ns
        found = {
            url: self._readings(url, calls, during) for url, calls in _calls_by_endpoint(timeline).items()
        }
        found[IN_PROCESS] = self._local.readings(IN_PROCESS, *during)
        return {url: readings for url, readings in found.items() if readings}

    def is_local(self, timeline: Timeline) -> bool:
        endpoints = (self._endpoints.get(span.call.endpoint) for span in timeline.spans if span.call)
        return not any(endpoint and endpoint.monitor for endpoint in endpoints)

    def facts(
        self, timeline: Timeline, declared: Mapping[tuple[str, str], ModelFacts]
    ) -> dict[tuple[str, str], ModelFacts]:
        loaded = {
            span.parent for span in timeline.spans if span.kind == "stage" and span.phase == "model_load"
        }
        served: dict[tuple[str, str], tuple[Endpoint, Server | None]] = {}
        for index, span in enumerate(timeline.spans):
            call = span.call
            if call and span.generates and (endpoint := self._endpoints.get(call.endpoint)):
                endpoint.may_have_metrics |= may_have_metrics(named(call.engine))
                server = self._server(call.endpoint, (span.start_ns, span.end_ns))
                answered = call.split != "none" or call.output_tokens
                if answered and (server or call.key not in served):
                    served[call.key] = endpoint, server
                    if endpoint.claim_lookup(server, call.model, span.end_ns if index in loaded else 0):
                        self._submit(partial(endpoint.look_up, server, call.engine, call.model))
        self._wait()

        looked_up = {key: endpoint.facts(server, key[1]) for key, (endpoint, server) in served.items()}
        found = {key: facts for key, facts in looked_up.items() if facts}
        for key, told in declared.items():
            known = found.get(key)
            found[key] = (
                told
                if known is None
                else replace(known, step_bytes=told.step_bytes or known.step_bytes, device=told.device)
            )
        return found

    def _server(self, url: str, call: Interval) -> Server | None:
        endpoint = self._endpoints.get(url)
        direct = (key for other in self._endpoints.values() for key in other.listening_keys())
        return endpoint.server_of(call, direct) if endpoint else None

    def _readings(self, url: str, calls: list[Interval], during: Interval) -> Readings | None:
        servers = [(call, self._server(url, call)) for call in calls]
        known = [(call, server) for call, server in servers if server]
        unattributed_ns = sum(end - start for (start, end), server in servers if server is None)
        if known and unattributed_ns <= _MOST_UNATTRIBUTED_SHARE * sum(end - start for start, end in calls):
            host, first = known[0][1]
            readings = host.readings(first.key, *during)
            if all(server.engine.key == first.key for _, server in known):
                return readings
            if all(server.host is host for _, server in known):
                return replicas.joined(readings, [(call, server.engine.key) for call, server in known])
        samples = self._local.samples(*during)
        if any(url in sample.loads for sample in samples) and not self._endpoints[url].has_replicas:
            # Its own figures are known, but this host's hardware is not its hardware.
            return Readings(tuple(Sample(one.at_ns, loads=one.loads) for one in samples), engine=url)
        return None

    # The engines' metrics pages

    def _choose_pages(self, endpoint: Endpoint) -> None:
        """An engine's process is asked directly, since a proxy may hide its page or give another's."""
        local, known = self._local, endpoint.local_engines()
        pages = {
            one.key: metadata
            for one in known
            if named(one.engine).load_series and (metadata := endpoint.local_metadata(one.key))
        }
        if known:
            endpoint.may_have_metrics = True
        elif not endpoint.is_public and may_have_metrics(endpoint.engine(None)):
            pages[endpoint.url] = endpoint.metadata
        callers = {key: urls - {endpoint.url} for key, urls in self._callers.items()}
        for key in pages:
            callers[key] = callers.get(key, frozenset()) | {endpoint.url}
        self._callers = {key: urls for key, urls in callers.items() if urls}
        for key in callers.keys() - self._callers.keys():
            local.loads.remove(key)
        for key, metadata in pages.items():
            local.read_metrics(key, metadata, partial(self._activity, key))

    def _activity(self, key: str) -> Activity:
        found = [self._activity_at(url) for url in self._callers.get(key, ()) if self._is_an_engine(url)]
        return Activity(
            any(one.in_flight for one in found), max((one.last_end_ns for one in found), default=0)
        )

    def _activity_at(self, url: str) -> Activity:
        traffic = self._traffic.get(url) or Traffic()
        oldest = _oldest_call(traffic)
        return Activity(
            bool(oldest), traffic.ends_ns[-1] if traffic.ends_ns else 0, oldest.start_ns if oldest else 0
        )

    def _is_an_engine(self, url: str) -> bool:
        """Any service may have a route called /chat, and only an engine is asked for its metrics."""
        endpoint = self._endpoints[url]
        if not endpoint.may_have_metrics and (call := _oldest_call(self._traffic.get(url) or Traffic())):
            names_a_model = b'"model"' in (call.request_body or b"")
            endpoint.may_have_metrics |= names_a_model and may_have_metrics(identify(call.route.protocol, ()))
        return endpoint.may_have_metrics

    # The thread

    def _look_for_engines(self, endpoint: Endpoint, look: Callable[[], None]) -> None:
        self._submit(look)
        self._submit(partial(self._choose_pages, endpoint))

    def _submit(self, job: Callable[[], object]) -> None:
        self._overdue = self._overdue and not self._last_job.is_set()
        self._last_job = threading.Event()
        self._jobs.put((job, self._last_job))

    def _wait(self) -> None:
        """A lookup that hangs costs the worker one wait, not one for each request."""
        if not self._overdue:
            self._overdue = not self._last_job.wait(_LOOKUP_WAIT_S)

    def _run(self) -> None:
        while entry := self._jobs.get():
            job, done = entry
            try:
                faults.guarded(job)()
            finally:
                done.set()


def _oldest_call(traffic: Traffic) -> WireCall | None:
    return next(iter(traffic.in_flight.copy().values()), None)


def _calls_by_endpoint(timeline: Timeline) -> dict[str, list[Interval]]:
    found = defaultdict(list)
    for span in timeline.spans:
        if span.call and span.call.endpoint != IN_PROCESS:
            found[span.call.endpoint].append((span.start_ns, span.end_ns))
    return found
