"""Feeds the app's own OpenTelemetry providers, where it has set any. We never set the global ones.

A global provider can be set only once, so taking it would lock out an app that sets its own after `init()`.
"""

from __future__ import annotations

import contextlib
import copy
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from time import monotonic
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context

from meshtrace import faults
from meshtrace.probe.background import Background
from meshtrace.probe.spans import LiveSpan
from meshtrace.records.replies import Attributes, Points, Spans, Welcome

Gauges = Sequence[tuple[str, Attributes, float]]

QUEUED_SPANS = 16_384
_GAUGES_FRESH_S = 0.2  # One collection calls each gauge's callback in turn.
_SAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED)
_FAILED = trace.Status(trace.StatusCode.ERROR)


def tracer_provider() -> Any:
    return _provider("opentelemetry.trace", "opentelemetry.trace", "TRACER")


def meter_provider() -> Any:
    return _provider("opentelemetry.metrics", "opentelemetry.metrics._internal", "METER")


def _provider(api: str, holder: str, kind: str) -> Any:
    get = getattr(sys.modules.get(api), f"get_{kind.lower()}_provider", None)
    if get is None or f"OTEL_PYTHON_{kind}_PROVIDER" in os.environ:  # The getter would load it, or raise.
        found = getattr(sys.modules.get(holder), f"_{kind}_PROVIDER", None)
    else:
        found = get()
    return None if type(found).__module__.startswith(api) else found  # The API's own do nothing.


class AppProviders:
    """On a thread of its own, since the app's span processor may export each span as it ends."""

    # A provider keeps the first callback that an instrument was given, across `shutdown`, `init` and forks.
    _current: AppProviders | None = None

    def __init__(self, ask_for_gauges: Callable[[], Gauges | None]) -> None:
        self._ask_for_gauges = ask_for_gauges
        self._thread: Background | None = None
        self._jobs: deque[Callable[[], object]] = deque()
        self._added_spans = self._emitted_spans = 0  # One thread writes each.
        self._app_additions: dict[int, tuple[Attributes | None, Any]] = {}
        self._preset = _Preset()
        self._tracer: Any = None
        self._adders: dict[str, Callable[..., None]] = {}
        self._gauges: tuple[float, Gauges] = 0, ()

    @property
    def waiting_spans(self) -> int:
        return self._added_spans - self._emitted_spans

    def follow(self, welcome: Welcome | None) -> None:
        """Takes up whichever provider the app has set by now."""
        if welcome and (tracer_provider() or meter_provider()):
            self._submit(partial(self._join, welcome))

    def keep_what_the_app_added(self, spans: Iterable[LiveSpan]) -> None:
        """Its attributes and events never leave the process by a route of ours."""
        for span in spans:
            if span.attributes or span.events:
                self._app_additions[span.span_id] = span.attributes, span.events
        while len(self._app_additions) > QUEUED_SPANS:  # Their requests were not explained.
            self._app_additions.pop(next(iter(self._app_additions)), None)

    def add(self, reply: Spans | Points) -> None:
        if isinstance(reply, Points):
            if len(self._jobs) < 4 * QUEUED_SPANS:
                self._submit(partial(self._record, reply))
        elif self.waiting_spans >= QUEUED_SPANS:
            faults.drop("otlp_span", len(reply.spans))
        else:
            self._added_spans += len(reply.spans)
            self._submit(partial(self._emit, reply))

    def ask_to_flush(self, timeout_s: float, *, their_exporters_too: bool) -> list[bool]:
        """The list gets one entry when it is done: whether all went."""
        done: list[bool] = []

        def flush() -> None:
            providers = (tracer_provider(), meter_provider()) if their_exporters_too else ()
            results = []
            for force_flush in filter(None, (getattr(one, "force_flush", None) for one in providers)):
                results.append(False)
                with contextlib.suppress(Exception):  # The SDK raises where a reader fails.
                    results[-1] = force_flush(max(round(timeout_s * 1000), 1)) is not False
            done.append(all(results))

        if self._thread is None:
            return [True]
        self._submit(flush)
        return done

    def close(self, *, wake: bool) -> None:
        if AppProviders._current is self:
            AppProviders._current = None
        if self._thread and wake:
            self._thread.stop()

    def _submit(self, job: Callable[[], object]) -> None:
        self._jobs.append(job)
        if self._thread is None:
            self._thread = Background(self._work)
            self._thread.start()
        if self._thread.is_running:
            self._thread.wake()
        else:
            self._work()

    def _work(self) -> float:
        while self._jobs:
            faults.guarded(self._jobs.popleft())()
        return 60

    def _join(self, welcome: Welcome) -> None:
        if self._tracer is None and (provider := tracer_provider()):
            tracer = self._tracer = provider.get_tracer(*welcome.scope)
            inner = getattr(tracer, "tracer", tracer)  # Logfire wraps the SDK's.
            # With another vendor's API our spans form a tree too, but under ids of its choosing.
            if isinstance(inner, getattr(sys.modules.get("opentelemetry.sdk.trace"), "Tracer", ())):
                self._tracer = copy.copy(inner)
                self._tracer.sampler = self._tracer.id_generator = self._preset
        if not self._adders and (provider := meter_provider()):
            AppProviders._current, meter = self, provider.get_meter(*welcome.scope)
            for name, kind, unit, description, buckets in welcome.instruments:
                if kind == "counter":
                    self._adders[name] = meter.create_counter(name, unit, description).add
                elif kind == "histogram":
                    bounds = {"explicit_bucket_boundaries_advisory": buckets}
                    self._adders[name] = meter.create_histogram(name, unit, description, **bounds).record
                else:
                    meter.create_observable_gauge(name, [partial(_observe, name)], unit, description)

    def _record(self, reply: Points) -> None:
        for name, attributes, value, example in reply.points:
            exemplar = example and _inside(trace.SpanContext(*example, False, _SAMPLED))
            self._adders[name](value, attributes, exemplar)

    def _emit(self, reply: Spans) -> None:
        self._emitted_spans += len(reply.spans)
        preset, trace_id = self._preset, reply.trace.trace_id
        preset.trace_id, preset.trace_state = trace_id, trace.TraceState(list(reply.trace.state))
        made: dict[int, trace.SpanContext] = {}
        ending = []
        for span in reply.spans:
            parent = trace.INVALID_SPAN_CONTEXT
            if span.parent_id:
                remote = reply.trace.has_remote_parent and not made
                parent = made.get(span.parent_id) or trace.SpanContext(
                    trace_id, span.parent_id, remote, _SAMPLED, preset.trace_state
                )
            preset.span_id = span.span_id
            attributes, events = self._app_additions.pop(span.span_id, (None, None))
            built = self._tracer.start_span(
                span.name,
                _inside(parent),
                trace.SpanKind.CLIENT if span.is_client else trace.SpanKind.INTERNAL,
                {**attributes, **span.attributes} if attributes else span.attributes,
                start_time=span.start_unix_ns,
            )
            made[span.span_id] = built.get_span_context()
            for event in events or ():
                built.add_event(*event)
            if span.failed:
                built.set_status(_FAILED)
            ending.append((built, span.end_unix_ns))
        for built, end_ns in reversed(ending):  # The root last, as processors expect.
            built.end(end_ns)

    def _fresh_gauges(self) -> Gauges:
        if monotonic() - self._gauges[0] > _GAUGES_FRESH_S:
            found = self._ask_for_gauges() or ()
            self._gauges = monotonic(), found
        return self._gauges[1]


def _observe(name: str, _: object) -> list[Any]:
    providers, observation = AppProviders._current, sys.modules["opentelemetry.metrics"].Observation
    gauges = providers and faults.guarded(providers._fresh_gauges)()
    return [observation(value, attributes) for one, attributes, value in gauges or () if one == name]


def _inside(parent: trace.SpanContext) -> Context:
    return trace.set_span_in_context(trace.NonRecordingSpan(parent), Context())


class _Preset:
    """Gives the SDK's tracer the ids and the sampling decision that were settled earlier."""

    trace_id = span_id = 0
    trace_state: trace.TraceState | None = None

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return self.span_id

    def is_trace_id_random(self) -> bool:
        return False

    def should_sample(self, *args: Any, **_: Any) -> Any:
        sampling, attributes = (
            sys.modules["opentelemetry.sdk.trace.sampling"],
            args[4] if len(args) > 4 else None,
        )
        return sampling.SamplingResult(sampling.Decision.RECORD_AND_SAMPLE, attributes, self.trace_state)

    def get_description(self) -> str:
        return "decided when the request began"
