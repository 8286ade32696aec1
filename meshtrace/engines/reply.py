"""An engine's reply, reduced to figures. Nothing in a reply is trusted to have the right type."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from meshtrace.records import Engine

Json = dict[str, Any]
_LARGEST_FIGURE = 1e18
_LONGEST_NAME = 200


@dataclass
class Reply:
    engine: Engine = "openai"
    model: str | None = None
    complete: bool = False
    failed: bool = False
    finish_reason: str | None = None
    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    drafted: bool = False  # Speculative decoding: a step yields several tokens.
    size_bytes: int | None = None  # Of a pulled model.
    total_s: float | None = None
    load_s: float | None = None
    queue_s: float | None = None
    prefill_s: float | None = None
    decode_s: float | None = None


def parse(data: bytes | bytearray) -> Json | None:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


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
