"""Watches the threads and event loops that have open requests, to name the code that makes them slow."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
from time import monotonic_ns, process_time_ns
from typing import Any, NamedTuple
from weakref import ref

from meshtrace import faults
from meshtrace.probe import context, loops, stacks
from meshtrace.probe.loops import Beat, Holder, LoopLog
from meshtrace.probe.recorder import Recorder
from meshtrace.probe.spans import LiveSpan
from meshtrace.records.events import SHORTEST_BLOCK_NS, Slice
from meshtrace.records.timeline import APP_PHASES
from meshtrace.units import NS_PER_S

LONG_IN_APP_CODE_NS = NS_PER_S // 5  # No stack is sampled for a request that has spent less there.
_SAMPLES_PER_DOUBLING = 4  # Samples thin out as a span goes on, so an hour takes about fifty.
_MOST_SLICES = 256
_MOST_HOLDERS = 64
# Threads take the GIL in turn, so one that wants it gets some. One that polls or sleeps uses far less.
_LEAST_SHARE_OF_A_CONTENDER = 0.02


class Tick(NamedTuple):
    at_ns: int
    length_ns: int
    process_ns: int  # The CPU time of all threads.


class Watcher:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._last: tuple[int, int] | None = None  # The time and the process's CPU time at the last tick.
        self._cpu_ns: dict[int, int | None] = {}  # Of each watched thread, at the last tick.
        self._native_ids: dict[int | None, int | None] = {}

    def rest(self) -> None:
        self._last = None

    @faults.guarded
    def look(self) -> None:
        last, now = self._last, (monotonic_ns(), process_time_ns())
        self._last = now
        if last is None:
            self._cpu_ns = {one: stacks.cpu_ns(log.native_id) for one, log in loops.by_thread.copy().items()}
        else:
            self._look(Tick(now[0], now[0] - last[0], now[1] - last[1]))

    def _look(self, tick: Tick) -> None:
        earlier, self._cpu_ns = self._cpu_ns, {}
        self._native_ids.clear()
        running: dict[int, LiveSpan | None] = {}
        for thread_id, shown in context.by_thread.copy().items():
            running[thread_id] = _innermost(shown)
            if shown.request.end_ns and context.by_thread.get(thread_id) is shown:
                context.by_thread.pop(thread_id, None)
        for thread_id, log in loops.by_thread.copy().items():
            loop = log.loop()
            earlier.setdefault(thread_id, log.first_cpu_ns)
            used_ns = self._used_ns(thread_id, earlier)
            if loop is None or not loop.is_running():
                _forget(thread_id, log, tick)
            elif self._recorder.open_requests:
                running[thread_id] = _look_at_loop(thread_id, loop, log, tick, used_ns)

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
                _add_to_slices(span, thread_id, used_ns, tick)

    def _used_ns(self, thread_id: int, earlier: dict[int, int | None]) -> int | None:
        if not self._native_ids:
            self._native_ids = {one.ident: one.native_id for one in threading.enumerate()}
        if thread_id not in self._native_ids:  # A greenlet, or a thread that has ended.
            return None
        if thread_id not in self._cpu_ns:
            self._cpu_ns[thread_id] = stacks.cpu_ns(self._native_ids[thread_id])
        before_ns, now_ns = earlier.get(thread_id), self._cpu_ns[thread_id]
        return None if before_ns is None or now_ns is None else max(now_ns - before_ns, 0)


def _innermost(span: LiveSpan | None) -> LiveSpan | None:
    while span is not None and span.end_ns:
        span = span.parent
    return span if span is not None and not span.request.end_ns else None


def _awaits_a_call(span: LiveSpan) -> bool:
    return any(getattr(call, "asked_ns", 0) for call in span.request.open_calls.copy().values())


def _add_to_slices(span: LiveSpan, thread_id: int, used_ns: int | None, tick: Tick) -> None:
    request, length_ns = span.request, tick.length_ns
    request.in_app_code_ns += length_ns
    slices = span.slices = span.slices or []
    moved_on = slices and slices[-1].spans_before != len(request.spans) and len(slices) < _MOST_SLICES
    if not slices or slices[-1].function or moved_on:
        slices.append(Slice(len(request.spans)))
    latest = slices[-1]
    latest.end_ns, latest.seen_ns = tick.at_ns, latest.seen_ns + length_ns
    waiting_ns = 0
    if used_ns is not None:  # A thread that wants to run is not asleep while others have the GIL.
        wants_to_run = used_ns >= _LEAST_SHARE_OF_A_CONTENDER * length_ns
        waiting_ns = max(length_ns - (tick.process_ns if wants_to_run else used_ns), 0)
    latest.waiting_ns += waiting_ns
    is_due = latest.seen_ns * _SAMPLES_PER_DOUBLING >= sum(one.seen_ns for one in slices)
    if request.in_app_code_ns >= LONG_IN_APP_CODE_NS and is_due:
        latest.function = stacks.function_on(thread_id)
        latest.was_running = 4 * waiting_ns < 3 * length_ns


def _look_at_loop(
    thread_id: int, loop: Any, log: LoopLog, tick: Tick, used_ns: int | None
) -> LiveSpan | None:
    """Gives the span whose task has the loop at this moment."""
    task = sys.modules["asyncio"].current_task(loop)
    span = task and _innermost(stacks.span_of(task))
    if task is not None:
        log.turns.append((tick.at_ns, id(span.request) if span else 0))
    if log.keep_beating():
        with contextlib.suppress(RuntimeError):  # It has just been closed.
            loop.call_soon_threadsafe(log.next_beat, context=contextvars.Context())
    beat, holder = log.beat, Holder(tick.at_ns, task and ref(task), span)
    is_blocked = beat and _note_holder(thread_id, log, beat, holder)
    # A task that is seen in passing has had the loop for only a part of the tick.
    return span if is_blocked or 2 * (used_ns or 0) > tick.length_ns else None


def _note_holder(thread_id: int, log: LoopLog, beat: Beat, holder: Holder) -> bool:
    """Gives whether the loop is blocked."""
    waited_ns, holders = holder.start_ns - beat.due_ns, beat.holders
    if waited_ns < SHORTEST_BLOCK_NS:
        return False
    if holders:
        is_due = (holder.start_ns - holders[-1].start_ns) * _SAMPLES_PER_DOUBLING >= waited_ns
        if len(holders) >= _MOST_HOLDERS or not (is_due or holders[-1].task is not holder.task):
            return True
    holder.function = stacks.function_on(thread_id)
    if holder.task is None and holder.function is None:  # The loop's thread has not been given a core yet.
        return bool(holders)
    if not holders:
        holder.start_ns = beat.due_ns
    holders.append(holder)
    if len(holders) == 1:
        log.blocks.append(beat)
    return True


def _forget(thread_id: int, log: LoopLog, tick: Tick) -> None:
    """A loop that has stopped is not blocked, though it may have been until just now."""
    if log.beat and not log.beat.answered_ns:
        log.beat.answered_ns = max(tick.at_ns - tick.length_ns, log.beat.due_ns)
    if loops.by_thread.get(thread_id) is log:
        loops.by_thread.pop(thread_id, None)
