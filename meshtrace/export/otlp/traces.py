"""Finished requests as the SDK's finished spans, sent in batches."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags, TraceState

from meshtrace import faults, units
from meshtrace.export.attributes import describe
from meshtrace.export.otlp import variables
from meshtrace.export.otlp.sender import SCOPE, Sender, encodable_values, without_surrogates
from meshtrace.export.shipper import Shipper
from meshtrace.export.sink import FlushWait, Sink
from meshtrace.records.verdict import FinishedRequest
from meshtrace.settings import OtlpTarget

QUEUED_SPANS = 16_384
_BATCH_SPANS = 512
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_FAILED, _UNSET = Status(StatusCode.ERROR), Status()


class _Resource(Resource):
    __hash__ = object.__hash__  # The encoder hashes it for each span, which the SDK does by way of JSON.


class OtlpTraces(Sink):
    """What the app sets on a span is left out: with no provider of its own, that was never meant to leave."""

    def __init__(self, target: OtlpTarget, resource: Resource, bundle: str | None) -> None:
        self._sender = Sender(target)
        self._resource = _Resource(encodable_values(resource.attributes), resource.schema_url)
        self._bundle = bundle
        self._queue: deque[ReadableSpan] = deque()  # A span keeps its place while it is being sent.
        self._shipper = Shipper("otlp-traces", self._ship, variables.interval_s("traces"))

    def write(self, reports: Sequence[FinishedRequest]) -> None:
        for report in reports:
            if report.trace.sampled:
                self._add(report)

    def ask_to_flush(self) -> FlushWait:
        return self._shipper.ask_to_flush()

    def undelivered(self) -> str:
        count = len(self._queue)
        return f"{units.plural(count, 'span')} had not reached the Collector" if count else ""

    def close(self) -> None:
        self._sender.stop()
        self._shipper.stop()

    @faults.guarded
    def _add(self, report: FinishedRequest) -> None:
        if len(self._queue) >= QUEUED_SPANS:
            faults.drop("otlp_span", len(report.identities))
            return
        self._queue += list(self._spans(report))
        if len(self._queue) >= _BATCH_SPANS:
            self._shipper.hurry()

    def _spans(self, report: FinishedRequest) -> Iterator[ReadableSpan]:
        trace_id, state = report.trace.trace_id, TraceState(report.trace.state)
        remote = report.trace.has_remote_parent
        for number, span in enumerate(describe(report, self._bundle)):
            parent = SpanContext(trace_id, span.parent_id or 0, remote and not number, _SAMPLED)
            yield ReadableSpan(
                without_surrogates(span.name),
                SpanContext(trace_id, span.span_id, False, _SAMPLED, state),
                parent if span.parent_id else None,
                self._resource,
                encodable_values(span.attributes),
                kind=SpanKind.CLIENT if span.is_client else SpanKind.INTERNAL,
                status=_FAILED if span.failed else _UNSET,
                start_time=span.start_unix_ns,
                end_time=span.end_unix_ns,
                instrumentation_scope=SCOPE,
            )

    def _ship(self) -> bool:
        """Sends what waited when it began, so that a steady trickle does not go out span by span."""
        left, delivered = len(self._queue), True
        while left and not self._shipper.stopped.is_set():
            batch = [self._queue[at] for at in range(min(left, _BATCH_SPANS))]
            lost = self._sender.send(batch, len(batch))
            left -= len([self._queue.popleft() for _ in batch])
            if lost and not self._shipper.stopped.is_set():
                faults.drop("otlp_span", lost)
            if lost == len(batch):  # The rest waits for the next turn, when the endpoint may be back.
                return False
            delivered &= not lost
        return delivered
