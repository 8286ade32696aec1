"""Shares that change smoothly, so that a small change in a reading never overturns an account."""

from __future__ import annotations


def clamp(value: float, low: float = 0, high: float = 1) -> float:
    value = low if value < low else value  # Several times faster than min and max, and it is called often.
    return high if value > high else value


def ramp(value: float, start: float, end: float) -> float:
    """0 at `start` and 1 at `end`, with a straight line between. `end` may be the lower one."""
    return clamp((value - start) / (end - start))
