"""A predicted figure, with its range."""

from __future__ import annotations

from typing import NamedTuple


class Estimate(NamedTuple):
    """`low` to `high` is meant to hold the true figure in 8 or 9 cases of 10."""

    expected: float
    low: float
    high: float
