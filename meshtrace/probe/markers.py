"""The markers. Each works as `@m`, `@m("name")`, `with m():` and `async with m():`, and before `init()`."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from time import monotonic_ns
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from meshtrace import limits, probe

if TYPE_CHECKING:
    from meshtrace.probe.calls import LocalCall
    from meshtrace.probe.recorder import Recorder
    from meshtrace.probe.spans import LiveSpan
    from meshtrace.records.timeline import Phase, SpanKind
    from meshtrace.records.verdict import Diagnosis

F = TypeVar("F", bound=Callable[..., Any])
H = TypeVar("H")


class RequestHandle:
    """What `with request() as r:` gives."""

    __slots__ = ("__weakref__", "_span")

    def __init__(self, span: LiveSpan | None) -> None:
        self._span = span
        if span is not None and (span.parent is None or span.request.origin == "server"):
            span.request.handle = weakref.ref(self)

    @property
    def diagnosis(self) -> Diagnosis | None:
        """The verdict, once the block has ended. Reading it waits for the analyser, for 5 s at the most.

        None inside the block, inside another request, and while tracing is off.
        """
        span = self._span
        found: Diagnosis | None = span.request.recorder.diagnosis_of(span) if span else None
        return found


class CallHandle:
    """What `with model_call(...) as call:` gives."""

    __slots__ = ("_call",)

    def __init__(self, call: LocalCall | None) -> None:
        self._call = call

    def token(self) -> None:
        """Marks one generated token. The first ends prefill."""
        if self._call is not None:
            self._call.token()


class Scope(Generic[H]):
    """A marker with its name: a decorator, or a context manager that many threads and tasks may share."""

    __slots__ = ("__weakref__", "_handle", "_kind", "_name", "_open", "_phase")

    def __init__(self, kind: SpanKind, phase: Phase, name: str | None, handle: Callable[[Any], H]) -> None:
        self._kind = kind
        self._phase = phase
        self._name = name
        self._handle = handle
        self._open: list[LiveSpan] = []

    def __call__(self, function: F) -> F:
        from meshtrace.probe.wrappers import wrap

        inner = getattr(function, "func", function)  # A partial has no name of its own.
        name = self._name or getattr(inner, "__name__", type(inner).__name__)
        wrapped: F = wrap(function, self._starter(name))
        return wrapped

    def __enter__(self) -> H:
        recorder = probe.active
        return self._handle(None if recorder is None else self._begin(recorder, sys._getframe(1)))

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if self._open:
            try:
                self._end(error)
            except BaseException as interruption:  # From a signal's handler.
                self._end(interruption)
                raise

    async def __aenter__(self) -> H:
        recorder = probe.active
        return self._handle(None if recorder is None else self._begin(recorder, sys._getframe(1)))

    async def __aexit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if self._open:
            self._end(error)

    def _starter(self, name: str) -> Callable[[Recorder], LiveSpan | None]:
        kind, phase = self._kind, self._phase
        return lambda recorder: recorder.enter(kind, phase, name)

    def _start(self, recorder: Recorder, frame: FrameType) -> LiveSpan | None:
        name = self._name or ("request" if self._kind == "request" else self._phase)
        return recorder.enter(self._kind, self._phase, name, frame)

    def _begin(self, recorder: Recorder, frame: FrameType) -> LiveSpan | None:
        span = self._start(recorder, frame)
        if span is not None:
            try:
                span.scope = weakref.ref(self), frame.f_code, frame.f_lasti
                self._open.append(span)
            except BaseException as interruption:
                recorder.exit(span, interruption)
                raise
        return span

    def _end(self, error: BaseException | None) -> None:
        try:
            span = self._open[-1]
            recorder = span.request.recorder
            if len(self._open) > 1:  # Shared, so the one to end is the one that is current here.
                candidate = recorder.current()
                while candidate is not None and candidate not in self._open:
                    candidate = candidate.parent
                span = candidate or span
            recorder.exit(span, error)
            self._open.remove(span)
        except (IndexError, ValueError):  # A sharer that got no span of its own has ended this one.
            return


class Marker(Generic[H]):
    def __init__(self, kind: SpanKind, phase: Phase, handle: Callable[[Any], H], doc: str) -> None:
        self._kind = kind
        self._phase = phase
        self._handle = handle
        self.__doc__ = doc

    @overload
    def __call__(self, name: str | None = None) -> Scope[H]: ...
    @overload
    def __call__(self, name: F) -> F: ...
    def __call__(self, name: Any = None) -> Any:
        if name is None or type(name) is str:
            return Scope(self._kind, self._phase, name, self._handle)
        if isinstance(name, str):  # A string enum's value.
            return self(str.__str__(name))
        return Scope(self._kind, self._phase, None, self._handle)(name)


def _no_handle(_: object) -> None:
    return None


class _RequestScope(Scope[RequestHandle]):
    __slots__ = ("_session",)

    def __init__(self, name: str | None, session: str) -> None:
        super().__init__("request", "other", name, RequestHandle)
        self._session = session

    def _starter(self, name: str) -> Callable[[Recorder], LiveSpan | None]:
        start = super()._starter(name)
        return lambda recorder: self._join(start(recorder))

    def _start(self, recorder: Recorder, frame: FrameType) -> LiveSpan | None:
        return self._join(super()._start(recorder, frame))

    def _join(self, span: LiveSpan | None) -> LiveSpan | None:
        if span is not None:
            span.request.session = span.request.session or self._session
        return span


class _RequestMarker(Marker[RequestHandle]):
    @overload
    def __call__(self, name: str | None = None, session: object = None) -> Scope[RequestHandle]: ...
    @overload
    def __call__(self, name: F, session: object = None) -> F: ...
    def __call__(self, name: Any = None, session: object = None) -> Any:
        if session is None:
            return super().__call__(name)
        conversation = str(session)[: limits.NAME_CHARS]
        if name is None or isinstance(name, str):
            return _RequestScope(name and str.__str__(name), conversation)
        return _RequestScope(None, conversation)(name)


request = _RequestMarker(
    "request",
    "other",
    RequestHandle,
    "One user-visible task: the unit of a verdict. `session` is the id of its conversation, and is recorded.",
)
tool = Marker("tool", "tool", _no_handle, "A tool that the agent calls.")
admission = Marker("marker", "admission", _no_handle, "Waiting to be let in.")
prompt_prep = Marker("marker", "prompt_prep", _no_handle, "Retrieval and building the prompt.")
model_load = Marker("marker", "model_load", _no_handle, "Fetching or loading a model.")
prefill = Marker("marker", "prefill", _no_handle, "Evaluating the prompt.")
decode = Marker("marker", "decode", _no_handle, "Generating tokens.")
assembly = Marker("marker", "assembly", _no_handle, "Checking and rendering the answer.")


class _CallScope(Scope[CallHandle]):
    __slots__ = ("_facts",)

    def __init__(self, model: str | None, facts: dict[str, object]) -> None:
        super().__init__("model_call", "model_unsplit", model, CallHandle)
        self._facts = facts

    def _starter(self, name: str) -> Callable[[Recorder], LiveSpan | None]:
        return lambda recorder: recorder.enter_local_call("custom", name, self._facts)

    def _start(self, recorder: Recorder, frame: FrameType) -> LiveSpan | None:
        return recorder.enter_local_call("custom", self._name or "unknown", self._facts, frame)


@overload
def model_call(
    model: str | None = None, weight_bytes: float | None = None, device: str | None = None
) -> Scope[CallHandle]: ...
@overload
def model_call(model: F) -> F: ...
def model_call(model: Any = None, weight_bytes: float | None = None, device: str | None = None) -> Any:
    """A call to an engine that meshtrace does not know. On a generator, each item marks a token.

    `weight_bytes` is what one decode step reads. `device` is "cpu", "cuda:N" or a GPU's UUID.
    A value that is neither is logged once and ignored, since this runs on the request's path.
    """
    from meshtrace.probe.declared import declared_facts

    facts = declared_facts(weight_bytes, device) or {}
    if model is None or isinstance(model, str):
        return _CallScope(model, facts)
    is_function = callable(model) or isinstance(model, classmethod)
    return _CallScope(None, facts)(model) if is_function else _CallScope(str(model), facts)


def useful() -> None:
    """Notes that the first content that a person can use has been shown."""
    span = probe.active and probe.active.current()
    if span and span.request.useful_ns is None:
        span.request.useful_ns = monotonic_ns()


def reject(reason: str = "") -> None:
    """Notes that the request's result is not acceptable. The reason is recorded, so keep users' text out."""
    span = probe.active and probe.active.current()
    if span:
        span.request.reject_reason = (
            reason[: limits.NAME_CHARS] if isinstance(reason, str) else type(reason).__name__
        )
