"""The worker: it turns finished requests into verdicts, and hands them to their subscribers."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping, Sequence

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
from meshtrace.runtime import tallies
from meshtrace.runtime.allowance import Allowance, Detail
from meshtrace.runtime.baseline_store import BaselineStore
from meshtrace.runtime.call_analyser import CallAnalyser
from meshtrace.runtime.request_history import RequestHistory
from meshtrace.runtime.timeline_builder import build
from meshtrace.runtime.watcher import Watcher
from meshtrace.tracing import context
from meshtrace.tracing.calls import WireCall
from meshtrace.tracing.recorder import Recorder
from meshtrace.tracing.spans import LiveRequest

# Polling keeps wake-up calls out of the caller's path, except for one after a quiet spell.
_POLL_S = 0.1
_TICK_S = 1.0
_BATCH_REQUESTS = 32
_BETWEEN_COUNTS_S = 0.0002


class Worker:
    def __init__(
        self,
        recorder: Recorder,
        watcher: Watcher,
        discovery: Discovery,
        baselines: BaselineStore,
        metrics: Metrics,
        sinks: Sequence[Sink],
        subscribers: Sequence[Subscriber],
        others_cpu_s: Callable[[], float],
    ) -> None:
        """`others_cpu_s` is the time of the threads to which it hands its work."""
        self._recorder = recorder
        self._watcher = watcher
        self._backlog = recorder.backlog
        self._discovery = discovery
        self._baselines = baselines
        self._metrics = metrics
        self._sinks = sinks
        self._subscribers = subscribers
        self._calls = CallAnalyser(discovery, baselines, recorder.backlog)
        self._requests = RequestHistory()
        self._allowance = Allowance()
        self._others_cpu_s, self._others_spent_s = others_cpu_s, 0.0
        self._stopped = False
        self._ticked_at = time.monotonic()
        self._backlog.tally = lambda request: tallies.tally(request, self._requests)
        self.thread = threading.Thread(target=self._run, name="meshtrace-worker", daemon=True)

    def stop(self) -> None:
        self._stopped = True
        self._recorder.rouse()

    @faults.guarded
    def note_activity(self) -> None:
        recorder = self._recorder
        open_requests = recorder.open_requests.copy().values()
        self._metrics.note_activity(tallies.activity(open_requests, recorder.traffic, self._requests))

    def _run(self) -> None:
        context.attach(context.EMPTY)  # The thread may have been started inside a request.
        while not self._stopped:
            self._recorder.doze(_TICK_S - _POLL_S)
            self._backlog.wanted.wait(_POLL_S)
            self._backlog.wanted.clear()
            self._look_around()
            while not self._stopped and self._work():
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
            recorder.survey()
            self.note_activity()
            for tick in (*(sink.tick for sink in self._sinks), self._baselines.tick):
                faults.guarded(tick)()

    @faults.guarded
    def _work(self) -> bool:
        """One batch. Gives whether more can be done at once."""
        backlog = self._backlog
        self._metrics.count(backlog.take_tallies())
        awaited = backlog.is_awaited  # Somebody has asked for every verdict.
        if backlog.is_deferred and not awaited:
            return False
        unhurried = awaited or backlog.deferring
        detail = Detail.FULL if unhurried else self._allowance.detail(len(backlog), backlog.longest_wait_s)
        if detail == Detail.COUNTS_ONLY and self._allowance.left_s <= 0:
            self._count(backlog.take(_BATCH_REQUESTS))
            time.sleep(_BETWEEN_COUNTS_S)  # Lets go of the GIL.
            return True
        if not unhurried and self._allowance.left_s <= 0:
            return False
        if detail == Detail.COUNTS_ONLY:  # Of each batch, only the newest is in the sample.
            requests = backlog.take(_BATCH_REQUESTS)
            self._count(requests[:-1])
            requests = requests[-1:]
        else:
            requests = backlog.take(_BATCH_REQUESTS)
        calls = backlog.take_calls_of_open_requests(_BATCH_REQUESTS)
        if requests or calls:
            began_s, due_ns = time.thread_time(), min(one.end_ns for one in (*requests, *calls))
            try:
                with gil.patiently(due_ns, backlog.awaited):
                    self._process(requests, calls, detail, awaited)
            finally:
                backlog.complete(requests)
            before_s, self._others_spent_s = self._others_spent_s, self._others_cpu_s()
            self._allowance.spend(
                time.thread_time() - began_s + self._others_spent_s - before_s, len(requests)
            )
        return bool(requests) or len(calls) == _BATCH_REQUESTS

    def _count(self, requests: list[LiveRequest]) -> None:
        try:
            counted = [found for request in requests if (found := self._backlog.tally(request))]
            self._metrics.count(counted)
            if counted:
                faults.drop("verdict", len(counted))
        finally:
            self._backlog.complete(requests)

    @faults.guarded
    def _process(
        self, requests: list[LiveRequest], calls: list[WireCall], detail: Detail, urgent: bool
    ) -> None:
        self._watcher.let_catch_up()
        self._gather_readings(requests, calls, urgent)
        reports = [report for request in requests if (report := self._report(request, detail))]
        self._calls.analyse(calls, detail)
        for deliver in (*(sink.write for sink in self._sinks), *self._subscribers) if reports else ():
            gil.give_way()
            faults.guarded(deliver)(reports)

    @faults.guarded
    def _gather_readings(self, requests: list[LiveRequest], calls: list[WireCall], urgent: bool) -> None:
        spans = (*calls, *(span for one in requests for span in one.spans))
        endpoints = {span.endpoint for span in spans if isinstance(span, WireCall)}
        self._discovery.notice(endpoints)
        # A monitor's samples are pulled once, so the pull must serve the requests that are still open too.
        earliest_ns = min(one.start_ns for one in (*requests, *calls, *self._recorder.oldest_unassessed()))
        last_ns = max(one.end_ns for one in (*requests, *calls))
        self._discovery.catch_up(earliest_ns, last_ns, endpoints, urgent=urgent)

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

    def _report(self, request: LiveRequest, detail: Detail) -> FinishedRequest | None:
        try:
            if request.over_budget:
                return self._only_count(request, "queue_full")
            self._calls.analyse_calls_of(request, detail)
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
                local_engine=self._discovery.is_local(timeline),
                stage_spans=detail < Detail.NO_STAGE_SPANS,
            )
        except Exception:
            self._only_count(request, None)
            faults.contain("assessing a request")
            return None

    @faults.guarded
    def _only_count(self, request: LiveRequest, reason: str | None) -> None:
        if not request.aside and (found := self._backlog.tally(request)):
            self._metrics.count([found])
            if reason:
                faults.drop(reason)
