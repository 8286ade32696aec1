"""Off the request's path: where each engine runs, what its hardware did, and what its models are."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from meshtrace import faults
from meshtrace.discovery.endpoint import Endpoint
from meshtrace.discovery.monitor_client import MonitorClient
from meshtrace.hardware import host_sources
from meshtrace.hardware.calibration import StoredCeilings
from meshtrace.hardware.host.processes import ProcessSource
from meshtrace.hardware.sampler import Sampler
from meshtrace.records.hardware import Readings
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import IN_PROCESS, ModelCall, Timeline
from meshtrace.settings import Settings

_LOOKUP_WAIT_S = 1.0  # The longest that a verdict waits for an engine's or a monitor's answer.
_SAMPLE_WAIT_S = 0.5
_MOST_SITES = 64


class Discovery:
    """Only the worker calls it. Whatever may wait for the network runs on a thread of its own."""

    def __init__(self, settings: Settings) -> None:
        self._processes = ProcessSource()
        self._processes.watch(IN_PROCESS, os.getpid(), children=False)
        self._interval_s = settings.sample_interval_s
        self.sampler = Sampler([self._processes, *host_sources()], self._interval_s)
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
        self.sampler.stop()

    def notice(self, endpoints: Iterable[str]) -> None:
        """Starts to look for an engine as soon as it is called, so that its first call has readings."""
        for endpoint in endpoints:
            if endpoint != IN_PROCESS and endpoint not in self._sites and len(self._sites) < _MOST_SITES:
                site = self._sites[endpoint] = Endpoint(endpoint, self._processes, self._monitors)
                self._submit(site.locate)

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
        # A sample from just before the end serves as well, unless somebody is waiting anyway.
        self.sampler.catch_up(end_ns - (0 if urgent else round(self._interval_s * 0.5e9)), _SAMPLE_WAIT_S)
        self._wait()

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
            if call and span.generates and call.split != "none" and (site := self._sites.get(call.endpoint)):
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
        if endpoint == IN_PROCESS or (site and site.listener):
            return Readings(
                self.sampler.history.covering(start_ns, end_ns), self.ceilings.current(), endpoint
            )
        return None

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
