"""Which span is current. It lives in OpenTelemetry's context, so it follows whatever that follows.

Contexts are put back by attaching the earlier one. A token would have to be detached where it was attached,
and a stream may end in any task or thread.

A `with` block that stays open across a generator's `yield` needs care. Between steps it leaks into the
consumer's context, and a step on another thread does not see it. Such a span is *held* by the generator's
frame, and is current exactly when that frame is on the stack.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from inspect import CO_ASYNC_GENERATOR, CO_GENERATOR
from types import FrameType
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context as Context
from opentelemetry.context import attach as _attach
from opentelemetry.context import create_key
from opentelemetry.context import get_current as get_current

from meshtrace.probe import foreign, loops
from meshtrace.probe.spans import EMPTY_CONTEXT, Hold, LiveSpan, WhileOpen

EMPTY = EMPTY_CONTEXT
OUR_KEY = create_key("meshtrace-span")
TURNS_KEY = create_key("meshtrace-turns")  # A WebSocket, whose `current` is the request of its turn.
(SPAN_KEY,) = trace.set_span_in_context(trace.INVALID_SPAN, EMPTY)
_GENERATOR_FLAGS = CO_GENERATOR | CO_ASYNC_GENERATOR
_CONTEXTLIB = vars(contextlib)


_held: dict[int, list[LiveSpan]] = {}
by_thread: dict[int, LiveSpan] = {}  # A thread's context cannot be read from outside it.


def attach(context: Context) -> None:
    """Also tells the watcher what this thread is working on."""
    _attach(context)
    span: Any = context.get(OUR_KEY)
    if span is None:
        by_thread.pop(threading.get_ident(), None)
    else:
        by_thread[threading.get_ident()] = span


def hide() -> None:
    """For a thread that has left its context by other means."""
    by_thread.pop(threading.get_ident(), None)


def locate() -> tuple[Context, LiveSpan | None]:
    """The context to come back to, and the innermost span that is really running here."""
    current = get_current()
    span: Any = current.get(OUR_KEY)
    while span is not None and span.scope is not None and span.was_left_open():
        span.request.recorder.exit(span, KeyboardInterrupt())
        left, span = span, (current := get_current()).get(OUR_KEY)
        if span is left:  # A fault of ours must not hold the app here.
            break
    if not _held and span is not None and not (span.end_ns or span.request.end_ns):
        return current, span

    running = _held_on_stack()
    while span is not None and (span.end_ns or span.request.end_ns or _suspended(span, running)):
        if span.held:
            current = span.outer
            span = current.get(OUR_KEY)
        else:  # A task has outlived the marker in which it was started.
            span = span.parent
    if running and not (span and span.descends_from(running[0])):
        span = running[0]
    if span is None and (turns := current.get(TURNS_KEY)) is not None:
        span = getattr(turns, "current")  # noqa: B009
    return current, span


def enter(span: LiveSpan, frame: FrameType | None = None) -> None:
    """Makes a span current. `frame` is the one with the `with` statement, if there is one."""
    if frame is not None and (frame.f_code.co_flags & _GENERATOR_FLAGS or frame.f_globals is _CONTEXTLIB):
        _hold(span, frame)
    # Last: nothing would ever leave a span whose entry failed.
    attach(Context({**span.outer, OUR_KEY: span, SPAN_KEY: span}))


def leave(span: LiveSpan) -> None:
    current: Any = get_current().get(OUR_KEY)
    # An inner `with` block is still current if a signal's handler raised as it began or ended.
    if current is span or (_is_block(span) and _is_block(current) and current.descends_from(span)):
        attach(span.outer)
    if span.held:
        let_go(span)


def _is_block(span: LiveSpan | None) -> bool:
    return span is not None and span.scope is not None and not span.held


def carrying(span: LiveSpan, parent: trace.Span | None) -> Context:
    """The current context, with a span from another thread as ours, and a parent for the app's own spans."""
    kept = {key: value for key, value in get_current().items() if not isinstance(value, WhileOpen)}
    return Context({**kept, OUR_KEY: span, **({SPAN_KEY: parent} if parent else {})})


def foreign_parent(span: LiveSpan) -> trace.SpanContext | None:
    """The span of the app or of another library, if it is a nearer parent than ours."""
    nearest = trace.get_current_span(span.outer)
    ours = span.outer.get(OUR_KEY)
    if (
        nearest is ours
        or isinstance(nearest, WhileOpen)
        or (span.parent and ours is not None and ours is not span.parent)
    ):
        return None
    found = nearest.get_span_context()
    if span is span.request and span.request.origin == "server":
        # The server's own instrumentation may have run after ours began.
        inside = (foreign.current_in(child.outer) for child in span.request.spans[:2])
        if first := next(filter(None, inside), None):
            server = list(first.lineage())[-1].context
            return server if server.trace_id == found.trace_id or not found.is_valid else found
    return found if found.is_valid else None


def has_leaked(span: LiveSpan) -> bool:
    return bool(span.end_ns) or _suspended(span, _held_on_stack())


def let_go(span: LiveSpan) -> None:
    if span.held and span in (siblings := _held.get(span.held.frame_id, [])):
        siblings.remove(span)
        if not siblings:
            _held.pop(span.held.frame_id, None)


def forget() -> None:
    """In a forked child. The request that forked it is the parent's."""
    for known in (_held, by_thread, loops.by_thread):
        known.clear()
    current = get_current()
    span: Any = current.get(OUR_KEY)
    if span is not None:
        attach(
            Context(
                {
                    key: value
                    for key, value in current.items()
                    if key != OUR_KEY and value is not span and not isinstance(value, WhileOpen)
                }
            )
        )


def _hold(span: LiveSpan, frame: FrameType | None) -> None:
    # A generator under @contextmanager yields to the block that it wraps, so that block's frame decides.
    while frame is not None and (frame.f_globals is _CONTEXTLIB or _is_context_manager(frame)):
        frame = frame.f_back
    if frame is not None and frame.f_code.co_flags & _GENERATOR_FLAGS:
        span.held, span.in_generator = Hold(id(frame), frame.f_code, _home()), True
        _held.setdefault(id(frame), []).append(span)


def _is_context_manager(frame: FrameType) -> bool:
    caller = frame.f_back
    is_generator = bool(frame.f_code.co_flags & _GENERATOR_FLAGS)
    return is_generator and caller is not None and caller.f_globals is _CONTEXTLIB


def _held_on_stack() -> list[LiveSpan]:
    """Innermost first."""
    running: list[LiveSpan] = []
    frame: FrameType | None = sys._getframe(1) if _held else None
    while frame is not None:
        for span in reversed(tuple(_held.get(id(frame), ()))):
            if span.held and span.held.code is frame.f_code and not span.request.end_ns:
                running.append(span)
        frame = frame.f_back
    return running


def _suspended(span: LiveSpan, running: list[LiveSpan]) -> bool:
    # Away from home, the span came with a task or a thread that the generator started.
    return span.held is not None and span not in running and span.held.home == _home()


def _home() -> tuple[int, int]:
    return threading.get_ident(), id(loops.running_task())
