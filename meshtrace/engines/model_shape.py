"""Arithmetic that is the same for every model format."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from meshtrace.records import KvLayers

MOST_LAYERS = 1024


def expert_share(used: int | None, total: int | None) -> float:
    return min(used / total, 1.0) if used and total else 1.0


def group_layers(layers: Iterable[tuple[int, int | None]]) -> tuple[KvLayers, ...]:
    """Takes each layer's KV bytes for a token, and its window."""
    by_window: Counter[int | None] = Counter()
    for bytes_per_token, window_tokens in layers:
        by_window[window_tokens or None] += bytes_per_token
    return tuple(KvLayers(total, window) for window, total in by_window.items() if total)
