"""Feeds the one table of metrics to its routes: our port, OTLP, and a worker's registry or provider."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from meshtrace import faults
from meshtrace.analyser.ledger import LedgerCall, Ledgers
from meshtrace.analyser.worker import Worker
from meshtrace.export import gauges, names, wsgi
from meshtrace.export.live import Live
from meshtrace.export.measurements import Measurements
from meshtrace.export.names import Labels, Point
from meshtrace.export.sink import Sink
from meshtrace.export.totals import Totals
from meshtrace.records.activity import OpenRequest, Silence
from meshtrace.records.events import Ask, OpenRecord, SpanPlace, Status
from meshtrace.records.hardware import HardwareState
from meshtrace.records.replies import AnalyserReply, Points
from meshtrace.records.timeline import ModelCall, Outcome
from meshtrace.records.verdict import FinishedRequest
from meshtrace.settings import Settings
from meshtrace.units import NS_PER_S, encodable
from meshtrace.version import __version__

# A derived bandwidth describes one decode. It is shown for long enough to be scraped or exported once.
_DERIVED_SHOWN_S = 120
_attributes = lru_cache(maxsize=4096)(names.attributes)


class Metrics:
    """The explainer counts. Other threads only read, so what they read is replaced and never changed."""

    def __init__(
        self,
        settings: Settings,
        service: str,
        resource: Any,
        hardware: Callable[[], HardwareState],
        live: Live,
        reply: Callable[[Worker, AnalyserReply], None],
    ) -> None:
        self.workers: list[Worker] = []  # The oldest first.
        self.sinks: list[Sink] = []
        self.give_up_the_port: Callable[[], None] = lambda: None
        self._service, self._hardware, self._live, self._reply = service, hardware, live, reply
        self._info: Point = names.INFO, (__version__, settings.bundle or ""), 1
        self._measurements = Measurements(settings.objectives)
        self._activity: list[Point] = []
        self._derived: dict[Labels, tuple[float, float]] = {}  # Each with the time when it was worked out.
        self._served = Totals() if settings.prometheus_port else None
        self._pushed = Totals() if settings.metrics else None
        if settings.prometheus_port:
            from meshtrace.export.prometheus import Port

            address = settings.prometheus_host, settings.prometheus_port
            self.sinks.append(port := Port(*address, self._pages(None), settings.monitor_token))
            self.give_up_the_port = port.close
        if settings.metrics and self._pushed:
            from meshtrace.export.otlp.metrics import OtlpMetrics

            self.sinks.append(
                OtlpMetrics(settings.metrics, resource, service, self._pushed, self._pushed_gauges)
            )

    def count_call(
        self,
        worker: Worker,
        call: ModelCall,
        engine: str,
        duration_ns: int,
        outcome: Outcome,
        error_type: str | None,
        *,
        metered: bool,
    ) -> None:
        points = self._measurements.of_call(call, engine, duration_ns / NS_PER_S, outcome, error_type)
        self._record(worker, list(points), None, for_the_provider=not metered)

    def count_use(self, worker: Worker, agent: str, call: ModelCall) -> None:
        if points := list(self._measurements.of_use(agent, call)):
            self._record(worker, points, None)

    def count_request(self, worker: Worker, report: FinishedRequest, *, is_local: bool) -> None:
        points = list(self._measurements.of_facts(report.timeline))
        if report.assessment:
            points += self._measurements.of_verdict(report.assessment)
            for labels, value in gauges.derived_labels(report.assessment.usage) if is_local else ():
                self._derived = {**self._derived, labels: (time.monotonic(), value)}
        is_example = report.assessment and report.trace.sampled
        self._record(
            worker, points, (report.trace.trace_id, report.identities[0].span_id) if is_example else None
        )

    def note_status(self, worker: Worker, status: Status) -> None:
        worker.status = status
        self._count_drops(worker, status.dropped.items())

    def add(self, worker: Worker) -> None:
        if worker not in self.workers:
            self.workers = [*self.workers, worker]

    def forget(self, worker: Worker) -> None:
        self.workers = [one for one in self.workers if one is not worker]

    def tick(self, ledgers: Ledgers) -> None:
        workers = self.workers
        self._count_drops(next(iter(workers), None), faults.take_new_drops().items())
        silences_s = {}
        for endpoint, ledger in ledgers.by_endpoint.copy().items():
            statuses = [(one.status, found) for one in workers for found in one.status.waiting]
            here = [(status.at_ns, found) for status, found in statuses if found.endpoint == endpoint]
            at_ns = min((at_ns for at_ns, _ in here), default=0)
            silences_s[endpoint] = ledger.silence_s([found for _, found in here], at_ns)
        all_requests: list[OpenRequest] = []
        all_silences: list[Silence] = []
        for worker in workers:
            requests = [found for one in worker.status.open if (found := _open_request(worker, one))]
            calls: Counter[str] = Counter()
            for one in worker.status.waiting:
                calls[one.endpoint] += one.calls
            silences = [
                Silence(endpoint, seconds, calls[endpoint]) for endpoint, seconds in silences_s.items()
            ]
            if self._served is None or worker.wants.points:
                worker.activity = self._measurements.of_activity(requests, silences)
            all_requests += requests
            all_silences += silences
        self._activity = self._measurements.of_activity(all_requests, all_silences)
        self._live.note_open(all_requests)
        for sink in self.sinks:
            sink.tick()

    def answer(self, worker: Worker, ask: Ask) -> Any:
        from meshtrace.export import prometheus

        if ask.subject == "page":
            return wsgi.call(self._pages(worker), ask.environ or {})
        if ask.subject == "families":
            return prometheus.rows(self._service, worker.totals, self._gauges(worker.activity))
        first = next((one for one in self.workers if one.wants.points), None)
        points = self._gauges(worker.activity) if worker is first else [self._info, *worker.activity]
        return [
            (metric.name, _attributes(metric, labels, self._service), value)
            for metric, labels, value in points
        ]

    def _pages(self, worker: Worker | None) -> Any:
        from meshtrace.export import prometheus

        totals = self._served or (worker.totals if worker else Totals())
        return self._live.beside(prometheus.page(self._service, totals, lambda: self._gauges(self._activity)))

    def _count_drops(self, worker: Worker | None, drops: Iterable[tuple[str, int]]) -> None:
        if points := [(names.DROPPED, (reason,), count) for reason, count in drops]:
            self._record(worker, points, None)

    def _record(
        self,
        worker: Worker | None,
        points: Sequence[Point],
        example: SpanPlace | None,
        for_the_provider: bool = True,
    ) -> None:
        exemplar = example and (*example, time.time())
        if totals := self._served or (worker and worker.totals):
            totals.add(points, exemplar)
        if worker and worker.wants.points:
            found = [
                (
                    one.name,
                    _attributes(one, labels, self._service),
                    value,
                    example if one.has_exemplars else None,
                )
                for one, labels, value in points
            ]
            if for_the_provider:
                self._reply(worker, Points(found))
        elif self._pushed:
            self._pushed.add(points, exemplar)

    def _pushed_gauges(self) -> list[Point]:
        return [] if any(one.wants.points for one in self.workers) else self._gauges(self._activity)

    def _gauges(self, activity: list[Point]) -> list[Point]:
        derived = (
            (names.BANDWIDTH, labels, value)
            for labels, (at, value) in self._derived.items()
            if time.monotonic() - at < _DERIVED_SHOWN_S
        )
        return [self._info, *gauges.hardware_points(self._hardware()), *derived, *activity]


def _open_request(worker: Worker, record: OpenRecord) -> OpenRequest | None:
    """With what only the bytes of its calls tell. None for one that has ended since."""
    request = record.request
    if record.named_by_call:
        call = worker.calls.get(record.named_by_call)
        if not isinstance(call, LedgerCall):
            return None
        request = replace(request, name=encodable(f"{request.name} {call.model}"))
    if record.in_call:
        call = worker.calls.get(record.in_call)
        has_begun = not isinstance(call, LedgerCall) or call.first_token_ns
        request = replace(request, phase="decode" if has_begun else "waiting for the engine")
    return request
