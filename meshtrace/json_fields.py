"""Reads fields of JSON that came from outside. Nothing in it is trusted to have the right type."""

from __future__ import annotations

import json
from typing import Any

import msgspec

Json = dict[str, Any]
NOT_JSON = (ValueError, RecursionError, msgspec.DecodeError)
_LARGEST_FIGURE = 1e18
_LONGEST_NAME = 200


def parse(data: bytes | bytearray) -> Json | None:
    value = parse_value(data)
    return value if isinstance(value, dict) else None


def parse_value(data: bytes | bytearray | msgspec.Raw) -> Any:
    """None where it is not JSON."""
    try:
        try:
            return msgspec.json.decode(data)
        except NOT_JSON:  # Servers also take NaN, a lone surrogate and a byte order mark.
            return json.loads(bytes(data))
    except NOT_JSON:
        return None


def figure(source: Json, key: str, scale: float = 1.0) -> float | None:
    value = source.get(key)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < _LARGEST_FIGURE:
        return None
    return value * scale


def count(source: Json, key: str) -> int | None:
    value = figure(source, key)
    return None if value is None else int(value)


def name(source: Json, key: str) -> str | None:
    value = source.get(key)
    return (
        value[:_LONGEST_NAME].encode(errors="replace").decode() if isinstance(value, str) and value else None
    )


def child(source: Json, key: str) -> Json:
    value = source.get(key)
    return value if isinstance(value, dict) else {}


def children(source: Json, key: str) -> list[Json]:
    value = source.get(key)
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
