"""Off the request's path: where each engine runs, what its hardware did, and what its models are."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice

from meshtrace import faults
from meshtrace.discovery.endpoint import Endpoint, may_have_metrics
from meshtrace.discovery.load_reader import Activity, LoadReaders
from meshtrace.discovery.monitor_client import MonitorClient
from meshtrace.engines import UNKNOWN, identify, named
from meshtrace.engines.engine import Engine
from meshtrace.hardware import host_sources
from meshtrace.hardware.calibration import StoredCeilings
from meshtrace.hardware.host.processes import ProcessSource
from meshtrace.hardware.sampler import Sampler
from meshtrace.records.hardware import EngineLoad, ProcessReading, Readings, Sample
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import IN_PROCESS, ModelCall, Timeline
from meshtrace.settings import Settings
from meshtrace.tracing.calls import Traffic, WireCall
from meshtrace.units import NS_PER_S

_LOOKUP_WAIT_S = 1.0  # The longest that a verdict waits for an engine's or a monitor's answer.
_SAMPLE_WAIT_S = 0.5
_LOAD_WAIT_S = 0.15
_MOST_SITES = 64


class Discovery:
    """Only the worker calls it. Whatever may wait for the network runs on a thread of its own."""

    def __init__(self, settings: Settings, traffic: Mapping[str, Traffic]) -> None:
        self._traffic = traffic
        self._keys = settings.engine_keys
        self._loads = LoadReaders()
        self._processes = ProcessSource()
        self._processes.watch(IN_PROCESS, os.getpid(), children=False)
        self._interval_s = settings.sample_interval_s
        self.sampler = Sampler([self._processes, self._loads, *host_sources()], self._interval_s)
        self.ceilings = StoredCeilings()
        self._monitors = [MonitorClient(address, settings.monitor_token) for address in settings.monitors]
        self._sites: dict[str, Endpoint] = {}
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], threading.Event] | None] = (
            queue.SimpleQueue()
        )
        self._last_job = threading.Event()
        self._last_job.set()
        self._overdue = False

    def start(self) -> None:
        threading.Thread(target=self._run, name="meshtrace-discovery", daemon=True).start()
        if self._interval_s:
            self.sampler.start()

    def stop(self) -> None:
        self._jobs.put(None)
        self._loads.stop()
        self.sampler.stop()

    def notice(self, endpoints: Iterable[str]) -> None:
        """Starts to look for an engine as soon as it is called, so that its first call has readings."""
        for endpoint in endpoints:
            if endpoint != IN_PROCESS and endpoint not in self._sites and len(self._sites) < _MOST_SITES:
                site = self._sites[endpoint] = Endpoint(
                    endpoint,
                    self._processes,
                    self._monitors,
                    self._loads if self._interval_s else None,
                    partial(self._activity, endpoint),
                    self._keys.for_url(endpoint),
                )
                self._submit(site.locate)
        self._loads.wake()

    def catch_up(self, earliest_ns: int, end_ns: int, endpoints: Iterable[str], *, urgent: bool) -> None:
        """Gets the readings for requests that ran between these two times."""
        sites = [site for endpoint in endpoints if (site := self._sites.get(endpoint))]
        if self._last_job.is_set():
            for site in filter(Endpoint.needs_locating, sites):
                self._submit(site.locate)
        self._wait()
        if self._last_job.is_set():
            for monitor in {site.monitor for site in sites if site.monitor}:
                self._submit(lambda monitor=monitor: monitor.pull(earliest_ns))  # type: ignore[misc]
        for endpoint in endpoints:
            if reader := self._loads.get(endpoint):
                reader.catch_up(self._activity(endpoint).last_end_ns, _LOAD_WAIT_S)
        # A sample from just before the end serves as well, unless somebody is waiting anyway.
        self.sampler.catch_up(end_ns - (0 if urgent else round(self._interval_s * 0.5e9)), _SAMPLE_WAIT_S)
        self._wait()

    def engine_at(self, endpoint: str) -> Engine:
        """The engine that is known to be behind an endpoint, whatever its replies say."""
        return site.engine if (site := self._sites.get(endpoint)) else UNKNOWN

    def loads_around(self, endpoint: str, start_ns: int, end_ns: int) -> tuple[EngineLoad, EngineLoad] | None:
        """The engine's own figures from before a call had ended, and from after."""
        reader = self._loads.get(endpoint)
        return reader.around(start_ns, end_ns) if reader else None

    def samples(self, endpoint: str, start_ns: int, end_ns: int) -> list[tuple[int, ProcessReading]]:
        """The engine's process, from a little before a call to its end. Empty where it is not seen."""
        readings = self._readings(endpoint, start_ns - NS_PER_S, end_ns) or Readings()
        seen = ((sample.at_ns, sample.processes.get(readings.engine)) for sample in readings.samples)
        return [(at_ns, process) for at_ns, process in seen if process]

    def newest_child_ns(self, endpoint: str, start_ns: int, end_ns: int) -> int | None:
        readings = self._readings(endpoint, start_ns, end_ns)
        if readings is None or not readings.samples or readings.samples[-1].at_ns < start_ns:
            return None
        seen = (sample.processes.get(readings.engine) for sample in readings.samples)
        births = [process.newest_child_ns for process in seen if process and process.newest_child_ns]
        return max((birth for birth in births if birth <= end_ns), default=None)

    def readings(self, timeline: Timeline) -> dict[str, Readings]:
        root = timeline.root
        endpoints = {IN_PROCESS, *(span.call.endpoint for span in timeline.spans if span.call)}
        found = {endpoint: self._readings(endpoint, root.start_ns, root.end_ns) for endpoint in endpoints}
        return {endpoint: readings for endpoint, readings in found.items() if readings}

    def is_local(self, timeline: Timeline) -> bool:
        sites = (self._sites.get(span.call.endpoint) for span in timeline.spans if span.call)
        return not any(site and site.monitor for site in sites)

    def facts(
        self, timeline: Timeline, declared: Mapping[tuple[str, str], ModelFacts]
    ) -> dict[tuple[str, str], ModelFacts]:
        loaded = {
            span.parent for span in timeline.spans if span.kind == "stage" and span.phase == "model_load"
        }
        calls: dict[tuple[str, str], tuple[Endpoint, ModelCall]] = {}
        for index, span in enumerate(timeline.spans):
            call = span.call
            if call and span.generates and (site := self._sites.get(call.endpoint)):
                site.may_have_metrics |= may_have_metrics(named(call.engine))
                if call.split == "none" and not call.output_tokens:
                    continue
                calls[call.key] = site, call
                if site.claim_lookup(call.model, loaded_ns=span.end_ns if index in loaded else 0):
                    self._submit(lambda site=site, call=call: site.look_up(call.engine, call.model))  # type: ignore[misc]
        self._wait()

        found = {key: facts for key, (site, call) in calls.items() if (facts := site.facts(call.model))}
        for key, told in declared.items():
            known = found.get(key)
            found[key] = (
                told
                if known is None
                else replace(known, step_bytes=told.step_bytes or known.step_bytes, device=told.device)
            )
        return found

    def _readings(self, endpoint: str, start_ns: int, end_ns: int) -> Readings | None:
        site = self._sites.get(endpoint)
        if site and site.monitor and site.monitored:
            return site.monitor.readings(site.monitored.key, start_ns, end_ns)
        if endpoint == IN_PROCESS or (site and site.listener) or self._loads.get(endpoint):
            samples = self.sampler.history.covering(start_ns, end_ns)
            if endpoint == IN_PROCESS or (site and site.listener):
                return Readings(samples, self.ceilings.current(), endpoint)
            if any(endpoint in sample.loads for sample in samples):  # Its hardware is elsewhere.
                return Readings(tuple(Sample(one.at_ns, loads=one.loads) for one in samples), engine=endpoint)
        return None

    def _activity(self, endpoint: str) -> Activity:
        traffic, site = self._traffic.get(endpoint), self._sites.get(endpoint)
        if traffic is None or site is None:
            return Activity()
        # Any service may have a route called /chat, and only an engine is asked for its metrics.
        if not site.may_have_metrics:
            if not any(map(_may_reach_metrics, islice(traffic.in_flight.copy().values(), 1))):
                return Activity()
            site.may_have_metrics = True
        return Activity(bool(traffic.in_flight), traffic.ends_ns[-1] if traffic.ends_ns else 0)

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


def _may_reach_metrics(call: WireCall) -> bool:
    return may_have_metrics(identify(call.route.protocol, ())) and b'"model"' in (call.request_body or b"")
