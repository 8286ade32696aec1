"""Builds OpenTelemetry spans after the fact, under the ids that the request gave out while it ran."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk import trace as sdk
from opentelemetry.sdk.trace import sampling
from opentelemetry.sdk.trace.id_generator import IdGenerator

from meshtrace import faults, gil
from meshtrace.export import attributes as described
from meshtrace.export import names
from meshtrace.export.otlp import Shipper
from meshtrace.export.providers import Providers, app_tracer_provider
from meshtrace.export.sink import Sink
from meshtrace.export.waiting import within
from meshtrace.records.timeline import IN_PROCESS
from meshtrace.records.verdict import FinishedRequest
from meshtrace.settings import OtlpTarget, Settings
from meshtrace.version import __version__

QUEUED_SPANS = 16_384
_BATCH_SPANS = 512
_SAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED)
_FAILED = trace.Status(trace.StatusCode.ERROR)


class Traces(Sink):
    def __init__(self, settings: Settings, providers: Providers) -> None:
        self._bundle = settings.bundle
        self._own = sdk.TracerProvider(resource=providers.resource, shutdown_on_exit=False)
        self._queue = _SpanQueue(settings.traces) if settings.traces else None
        if self._queue:
            self._own.add_span_processor(self._queue)
        self._preset = _Preset()
        self._provider: Any = None
        self._tracer: Any = None

    def sample(self, parent: Context, trace_id: int, name: str) -> tuple[bool, trace.TraceState | None]:
        """The decision for a new request. It may be asked for in the app's threads."""
        provider = app_tracer_provider()
        if provider is None and self._queue is None:
            return False, None
        sampler = getattr(getattr(provider, "provider", provider), "sampler", self._own.sampler)
        result = sampler.should_sample(parent, trace_id, name)
        return result.decision.is_sampled(), result.trace_state

    def write(self, reports: Sequence[FinishedRequest]) -> None:
        provider = app_tracer_provider() or self._own
        if provider is not self._provider:
            self._provider, self._tracer = provider, self._tracer_of(provider)
        for report in reports:
            if report.sampled:
                self._emit(report)

    def flush(self, timeout_s: float) -> bool:
        if self._queue and self._queue.used:
            return self._queue.shipper.flush(timeout_s)
        return within(timeout_s, getattr(app_tracer_provider(), "force_flush", None))

    def close(self) -> None:
        if self._queue:
            self._queue.shipper.stop()

    def _tracer_of(self, provider: Any) -> Any:
        tracer = provider.get_tracer(names.SCOPE, __version__, names.SCHEMA_URL)
        inner = getattr(tracer, "tracer", tracer)  # Logfire wraps the SDK's.
        if not isinstance(inner, sdk.Tracer):
            return tracer  # Another vendor's API: our spans form a tree, but under ids of its choosing.
        tracer = copy.copy(inner)
        tracer.sampler = tracer.id_generator = self._preset
        return tracer

    def _emit(self, report: FinishedRequest) -> None:
        timeline, preset = report.assessment.timeline, self._preset
        offset_ns = timeline.started_unix_ns - timeline.root.start_ns
        preset.trace_id, preset.trace_state = report.trace_id, report.trace_state
        made: dict[int, trace.SpanContext] = {}
        ending = []
        for span, identity in zip(timeline.spans, report.identities, strict=True):
            if identity.borrowed:
                continue
            gil.give_way()
            if span.parent is None:
                name, attributes = span.name, described.of_request(report.assessment, self._bundle)
            else:
                name, attributes = described.of_span(span)
            if span.kind == "stage" and (call := timeline.spans[span.parent or 0].call):
                attributes[names.SPLIT] = call.split
            if identity.echo:
                attributes = {
                    key: value for key, value in attributes.items() if not key.startswith("gen_ai.")
                }
            parent = trace.INVALID_SPAN_CONTEXT
            if identity.parent_id:
                remote = report.remote_parent and span.parent is None
                parent = made.get(identity.parent_id) or trace.SpanContext(
                    report.trace_id, identity.parent_id, remote, _SAMPLED, report.trace_state
                )
            on_the_wire = span.call.endpoint != IN_PROCESS if span.call else span.kind == "dependency"
            preset.span_id = identity.span_id
            built = self._tracer.start_span(
                name,
                trace.set_span_in_context(trace.NonRecordingSpan(parent), Context()),
                trace.SpanKind.CLIENT if on_the_wire else trace.SpanKind.INTERNAL,
                {**identity.attributes, **attributes} if identity.attributes else attributes,
                start_time=span.start_ns + offset_ns,
            )
            made[identity.span_id] = built.get_span_context()
            for event in identity.events:
                built.add_event(*event)
            if span.outcome in ("error", "timeout"):
                built.set_status(_FAILED)
            ending.append((built, span.end_ns + offset_ns))
        for built, end_ns in reversed(ending):  # The root last, as processors expect.
            gil.give_way()
            built.end(end_ns)


class _Preset(IdGenerator, sampling.Sampler):
    """Gives a tracer the ids and the decision that were settled earlier."""

    trace_id = span_id = 0
    trace_state: trace.TraceState | None = None

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return self.span_id

    def should_sample(self, *args: Any, **_: Any) -> sampling.SamplingResult:
        attributes = args[4] if len(args) > 4 else None
        return sampling.SamplingResult(sampling.Decision.RECORD_AND_SAMPLE, attributes, self.trace_state)

    def get_description(self) -> str:
        return "decided when the request began"


class _Batch(list[sdk.ReadableSpan]):
    """An exporter encodes a whole batch in one call, which takes tens of milliseconds."""

    def __iter__(self) -> Iterator[sdk.ReadableSpan]:
        for span in super().__iter__():
            gil.give_way()
            yield span


class _SpanQueue(sdk.SpanProcessor):
    def __init__(self, target: OtlpTarget) -> None:
        self.used = False
        self._spans: deque[sdk.ReadableSpan] = deque()
        self.shipper = Shipper("traces", target, self._ship)

    def on_end(self, span: sdk.ReadableSpan) -> None:
        self.used = True
        if len(self._spans) >= QUEUED_SPANS:
            faults.drop("otlp_span")
            return
        self._spans.append(span)
        if len(self._spans) % _BATCH_SPANS == 0:
            self.shipper.hurry()

    def _ship(self) -> bool:
        while batch := _Batch(self._spans.popleft() for _ in range(min(len(self._spans), _BATCH_SPANS))):
            if not self.shipper.export(batch):  # The exporter has already retried until its timeout.
                faults.drop("otlp_span", len(batch))
                return False
        return True
