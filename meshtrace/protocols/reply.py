"""A reply, reduced to figures."""

from __future__ import annotations

from dataclasses import dataclass

from meshtrace.json_fields import Json


@dataclass
class Reply:
    model: str | None = None
    complete: bool = False
    failed: bool = False
    finish_reason: str | None = None
    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    reasoning_tokens: int | None = None
    reasoning_chars: int = 0  # These three only of a whole reply.
    answer_chars: int = 0
    choices: int = 0
    decode_steps: int | None = None  # Where the engine's figures give them.
    drafted: bool = False  # Speculative decoding: a step yields several tokens.
    drafted_is_known: bool = False  # The engine would have reported drafts.
    preemptions: int | None = None
    size_bytes: int | None = None  # Of a pulled model.
    total_s: float | None = None
    load_s: float | None = None
    queue_s: float | None = None
    prefill_s: float | None = None
    decode_s: float | None = None
    timings_are_means: bool = False  # Over several sequences that ended together.


def chars(source: Json, *keys: str) -> int:
    """About how many characters these fields hold. A tool call is an object, not text."""
    return sum(len(str(source.get(key) or "")) for key in keys)
