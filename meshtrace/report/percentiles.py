"""Nearest-rank percentiles: each is a value that was really seen, and carries its sample's size."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from meshtrace.json_fields import Json

PERCENTS = (50, 95, 99)
FIGURES = ("mean", "max", *(f"p{percent}" for percent in PERCENTS))  # The times that `spread` gives.


def nearest_rank(ordered: Sequence[float], percent: int) -> float:
    return ordered[max(-(-percent * len(ordered) // 100), 1) - 1]


def fewest_for(percent: int) -> int:
    """With fewer values than this, the percentile is simply the largest."""
    return -(-100 // (100 - percent))


def spread(values: Iterable[float]) -> Json | None:
    ordered = sorted(values)
    if not ordered:
        return None
    figures: Json = {"n": len(ordered), "mean": sum(ordered) / len(ordered), "max": ordered[-1]}
    figures |= {f"p{percent}": nearest_rank(ordered, percent) for percent in PERCENTS}
    if thin := [percent for percent in PERCENTS if len(ordered) < fewest_for(percent)]:
        needs = " and ".join(f"p{percent} needs {fewest_for(percent)}" for percent in thin)
        figures["note"] = f"A sample of {len(ordered)} is too small: {needs}, so this is the slowest request."
    return figures
