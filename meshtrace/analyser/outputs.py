"""Hands each request to the outputs, and to the worker that wants it back."""

from __future__ import annotations

import pickle
from collections import Counter, defaultdict
from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple

from meshtrace import faults, units
from meshtrace.analyser.metrics import Metrics
from meshtrace.analyser.timeline_builder import BuiltRequest
from meshtrace.analyser.worker import Worker
from meshtrace.export import console
from meshtrace.export.attributes import describe
from meshtrace.export.journal import Journal
from meshtrace.export.live import Live
from meshtrace.export.sink import FlushWait, Sink
from meshtrace.records import replies
from meshtrace.records.events import Flush, RequestEnded
from meshtrace.records.hardware import HardwareState
from meshtrace.records.verdict import Assessment, FinishedRequest
from meshtrace.settings import Settings

_LOSSES = {"otlp_span": "span", "journal": "journal line", "verdict": "verdict"}


class _PendingFlush(NamedTuple):
    worker: Worker
    asked: Flush
    deadline: float
    waits: list[FlushWait]


class Outputs:
    def __init__(self, settings: Settings, service: str, hardware: Callable[[], HardwareState]) -> None:
        self._bundle = settings.bundle
        self._journal: Journal | None = None
        self._traces: Sink | None = None
        resource: Any = None
        if settings.journal:
            self._journal = Journal(settings.journal, service, settings.bundle, settings.objectives)
        if settings.traces or settings.metrics:
            from meshtrace.export.otlp.resource import resource_of

            resource = resource_of(service, settings.bundle)
        if settings.traces:
            from meshtrace.export.otlp.traces import OtlpTraces

            self._traces = OtlpTraces(settings.traces, resource, settings.bundle)
        self._live = Live(service, settings)
        self.metrics = Metrics(settings, service, resource, hardware, self._live, self.reply)
        self._sinks: list[Sink] = [*filter(None, (self._journal, self._traces)), *self.metrics.sinks]
        self._for_the_journal: list[FinishedRequest] = []
        self._replies: dict[Worker, list[replies.AnalyserReply]] = defaultdict(list)
        self._told: Counter[str] = Counter()
        self._flushes: list[_PendingFlush] = []

    def add(
        self,
        worker: Worker,
        ended: RequestEnded,
        built: BuiltRequest,
        assessment: Assessment | None,
        *,
        is_local: bool,
    ) -> None:
        if ended.wants_diagnosis:
            self.reply(
                worker, replies.Verdict(ended.number, pickle.dumps(assessment and assessment.diagnosis))
            )
        if ended.aside:
            return
        timeline = assessment.timeline if assessment else built.timeline
        report = FinishedRequest(timeline, assessment, ended.trace, built.identities)
        self.metrics.count_request(worker, report, is_local=is_local)
        self._for_the_journal.append(report)
        self._live.add(report)
        if assessment is None:
            faults.drop("verdict")
            return
        if worker.wants.console:
            text = "".join(f"{line}\n" for line in console.lines(assessment))
            heirs = (one for one in (worker, *self.metrics.workers) if not one.has_gone)
            self.reply(next(heirs, worker), replies.ConsoleText(text))  # All have the same stderr.
        if worker.wants.reports:
            self.reply(worker, replies.RequestReport(report))
        if ended.trace.sampled and worker.wants.spans:
            self.reply(worker, replies.Spans(ended.trace, list(describe(report, self._bundle))))
        elif self._traces:
            self._traces.write([report])

    def add_nothing(self, worker: Worker, ended: RequestEnded) -> None:
        """It has turned out to be no agent's request."""
        if ended.wants_diagnosis:
            self.reply(worker, replies.Verdict(ended.number, pickle.dumps(None)))

    def reply(self, worker: Worker, reply: replies.AnalyserReply) -> None:
        self._replies[worker].append(reply)

    def deliver(self) -> None:
        reports, self._for_the_journal = self._for_the_journal, []
        if self._journal and reports:
            self._journal.write(reports)
        while self._replies:
            worker, found = self._replies.popitem()
            worker.send(*found)

    @property
    def is_flushing(self) -> bool:
        return bool(self._flushes)

    def begin_flush(self, worker: Worker, asked: Flush, at: float, *, is_ending: bool) -> None:
        """All outputs at once: a Collector that is down must not keep the others from their turn."""
        sinks = [] if asked.reach == "verdicts" else self._sinks
        if asked.reach == "exit" and not is_ending:  # The analyser goes on, and exports in its own time.
            sinks = [sink for sink in sinks if sink is self._journal]
        self._flushes.append(
            _PendingFlush(worker, asked, at + asked.timeout_s, [one.ask_to_flush() for one in sinks])
        )

    def answer_flushes(self, *, may_close: bool) -> None:
        for flush in tuple(self._flushes):
            results = [wait(0) for wait in flush.waits]
            if None in results and monotonic() < flush.deadline:
                continue
            self._flushes.remove(flush)
            lost = self._lost() if may_close or flush.asked.reach == "death" else []
            if may_close and not self._flushes:  # Before the answer, so that the port is free by then.
                self.close(0)
            self.reply(flush.worker, replies.Answer(flush.asked.ask_id, replies.Flushed(all(results), lost)))
        self.deliver()

    def close(self, timeout_s: float) -> None:
        sinks, self._sinks, deadline = self._sinks, [], monotonic() + timeout_s
        for wait in [sink.ask_to_flush() for sink in sinks] if timeout_s > 0 else ():
            wait(max(deadline - monotonic(), 0))
        for sink in sinks:
            faults.guarded(sink.close)()

    def abandon(self) -> None:
        for sink in self._sinks:
            faults.guarded(sink.abandon)()

    def _lost(self) -> list[str]:
        """Each drop is told to one worker."""
        dropped = Counter(faults.dropped())
        untold, self._told = dropped - self._told, dropped
        counts = ((untold[reason], what) for reason, what in _LOSSES.items() if untold[reason])
        waiting = filter(None, (sink.undelivered() for sink in self._sinks))
        return [*waiting, *(f"{units.plural(count, what)} had been dropped" for count, what in counts)]
