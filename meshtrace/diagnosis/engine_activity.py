"""Whether an engine was working, by the cores that its processes used."""

from __future__ import annotations

from meshtrace.performance.shares import ramp

# An engine at work keeps a core busy, also where it only feeds a GPU. This is fitted to real engines sampled
# four times a second. Such a reading is good to a factor of two either way.
WORKING_CORES = 0.3


def working(cores: float) -> float:
    """How sure it is, from 0 to 1."""
    return ramp(cores, WORKING_CORES, 2 * WORKING_CORES)


def is_working(cores: float) -> bool:
    return working(cores) > 0.5


def is_idle(cores: float) -> bool:
    return cores <= WORKING_CORES / 2
