"""Trace and span ids, made only when somebody asks, and never from the app's `random`."""

from __future__ import annotations

import os
import random
import threading

from opentelemetry import trace

from meshtrace.probe import app_providers, context
from meshtrace.probe.spans import LiveRequest, LiveSpan

_ID_RANGE = 2**64


class Identifiers:
    def __init__(self, exports_by_otlp: bool) -> None:
        self._exports_by_otlp = exports_by_otlp
        self._follows_the_parent, self._sampled_share = _standard_sampler()
        self._random = random.Random()
        self._lock = threading.RLock()

    def are_exported(self) -> bool:
        return self._exports_by_otlp or app_providers.tracer_provider() is not None

    def span_id(self, span: LiveSpan) -> int:
        if not span.span_id:
            with self._lock:
                span.span_id = span.span_id or self._random.getrandbits(64) or 1
        return span.span_id

    def span_context(self, span: LiveSpan) -> trace.SpanContext:
        span.id_was_given_out = span.request.id_was_given_out = True
        root = self.trace_context(span.request)
        if span is span.request:
            return root
        return trace.SpanContext(root.trace_id, self.span_id(span), False, root.trace_flags, root.trace_state)

    def trace_context(self, request: LiveRequest) -> trace.SpanContext:
        if request.trace_context is None:
            with self._lock:
                request.trace_context = request.trace_context or self._begin_trace(request)
        return request.trace_context

    def lets_others_sample(self, request: LiveRequest) -> bool:
        """That this service exports no spans is no reason for the next one to drop its own."""
        ours = self.trace_context(request)
        if self.are_exported():
            return ours.trace_flags.sampled
        return self._samples(request.trace_parent, ours.trace_id)

    def _begin_trace(self, request: LiveRequest) -> trace.SpanContext:
        parent = request.trace_parent = context.foreign_parent(request)
        trace_id = parent.trace_id if parent else self._random.getrandbits(128) or 1
        provider = app_providers.tracer_provider()
        if sampler := getattr(getattr(provider, "provider", provider), "sampler", None):  # Logfire wraps it.
            around = trace.NonRecordingSpan(parent or trace.INVALID_SPAN_CONTEXT)
            result = sampler.should_sample(
                trace.set_span_in_context(around, request.outer), trace_id, request.name
            )
            sampled, state = result.decision.is_sampled(), result.trace_state
        else:
            sampled = self.are_exported() and self._samples(parent, trace_id)
            state = parent.trace_state if parent else None
        flags = trace.TraceFlags(trace.TraceFlags.SAMPLED if sampled else trace.TraceFlags.DEFAULT)
        return trace.SpanContext(trace_id, self.span_id(request), False, flags, state)

    def _samples(self, parent: trace.SpanContext | None, trace_id: int) -> bool:
        if parent and self._follows_the_parent:
            return parent.trace_flags.sampled
        return trace_id % _ID_RANGE < round(self._sampled_share * _ID_RANGE)


def _standard_sampler() -> tuple[bool, float]:
    """OTEL_TRACES_SAMPLER, as the SDK reads it. The decision is needed here, where the SDK is not loaded."""
    name = os.environ.get("OTEL_TRACES_SAMPLER", "").strip().lower()
    share = 0.0 if name.endswith("always_off") else 1.0
    if name.endswith("traceidratio"):
        try:
            share = min(max(0.0, float(os.environ.get("OTEL_TRACES_SAMPLER_ARG", ""))), 1.0)
        except ValueError:
            share = 1.0
    return name not in ("always_on", "always_off", "traceidratio"), share
