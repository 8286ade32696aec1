"""The part of a call's time that was spent outside the engine: on the way there and back."""

from __future__ import annotations

from collections.abc import Iterable

from meshtrace.engines.observed import HANDOVER_NS
from meshtrace.records.timeline import Interval
from meshtrace.records.wire import Leg

_BUFFERED_BYTES = 16 * 2**10  # A smaller body goes into the socket's buffer, and never waits for the link.


def legs_before(legs: Iterable[Leg], latest_ns: int, body_bytes: int, contended: bool) -> tuple[Leg, ...]:
    """`latest_ns`: the engine had the call by then. A busy one may be slow to read a large body."""
    sends = body_bytes > _BUFFERED_BYTES and not contended
    return tuple(
        leg._replace(end_ns=min(leg.end_ns, latest_ns))
        for leg in legs
        if leg.start_ns < latest_ns and (sends or leg.name != "send")
    )


def delayed_from_ns(arrived_ns: int | None, blocks: Iterable[Interval]) -> int | None:
    """For data that was read only once a blocked event loop ran again, when that block began."""
    late = (start for start, end in blocks if arrived_ns and start < arrived_ns <= end + 2 * HANDOVER_NS)
    return min(late, default=None)
