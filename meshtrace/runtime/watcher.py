"""Watches the threads and event loops that have open requests, to name the code that makes them slow."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
from dataclasses import dataclass
from time import monotonic_ns
from typing import Any
from weakref import ref

from meshtrace import faults
from meshtrace.records.timeline import APP_PHASES, Function, GilKeeper
from meshtrace.runtime import stacks
from meshtrace.runtime.ticks import SHORTEST_BLOCK_NS, TICK_NS, Tick, Ticker
from meshtrace.tracing import context, loops
from meshtrace.tracing.loops import Beat, Holder, LoopLog
from meshtrace.tracing.recorder import Recorder
from meshtrace.tracing.spans import LiveSpan
from meshtrace.units import NS_PER_S

LONG_IN_APP_CODE_NS = NS_PER_S // 5  # No stack is sampled for a request that has spent less there.
_SAMPLES_PER_DOUBLING = 4  # Samples thin out as a span goes on, so an hour takes about fifty.
_MOST_SLICES = 256
_MOST_HOLDERS = 64
_CATCH_UP_POLLS = 10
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


class Watcher:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._stopped = threading.Event()
        self._seen_until_ns: int | None = None  # None while it rests.
        self._cpu_ns: dict[int, int | None] = {}  # Of each watched thread, at the last tick.
        self._native_ids: dict[int | None, int | None] = {}
        self.thread = threading.Thread(target=self._run, name="meshtrace-watcher", daemon=True)

    def stop(self) -> None:
        self._stopped.set()

    def let_catch_up(self) -> None:
        """For the worker, which may get the GIL after a long hold before this thread has noted the hold."""
        for _ in range(_CATCH_UP_POLLS):
            seen_until_ns = self._seen_until_ns
            if seen_until_ns is None or monotonic_ns() - seen_until_ns < TICK_NS + SHORTEST_BLOCK_NS:
                return
            self._stopped.wait(TICK_NS / _CATCH_UP_POLLS / NS_PER_S)

    def _run(self) -> None:
        ticker = self._begin()
        while True:
            if self._recorder.is_dozing:
                self._seen_until_ns = None
                self._recorder.wait_until_stirred()
                ticker = self._begin()
            if (tick := ticker.wait()) is None:
                return
            self._look(tick)
            self._seen_until_ns = tick.at_ns

    def _begin(self) -> Ticker:
        self._seen_until_ns = monotonic_ns()
        self._cpu_ns = {ident: stacks.cpu_ns(log.native_id) for ident, log in loops.by_thread.copy().items()}
        return Ticker(self._stopped)

    @faults.guarded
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
            if tick.gc_ns and log.beat:
                _suspect_the_collection(log.beat, tick)
            if loop is None or not loop.is_running():
                _forget(thread_id, log, tick, used_ns)
            elif self._recorder.open_requests or tick.gil_was_kept:
                running[thread_id] = _probe(thread_id, loop, log, tick, used_ns)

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


def _innermost(span: LiveSpan | None) -> LiveSpan | None:
    while span is not None and span.end_ns:
        span = span.parent
    return span if span is not None and not span.request.end_ns else None


def _awaits_a_call(span: LiveSpan) -> bool:
    return any(getattr(call, "asked_ns", 0) for call in span.request.open_calls.copy().values())


def _tally(span: LiveSpan, thread_id: int, used_ns: int | None, tick: Tick) -> None:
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


def _probe(thread_id: int, loop: Any, log: LoopLog, tick: Tick, used_ns: int | None) -> LiveSpan | None:
    """Gives the span whose task has the loop at this moment."""
    task = sys.modules["asyncio"].current_task(loop)
    span = task and _innermost(stacks.span_of(task))
    if task is not None:
        log.turns.append((tick.at_ns, id(span.request) if span else 0))
    is_busy = _took_the_tick(tick, used_ns)
    # One long call that kept the GIL kept this thread from posting, too.
    is_caught = task is not None and is_busy and tick.gil_was_kept is not False
    if not is_caught:
        _note_unseen_holder(log, tick, is_busy)
    beat = log.beat
    kept_by = _keeper(tick) if is_caught and tick.gil_was_kept else None
    holder = Holder(tick.at_ns - (tick.late_ns if kept_by else 0), task and ref(task), span, None, kept_by)
    if beat is None or beat.answered_ns:
        beat = log.beat = Beat(_kept_from_ns(log, tick) if is_caught else tick.at_ns)
        is_blocked = _note_holder(thread_id, log, beat, tick, holder)
        with contextlib.suppress(RuntimeError):  # It has just been closed.
            loop.call_soon_threadsafe(beat.answer, context=contextvars.Context())
    else:
        is_blocked = _note_holder(thread_id, log, beat, tick, holder)
    # A task that is seen in passing has had the loop for only a part of the tick.
    return span if is_blocked or 2 * (used_ns or 0) > tick.length_ns else None


def _took_the_tick(tick: Tick, used_ns: int | None) -> bool:
    if tick.gil_was_kept and used_ns is not None:  # On a busy machine, it may have had little of a core.
        return 2 * used_ns > tick.process_ns
    return 2 * (tick.process_ns if used_ns is None else used_ns) > tick.length_ns


def _keeper(tick: Tick) -> GilKeeper:
    return "call_or_collection" if tick.gc_ns else "call"


def _suspect_the_collection(beat: Beat, tick: Tick) -> None:
    """A collection is counted at its end, and a finalizer in it may have let go of the GIL before that."""
    if beat.answered_ns and beat.answered_ns < tick.at_ns - tick.length_ns:
        return
    for holder in beat.holders:
        if holder.gil_kept_by:
            holder.gil_kept_by = "call_or_collection"


def _kept_from_ns(log: LoopLog, tick: Tick) -> int:
    """A block never reaches back into the one before it."""
    due_ns = tick.at_ns - tick.late_ns
    return max(due_ns, log.blocks[-1].answered_ns or tick.at_ns) if log.blocks else due_ns


def _note_unseen_holder(log: LoopLog, tick: Tick, is_on_the_loop: bool) -> None:
    """Another thread kept the GIL, or a task did and had moved on before this thread's turn came."""
    if tick.gil_was_kept and tick.at_ns - (start_ns := _kept_from_ns(log, tick)) >= SHORTEST_BLOCK_NS:
        holder = Holder(
            start_ns, gil_kept_by=_keeper(tick), unseen="on_the_loop" if is_on_the_loop else "elsewhere"
        )
        log.blocks.append(Beat(start_ns, tick.at_ns, [holder]))


def _note_holder(thread_id: int, log: LoopLog, beat: Beat, tick: Tick, holder: Holder) -> bool:
    """Gives whether the loop is blocked."""
    waited_ns, holders = tick.at_ns - beat.posted_ns, beat.holders
    if waited_ns < SHORTEST_BLOCK_NS:
        return False
    if holders:
        last = holders[-1]
        is_due = (tick.at_ns - last.start_ns) * _SAMPLES_PER_DOUBLING >= waited_ns
        is_another = last.task is not holder.task or (holder.gil_kept_by and not last.gil_kept_by)
        if len(holders) >= _MOST_HOLDERS or not (is_due or is_another):
            return True
    holder.function = stacks.function_on(thread_id)
    if holder.task is None and holder.function is None:  # The loop's thread has not been given a core yet.
        return bool(holders)
    if not holders:
        holder.start_ns = beat.posted_ns
    holders.append(holder)
    if len(holders) == 1:
        log.blocks.append(beat)
    return True


def _forget(thread_id: int, log: LoopLog, tick: Tick, used_ns: int | None) -> None:
    """A loop that has stopped is not blocked, though it may have been until just now."""
    _note_unseen_holder(log, tick, _took_the_tick(tick, used_ns))
    if log.beat and not log.beat.answered_ns:
        log.beat.answered_ns = max(tick.at_ns - tick.length_ns, log.beat.posted_ns)
    if loops.by_thread.get(thread_id) is log:
        loops.by_thread.pop(thread_id, None)
