"""Divides an engine's busy time among its calls. Calls that are served together get equal parts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from meshtrace.calls.sharing import Peer
from meshtrace.records.timeline import Interval
from meshtrace.units import NS_PER_S


def turn_ns(arrived_ns: int, others: Iterable[Peer], slots: int) -> int:
    """When a call got a slot, where the engine does not say. Slots go to calls in order of arrival."""
    ends_ns = sorted(one.end_ns for one in others if one.start_ns < arrived_ns)
    return max(ends_ns[-slots], arrived_ns) if len(ends_ns) >= slots else arrived_ns


def engine_seconds(
    served: Interval, callers: Sequence[tuple[int, int]], given: Iterable[Interval], slots: int | None
) -> float:
    """`callers` has each change in the number of calls at the engine, from the start of `served` on.

    `given` is when the calls that already have their parts were served. No moment goes to more calls than
    there are slots, so the parts never sum to more than the busy time.
    """
    at_ns, end_ns = served
    changes = [(when_ns, change, 0) for when_ns, change in callers]
    changes += [change for one in given for change in ((one[0], 0, 1), (one[1], 0, -1))]
    total_ns, present, taken = 0.0, 0, 0
    for when_ns, more_present, more_taken in (*sorted(changes), (end_ns, 0, 0)):
        until_ns = max(min(when_ns, end_ns), at_ns)
        if slots is None or taken < slots:
            total_ns += (until_ns - at_ns) / max(min(present, slots or present), 1)
        at_ns, present, taken = until_ns, present + more_present, taken + more_taken
    return total_ns / NS_PER_S
