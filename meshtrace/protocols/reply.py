"""A reply, reduced to figures."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Reply:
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
