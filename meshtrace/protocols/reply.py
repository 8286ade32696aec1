"""A reply, reduced to figures."""

from __future__ import annotations

from dataclasses import dataclass

from meshtrace.json_fields import Json, name

_FINISH_REASONS = {
    *("stop", "length", "tool_calls", "function_call", "content_filter"),
    *("load", "unload"),  # Ollama.
    *("abort", "error", "eos_token", "stop_sequence"),  # vLLM, SGLang and TGI.
    *("refusal", "pause_turn"),  # Anthropic.
}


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

    @property
    def timed_s(self) -> float:
        """The sum of the stages that the engine timed."""
        return sum(filter(None, (self.load_s, self.queue_s, self.prefill_s, self.decode_s)))


def finish_reason(source: Json, key: str) -> str | None:
    """Some servers write the matched stop text or an error's message there, which is not kept."""
    reason = name(source, key)
    return reason if reason is None or reason in _FINISH_REASONS else "other"


def chars(source: Json, *keys: str) -> int:
    """About how many characters these fields hold. A tool call is an object, not text."""
    return sum(len(str(source.get(key) or "")) for key in keys)
