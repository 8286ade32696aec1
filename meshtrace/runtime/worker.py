"""The worker: it turns finished requests into verdicts, and hands them to their subscribers."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping, Sequence

from meshtrace import faults, gil, limits
from meshtrace.diagnosis import conclude
from meshtrace.diagnosis.account import Account
from meshtrace.diagnosis.queues import without_unproven_queues
from meshtrace.diagnosis.readings.observe import observe
from meshtrace.diagnosis.usage import usage
from meshtrace.discovery.service import Discovery
from meshtrace.export.metrics import Metrics
from meshtrace.export.sink import Sink, Subscriber
from meshtrace.performance.critical_path import critical_times_ns
from meshtrace.records.conditions import ModelKey
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import Timeline
from meshtrace.records.verdict import Assessment, FinishedRequest
from meshtrace.runtime.baseline_store import BaselineStore
from meshtrace.runtime.call_analyser import CallAnalyser
from meshtrace.runtime.request_history import RequestHistory
from meshtrace.runtime.timeline_builder import build
from meshtrace.tracing import context
from meshtrace.tracing.calls import WireCall
from meshtrace.tracing.recorder import Recorder
from meshtrace.tracing.spans import LiveRequest

# Polling keeps wake-up calls out of the caller's path, except for one after a quiet spell.
_POLL_S = 0.1
_TICK_S = 1.0
_BATCH_REQUESTS = 128


class Worker:
    def __init__(
        self,
        recorder: Recorder,
        discovery: Discovery,
        baselines: BaselineStore,
        metrics: Metrics,
        sinks: Sequence[Sink],
        subscribers: Sequence[Subscriber],
    ) -> None:
        self._recorder = recorder
        self._discovery = discovery
        self._baselines = baselines
        self._metrics = metrics
        self._sinks = sinks
        self._subscribers = subscribers
        self._calls = CallAnalyser(discovery, baselines)
        self._requests = RequestHistory()
        self._stopped = False
        self._ticked_at = time.monotonic()
        self.thread = threading.Thread(target=self._run, name="meshtrace-worker", daemon=True)

    def stop(self) -> None:
        self._stopped = True
        self._recorder.rouse()

    def _run(self) -> None:
        context.attach(context.EMPTY)  # The thread may have been started inside a request.
        while not self._stopped:
            self._recorder.doze(_TICK_S - _POLL_S)
            urgent = self._recorder.wanted.wait(_POLL_S)
            self._recorder.wanted.clear()
            self._look_around()
            while not self._stopped and (requests := self._recorder.take(_BATCH_REQUESTS)):
                try:
                    with gil.patiently(0 if urgent else requests[0].end_ns, self._recorder.wanted):
                        self._process(requests, urgent)
                finally:
                    self._recorder.complete(requests)
                self._look_around()

    @faults.guarded
    def _look_around(self) -> None:
        recorder, discovery = self._recorder, self._discovery
        discovery.notice(tuple(recorder.traffic))
        if recorder.open_requests:
            discovery.sampler.stay_eager()
        if time.monotonic() - self._ticked_at >= _TICK_S:
            self._ticked_at = time.monotonic()
            discovery.sampler.check_for_hang()
            if overdue := recorder.end_open_requests("timeout", limits.REQUEST_AGE_S):
                faults.drop("request_age_limit", overdue)
            for tick in (*(sink.tick for sink in self._sinks), self._baselines.tick):
                faults.guarded(tick)()

    @faults.guarded
    def _process(self, requests: list[LiveRequest], urgent: bool) -> None:
        self._gather_readings(requests, urgent)
        reports = [report for request in requests if (report := self._report(request))]
        self._metrics.count_unassessed(self._recorder.take_overflow())
        for deliver in (*(sink.write for sink in self._sinks), *self._subscribers) if reports else ():
            gil.give_way()
            faults.guarded(deliver)(reports)

    @faults.guarded
    def _gather_readings(self, requests: list[LiveRequest], urgent: bool) -> None:
        endpoints = {span.endpoint for one in requests for span in one.spans if isinstance(span, WireCall)}
        self._discovery.notice(endpoints)
        # A monitor's samples are pulled once, so the pull must serve the requests that are still open too.
        concerned = (*requests, *self._recorder.oldest_unassessed())
        earliest_ns = min(request.start_ns for request in concerned)
        self._discovery.catch_up(earliest_ns, max(one.end_ns for one in requests), endpoints, urgent=urgent)

    def _assess(
        self, timeline: Timeline, declared: Mapping[ModelKey, ModelFacts], *, learn: bool
    ) -> Assessment:
        readings = self._discovery.readings(timeline)
        runs = observe(timeline, readings, self._discovery.facts(timeline, declared))
        timeline = without_unproven_queues(timeline, runs)
        account = Account(
            timeline, self._baselines.added_to(runs, timeline), critical_times_ns(timeline.spans)
        )
        gil.give_way()
        if learn:
            self._baselines.learn(account)
        return conclude(account, usage(account, readings))

    def _report(self, request: LiveRequest) -> FinishedRequest | None:
        discovery = self._discovery
        try:
            self._calls.analyse_calls_of(request)
            built = build(request, self._requests, self._recorder.identifiers)
            if built is None:
                return None
            timeline = built.timeline
            gil.give_way()
            assessment = self._assess(timeline, built.declared, learn=not request.aside)
            request.diagnosis = assessment.diagnosis
            if request.aside:
                return None
            self._requests.remember(assessment)
            trace = self._recorder.identifiers.trace_context(request)
            return FinishedRequest(
                assessment,
                trace.trace_id,
                trace.trace_flags.sampled,
                built.identities,
                trace.trace_state,
                remote_parent=bool(request.trace_parent and request.trace_parent.is_remote),
                local_engine=discovery.is_local(timeline),
            )
        except Exception:
            self._recorder.count_unassessed(request)
            faults.contain("assessing a request")
            return None
