"""Counts every call and request, in the order in which they came, and explains those that it has time for."""

from __future__ import annotations

import threading
from collections import deque
from operator import attrgetter
from time import monotonic
from typing import NamedTuple

from meshtrace import faults
from meshtrace.analyser.baseline_store import BaselineStore
from meshtrace.analyser.call_analyser import CallAnalyser, analyse_local
from meshtrace.analyser.ledger import LedgerCall, Ledgers
from meshtrace.analyser.outputs import Outputs
from meshtrace.analyser.request_history import RequestHistory
from meshtrace.analyser.timeline_builder import BuiltRequest, build
from meshtrace.analyser.worker import Calls, Worker
from meshtrace.diagnosis import conclude
from meshtrace.diagnosis.account import Account
from meshtrace.diagnosis.drafts import with_unreported_drafts
from meshtrace.diagnosis.readings.observe import observe
from meshtrace.diagnosis.usage import usage
from meshtrace.diagnosis.waits import without_unproven_queues
from meshtrace.discovery.service import Discovery
from meshtrace.hardware import calibration
from meshtrace.performance.critical_path import critical_times_ns
from meshtrace.records.events import CALLS_EVERY_S, Flush, LocalCallEnded, RequestEnded, Status
from meshtrace.records.replies import Progress
from meshtrace.records.timeline import UNKNOWN_ENGINE
from meshtrace.records.verdict import Assessment
from meshtrace.settings import Settings

MOST_LAG_S = 2.0
_SETTLE_S = 1.25 * CALLS_EVERY_S  # By then, every worker has told of the calls that overlapped one.
_BATCH_S = 0.25  # Requests cost far less in a batch, while the code is in the CPU's cache.
_POLL_S = 0.1
_FLUSH_POLL_S = 0.002
_TICK_S = 1.0
_ACTIVE_S = 1.5  # A worker's status says each second whether it has open requests.
_BATCH_ITEMS = 128
_SHORT_QUEUE_SPANS = 512  # A queue this short is late from a wait for readings, and not from overload.
_FULL_QUEUE_SPANS = 100_000
_SATURATED_S = 0.5
_LAST_MOMENT_S = 0.5  # Of a worker's exit, in which its requests are only counted.
_START, _END = attrgetter("start_ns"), attrgetter("end_ns")


class WholeRequest(NamedTuple):
    ended: RequestEnded
    calls: Calls


class Gone:
    """A worker's connection has ended."""


Item = LedgerCall | LocalCallEnded | WholeRequest | Status | Flush | Gone


class _Queued(NamedTuple):
    at: float
    spans: int
    worker: Worker
    item: Item


class Explainer:
    """The intake adds to its queue. All else runs on its own thread."""

    def __init__(self, settings: Settings, service: str, ledgers: Ledgers) -> None:
        self.is_ending = False
        self.intake_busy_since = 0.0
        self._ledgers = ledgers
        self._discovery = discovery = Discovery(settings, ledgers.activity_at)
        self.outputs = Outputs(
            settings, service, lambda: discovery.sampler.state(discovery.ceilings.current())
        )
        cache = calibration.path()
        self._baselines = BaselineStore(
            cache.with_name(cache.name.replace("calibration", "baselines")), service
        )
        self._calls = CallAnalyser(discovery, self._baselines, ledgers.digests)
        self._requests = RequestHistory()
        self._queue: deque[_Queued] = deque()
        self._added_spans = self._taken_spans = 0  # One thread writes each.
        self._patience: deque[float] = deque()  # Until when each queued flush waits for verdicts.
        self._joined: deque[Worker] = deque()
        self._wake = threading.Event()
        self._active_until = self._ticked_at = 0.0
        self._finish_by: float | None = None
        self._thread = threading.Thread(target=self._run, name="meshtrace-explainer", daemon=True)
        discovery.start()
        self._thread.start()

    # For the intake

    def add(self, worker: Worker, item: Item) -> None:
        now, spans = monotonic(), len(item.ended.spans) if isinstance(item, WholeRequest) else 0
        if isinstance(item, Flush):
            self._patience.append(now + item.timeout_s - _LAST_MOMENT_S * (item.reach == "exit"))
        self._added_spans += spans
        self._queue.append(_Queued(now, spans, worker, item))
        if isinstance(item, LedgerCall):
            self._discovery.call_ended()
        if isinstance(item, Flush):
            self._wake.set()
        elif not isinstance(item, Status) or item.open:
            self._stay_active(now)

    def note_worker(self, worker: Worker) -> None:
        """It has come, or has said what it wants."""
        self._joined.append(worker)
        self._wake.set()

    def note_call(self) -> None:
        self._stay_active(monotonic())

    @property
    def is_full(self) -> bool:
        return self._added_spans - self._taken_spans > _FULL_QUEUE_SPANS

    def finish(self, timeout_s: float) -> None:
        """The last worker has gone."""
        self._finish_by = monotonic() + timeout_s
        self._wake.set()
        self._thread.join(2 * timeout_s)

    def _stay_active(self, now: float) -> None:
        was_idle, self._active_until = now > self._active_until, now + _ACTIVE_S
        if was_idle:
            self._wake.set()

    # The thread

    def _run(self) -> None:
        while self._finish_by is None or self._queue:
            is_active = self._queue or monotonic() < self._active_until
            self._wake.wait(_FLUSH_POLL_S if self.outputs.is_flushing else _POLL_S if is_active else _TICK_S)
            self._wake.clear()
            self._keep_house()
            if self._queue and (self._is_awaited or monotonic() - self._queue[0].at >= _SETTLE_S + _BATCH_S):
                while self._queue and self._work():
                    self._keep_house()
        self._discovery.stop()
        self._bring_up_to_date()
        self.outputs.close(self._finish_by - monotonic())

    @faults.guarded
    def _keep_house(self) -> None:
        now, discovery = monotonic(), self._discovery
        self._take_in_workers()
        if now < self._active_until:
            discovery.notice(tuple(self._ledgers.by_endpoint))
            discovery.sampler.stay_eager()
        if now - self._ticked_at >= _TICK_S:
            self._ticked_at = now
            discovery.sampler.check_for_hang()
            self.outputs.metrics.tick(self._ledgers)
            self._baselines.tick()
        self.outputs.answer_flushes(may_close=self.is_ending and not self._patience)

    def _take_in_workers(self) -> None:
        while self._joined:
            worker = self._joined.popleft()
            self.outputs.metrics.add(worker)
            self._discovery.workers.joined(worker.pid, dict(worker.wants.own_readings or ()))
            if worker.wants.own_readings is not None:
                self._discovery.workers.engine_called(worker.pid)

    @faults.guarded
    def _bring_up_to_date(self) -> None:
        self._take_in_workers()
        self.outputs.metrics.tick(self._ledgers)
        if self.is_ending:
            self._baselines.save()

    def _work(self) -> bool:
        """One batch. Gives whether more is due."""
        now, batch = monotonic(), list[_Queued]()
        is_behind, is_awaited = self._is_behind(now), self._is_awaited
        while (
            self._queue and len(batch) < _BATCH_ITEMS and (is_awaited or now - self._queue[0].at >= _SETTLE_S)
        ):
            batch.append(self._queue.popleft())
            self._taken_spans += batch[-1].spans
            if isinstance(batch[-1].item, Flush):
                break
        explains = not is_behind or any(one.worker.wants.reports for one in batch)
        self._settle_calls([one.item for one in batch], explains=explains, urgent=is_awaited)
        for queued in batch:
            if isinstance(queued.item, Flush):
                self._deliver(batch)
                self._patience.popleft()
            self._deal_with(queued, explains=explains)
        self._deliver(batch)
        return len(batch) == _BATCH_ITEMS or (is_awaited and bool(batch))

    @property
    def _is_awaited(self) -> bool:
        return bool(self._patience) or self._finish_by is not None

    def _is_behind(self, now: float) -> bool:
        if self.intake_busy_since and now - self.intake_busy_since > _SATURATED_S:  # Facts come first.
            return not self._patience or now > self._patience[0]
        if self._added_spans - self._taken_spans <= _SHORT_QUEUE_SPANS:
            return False
        return now > (self._patience[0] if self._patience else self._queue[0].at + MOST_LAG_S)

    @faults.guarded
    def _settle_calls(self, items: list[Item], *, explains: bool, urgent: bool) -> None:
        calls = {one: None for one in items if isinstance(one, LedgerCall) and one.exchange}
        requests = [one for one in items if isinstance(one, WholeRequest)]
        roots = [request.ended.spans[0] for request in requests]
        if explains and (calls or requests):
            called = {
                one for request in requests for one in request.calls.values() if isinstance(one, LedgerCall)
            }
            end_ns = max(map(_END, (*calls, *roots)))
            # Those that ended a moment later may have shared the engine with these.
            for ledger in {one.ledger for one in called}:
                calls |= dict.fromkeys(ledger.ended_calls_that_began_by(end_ns))
            during = min(map(_START, (*calls, *roots))), max(map(_END, (*calls, *roots)))
            self._gather_readings({one.endpoint for one in (*calls, *called)}, *during, urgent)
        for call in sorted(calls, key=_END):
            faults.guarded(self._calls.settle)(call, explain=explains)
            if call.facts and not call.remote:
                self._discovery.claim(call.endpoint, call.fingerprint)

    @faults.guarded
    def _gather_readings(self, endpoints: set[str], start_ns: int, end_ns: int, urgent: bool) -> None:
        self._discovery.notice(endpoints)
        # A monitor's samples are pulled once, so the pull must serve the requests that are still open too.
        statuses = (worker.status for worker in self.outputs.metrics.workers if worker.status.open)
        open_ns = (one.at_ns - round(one.open[0].request.age_s * 1e9) for one in statuses)
        self._discovery.catch_up(min((start_ns, *open_ns)), end_ns, endpoints, urgent=urgent)

    @faults.guarded
    def _deal_with(self, queued: _Queued, *, explains: bool) -> None:
        worker, metrics = queued.worker, self.outputs.metrics
        match item := queued.item:
            case LedgerCall(facts=facts) if facts and item.counts and not item.was_counted:
                item.was_counted = True
                engine = facts.call.engine
                engine = self._discovery.engine_at(item.endpoint).name if engine == UNKNOWN_ENGINE else engine
                ending = item.end_ns - item.start_ns, facts.outcome, facts.error_type
                metrics.count_call(worker, facts.call, engine, *ending, metered=item.metered)
                metrics.count_use(worker, item.agent, item.analysed.call if item.analysed else facts.call)
            case LocalCallEnded(ending=end):
                ending = end.end_ns - item.start_ns, end.outcome, end.error_type
                metrics.count_call(
                    worker, analyse_local(item).call, item.engine, *ending, metered=end.metered
                )
            case WholeRequest():
                worker.counted_number = item.ended.number
                self._finish_request(worker, item, explains=explains)
            case Status():
                metrics.note_status(worker, item)
            case Flush():
                if item.reach != "verdicts":
                    self._bring_up_to_date()
                self.outputs.begin_flush(worker, item, queued.at, is_ending=self.is_ending)
            case Gone():
                self._take_in_workers()
                metrics.forget(worker)
                if all(other.pid != worker.pid for other in metrics.workers):
                    self._discovery.workers.left(worker.pid)

    def _finish_request(self, worker: Worker, request: WholeRequest, *, explains: bool) -> None:
        ended = request.ended
        on_the_wire = [one for one in request.calls.values() if isinstance(one, LedgerCall) and one.facts]
        explains = explains and all(call.analysed for call in on_the_wire)
        for call in on_the_wire if explains else ():
            faults.guarded(self._calls.add_sharing)(call)
        built = None if ended.claimed else build(ended, request.calls, self._requests)
        if built is None:
            self.outputs.add_nothing(worker, ended)
            return
        assessment = None
        try:
            if explains and built.is_whole:
                assessment = self._assess(worker, built, learn=not ended.aside)
        finally:  # A fault of ours costs the explanation, and not the count.
            is_local = assessment is not None and self._discovery.is_local(built.timeline)
            self.outputs.add(worker, ended, built, assessment, is_local=is_local)

    def _assess(self, worker: Worker, built: BuiltRequest, *, learn: bool) -> Assessment:
        timeline = self._requests.with_the_work_ahead(built.timeline)
        readings = self._discovery.readings(timeline, worker.pid)
        runs = observe(timeline, readings, self._discovery.facts(timeline, built.declared))
        timeline = with_unreported_drafts(without_unproven_queues(timeline, runs), runs)
        account = Account(
            timeline, self._baselines.added_to(runs, timeline), critical_times_ns(timeline.spans)
        )
        if learn:
            self._baselines.learn(account)
        assessment = conclude(account, usage(account, readings))
        if learn:
            self._requests.remember(assessment)
        return assessment

    @faults.guarded
    def _deliver(self, batch: list[_Queued]) -> None:
        for worker in {one.worker for one in batch if isinstance(one.item, WholeRequest)}:
            self.outputs.reply(worker, Progress(worker.counted_number))
        self.outputs.deliver()
