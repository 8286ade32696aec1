"""Trace and span ids, made only when somebody asks, and never from the app's `random`."""

from __future__ import annotations

import random
import threading
from collections.abc import Callable

from opentelemetry import trace
from opentelemetry.context import Context

from meshtrace.tracing import context
from meshtrace.tracing.spans import LiveRequest, LiveSpan

# Takes the parent's context, the trace id and the name. Gives the decision and the trace state.
SamplingDecider = Callable[[Context, int, str], tuple[bool, "trace.TraceState | None"]]


class Identifiers:
    def __init__(self) -> None:
        self.sampler: SamplingDecider = lambda *_: (False, None)
        self.are_exported: Callable[[], bool] = lambda: False
        self._random = random.Random()
        self._lock = threading.RLock()

    def new_span_id(self) -> int:
        return self._random.getrandbits(64) or 1

    def span_id(self, span: LiveSpan) -> int:
        if not span.span_id:
            with self._lock:
                span.span_id = span.span_id or self.new_span_id()
        return span.span_id

    def span_context(self, span: LiveSpan) -> trace.SpanContext:
        root = self.trace_context(span.request)
        if span is span.request:
            return root
        return trace.SpanContext(root.trace_id, self.span_id(span), False, root.trace_flags, root.trace_state)

    def trace_context(self, request: LiveRequest) -> trace.SpanContext:
        if request.trace_context is None:
            with self._lock:
                request.trace_context = request.trace_context or self._begin_trace(request)
        return request.trace_context

    def _begin_trace(self, request: LiveRequest) -> trace.SpanContext:
        parent = request.trace_parent = context.foreign_parent(request)
        trace_id = parent.trace_id if parent else self._random.getrandbits(128) or 1
        surroundings = trace.set_span_in_context(
            trace.NonRecordingSpan(parent or trace.INVALID_SPAN_CONTEXT), request.outer
        )
        sampled, state = self.sampler(surroundings, trace_id, request.name)
        flags = trace.TraceFlags(trace.TraceFlags.SAMPLED if sampled else trace.TraceFlags.DEFAULT)
        return trace.SpanContext(trace_id, self.span_id(request), False, flags, state)
