"""Builds spans after the fact, under the ids that the request gave out while it ran."""

from __future__ import annotations

import copy
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk import trace as sdk
from opentelemetry.sdk.trace import sampling
from opentelemetry.sdk.trace.id_generator import IdGenerator

from meshtrace import faults, gil, units
from meshtrace.export import names
from meshtrace.export.attributes import describe
from meshtrace.export.providers import Providers, app_tracer_provider
from meshtrace.export.shipper import Shipper
from meshtrace.export.sink import Sink, Wait
from meshtrace.export.waiting import within
from meshtrace.records.verdict import FinishedRequest
from meshtrace.settings import OtlpTarget, Settings
from meshtrace.version import __version__

QUEUED_SPANS = 16_384
_BATCH_SPANS = 512
_SAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED)
_FAILED = trace.Status(trace.StatusCode.ERROR)


class Traces(Sink):
    """Through the app's tracer provider where it has one, and otherwise by OTLP."""

    def __init__(self, settings: Settings, providers: Providers) -> None:
        self._sampler = sdk.TracerProvider(resource=providers.resource, shutdown_on_exit=False).sampler
        self._own = _OwnRoute(settings.traces, providers, settings.bundle) if settings.traces else None
        self.through_the_app = _AppRoute(settings.bundle)

    def has_a_route(self) -> bool:
        return self._own is not None or app_tracer_provider() is not None

    def sample(self, parent: Context, trace_id: int, name: str) -> tuple[bool, trace.TraceState | None]:
        """The decision for a new request. It may be asked for in the app's threads."""
        if not self.has_a_route():
            return False, None
        provider = app_tracer_provider()
        sampler = getattr(getattr(provider, "provider", provider), "sampler", self._sampler)
        result = sampler.should_sample(parent, trace_id, name)
        return result.decision.is_sampled(), result.trace_state

    def write(self, reports: Sequence[FinishedRequest]) -> None:
        route = self.through_the_app if app_tracer_provider() else self._own
        if route and (sampled := [report for report in reports if report.sampled]):
            route.add(sampled)

    def ask_to_flush(self) -> Wait:
        waits = [route.shipper.ask_to_flush() for route in self._routes if len(route)]

        def wait(timeout_s: float) -> bool:
            deadline = time.monotonic() + timeout_s
            return all(one(max(deadline - time.monotonic(), 0)) for one in waits) and within(
                max(deadline - time.monotonic(), 0), getattr(app_tracer_provider(), "force_flush", None)
            )

        return wait

    def undelivered(self) -> str:
        count = sum(map(len, self._routes))
        return f"{units.plural(count, 'span')} had not reached the Collector" if count else ""

    def close(self) -> None:
        for route in self._routes:
            route.shipper.stop()

    @property
    def _routes(self) -> list[_Route]:
        return [route for route in (self._own, self.through_the_app) if route is not None]


class _Route:
    shipper: Shipper
    _added = _gone = 0  # Spans. One thread writes each.

    def __len__(self) -> int:
        return self._added - self._gone

    def __bool__(self) -> bool:
        return True

    def _has_room_for(self, report: FinishedRequest) -> bool:
        if len(self) >= QUEUED_SPANS:
            faults.drop("otlp_span", len(report.identities))
        return len(self) < QUEUED_SPANS


class _OwnRoute(_Route):
    """What the app sets on a span is left out: with no provider of its own, that was never meant to leave."""

    def __init__(self, target: OtlpTarget, providers: Providers, bundle: str | None) -> None:
        from meshtrace.export import otlp, otlp_messages  # Only an app that uses OTLP pays for protobuf.

        self._messages = otlp_messages
        self._sender = otlp.Sender("traces", target)
        self._resource = providers.resource.attributes
        self._bundle = bundle
        self._queue: deque[tuple[bytes, int]] = deque()
        self.shipper = Shipper("otlp-traces", self._ship, target.interval_s)

    def add(self, reports: Sequence[FinishedRequest]) -> None:
        for report in filter(self._has_room_for, reports):
            encoded = self._messages.spans(report, describe(report, self._bundle))
            self._added += encoded[1]
            self._queue.append(encoded)
        if len(self) >= _BATCH_SPANS:
            self.shipper.hurry()

    def _ship(self) -> bool:
        while self._queue:
            batch, count = [], 0
            while self._queue and count < _BATCH_SPANS:
                data, more = self._queue.popleft()
                batch.append(data)
                count += more
            sent = self._sender.send(
                self._messages.trace_request(self._resource, batch), self.shipper.stopped
            )
            self._gone += count
            if not sent:
                faults.drop("otlp_span", count)
                return False
        return True


class _AppRoute(_Route):
    """On a thread of its own, since the app's span processor may export each span as it ends."""

    def __init__(self, bundle: str | None) -> None:
        self._bundle = bundle
        self._preset = _Preset()
        self._provider: Any = None
        self._tracer: Any = None
        self._queue: deque[FinishedRequest] = deque()
        self.cpu_s = 0.0
        self.shipper = Shipper("spans", self._ship)

    def add(self, reports: Sequence[FinishedRequest]) -> None:
        for report in filter(self._has_room_for, reports):
            self._added += len(report.identities)
            self._queue.append(report)
        self.shipper.hurry()

    def _ship(self) -> bool:
        if (provider := app_tracer_provider()) is not self._provider:
            self._provider, self._tracer = provider, self._tracer_of(provider)
        while self._queue:
            report = self._queue.popleft()
            self._emit(report)
            self._gone += len(report.identities)
        self.cpu_s = time.thread_time()
        return True

    def _tracer_of(self, provider: Any) -> Any:
        tracer = provider.get_tracer(names.SCOPE, __version__, names.SCHEMA_URL)
        inner = getattr(tracer, "tracer", tracer)  # Logfire wraps the SDK's.
        if not isinstance(inner, sdk.Tracer):
            return tracer  # Another vendor's API: our spans form a tree, but under ids of its choosing.
        tracer = copy.copy(inner)
        tracer.sampler = tracer.id_generator = self._preset
        return tracer

    @faults.guarded
    def _emit(self, report: FinishedRequest) -> None:
        timeline, preset = report.assessment.timeline, self._preset
        offset_ns = timeline.started_unix_ns - timeline.root.start_ns
        preset.trace_id, preset.trace_state = report.trace_id, report.trace_state
        made: dict[int, trace.SpanContext] = {}
        ending = []
        for span, identity, name, attributes, is_client in describe(report, self._bundle):
            parent = trace.INVALID_SPAN_CONTEXT
            if identity.parent_id:
                remote = report.remote_parent and span.parent is None
                parent = made.get(identity.parent_id) or trace.SpanContext(
                    report.trace_id, identity.parent_id, remote, _SAMPLED, report.trace_state
                )
            preset.span_id = identity.span_id
            built = self._tracer.start_span(
                name,
                trace.set_span_in_context(trace.NonRecordingSpan(parent), Context()),
                trace.SpanKind.CLIENT if is_client else trace.SpanKind.INTERNAL,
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
