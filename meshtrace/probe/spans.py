"""Spans while they run. Rarely used fields are class defaults, so that opening one costs little."""

from __future__ import annotations

import dis
import weakref
from collections.abc import Callable, Mapping
from time import monotonic_ns, process_time_ns, time_ns
from types import CodeType
from typing import Any, NamedTuple, Protocol

from opentelemetry import trace
from opentelemetry.context import Context

from meshtrace import faults, limits
from meshtrace.probe import loops
from meshtrace.probe.foreign import ForeignSpan
from meshtrace.probe.outcomes import outcome_of
from meshtrace.records.events import Origin, SpanRecord
from meshtrace.records.timeline import FAILED_OUTCOMES, Phase, SpanKind

EMPTY_CONTEXT = Context()
_WITH = {"SETUP_WITH", "BEFORE_WITH", "LOAD_SPECIAL"}  # By Python's version.


class Hold(NamedTuple):
    """The generator in which a `with` block is open."""

    frame_id: int  # Not the frame itself, which would keep the generator's locals alive.
    code: CodeType
    home: tuple[int, int]  # The thread and task whose context the span leaks into.


class Owner(Protocol):
    """What a span needs of the recorder that opened it, which may since have been replaced."""

    open_requests: dict[int, LiveRequest]

    def current(self) -> LiveSpan | None: ...
    def exit(self, span: LiveSpan, error: BaseException | None = None, end_ns: int = 0) -> None: ...
    def report_now(self, call: Any) -> None: ...
    def enqueue(self, request: LiveRequest) -> None: ...
    def span_context(self, span: LiveSpan) -> trace.SpanContext: ...
    def diagnosis_of(self, span: LiveSpan) -> Any: ...


@trace.Span.register
class LiveSpan(SpanRecord):
    """Also OpenTelemetry's current span, so that spans opened inside a marker get it as their parent."""

    held: Hold | None = None
    # The marker of a `with` block, and the code and the instruction that entered it.
    scope: tuple[weakref.ref[Any], CodeType, int] | None = None
    task: loops.TaskRef | None = None
    loop: loops.LoopLog | None = None
    attributes: dict[str, Any] | None = None
    events: list[tuple[str, Mapping[str, Any] | None, int]] | None = None

    def __init__(self, kind: SpanKind, phase: Phase, name: str, parent: LiveSpan, outer: Context) -> None:
        self.kind = kind
        self.phase = phase
        self.name = name
        self.parent: LiveSpan | None = parent
        self.request: LiveRequest = parent.request
        self.outer = outer  # The context to go back to.
        if (task := loops.running_task()) is not None:
            self.task, self.loop = weakref.ref(task), loops.log_of(task)
        self.start_cpu_ns = process_time_ns()
        self.start_ns = monotonic_ns()

    @property
    def plain_name(self) -> str:
        """Of no class of the app's, which the analyser could not read."""
        return str(self.name)[: limits.NAME_CHARS]

    def finish(self, error: BaseException | None = None, end_ns: int = 0) -> None:
        if not self.end_ns:
            self.end_cpu_ns = process_time_ns()
            self.end_ns = end_ns or monotonic_ns()
            if error is not None:
                self.fail(error)

    def was_left_open(self) -> bool:
        """A signal's handler may raise as `__exit__` begins. The statement then lets go of its marker."""
        scope = self.scope
        if scope is None or scope[0]() is not None or self.end_ns:
            return False
        _, code, at = scope
        if _WITH & {dis.opname[code.co_code[one]] for one in (at, max(at - 2, 0))}:
            return True  # It stays so until the span has ended, since ending it can be interrupted too.
        self.scope = None  # The app called `__enter__` itself.
        return False

    def fail(self, error: BaseException) -> None:
        self.outcome = outcome_of(error)
        if self.outcome in FAILED_OUTCOMES:
            self.error_type = type(error).__qualname__

    def pause(self, start_ns: int, end_ns: int) -> None:
        if self.pauses is None:
            self.pauses = []
        if len(self.pauses) < limits.PAUSES_PER_SPAN:
            self.pauses.append((start_ns, end_ns))
        else:
            faults.drop("pause_limit")

    def on_yield(self, item: object) -> None:
        """A decorated generator has produced an item."""
        if self.kind == "request" and isinstance(item, str | bytes) and item.strip():
            self.request.saw_text(monotonic_ns())

    # OpenTelemetry's Span interface

    def get_span_context(self) -> trace.SpanContext:
        try:
            return self.request.recorder.span_context(self)
        except Exception:
            faults.contain("get_span_context")
            return trace.INVALID_SPAN_CONTEXT

    def is_recording(self) -> bool:
        return not self.end_ns

    def set_attribute(self, key: str, value: Any) -> None:
        if self.attributes is None:
            self.attributes = {}
        if not self.end_ns and len(self.attributes) < limits.APP_ATTRIBUTES:
            self.attributes[key] = value

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        for key, value in attributes.items():
            self.set_attribute(key, value)

    def add_event(
        self, name: str, attributes: Mapping[str, Any] | None = None, timestamp: int | None = None
    ) -> None:
        if self.events is None:
            self.events = []
        if not self.end_ns and len(self.events) < limits.APP_ATTRIBUTES:
            self.events.append((name, dict(attributes or {}), timestamp or time_ns()))

    def record_exception(self, exception: BaseException, *_: Any, **__: Any) -> None:
        self.add_event("exception", {"exception.type": type(exception).__qualname__})

    def _ignore(self, *_: Any, **__: Any) -> None:
        """A marker's name, status and end are the marker's to decide."""

    add_link = update_name = set_status = end = __exit__ = _ignore

    def __enter__(self) -> LiveSpan:
        return self


class LiveRequest(LiveSpan):
    useful_ns: int | None = None
    first_text_ns: int | None = None
    reject_reason: str | None = None
    dropped_spans = 0
    origin: Origin = "marker"
    number = 0  # Given when it is sent.
    handle: weakref.ref[Any] | None = None  # Through which the app may ask for the diagnosis.
    learn_name: Callable[[], None] | None = None  # A route's template is known only once it is routed.
    session: str | None = None
    connection: str | None = None
    caller_span_id = 0  # From the `traceparent` that came in.
    has_traced_caller = False
    in_app_code_ns = 0  # As far as the watcher has seen.
    tentative = False  # Left out unless it turns out to call a model or a tool.
    quiet = False  # Never OpenTelemetry's current span. It joins the trace in which its children run.
    routed = False  # Its name is a route's template.
    named_by_app = False
    is_idle = False  # True while a proxied request waits for further calls.
    claimed = False  # The program behind a proxied request is traced itself.
    aside = False  # A part of a request, explained only for `request.diagnosis`.
    foreign: dict[ForeignSpan, LiveSpan] | None = None  # Each with our innermost span where it began.
    trace_context: trace.SpanContext | None = None
    trace_parent: trace.SpanContext | None = None
    diagnosis: Any = None  # Pickled, until the app asks for it.

    def __init__(self, name: str, recorder: Owner, outer: Context) -> None:
        self.recorder = recorder
        self.spans: list[LiveSpan] = []
        self.open_calls: dict[int, LiveSpan] = {}
        self.started_unix_ns = time_ns()
        super().__init__("request", "other", name, self, outer)
        self.parent = None

    @property
    def request(self) -> LiveRequest:
        """Not stored: a cycle would leave every request to the app's garbage collector."""
        return self

    @request.setter
    def request(self, _: LiveRequest) -> None:
        pass

    def finish(self, error: BaseException | None = None, end_ns: int = 0) -> None:
        try:  # Atomic, so it ends once. Unlike after `pop()`, no signal's handler runs after `del`.
            del self.recorder.open_requests[id(self)]
        except KeyError:
            return
        try:
            super().finish(error, end_ns)
            for call in list(self.open_calls.values()):
                call.finish()
        except BaseException as interruption:
            super().finish(interruption, end_ns)
            raise
        finally:
            self.recorder.enqueue(self)

    def saw_text(self, at_ns: int) -> None:
        self.first_text_ns = self.first_text_ns or at_ns

    def take_name(self, name: str) -> None:
        """The app's own marker, in a route: it names the request, and makes it count."""
        if not self.named_by_app and name != "request":
            self.name, self.named_by_app, self.routed = name, True, False
        self.tentative = False

    def backdate(self, start_ns: int) -> None:
        self.started_unix_ns -= self.start_ns - start_ns
        self.start_ns = start_ns

    def note_foreign(self, span: ForeignSpan, host: LiveSpan) -> None:
        span.hosted = True
        if self.foreign is None:
            self.foreign = {}
        if len(self.foreign) < limits.SPANS_PER_REQUEST:
            self.foreign[span] = host

    def release(self) -> None:
        """A task that outlives its request keeps these spans, and must not keep all that they refer to."""
        for span in () if self.aside else (self, *self.spans):
            if not span.held:
                span.outer = EMPTY_CONTEXT
        self.spans, self.foreign, self.learn_name = [], None, None


class WhileOpen(trace.NonRecordingSpan):
    """A marker as the parent of the app's own spans in another thread, which may outlive it by days."""

    def __init__(self, span: LiveSpan) -> None:
        self._span = span

    def get_span_context(self) -> trace.SpanContext:
        return trace.INVALID_SPAN_CONTEXT if self._span.request.end_ns else self._span.get_span_context()
