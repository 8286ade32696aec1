"""Carries a request to the work that it hands to other threads. The app's context variables are untouched."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from types import MethodType
from typing import Any

from opentelemetry import trace

from meshtrace import faults, probe
from meshtrace.probe import context
from meshtrace.probe.integrations.patches import Args, Kwargs, Patches
from meshtrace.probe.spans import LiveSpan, WhileOpen

_POOL_METHODS = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")

# A pool's threads serve other requests too, so they do not inherit the one that starts them.
_in_a_pool: ContextVar[bool] = ContextVar("meshtrace-in-a-pool", default=False)


def install_threads(threading: Any, patches: Patches) -> None:
    patches.wrap(threading.Thread, "start", _start)


def install_executors(futures: Any, patches: Patches) -> None:
    patches.wrap(futures.ThreadPoolExecutor, "submit", _submit)


def install_pools(pool: Any, patches: Patches) -> None:
    patches.wrap(pool.ThreadPool, "__init__", _without_inheriting)
    for method in _POOL_METHODS:
        patches.wrap(pool.ThreadPool, method, _submit)


def install_anyio(to_thread: Any, patches: Patches) -> None:
    patches.wrap(to_thread, "run_sync", _run_sync)


def _current() -> LiveSpan | None:
    recorder = probe.active
    return recorder.current() if recorder and recorder.open_requests else None


async def _run_sync(wrapped: Any, _: Any, args: Args, kwargs: Kwargs) -> Any:
    """anyio carries the context itself, but the watcher must know which thread has the request."""
    span = _current()
    if not span or not args:
        return await wrapped(*args, **kwargs)

    def shown(*arguments: Any) -> Any:
        context.attach(context.get_current())
        try:
            return args[0](*arguments)
        finally:
            context.hide()

    return await wrapped(shown, *args[1:], **kwargs)


def _start(wrapped: Any, thread: Any, args: Args, kwargs: Kwargs) -> Any:
    span = None if _in_a_pool.get() else _current()
    put_back = span and _carry_into(thread, span)
    try:
        return wrapped(*args, **kwargs)
    except Exception:
        if put_back:
            put_back()
        raise


@faults.guarded
def _carry_into(thread: Any, span: LiveSpan) -> Callable[[], None] | None:
    """Replaces the thread's `run` until it is called. Gives the function that undoes this."""
    is_a_worker = type(thread).__module__.startswith("anyio.") or thread.name.startswith("meshtrace-")
    if thread.ident is not None or is_a_worker:
        return None
    run, own_run = _inside(span, thread.run), vars(thread).get("run")

    def put_back() -> None:
        if own_run is None:
            vars(thread).pop("run", None)
        else:
            thread.run = own_run

    def carried_run(_: object) -> Any:
        put_back()
        return run()

    # A method, like the one that it replaces: Sentry takes out its function, and calls that with the thread.
    thread.run = MethodType(carried_run, thread)
    return put_back


def _submit(wrapped: Any, pool: Any, args: Args, kwargs: Kwargs) -> Any:
    span = _current()
    # Work for another interpreter is pickled, and has no request there.
    if span and args and not any(kind.__name__ == "InterpreterPoolExecutor" for kind in type(pool).__mro__):
        args = (_inside(span, args[0]), *args[1:])
    return _without_inheriting(wrapped, pool, args, kwargs)


def _without_inheriting(wrapped: Any, _: Any, args: Args, kwargs: Kwargs) -> Any:
    token = _in_a_pool.set(True)
    try:
        return wrapped(*args, **kwargs)
    finally:
        _in_a_pool.reset(token)


def _inside(span: LiveSpan, function: Callable[..., Any]) -> Callable[..., Any]:
    parent = _as_parent(span)

    def run(*args: Any, **kwargs: Any) -> Any:
        before = context.get_current()
        context.attach(context.carrying(span, parent))
        try:
            return function(*args, **kwargs)
        finally:
            context.attach(before)

    return run


@faults.guarded
def _as_parent(span: LiveSpan) -> trace.Span | None:
    """Only a marker that is OpenTelemetry's current span here is one there."""
    is_exported = probe.active is not None and probe.active.identifiers.are_exported()
    return WhileOpen(span) if is_exported and not (span is span.request and span.request.quiet) else None
