"""Wraps a function in a span, as a function of the same kind and signature."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from time import monotonic_ns
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from meshtrace import probe
from meshtrace.probe.fingerprint import fingerprint

if TYPE_CHECKING:
    from meshtrace.probe.recorder import Recorder
    from meshtrace.probe.spans import LiveSpan

Function = Callable[..., Any]
Starter = Callable[["Recorder"], "LiveSpan | None"]

# Repeats of a quicker tool cost too little to be worth comparing.
_SHORTEST_COMPARED_NS = 1_000_000


def wrap(function: Any, start: Starter) -> Any:
    if isinstance(function, staticmethod | classmethod):
        return type(function)(wrap(function.__func__, start))
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"meshtrace: a marker takes a function or a name, not {type(function).__name__}")
    bodies = (function, type(function).__call__)
    for is_kind, make in _KINDS:
        if any(map(is_kind, bodies)):
            return functools.wraps(function)(make(function, start))
    return functools.wraps(function)(_plain(function, start))


def _plain(function: Function, start: Starter) -> Function:
    is_method = _is_method(function)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        recorder = probe.active
        if recorder is None or (span := start(recorder)) is None:
            return function(*args, **kwargs)
        try:
            result = function(*args, **kwargs)
            if type(result) is CoroutineType:  # An async function under a plain decorator.
                return _continued(result, span)
            _returned(span, args, kwargs, result, is_method)  # A signal's handler may raise in here too.
        except BaseException as error:
            recorder.exit(span, error)
            raise
        return result

    return wrapper


def _continued(coroutine: Awaitable[Any], span: LiveSpan) -> Awaitable[Any]:
    from meshtrace.probe.steps import Steps

    steps = Steps(span)
    steps.suspend(None)

    async def continued() -> Any:
        steps.resume(None)
        try:
            result = await coroutine
        except BaseException as error:
            steps.finish(error)
            raise
        steps.finish(None)
        return result

    return continued()


def _coroutine(function: Function, start: Starter) -> Function:
    is_method = _is_method(function)

    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        recorder = probe.active
        if recorder is None or (span := start(recorder)) is None:
            return await function(*args, **kwargs)
        try:
            result = await function(*args, **kwargs)
            _returned(span, args, kwargs, result, is_method)
        except BaseException as error:
            recorder.exit(span, error)
            raise
        return result

    return wrapper


def _returned(
    span: LiveSpan, args: tuple[Any, ...], kwargs: dict[str, Any], result: object, is_method: bool
) -> None:
    end_ns = monotonic_ns()
    if span.kind == "tool" and end_ns - span.start_ns >= _SHORTEST_COMPARED_NS:
        span.fingerprint = fingerprint(args, kwargs, result, method=is_method)
    span.request.recorder.exit(span, None, end_ns)


class _NoSteps:
    def suspend(self, item: object) -> None: ...
    def resume(self, thrown: BaseException | None) -> None: ...
    def finish(self, error: BaseException | None) -> None: ...


def _steps(start: Starter) -> Any:
    recorder = probe.active
    if recorder is None or (span := start(recorder)) is None:
        return _NoSteps()
    from meshtrace.probe.steps import Steps  # Not at the top: it loads OpenTelemetry.

    return Steps(span)


def _generator(function: Function, start: Starter) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        inner = function(*args, **kwargs)
        steps = _steps(start)
        sent = thrown = None
        while True:
            try:
                item = inner.send(sent) if thrown is None else inner.throw(thrown)
            except StopIteration as stop:
                steps.finish(None)
                return stop.value
            except BaseException as error:
                steps.finish(error)
                raise
            finally:
                thrown = None  # Its traceback refers to this frame.
            steps.suspend(item)
            try:
                sent = yield item
            except BaseException as error:
                thrown = error
            steps.resume(thrown)

    return wrapper


def _async_generator(function: Function, start: Starter) -> Function:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = function(*args, **kwargs)
        step = _first_step(inner)
        steps = _steps(start)
        while True:
            try:
                item = await step
            except StopAsyncIteration:
                steps.finish(None)
                return
            except BaseException as error:
                steps.finish(error)
                raise
            steps.suspend(item)
            try:
                step = inner.asend((yield item))
            except BaseException as error:
                step = inner.athrow(error)
                steps.resume(error)
            else:
                steps.resume(None)

    return wrapper


def _first_step(inner: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    """Hides the inner generator from the event loop, which would close it at the same time as its wrapper."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def _is_method(function: Function) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    unbound = not inspect.ismethod(function)
    return (
        unbound and code is not None and code.co_varnames[: min(code.co_argcount, 1)] in (("self",), ("cls",))
    )


_KINDS: tuple[tuple[Callable[[Any], bool], Callable[[Function, Starter], Function]], ...] = (
    (inspect.isasyncgenfunction, _async_generator),
    (inspect.iscoroutinefunction, _coroutine),
    (inspect.isgeneratorfunction, _generator),
)
