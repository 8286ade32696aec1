"""Carries the current span into threads and thread pools. The app's context variables are untouched."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from meshtrace import faults, tracing
from meshtrace.integrations.patches import Patches
from meshtrace.tracing import context
from meshtrace.tracing.spans import LiveSpan

_pool = threading.local()


def install_threads(_: Any, patches: Patches) -> None:
    patches.wrap(threading.Thread, "start", _start)


def install_pools(futures: Any, patches: Patches) -> None:
    patches.wrap(futures.ThreadPoolExecutor, "submit", _submit)


def install_anyio(to_thread: Any, patches: Patches) -> None:
    patches.wrap(to_thread, "run_sync", _run_sync)


async def _run_sync(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """anyio carries the context itself, but the watcher must know which thread has the request."""
    span = tracing.active and tracing.active.current()
    if not span or not args:
        return await wrapped(*args, **kwargs)

    def shown(*arguments: Any) -> Any:
        context.show(span)
        try:
            return args[0](*arguments)
        finally:
            context.show(None)

    return await wrapped(shown, *args[1:], **kwargs)


def _start(wrapped: Any, thread: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    span = tracing.active and tracing.active.current()
    if span and not getattr(_pool, "submitting", False):
        _carry_into(thread, span)
    return wrapped(*args, **kwargs)


@faults.guarded
def _carry_into(thread: Any, span: LiveSpan) -> None:
    if "run" in vars(thread) or thread.ident is not None:
        return
    run = _inside(span, thread.run)

    def carried_run() -> Any:
        vars(thread).pop("run", None)
        return run()

    thread.run = carried_run


def _submit(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    span = tracing.active and tracing.active.current()
    if not span or not args:
        return wrapped(*args, **kwargs)
    # A worker that this call starts will serve other requests too, so it must not inherit this one.
    _pool.submitting = True
    try:
        return wrapped(_inside(span, args[0]), *args[1:], **kwargs)
    finally:
        _pool.submitting = False


def _inside(span: LiveSpan, function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        before = context.get_current()
        context.attach(context.carrying(span))
        try:
            return function(*args, **kwargs)
        finally:
            context.attach(before)

    return run
