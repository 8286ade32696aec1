"""Records what was seen while a call waited. `diagnosis.waits` decides what the wait was."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise, takewhile
from operator import itemgetter
from typing import NamedTuple

from meshtrace.calls.layout import Layout
from meshtrace.diagnosis import waits
from meshtrace.diagnosis.engine_activity import is_idle, is_working
from meshtrace.engines.observed import HANDOVER_NS, SHORTEST_QUEUE_NS, Observed, Samples
from meshtrace.records.timeline import EngineCpu, EngineState, Wait, WaitFinder
from meshtrace.units import NS_PER_S, to_ns

_CLOCK_TICK_NS = NS_PER_S // 100  # The kernel rounds a process's start down to this.
_SPIN_NS = NS_PER_S // 10  # An engine's threads go on spinning for less than this after a call.
_OLDEST_SAMPLE_NS = NS_PER_S


class _CpuTick(NamedTuple):
    length_ns: int  # Inside the call.
    cores: float


def add_wait(layout: Layout, wait: Wait) -> None:
    if wait.end_ns > wait.start_ns:
        layout.waits.append(wait)
        layout.stages += waits.divide(wait)


def wait_inside(seen: Observed, found_by: WaitFinder, start_ns: int, end_ns: int) -> Wait:
    """Describes a wait that may have been at the engine."""
    born_ns, peer_ended_ns = child_started_ns(seen, end_ns), None
    if born_ns is not None:
        latest_ns = min(born_ns + HANDOVER_NS, end_ns)
        peer_ended_ns = max((end for end in seen.peer_ends_ns if start_ns < end <= latest_ns), default=None)
    return Wait(
        start_ns,
        end_ns,
        found_by,
        waits.REVISION,
        queue_reported=seen.reports_a_queue_of(end_ns - start_ns),
        load_reported=found_by == "timings" and seen.reply.load_s is not None,
        contended=seen.contended,
        other_load_ended_ns=seen.loaded_ns if (seen.loaded_ns or 0) > start_ns else None,
        child_started_ns=born_ns,
        peer_ended_ns=peer_ended_ns,
        may_load=seen.may_load,
        swapped=seen.swapped and not seen.process,
        cached_tokens=seen.reply.cached_tokens,
        engine_was=seen.engine_was,
        engine_cpu=_engine_cpu(seen),
    )


def wait_outside(seen: Observed, paused_ns: int) -> Wait | None:
    """A wait on the way to the engine, if one shows. `paused_ns` is the client's own delay."""
    reply, until_ns = seen.reply, (seen.first_token_ns or seen.end_ns) - seen.start_ns
    found_by: WaitFinder = "engine_total"
    length_ns = 0
    if reply.total_s is not None:
        length_ns = min(seen.end_ns - seen.start_ns - to_ns(reply.total_s) - paused_ns, until_ns)
    elif reply.prefill_s is None and not (seen.overlapped or seen.may_load):
        ticks, found_by = _ticks(seen), "idle_engine"
        if is_working(peak := max((tick.cores for tick in ticks), default=0)):
            length_ns = sum(tick.length_ns for tick in takewhile(lambda one: _is_idle(one, peak), ticks))
            length_ns = length_ns if length_ns < until_ns else 0
    if length_ns <= SHORTEST_QUEUE_NS:
        return None
    return Wait(seen.start_ns, seen.start_ns + length_ns, found_by, waits.REVISION)


def child_started_ns(seen: Observed, until_ns: int) -> int | None:
    """When the engine started a process during the call, as it does to load a model."""
    born_ns = seen.newest_child_ns
    return born_ns if born_ns is not None and seen.start_ns - _CLOCK_TICK_NS <= born_ns <= until_ns else None


def state_before(process: Samples, start_ns: int, our_last_end_ns: int | None) -> EngineState | None:
    """What the engine did just before a call, where that was not one of ours."""
    if (taken := bisect_right(process, start_ns, key=itemgetter(0))) < 2:
        return None
    (earlier_ns, earlier), (later_ns, later) = process[taken - 2 : taken]
    if start_ns - later_ns > _OLDEST_SAMPLE_NS or earlier_ns >= later_ns:
        return None
    cores = (later.cpu_s - earlier.cpu_s) * NS_PER_S / (later_ns - earlier_ns)
    if is_idle(cores):
        return "idle"
    was_ours = our_last_end_ns is not None and our_last_end_ns + _SPIN_NS > earlier_ns
    return "busy" if is_working(cores) and not was_ours else None


def _engine_cpu(seen: Observed) -> EngineCpu | None:
    if not (ticks := _ticks(seen)):
        return None
    peak, middle = max(tick.cores for tick in ticks), [tick.cores for tick in ticks[1:-1]]
    return EngineCpu(
        tick_ns=max(tick.length_ns for tick in ticks),
        idle_ns=sum(tick.length_ns for tick in ticks if _is_idle(tick, peak)),
        steady=not middle or 2 * min(middle) >= max(middle),
    )


def _ticks(seen: Observed) -> Sequence[_CpuTick]:
    """There are none where the engine started a process, whose CPU time the samples may lack."""
    if seen.newest_child_ns is not None and seen.newest_child_ns >= seen.start_ns - HANDOVER_NS:
        return ()
    return [
        _CpuTick(inside_ns, (later.cpu_s - earlier.cpu_s) * NS_PER_S / (end_ns - start_ns))
        for (start_ns, earlier), (end_ns, later) in pairwise(seen.process)
        # A tick that barely touches the call says nothing of it.
        if (inside_ns := min(end_ns, seen.end_ns) - max(start_ns, seen.start_ns)) >= HANDOVER_NS
    ]


def _is_idle(tick: _CpuTick, peak_cores: float) -> bool:
    """Also judged against the peak, since a quota may hold a working engine to a small part of a core."""
    return is_idle(tick.cores) and tick.cores <= peak_cores / 4
