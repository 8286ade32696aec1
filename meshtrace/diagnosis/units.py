"""Figures as a person reads them."""

from __future__ import annotations


def number(value: float) -> str:
    """Three significant digits, without an exponent."""
    if abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:.3g}" if abs(value) >= 0.001 else "0"


def size(count_bytes: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count_bytes >= scale:
            return f"{number(count_bytes / scale)} {unit}"
    return f"{count_bytes:.0f} B"


def rate(bytes_per_s: float) -> str:
    return f"{size(bytes_per_s)}/s"


def seconds(duration_s: float) -> str:
    return f"{number(duration_s)} s" if duration_s >= 0.9995 else f"{number(duration_s * 1000)} ms"


def plural(count: float, noun: str) -> str:
    return f"{number(count)} {noun}{'' if number(count) == '1' else 's'}"
