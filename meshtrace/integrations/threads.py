"""Carries a request to the work that it hands to other threads. The app's context variables are untouched."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from opentelemetry import trace

from meshtrace import faults, tracing
from meshtrace.integrations.patches import Patches, argument
from meshtrace.tracing import context
from meshtrace.tracing.spans import LiveSpan, WhileOpen

_SENDERS = "_meshtrace_senders"
_MOST_SENDERS = 4096
_POOL_METHODS = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")

# A pool's threads serve other requests too, so they do not inherit the one that starts them.
_in_a_pool: ContextVar[bool] = ContextVar("meshtrace-in-a-pool", default=False)
# In a thread that a request has started, the span that it works for.
_carried: ContextVar[list[LiveSpan | None] | None] = ContextVar("meshtrace-carried", default=None)


def install_threads(_: Any, patches: Patches) -> None:
    patches.wrap(threading.Thread, "start", _start)


def install_executors(futures: Any, patches: Patches) -> None:
    patches.wrap(futures.ThreadPoolExecutor, "submit", _submit)


def install_pools(pool: Any, patches: Patches) -> None:
    patches.wrap(pool.ThreadPool, "__init__", _without_inheriting)
    for method in _POOL_METHODS:
        patches.wrap(pool.ThreadPool, method, _submit)


def install_queues(queue: Any, patches: Patches) -> None:
    if queue.Queue.__module__ == "queue":  # gevent puts a class of its own there.
        patches.wrap(queue.Queue, "put", _put)
        patches.wrap(queue.Queue, "get", _get)


def install_anyio(to_thread: Any, patches: Patches) -> None:
    patches.wrap(to_thread, "run_sync", _run_sync)


def _current() -> LiveSpan | None:
    recorder = tracing.active
    return recorder.current() if recorder and recorder.open_requests else None


async def _run_sync(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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


def _start(wrapped: Any, thread: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not _in_a_pool.get() and (span := _current()):
        _carry_into(thread, span)
    return wrapped(*args, **kwargs)


@faults.guarded
def _carry_into(thread: Any, span: LiveSpan) -> None:
    is_a_worker = type(thread).__module__.startswith("anyio.") or thread.name.startswith("meshtrace-")
    if "run" in vars(thread) or thread.ident is not None or is_a_worker:
        return
    run, held, parent = thread.run, [span], _as_parent(span)

    def carried_run() -> Any:
        vars(thread).pop("run", None)
        _carried.set([held[0]])
        before = context.get_current()
        context.attach(context.carrying(held.pop(), parent))
        try:
            return run()
        finally:
            context.attach(before)

    thread.run = carried_run


def _submit(wrapped: Any, pool: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    span = _current()
    # Work for another interpreter is pickled, and has no request there.
    if span and args and not any(kind.__name__ == "InterpreterPoolExecutor" for kind in type(pool).__mro__):
        args = (_inside(span, args[0]), *args[1:])
    return _without_inheriting(wrapped, pool, args, kwargs)


def _without_inheriting(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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


def _put(wrapped: Any, queue: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if span := _current():
        _note_sender(queue, argument(args, kwargs, 0, "item"), span)
    return wrapped(*args, **kwargs)


@faults.guarded
def _note_sender(queue: Any, item: object, span: LiveSpan) -> None:
    senders = vars(queue).setdefault(_SENDERS, {})
    if len(senders) >= _MOST_SENDERS:
        senders.clear()
    senders[id(item)] = span


def _get(wrapped: Any, queue: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    item = wrapped(*args, **kwargs)
    if _SENDERS in vars(queue) or _carried.get():
        _work_for_sender(queue, item)
    return item


@faults.guarded
def _work_for_sender(queue: Any, item: object) -> None:
    """A thread that takes jobs from a queue works for whoever put each one there, not for its starter."""
    sender, carried = vars(queue).get(_SENDERS, {}).pop(id(item), None), _carried.get()
    if carried is None or context.get_current().get(context.OUR_KEY) is not carried[0]:
        return  # It is inside a marker of its own.
    if sender is not None and (carried[0] is None or sender.request is not carried[0].request):
        carried[0] = sender
        context.attach(context.carrying(sender, None))


@faults.guarded
def _as_parent(span: LiveSpan) -> trace.Span | None:
    """Only a marker that is OpenTelemetry's current span here is one there."""
    is_exported = tracing.active is not None and tracing.active.identifiers.are_exported()
    return WhileOpen(span) if is_exported and not (span is span.request and span.request.quiet) else None
