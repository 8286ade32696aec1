"""Watches the threads and event loops that have open requests, to name the code that makes them slow."""

from __future__ import annotations

import contextlib
import contextvars
import gc
import sys
import threading
from dataclasses import dataclass
from time import monotonic_ns, process_time_ns
from typing import Any, NamedTuple
from weakref import ref

from meshtrace import faults
from meshtrace.records.timeline import APP_PHASES, Function
from meshtrace.runtime import stacks
from meshtrace.tracing import context, loops
from meshtrace.tracing.loops import Beat, Holder, LoopLog
from meshtrace.tracing.recorder import Recorder
from meshtrace.tracing.spans import LiveSpan
from meshtrace.units import NS_PER_S

TICK_NS = NS_PER_S // 20
LONG_IN_APP_CODE_NS = NS_PER_S // 5  # No stack is sampled for a request that has spent less there.
SHORTEST_BLOCK_NS = 9 * TICK_NS // 5  # Two ticks, as asyncio's own limit for a slow callback is.
_SAMPLES_PER_DOUBLING = 4  # Samples thin out as a span goes on, so an hour takes about fifty.
_MOST_SLICES = 256
_MOST_HOLDERS = 64
# Threads take the GIL in turn, so one that wants it gets some. One that polls or sleeps uses far less.
_LEAST_SHARE_OF_A_CONTENDER = 0.02


@dataclass
class Slice:
    """Some ticks of one span. Its function is that of the last."""

    spans_before: int  # It never reaches across the start of another span.
    end_ns: int = 0
    seen_ns: int = 0
    waiting_ns: int = 0
    gil_ns: int = 0
    gc_ns: int = 0
    function: Function | None = None
    was_running: bool = False  # When its stack was sampled.


class _Tick(NamedTuple):
    at_ns: int
    length_ns: int
    process_ns: int
    gc_ns: int
    gil_was_held: bool


class Watcher:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._stopped = threading.Event()
        self._cpu_ns: dict[int, int | None] = {}  # Of each watched thread, at the last tick.
        self._native_ids: dict[int | None, int | None] = {}
        self.thread = threading.Thread(target=self._run, name="meshtrace-watcher", daemon=True)

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        while True:
            self._recorder.wait_until_stirred()
            began_ns, process_ns, collections = monotonic_ns(), process_time_ns(), _full_collections()
            if self._stopped.wait(TICK_NS / NS_PER_S):
                return
            now_ns = monotonic_ns()
            late_ns = now_ns - began_ns - TICK_NS
            # A collection holds the GIL from its start to its end, so it keeps this thread waiting too.
            gc_ns = late_ns if _full_collections() > collections else 0
            held = late_ns > sys.getswitchinterval() * NS_PER_S / 2
            self._look(_Tick(now_ns, now_ns - began_ns, process_time_ns() - process_ns, gc_ns, held))

    @faults.guarded
    def _look(self, tick: _Tick) -> None:
        earlier, self._cpu_ns = self._cpu_ns, {}
        self._native_ids.clear()
        running: dict[int, LiveSpan | None] = {}
        for thread_id, shown in context.by_thread.copy().items():
            running[thread_id] = _innermost(shown)
            if shown.request.end_ns and context.by_thread.get(thread_id) is shown:
                context.by_thread.pop(thread_id, None)
        for thread_id, log in loops.by_thread.copy().items():
            loop = log.loop()
            if loop is None or not loop.is_running():
                _forget(thread_id, log, tick)
            elif self._recorder.open_requests:
                running[thread_id] = _probe(thread_id, loop, log, tick, self._used_ns(thread_id, earlier))

        busiest: dict[int, tuple[LiveSpan, int, int | None]] = {}
        for thread_id, span in running.items():
            if span is not None and span.phase in APP_PHASES:
                used_ns = self._used_ns(thread_id, earlier)
                if thread_id in earlier and (used_ns or 0) >= (busiest.get(id(span), (0, 0, 0))[2] or 0):
                    busiest[id(span)] = span, thread_id, used_ns
        at_work = {id(span.request) for span in running.values() if span and span.phase not in APP_PHASES}
        for span, thread_id, used_ns in busiest.values():
            waits = id(span.request) in at_work or _awaits_a_call(span)
            if not waits or 2 * (used_ns or 0) > tick.length_ns:
                _tally(span, thread_id, used_ns, tick)

    def _used_ns(self, thread_id: int, earlier: dict[int, int | None]) -> int | None:
        if not self._native_ids:
            self._native_ids = {one.ident: one.native_id for one in threading.enumerate()}
        if thread_id not in self._native_ids:  # A greenlet, or a thread that has ended.
            return None
        if thread_id not in self._cpu_ns:
            self._cpu_ns[thread_id] = stacks.cpu_ns(self._native_ids[thread_id])
        before_ns, now_ns = earlier.get(thread_id), self._cpu_ns[thread_id]
        return None if before_ns is None or now_ns is None else max(now_ns - before_ns, 0)


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])


def _innermost(span: LiveSpan | None) -> LiveSpan | None:
    while span is not None and span.end_ns:
        span = span.parent
    return span if span is not None and not span.request.end_ns else None


def _awaits_a_call(span: LiveSpan) -> bool:
    return any(getattr(call, "asked_ns", 0) for call in span.request.open_calls.copy().values())


def _tally(span: LiveSpan, thread_id: int, used_ns: int | None, tick: _Tick) -> None:
    request, length_ns = span.request, tick.length_ns
    request.in_app_code_ns += length_ns
    slices = span.slices = span.slices or []
    moved_on = slices and slices[-1].spans_before != len(request.spans) and len(slices) < _MOST_SLICES
    if not slices or slices[-1].function or moved_on:
        slices.append(Slice(len(request.spans)))
    latest: Slice = slices[-1]
    latest.end_ns, latest.seen_ns = tick.at_ns, latest.seen_ns + length_ns
    latest.gc_ns += tick.gc_ns
    idle_ns = gil_ns = 0
    if used_ns is not None:  # Its own collection is CPU time, and another thread's is a wait.
        idle_ns = max(length_ns - max(used_ns, tick.gc_ns), 0)
        if tick.gil_was_held and used_ns >= _LEAST_SHARE_OF_A_CONTENDER * length_ns:
            gil_ns = min(idle_ns, max(tick.process_ns - max(used_ns, tick.gc_ns), 0))
    latest.gil_ns += gil_ns
    latest.waiting_ns += idle_ns - gil_ns
    is_due = latest.seen_ns * _SAMPLES_PER_DOUBLING >= sum(one.seen_ns for one in slices)
    if request.in_app_code_ns >= LONG_IN_APP_CODE_NS and is_due:
        latest.function = stacks.function_on(thread_id)
        latest.was_running = 4 * (idle_ns - gil_ns) < 3 * length_ns


def _probe(thread_id: int, loop: Any, log: LoopLog, tick: _Tick, used_ns: int | None) -> LiveSpan | None:
    """Gives the span whose task has the loop at this moment."""
    task = sys.modules["asyncio"].current_task(loop)
    span = task and _innermost(stacks.span_of(task))
    if task is not None:
        log.turns.append((tick.at_ns, id(span.request) if span else 0))
    beat = log.beat
    if beat is None or beat.answered_ns:
        # One long call that kept the GIL kept this thread from posting, too.
        hogged = task is not None and 2 * (tick.process_ns if used_ns is None else used_ns) > tick.length_ns
        beat = log.beat = Beat(tick.at_ns - (tick.length_ns - TICK_NS if hogged else 0))
        is_blocked = _note_holder(thread_id, log, beat, tick, task, span)
        with contextlib.suppress(RuntimeError):  # It has just been closed.
            loop.call_soon_threadsafe(beat.answer, context=contextvars.Context())
    else:
        is_blocked = _note_holder(thread_id, log, beat, tick, task, span)
    # A task that is seen in passing has had the loop for only a part of the tick.
    return span if is_blocked or 2 * (used_ns or 0) > tick.length_ns else None


def _note_holder(
    thread_id: int, log: LoopLog, beat: Beat, tick: _Tick, task: Any, span: LiveSpan | None
) -> bool:
    """Gives whether the loop is blocked."""
    waited_ns, holders = tick.at_ns - beat.posted_ns, beat.holders
    if waited_ns < SHORTEST_BLOCK_NS:
        return False
    if holders:
        last = holders[-1]
        is_due = (tick.at_ns - last.start_ns) * _SAMPLES_PER_DOUBLING >= waited_ns
        if len(holders) >= _MOST_HOLDERS or not (is_due or (last.task and last.task()) is not task):
            return True
    function = stacks.function_on(thread_id)
    if task is None and function is None:  # The loop's thread has not been given a core yet.
        return bool(holders)
    holders.append(Holder(tick.at_ns if holders else beat.posted_ns, task and ref(task), span, function))
    if len(holders) == 1:
        log.blocks.append(beat)
    return True


def _forget(thread_id: int, log: LoopLog, tick: _Tick) -> None:
    """A loop that has stopped is not blocked."""
    if log.beat and not log.beat.answered_ns:
        log.beat.answered_ns = max(tick.at_ns - tick.length_ns, log.beat.posted_ns)
    if loops.by_thread.get(thread_id) is log:
        loops.by_thread.pop(thread_id, None)
