"""Turns what the watcher saw into figures for each span: its own code, and blocks of its event loop."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from time import monotonic_ns
from typing import NamedTuple

from meshtrace.calls.way import delayed_from_ns
from meshtrace.performance.critical_path import active_intervals
from meshtrace.performance.intervals import merged, overlap_ns, without
from meshtrace.records.timeline import Blocked, Function, FunctionTime, GilKeeper, Interval, Profile, Span
from meshtrace.runtime.ticks import SHORTEST_BLOCK_NS
from meshtrace.runtime.watcher import Slice
from meshtrace.tracing import context
from meshtrace.tracing.calls import WireCall
from meshtrace.tracing.http_calls import ServiceCall
from meshtrace.tracing.loops import Holder
from meshtrace.tracing.spans import LiveSpan
from meshtrace.units import NS_PER_S

_MOST_FUNCTIONS = 3
_FEWEST_TURNS = 4


class _Hold(NamedTuple):
    interval: Interval
    block: Interval  # The loop ran its other tasks only at the end of this.
    holder: tuple[Function | None, GilKeeper | None]


def profile(slices: Sequence[Slice], others: Sequence[Interval]) -> Profile | None:
    """`others` is time that turned out to be a tool's, or a back-off."""
    own = [one for one in slices if not any(start < one.end_ns <= end for start, end in others)]
    if not any(one.function for one in own):
        return None
    times: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0, 0])
    lines: dict[tuple[str, str], Counter[int]] = defaultdict(Counter)
    for one in own:
        if function := one.function:
            spent_s = (one.seen_ns - one.waiting_ns if one.was_running else one.waiting_ns) / NS_PER_S
            times[function.name, function.file][not one.was_running] += spent_s
            lines[function.name, function.file][function.line] += one.seen_ns
    longest = sorted(times, key=lambda key: -sum(times[key]))[:_MOST_FUNCTIONS]
    return Profile(
        tuple(FunctionTime(Function(*key, lines[key].most_common(1)[0][0]), *times[key]) for key in longest),
        waiting_s=sum(one.waiting_ns for one in own) / NS_PER_S,
        gil_s=sum(one.gil_ns for one in own) / NS_PER_S,
        gc_s=sum(one.gc_ns for one in own) / NS_PER_S,
    )


def share_of_the_loop(live: LiveSpan) -> float:
    """The process's CPU time holds that of every task. This much of it was the span's own request's."""
    if live.loop is None or not live.loop.turns or live.loop.turns[-1][0] < live.start_ns or live.slices:
        return 1
    seen = [request for at_ns, request in live.loop.turns.copy() if live.start_ns <= at_ns <= live.end_ns]
    return seen.count(id(live.request)) / len(seen) if len(seen) >= _FEWEST_TURNS else 1


def blocks_during(live: LiveSpan) -> list[Interval]:
    holds = list(_holds(live))
    # A task that was ready at the start of a hold runs only once the whole block has ended.
    return merged((hold.interval[0], hold.block[1]) for hold in holds)


def with_blocks(spans: list[Span], lives: dict[int, LiveSpan]) -> list[Span]:
    """`lives` is by a span's index. A block cost a request nothing unless the request went on at its end."""
    holds = {index: found for index, live in lives.items() if (found := list(_holds(live)))}
    if not holds:
        return spans
    steps_ns = {at_ns for live in lives.values() for at_ns in _steps_ns(live)}
    costly = {
        block: any(delayed_from_ns(at_ns, [(block[0] + SHORTEST_BLOCK_NS, block[1])]) for at_ns in steps_ns)
        for block in {hold.block for found in holds.values() for hold in found}
    }
    children: dict[int | None, list[Span]] = defaultdict(list)
    for index, span in enumerate(spans):
        children[span.parent].append(span)
        if span.kind == "stage" and span.phase in ("admission", "transport") and span.parent in holds:
            holds[index] = holds[span.parent or 0]  # The engine's own stages went on regardless.
    changed = list(spans)
    for index, found in holds.items():
        below = merged(one for child in children[index] for one in active_intervals(child))
        own = without(active_intervals(spans[index]), below)
        lost_ns: Counter[tuple[Function | None, GilKeeper | None]] = Counter()
        for hold in found:
            lost_ns[hold.holder] += overlap_ns([hold.interval], own) * costly[hold.block]
        if lost_ns.total():
            share = lost_ns.total() / sum(end_ns - start_ns for start_ns, end_ns in own)
            changed[index] = replace(spans[index], blocked=Blocked(share, *lost_ns.most_common(1)[0][0]))
    return changed


def _steps_ns(live: LiveSpan) -> Iterator[int]:
    yield from (live.start_ns, live.end_ns, getattr(live, "sent_ns", 0))
    yield from (leg.end_ns for leg in getattr(live, "legs", ()))


def _holds(live: LiveSpan) -> Iterator[_Hold]:
    """Each time that another task held this span's loop."""
    if live.loop is None or not live.loop.blocks:
        return
    for beat in reversed(live.loop.blocks.copy()):
        block = beat.posted_ns, beat.answered_ns or monotonic_ns()
        if block[1] <= live.start_ns:
            break
        if block[0] < (live.end_ns or block[1]):
            holders = list(beat.holders)
            ends_ns = [*(holder.start_ns for holder in holders[1:]), block[1]]
            for holder, end_ns in zip(holders, ends_ns, strict=True):
                if not _is_own(holder, live):
                    interval = holder.start_ns, max(end_ns, holder.start_ns)
                    yield _Hold(interval, block, (holder.function, holder.gil_kept_by))


def _is_own(holder: Holder, live: LiveSpan) -> bool:
    """A span's own work does not block it, in whichever task that runs. An HTTP call has only one task."""
    if holder.unseen:
        # An HTTP call runs none of the app's code. A tool may have handed its work to that other thread.
        is_held_up = isinstance(live, WireCall | ServiceCall) or (
            holder.unseen == "on_the_loop" and live.phase == "tool"
        )
        return not is_held_up
    if holder.task is not None and holder.task is live.task:  # A task has one weak reference.
        return True
    return context.descends(holder.span, live)
