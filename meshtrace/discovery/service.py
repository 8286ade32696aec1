"""Where each engine runs, what its hardware did, and what its models are. The app is seen from outside."""

from __future__ import annotations

import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from time import monotonic_ns

from meshtrace import faults
from meshtrace.calls.untraced import NewPrompts
from meshtrace.discovery import replicas
from meshtrace.discovery.endpoint import Endpoint, ServingEngine, may_have_metrics
from meshtrace.discovery.load_reader import Activity, LoadReader
from meshtrace.discovery.local_host import LocalHost
from meshtrace.discovery.monitor_client import MonitorClient
from meshtrace.discovery.workers import Workers
from meshtrace.engines import UNKNOWN, identify, named
from meshtrace.engines.engine import Engine
from meshtrace.records.hardware import EngineLoad, ProcessReading, Readings, Sample
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import IN_PROCESS, Interval, Timeline
from meshtrace.settings import Settings
from meshtrace.units import NS_PER_S

_LOOKUP_WAIT_S = 1.0  # The longest that a verdict waits for an engine's or a monitor's answer.
_SAMPLE_WAIT_S = 0.5
_LOAD_WAIT_S = 0.15
_REVIEW_GAP_NS = NS_PER_S // 20  # However busy an endpoint is, its engines are checked no more often.
_MOST_ENDPOINTS = 64
# Of a request's time at one endpoint. A call that is too short for a sample has no known server.
_MOST_UNATTRIBUTED_SHARE = 0.2
_NO_FACTS = ModelFacts()


class Discovery:
    """One thread calls it. Whatever may wait for the network runs on a thread of its own."""

    def __init__(self, settings: Settings, activity_at: Callable[[str], Activity]) -> None:
        """`activity_at` takes an endpoint's URL, and is called from other threads too."""
        self._settings = settings
        self._activity_at = activity_at
        self._local = local = LocalHost(
            settings.sample_interval_s, settings.engine_keys, memory_counters=settings.memory_counters
        )
        self.workers = Workers(local)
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
        self._next_review_ns: dict[tuple[str, str], int] = {}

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
                if self._may_review("scan", url) and endpoint.needs_scan(self._activity_at(url)):
                    self._look_for_engines(endpoint, endpoint.scan)
            elif url != IN_PROCESS and len(self._endpoints) < _MOST_ENDPOINTS:
                endpoint = self._endpoints[url] = Endpoint(url, self._settings, self._local, self._monitors)
                self._look_for_engines(endpoint, endpoint.locate)
        self._local.loads.wake()

    def call_ended(self) -> None:
        """Its engine's totals are read at once, before another call ends. Any thread may say so."""
        self._local.loads.wake()

    def catch_up(self, earliest_ns: int, end_ns: int, urls: Iterable[str], *, urgent: bool) -> None:
        """Gets the readings for requests that ran between these two times."""
        endpoints = [endpoint for url in urls if (endpoint := self._endpoints.get(url))]
        reviewed = [one for one in endpoints if urgent or self._may_review("place", one.url)]
        if self._last_job.is_set():
            for endpoint in reviewed:
                if endpoint.needs_locating():
                    self._look_for_engines(endpoint, endpoint.locate)
        self._wait()
        if self._last_job.is_set():
            for endpoint in reviewed:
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

    def claim(self, url: str, fingerprint: str) -> None:
        """In case the endpoint is `meshtrace proxy`."""
        endpoint = self._endpoints.get(url)
        if endpoint and endpoint.may_be_our_proxy:
            endpoint.claims.waiting.append(fingerprint)
            self._submit(endpoint.claims.send)

    def engine_at(self, url: str, start_ns: int = 0, end_ns: int = 0) -> Engine:
        """The engine that is known to be behind an endpoint, whatever its replies say."""
        endpoint = self._endpoints.get(url)
        if endpoint is None:
            return UNKNOWN
        return endpoint.engine(self._server(url, (start_ns, end_ns)) if end_ns else None)

    def known_facts(self, url: str, model: str) -> ModelFacts:
        """Of a model there, as last found out. It asks nothing."""
        endpoint = self._endpoints.get(url)
        return (endpoint and endpoint.last_facts.get(model)) or _NO_FACTS

    def loads_around(self, url: str, start_ns: int, end_ns: int) -> tuple[EngineLoad, EngineLoad] | None:
        """The engine's own figures from before a call had ended, and from after."""
        reader = self._reader(url, (start_ns, end_ns))
        return reader.around(start_ns, end_ns) if reader else None

    def new_prompts(self, url: str, start_ns: int, end_ns: int) -> list[NewPrompts]:
        """Of all callers, as the engine's slots showed them during a call."""
        reader = self._reader(url, (start_ns, end_ns))
        return reader.new_prompts(start_ns, end_ns) if reader else []

    def _reader(self, url: str, call: Interval) -> LoadReader | None:
        endpoint, loads = self._endpoints.get(url), self._local.loads
        if endpoint is None:
            return None
        server = self._server(url, call)
        known = [server.engine.key] if server else [one.key for one in endpoint.local_engines()]
        if len(known) == 1 and url in self._callers.get(known[0], ()):
            return loads.get(known[0])
        return None if endpoint.has_replicas else loads.get(url)

    def samples(self, url: str, start_ns: int, end_ns: int) -> list[tuple[int, ProcessReading]]:
        """The engine's process, from a little before a call to its end. Empty where it is not seen."""
        server = self._server(url, (start_ns, end_ns))
        if server is None:
            return []
        samples = server.host.samples(start_ns - NS_PER_S, end_ns)
        return [(one.at_ns, process) for one in samples if (process := one.processes.get(server.engine.key))]

    def engine_started_ns(self, url: str, start_ns: int, end_ns: int) -> int | None:
        server = self._server(url, (start_ns, end_ns))
        return server.engine.started_ns if server else None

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

    def readings(self, timeline: Timeline, pid: int) -> dict[str, Readings]:
        """By endpoint, for a request of the worker with this process id."""
        during, calls = (timeline.root.start_ns, timeline.root.end_ns), _calls_by_endpoint(timeline)
        may_name_a_gpu = calls.pop(IN_PROCESS, None)
        found = {url: one for url in calls if (one := self._readings(url, calls[url], during))}
        found[IN_PROCESS] = self.workers.readings(pid, *during)
        for url in found if may_name_a_gpu else ():
            if url == IN_PROCESS or not self._endpoints[url].monitor:
                found[url] = self.workers.numbered_for(pid, found[url])
        return found

    def is_local(self, timeline: Timeline) -> bool:
        endpoints = (self._endpoints.get(span.call.endpoint) for span in timeline.spans if span.call)
        return not any(endpoint and endpoint.monitor for endpoint in endpoints)

    def facts(
        self, timeline: Timeline, declared: Mapping[tuple[str, str], ModelFacts]
    ) -> dict[tuple[str, str], ModelFacts]:
        loaded = {
            span.parent for span in timeline.spans if span.kind == "stage" and span.phase == "model_load"
        }
        served: dict[tuple[str, str], tuple[Endpoint, ServingEngine | None]] = {}
        for index, span in enumerate(timeline.spans):
            call = span.call
            if (
                call
                and (span.generates or index in loaded)
                and not call.is_hosted
                and (endpoint := self._endpoints.get(call.endpoint))
            ):
                endpoint.may_have_metrics |= may_have_metrics(named(call.engine))
                server = self._server(call.endpoint, (span.start_ns, span.end_ns))
                answered = call.split != "none" or call.output_tokens or index in loaded
                was_too_long = call.failure and call.failure.reason == "context"  # So the model is served.
                if (answered or was_too_long) and (server or call.key not in served):
                    served[call.key] = endpoint, server
                    if endpoint.claim_lookup(server, call.model, span.end_ns if index in loaded else 0):
                        self._submit(partial(endpoint.look_up, server, call.engine, call.model))
        self._wait()

        looked_up = {key: endpoint.facts(server, key[1]) for key, (endpoint, server) in served.items()}
        found = {key: facts for key, facts in looked_up.items() if facts}
        for key, (_, server) in served.items() if loaded else ():
            if key in found and server and (started_ns := server.engine.started_ns):
                found[key] = replace(
                    found[key], engine_age_s=(timeline.root.start_ns - started_ns) / NS_PER_S
                )
        for key, told in declared.items():
            known = found.get(key)
            found[key] = (
                told
                if known is None
                else replace(known, step_bytes=told.step_bytes or known.step_bytes, device=told.device)
            )
        return found

    def _server(self, url: str, call: Interval) -> ServingEngine | None:
        endpoint = self._endpoints.get(url)
        return endpoint.server_of(call, self._listening_keys) if endpoint else None

    def _listening_keys(self) -> list[str]:
        return [key for endpoint in self._endpoints.values() for key in endpoint.listening_keys()]

    def _may_review(self, topic: str, url: str) -> bool:
        now_ns = monotonic_ns()
        if now_ns < self._next_review_ns.get((topic, url), 0) or not self._last_job.is_set():
            return False
        self._next_review_ns[topic, url] = now_ns + _REVIEW_GAP_NS
        return True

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
            one.key: (metadata, named(one.engine))
            for one in known
            if (metadata := endpoint.local_metadata(one.key))
        }
        if known:
            endpoint.may_have_metrics = True
        elif not endpoint.is_public and may_have_metrics(endpoint.engine(None)):
            pages[endpoint.url] = endpoint.metadata, endpoint.engine(None)
        callers = {key: urls - {endpoint.url} for key, urls in self._callers.items()}
        for key in pages:
            callers[key] = callers.get(key, frozenset()) | {endpoint.url}
        self._callers = {key: urls for key, urls in callers.items() if urls}
        for key in callers.keys() - self._callers.keys():
            local.loads.remove(key)
        for key, (metadata, engine) in pages.items():
            local.read_metrics(key, metadata, engine, partial(self._activity, key))

    def _activity(self, key: str) -> Activity:
        in_flight, last_end_ns = False, 0
        for url in self._callers.get(key, ()):
            endpoint, activity = self._endpoints[url], self._activity_at(url)
            # Any service may have a route called /chat, and only an engine is asked for its metrics.
            if activity.protocol and not endpoint.may_have_metrics:
                endpoint.may_have_metrics = may_have_metrics(identify(activity.protocol, ()))
            if endpoint.may_have_metrics:
                in_flight |= activity.in_flight
                last_end_ns = max(last_end_ns, activity.last_end_ns)
        return Activity(in_flight, last_end_ns)

    # The thread

    def _look_for_engines(self, endpoint: Endpoint, look: Callable[[], None]) -> None:
        self._submit(look)
        self._submit(partial(self._choose_pages, endpoint))

    def _submit(self, job: Callable[[], object]) -> None:
        self._overdue = self._overdue and not self._last_job.is_set()
        self._last_job = threading.Event()
        self._jobs.put((job, self._last_job))

    def _wait(self) -> None:
        """A lookup that hangs costs one wait, not one for each request."""
        if not (self._overdue or self._last_job.is_set()):
            self._overdue = not self._last_job.wait(_LOOKUP_WAIT_S)

    def _run(self) -> None:
        while entry := self._jobs.get():
            job, done = entry
            try:
                faults.guarded(job)()
            finally:
                done.set()


def _calls_by_endpoint(timeline: Timeline) -> dict[str, list[Interval]]:
    found = defaultdict(list)
    for span in timeline.spans:
        if span.call and not span.call.is_hosted:
            found[span.call.endpoint].append((span.start_ns, span.end_ns))
    return found
