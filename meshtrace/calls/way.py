"""The part of a call's time that was spent outside the engine: on the way there and back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, takewhile
from typing import Literal, NamedTuple

from meshtrace.calls.layout import Layout
from meshtrace.engines.observed import HANDOVER_NS, SHORTEST_QUEUE_NS, Observed
from meshtrace.records.hardware import ProcessReading
from meshtrace.records.timeline import Interval, Phase
from meshtrace.units import NS_PER_S

LegName = Literal["connection_pool", "dns", "connect", "tls", "send"]
Samples = Sequence[tuple[int, ProcessReading]]

# An engine at work keeps a core busy, also where it only feeds a GPU.
IDLE_CORES, BUSY_CORES = 0.15, 0.4
_BUFFERED_BYTES = 16 * 2**10  # A smaller body goes into the socket's buffer, and never waits for the link.


class Leg(NamedTuple):
    name: LegName
    start_ns: int
    end_ns: int

    @property
    def phase(self) -> Phase:
        return "admission" if self.name == "connection_pool" else "transport"


class _Tick(NamedTuple):
    start_ns: int
    end_ns: int
    cores: float


def legs_before(legs: Iterable[Leg], latest_ns: int, body_bytes: int, contended: bool) -> tuple[Leg, ...]:
    """`latest_ns`: the engine had the call by then. A busy one may be slow to read a large body."""
    sends = body_bytes > _BUFFERED_BYTES and not contended
    return tuple(
        leg._replace(end_ns=min(leg.end_ns, latest_ns))
        for leg in legs
        if leg.start_ns < latest_ns and (sends or leg.name != "send")
    )


def outside_ns(seen: Observed, paused_ns: int, process: Samples) -> int:
    """What a link or a gateway added, where that shows before the call is split."""
    reply, found_ns = seen.reply, 0
    if reply.total_s is not None:
        found_ns = seen.end_ns - seen.start_ns - round(reply.total_s * NS_PER_S) - paused_ns
        found_ns = min(found_ns, (seen.first_token_ns or seen.end_ns) - seen.start_ns)
    elif reply.prefill_s is None and not (seen.overlapped or seen.may_load or _started_a_child(seen)):
        ticks = _ticks(process, seen)
        if max((tick.cores for tick in ticks), default=0) > BUSY_CORES:
            leading = list(takewhile(lambda tick: _is_idle(tick, ticks), ticks))
            found_ns = _length_ns(leading)
            found_ns = found_ns if seen.start_ns + found_ns < (seen.first_token_ns or seen.end_ns) else 0
    return found_ns if found_ns > SHORTEST_QUEUE_NS else 0


def check_the_queue(layout: Layout, seen: Observed, process: Samples) -> None:
    """With none of our calls ahead, a wait is a queue only if the engine was at work all through the call."""
    wait, ticks = layout.interval("engine_queue"), _ticks(process, seen)
    if wait is None or not ticks or seen.contended or _started_a_child(seen):
        return
    start_ns, end_ns = wait
    tick_ns = max(tick.end_ns - tick.start_ns for tick in ticks)
    phases: list[tuple[Phase, int, int]] = []
    if idle_ns := _length_ns(tick for tick in ticks if _is_idle(tick, ticks)):
        # The two ticks in which the work began and ended are partly idle too. The first holds earlier work.
        reached_ns = end_ns if end_ns - start_ns <= idle_ns + 3 * tick_ns else start_ns + idle_ns + tick_ns
        phases = [("transport", start_ns, reached_ns), ("engine_queue", reached_ns, end_ns)]
    elif seen.engine_was != "busy" and not (end_ns - start_ns >= 2 * tick_ns and _is_steady(ticks[1:-1])):
        phases = [("model_unsplit", start_ns, end_ns)]
    if phases:
        at = layout.stages.index(("engine_queue", start_ns, end_ns))
        layout.stages[at : at + 1] = [stage for stage in phases if stage[1] < stage[2]]


def delayed_from_ns(arrived_ns: int | None, blocks: Iterable[Interval]) -> int | None:
    """For data that was read only once a blocked event loop ran again, when that block began."""
    late = (start for start, end in blocks if arrived_ns and start < arrived_ns <= end + 2 * HANDOVER_NS)
    return min(late, default=None)


def _started_a_child(seen: Observed) -> bool:
    return seen.newest_child_ns is not None and seen.newest_child_ns >= seen.start_ns - HANDOVER_NS


def _ticks(process: Samples, seen: Observed) -> list[_Tick]:
    def between() -> Iterator[_Tick]:
        for (start_ns, earlier), (end_ns, later) in pairwise(process):
            if seen.start_ns < end_ns > start_ns < seen.end_ns:
                cores = (later.cpu_s - earlier.cpu_s) * NS_PER_S / (end_ns - start_ns)
                yield _Tick(max(start_ns, seen.start_ns), min(end_ns, seen.end_ns), cores)

    # A tick that barely touches the call says nothing of it.
    return [tick for tick in between() if tick.end_ns - tick.start_ns >= HANDOVER_NS]


def _is_idle(tick: _Tick, ticks: Sequence[_Tick]) -> bool:
    """Beside its own peak too, since a quota may hold a working engine to a small part of a core."""
    peak = max(one.cores for one in ticks)
    return tick.cores <= min(IDLE_CORES, peak / 4)


def _is_steady(ticks: Sequence[_Tick]) -> bool:
    return all(2 * tick.cores >= max(one.cores for one in ticks) for tick in ticks)


def _length_ns(ticks: Iterable[_Tick]) -> int:
    return sum(tick.end_ns - tick.start_ns for tick in ticks)
