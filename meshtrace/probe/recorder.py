"""Opens and closes spans in the app's threads.

Nothing here blocks, and every lock is re-entrant: the garbage collector can end a span at any moment.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from types import FrameType
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary

from opentelemetry import trace

from meshtrace import faults, limits
from meshtrace.probe import context, foreign
from meshtrace.probe.calls import LiveCall, LocalCall, WireCall
from meshtrace.probe.http_calls import ServiceCall
from meshtrace.probe.identifiers import Identifiers
from meshtrace.probe.propagation import Propagator
from meshtrace.probe.spans import LiveRequest, LiveSpan
from meshtrace.records.events import Origin
from meshtrace.records.timeline import APP_PHASES, Phase, SpanKind
from meshtrace.records.wire import OPERATIONS

C = TypeVar("C", bound=LiveCall)
_ENGINE_PHASES = ("model_load", "prefill", "decode")


class Listener(Protocol):
    """Whoever passes on what the recorder sees."""

    def request_began(self) -> None: ...
    def request_ended(self, request: LiveRequest) -> None: ...
    def report_now(self, call: LiveCall) -> None: ...
    def diagnosis_of(self, request: LiveRequest) -> Any: ...


class Recorder:
    def __init__(self, identifiers: Identifiers, listener: Listener, propagate: Sequence[str] = ()) -> None:
        self.identifiers = identifiers
        self.propagator = Propagator(propagate, identifiers)
        self.open_requests: dict[int, LiveRequest] = {}
        self.unreported_calls: dict[int, LiveCall] = {}
        self.working_routes: set[str] = set()  # Those that have called a model or a tool.
        self.has_an_engine = False  # Inside this process.
        self.report_now = listener.report_now
        self._listener = listener
        self._agent_runs: WeakKeyDictionary[foreign.ForeignSpan, LiveRequest] = WeakKeyDictionary()
        self._lock = threading.RLock()
        self._is_full = False

    def open_request(
        self, name: str, outer: context.Context, origin: Origin = "marker"
    ) -> LiveRequest | None:
        self._listener.request_began()
        if len(self.open_requests) >= limits.OPEN_REQUESTS:
            faults.drop("open_request_limit")
            return None
        request = LiveRequest(name, self, outer)
        if origin != "marker":
            request.origin, request.tentative, request.quiet = origin, True, origin in ("server", "proxy")
        self.open_requests[id(request)] = request  # Last: a signal's handler may raise at any call.
        return request

    def enter(
        self, kind: SpanKind, phase: Phase, name: str, frame: FrameType | None = None
    ) -> LiveSpan | None:
        span: LiveSpan | None = None
        try:
            outer, parent = context.locate()
            if kind != "request":
                parent = parent or self.request_around(foreign.current_in(outer))
            elif parent is not None and parent is parent.request and parent.request.origin == "server":
                parent.request.take_name(name)
            if parent is not None:
                if self._has_room(parent.request):
                    span = LiveSpan(kind, parent.phase if kind == "request" else phase, name, parent, outer)
                    span.request.spans.append(span)
                    if phase in _ENGINE_PHASES:
                        self.has_an_engine = True
            elif kind == "request":
                span = self.open_request(name, outer)
            if span is not None:
                context.enter(span, frame)
            return span
        except BaseException as error:
            if span is not None:
                self.exit(span, error)
            if not isinstance(error, Exception):
                raise
            faults.contain("entering a marker")
            return None

    def exit(self, span: LiveSpan, error: BaseException | None = None, end_ns: int = 0) -> None:
        try:
            context.leave(span)  # First: a request lets go of its spans' contexts once it has finished.
            span.finish(error, end_ns)
        except Exception:
            faults.contain("leaving a marker")

    @faults.guarded
    def current(self) -> LiveSpan | None:
        return context.locate()[1]

    @faults.guarded
    def enter_run(self, name: str, frame: FrameType | None = None) -> LiveSpan | None:
        """A framework's run is a request, unless it is part of one. In a tool, it is a sub-agent."""
        outer, parent = context.locate()
        if parent is not None and parent.kind == "tool":
            return self.enter("request", "other", name, frame)
        request = None if parent else self.open_request(name, outer, "framework")
        if request is not None:
            context.enter(request, frame)
        return request

    def request_around(self, span: foreign.ForeignSpan | None) -> LiveRequest | None:
        """The request for another instrumentation's agent span. It is opened when first needed."""
        run = span and foreign.running_agent(span)
        if not run:
            return None
        with self._lock:
            request = self._agent_runs.get(run)
            if request is None:
                outer = trace.set_span_in_context(trace.NonRecordingSpan(run.context), context.EMPTY)
                if request := self.open_request(run.name, outer, "framework"):
                    self._agent_runs[run], run.has_request = request, True
                    request.quiet = True
                    request.backdate(run.start_ns)
                    request.note_foreign(run, request)
        return request if request and not request.end_ns else None

    def end_foreign(self, span: foreign.ForeignSpan) -> None:
        if span.has_request:
            if request := self._agent_runs.get(span):
                request.outcome = "error" if span.failed else "accepted"
                request.finish()
        elif not span.hosted and span.role in ("tool", "model") and (request := self.request_around(span)):
            request.note_foreign(span, request)

    def span_context(self, span: LiveSpan) -> trace.SpanContext:
        # A parent that is exported nowhere would orphan the app's own spans, or switch their sampling off.
        if (span.held and context.has_leaked(span)) or not self.identifiers.are_exported():
            return trace.get_current_span(span.outer).get_span_context()
        return self.identifiers.span_context(span)

    @faults.guarded
    def enter_local_call(
        self, engine: str, model: str, described: dict[str, Any], frame: FrameType | None = None
    ) -> LocalCall | None:
        outer, parent = self._parent_for_call(model)
        if parent is None:
            return None
        self.has_an_engine = True
        call = self._add_call(LocalCall(engine, model, described, parent, outer))
        context.enter(call, frame)
        return call

    def start_wire_call(self, route: str, host: str, endpoint: str) -> WireCall | None:
        outer, parent = self._parent_for_call(OPERATIONS[route])
        return self._add_call(WireCall(route, host, endpoint, parent, outer)) if parent else None

    def add_wire_call(self, route: str, host: str, endpoint: str, request: LiveRequest) -> WireCall | None:
        """For a call that no context leads to."""
        if not self._has_room(request):
            return None
        return self._add_call(WireCall(route, host, endpoint, request, request.outer))

    def start_service_call(self, method: str, host: str, server: str, target: str) -> ServiceCall | None:
        outer, parent = context.locate()
        parent = parent or self.request_around(foreign.current_in(outer))
        # In a download or in an engine's own work, the marker has said what the time is.
        if parent is None or (parent.phase not in APP_PHASES and parent.phase != "tool"):
            return None
        if not self._has_room(parent.request):
            return None
        call = ServiceCall(method, host, server, target, parent, outer)
        call.request.spans.append(call)
        return call

    def enqueue(self, request: LiveRequest) -> None:
        if self._is_unrelated(request):
            request.release()
        else:
            self._listener.request_ended(request)

    @faults.guarded
    def diagnosis_of(self, span: LiveSpan) -> Any:
        request = span.request
        if span is not request:
            if span.parent is not request or request.origin != "server" or not span.end_ns:
                return None
            if not request.end_ns:  # The app's own request, in a route that has yet to respond.
                request = _part_of(request, span)
                self.enqueue(request)
        return self._listener.diagnosis_of(request) if request.end_ns else None

    def survey(self) -> None:
        """Ends any request that an interruption left open, and notes whether the others hold too much."""
        requests = self.open_requests.copy().values()
        for request in requests:
            if request.was_left_open():
                request.finish(KeyboardInterrupt())
        self._is_full = sum(len(request.spans) for request in requests) > limits.OPEN_SPANS

    def cancel_open_requests(self) -> None:
        for request in self.open_requests.copy().values():
            for span in (request, *request.spans):
                context.let_go(span)
            if request.origin == "call":  # It ends with its call, which may be whole and merely unclosed.
                for call in request.spans[:1]:
                    call.finish()
            request.outcome = request.outcome if request.end_ns else "cancelled"
            request.finish()

    def _add_call(self, call: C) -> C:
        call.request.spans.append(call)
        self.unreported_calls[call.call_id] = call
        return call

    def _is_unrelated(self, request: LiveRequest) -> bool:
        """A flood of health checks is nothing for the analyser."""
        if not (request.origin == "server" and request.tentative):
            return False
        own = (span for span in tuple(request.spans) if span.kind != "dependency")
        if request.foreign or any(span.phase != "admission" for span in own):
            if request.routed and len(self.working_routes) < limits.MODELS:
                self.working_routes.add(request.name)
            return False
        return request.name not in self.working_routes

    def _parent_for_call(self, name: str) -> tuple[context.Context, LiveSpan | None]:
        outer, parent = context.locate()
        parent = parent or self.request_around(foreign.current_in(outer))
        if parent is None:
            return outer, self.open_request(name, outer, "call")
        return outer, parent if self._has_room(parent.request) else None

    def _has_room(self, request: LiveRequest) -> bool:
        most = limits.SPANS_PER_REQUEST_WHEN_FULL if self._is_full else limits.SPANS_PER_REQUEST
        if len(request.spans) < most:
            return True
        request.dropped_spans += 1
        return False


def _part_of(request: LiveRequest, span: LiveSpan) -> LiveRequest:
    part = LiveRequest(span.name, request.recorder, context.EMPTY)
    part.start_ns, part.end_ns, part.aside = span.start_ns, span.end_ns, True
    part.start_cpu_ns, part.end_cpu_ns = span.start_cpu_ns, span.end_cpu_ns
    part.spans = [one for one in tuple(request.spans) if one is not span and one.descends_from(span)]
    return part
