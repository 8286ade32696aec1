"""Opens and closes spans in the app's threads, and queues finished requests for the worker.

Nothing here blocks, and every lock is re-entrant: the garbage collector can end a span at any moment.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from time import monotonic_ns
from types import FrameType
from weakref import WeakKeyDictionary

from opentelemetry import trace

from meshtrace import faults, limits
from meshtrace.protocols.routes import Route
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import APP_PHASES, IN_PROCESS, Outcome, Phase, SpanKind
from meshtrace.records.verdict import Diagnosis
from meshtrace.tracing import context, foreign
from meshtrace.tracing.backlog import SPAN_BYTES, Backlog
from meshtrace.tracing.calls import LocalCall, Traffic, WireCall
from meshtrace.tracing.http_calls import ServiceCall
from meshtrace.tracing.identifiers import Identifiers
from meshtrace.tracing.spans import LiveRequest, LiveSpan
from meshtrace.units import NS_PER_S

_DIAGNOSIS_WAIT_S = 5.0


class Recorder:
    def __init__(self) -> None:
        self.identifiers = Identifiers()
        self.backlog = Backlog()
        self.closed = False
        self.open_requests: dict[int, LiveRequest] = {}
        self.traffic: dict[str, Traffic] = {}
        self._stirred = threading.Event()  # Cleared only while the worker dozes.
        self.on_first_request: Callable[[], None] | None = None
        # For an integration that knows that the process is about to die without its exit handlers.
        self.flush_before_death: Callable[[], object] = lambda: None
        self._agent_runs: WeakKeyDictionary[foreign.ForeignSpan, LiveRequest] = WeakKeyDictionary()
        self._lock = threading.RLock()
        self._working_routes: set[str] = set()
        self._is_full = False

    # In the app's threads

    def enter(
        self, kind: SpanKind, phase: Phase, name: str, frame: FrameType | None = None
    ) -> LiveSpan | None:
        span: LiveSpan | None = None
        try:
            outer, parent = context.locate()
            if kind != "request":
                parent = parent or self.request_around(foreign.current_in(outer))
            elif parent is not None and parent is parent.request and parent.request.served:
                parent.request.take_name(name)
            if parent is not None:
                if self._has_room(parent.request):
                    span = LiveSpan(kind, parent.phase if kind == "request" else phase, name, parent, outer)
                    span.request.spans.append(span)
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

    @faults.guarded
    def enter_run(self, name: str, frame: FrameType | None = None) -> LiveSpan | None:
        """A framework's run is a request, unless it is part of one."""
        outer, parent = context.locate()
        request = None if parent else self.open_request(name, outer)
        if request is not None:
            request.tentative = True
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
                if request := self.open_request(run.name, outer):
                    self._agent_runs[run], run.has_request = request, True
                    request.tentative = request.quiet = True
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

    def exit(self, span: LiveSpan, error: BaseException | None = None, end_ns: int = 0) -> None:
        try:
            context.leave(span)  # First: once a request has finished, the worker may release it.
            span.finish(error, end_ns)
        except Exception:
            faults.contain("leaving a marker")

    @faults.guarded
    def current(self) -> LiveSpan | None:
        return context.locate()[1]

    @faults.guarded
    def enter_local_call(
        self, engine: str, model: str, facts: ModelFacts, frame: FrameType | None = None
    ) -> LocalCall | None:
        outer, parent = self._parent_for_call(model)
        if parent is None:
            return None
        call = LocalCall(engine, model, facts, parent, outer)
        call.request.spans.append(call)
        self._traffic_at(IN_PROCESS)
        context.enter(call, frame)
        return call

    def start_wire_call(self, route: Route, host: str, endpoint: str) -> WireCall | None:
        outer, parent = self._parent_for_call(route.operation)
        return None if parent is None else self._add_wire_call(route, host, endpoint, parent, outer)

    def add_wire_call(self, route: Route, host: str, endpoint: str, request: LiveRequest) -> WireCall | None:
        """For a call that no context leads to."""
        return (
            self._add_wire_call(route, host, endpoint, request, request.outer)
            if self._has_room(request)
            else None
        )

    def _add_wire_call(
        self, route: Route, host: str, endpoint: str, parent: LiveSpan, outer: context.Context
    ) -> WireCall:
        call = WireCall(route, host, endpoint, self._traffic_at(endpoint), parent, outer)
        call.request.spans.append(call)
        return call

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

    def start_services(self) -> None:
        with self._lock:
            begin, self.on_first_request = self.on_first_request, None
        if begin is not None:
            begin()

    def open_request(self, name: str, outer: context.Context) -> LiveRequest | None:
        if self.on_first_request is not None:
            self.start_services()
        if len(self.open_requests) >= limits.OPEN_REQUESTS:
            faults.drop("open_request_limit")
            return None
        request = LiveRequest(name, self, outer)
        if not self._stirred.is_set():
            self._stirred.set()
        self.open_requests[id(request)] = request  # Last: a signal's handler may raise at any call.
        return request

    def end_call(self, call: WireCall) -> None:
        if not self.closed:
            self.backlog.add_call(call)

    def enqueue(self, request: LiveRequest) -> None:
        # In a forked child, this is the parent's request, and a lost thread may hold the lock.
        if self.closed:
            return
        if self._is_unrelated(request):
            request.release()
        else:
            self.backlog.add(request)

    def diagnosis_of(self, span: LiveSpan) -> Diagnosis | None:
        request = span.request
        if span is not request:
            if span.parent is not request or not request.served or not span.end_ns:
                return None
            if not request.end_ns:  # The app's own request, in a route that has yet to respond.
                request = _part_of(request, span)
                self.enqueue(request)
        if request.end_ns and not request.assessed and not self.closed:
            self.backlog.deferring = False
            self.wait_until_assessed(_DIAGNOSIS_WAIT_S)
        return request.diagnosis

    def wait_until_assessed(self, timeout_s: float) -> bool:
        self._stirred.set()
        return self.backlog.wait_until_assessed(timeout_s)

    def rouse(self) -> None:
        self.backlog.wanted.set()
        self._stirred.set()

    def close(self) -> None:
        self.closed = True

    # In the worker

    def doze(self, timeout_s: float) -> None:
        """While there is no request, until the next one begins."""
        if not self.open_requests and not self.backlog.has_work:
            self._stirred.clear()
            if self.open_requests or self.backlog.has_work or self.backlog.wanted.is_set():
                self._stirred.set()
            self._stirred.wait(timeout_s)
        elif not self._stirred.is_set():
            self._stirred.set()

    @property
    def is_dozing(self) -> bool:
        return not self._stirred.is_set()

    def wait_until_stirred(self) -> None:
        self._stirred.wait()

    def oldest_unassessed(self) -> list[LiveRequest]:
        try:
            return [next(iter(self.open_requests.values()))]
        except (StopIteration, RuntimeError):  # None is open, or one has just begun or ended.
            return []

    def survey(self) -> None:
        """Sets what the open requests hold against the budget, and ends any that was left open."""
        held_bytes = 0
        for request in self.open_requests.copy().values():
            if request.was_left_open():
                request.finish(KeyboardInterrupt())
            calls = request.open_calls.copy().values()
            held_bytes += SPAN_BYTES * (len(request.spans) + 1) + sum(
                getattr(one, "reply_bytes", 0) for one in calls
            )
        self.backlog.open_bytes = held_bytes
        self._is_full = self.backlog.held_bytes > limits.MEMORY_BYTES
        for traffic in tuple(self.traffic.values()):
            traffic.is_short_of_memory = self._is_full

    def end_open_requests(self, outcome: Outcome, older_than_s: float = 0) -> int:
        """Gives the number of those that were an agent's."""
        cutoff_ns = monotonic_ns() - older_than_s * NS_PER_S
        overdue = [request for request in self.open_requests.copy().values() if request.start_ns <= cutoff_ns]
        cut_short = sum(not self._is_unrelated(request) for request in overdue)
        for request in overdue:
            for span in (request, *request.spans):
                context.let_go(span)
            if request.implicit:  # It ends with its call, which may be whole and merely unclosed.
                for call in request.spans[:1]:
                    call.finish()
            request.outcome = request.outcome if request.end_ns else outcome
            request.finish()
        return cut_short

    def _is_unrelated(self, request: LiveRequest) -> bool:
        """A flood of health checks must not fill the queue, nor be counted as its overflow."""
        if not (request.served and request.tentative):
            return request.claimed
        own = (span for span in tuple(request.spans) if span.kind != "dependency")
        if request.foreign or any(span.phase != "admission" for span in own):
            if request.routed and len(self._working_routes) < limits.MODELS:
                self._working_routes.add(request.name)
            return False
        return request.name not in self._working_routes

    def _parent_for_call(self, name: str) -> tuple[context.Context, LiveSpan | None]:
        outer, parent = context.locate()
        parent = parent or self.request_around(foreign.current_in(outer))
        if parent is None:
            parent = self.open_request(name, outer)
            if parent is not None:
                parent.implicit = parent.tentative = True
        elif not self._has_room(parent.request):
            parent = None
        return outer, parent

    def _has_room(self, request: LiveRequest) -> bool:
        if len(request.spans) < (
            limits.SPANS_PER_REQUEST_WHEN_FULL if self._is_full else limits.SPANS_PER_REQUEST
        ):
            return True
        request.dropped_spans += 1
        return False

    def _traffic_at(self, endpoint: str) -> Traffic:
        if traffic := self.traffic.get(endpoint):
            return traffic
        if len(self.traffic) >= limits.ENDPOINTS:
            faults.drop("endpoint_limit")
            return Traffic()
        return self.traffic.setdefault(endpoint, Traffic())


def _part_of(request: LiveRequest, span: LiveSpan) -> LiveRequest:
    part = LiveRequest(span.name, request.recorder, context.EMPTY)
    part.start_ns, part.end_ns, part.aside = span.start_ns, span.end_ns, True
    part.start_cpu_ns, part.end_cpu_ns = span.start_cpu_ns, span.end_cpu_ns
    part.spans = [one for one in tuple(request.spans) if one is not span and context.descends(one, span)]
    return part
