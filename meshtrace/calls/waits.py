"""Tells a model load from a queue, in a wait that the engine did not explain."""

from __future__ import annotations

from meshtrace.calls.layout import Layout
from meshtrace.engines.observed import HANDOVER_NS, SHORTEST_LOAD_S, Observed
from meshtrace.units import NS_PER_S, to_ns

_CLOCK_TICK_NS = NS_PER_S // 100  # The kernel rounds a process's start down to this.


def child_started_ns(seen: Observed, until_ns: int) -> int | None:
    """When the engine started a process during the call, as it does to load a model."""
    born_ns = seen.newest_child_ns
    return born_ns if born_ns is not None and seen.start_ns - _CLOCK_TICK_NS <= born_ns <= until_ns else None


def add_wait(layout: Layout, seen: Observed, start_ns: int, end_ns: int, *, suspect_load: bool) -> None:
    """`suspect_load`: nothing shows a load, but all that is known points to one."""
    if seen.loaded_ns is not None and seen.loaded_ns > start_ns:  # It arrived during another call's load.
        loaded_ns = min(seen.loaded_ns, end_ns)
        layout.add("model_load", start_ns, loaded_ns)
        layout.add("engine_queue", loaded_ns, loaded_ns + seen.as_wait(end_ns - loaded_ns))
    elif (born_ns := child_started_ns(seen, end_ns)) is not None:
        # A model is swapped in once the calls to the one before it have ended.
        ends_ns = (end for end in seen.peer_ends_ns if start_ns < end <= min(born_ns + HANDOVER_NS, end_ns))
        freed_ns = max(ends_ns, default=start_ns)
        layout.add("engine_queue", start_ns, freed_ns)
        layout.add("model_load", freed_ns, end_ns)
    elif suspect_load and not seen.contended and end_ns - start_ns >= to_ns(SHORTEST_LOAD_S):
        layout.add("model_load", start_ns, end_ns)
    else:
        layout.add("engine_queue", start_ns, end_ns)
