"""Anthropic's Messages API, which gives token counts but no timings."""

from __future__ import annotations

from meshtrace.json_fields import Json, child, children, count, name
from meshtrace.protocols.reply import Reply, chars, finish_reason

# Into the words that the other protocols use.
_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
}


def read_message(frame: Json, reply: Reply) -> None:
    message = child(frame, "message") or frame
    reply.model = name(message, "model") or reply.model
    ending = message if name(message, "stop_reason") else child(frame, "delta")
    if reason := name(ending, "stop_reason"):
        reply.complete = True
        reply.finish_reason = _FINISH_REASONS.get(reason) or finish_reason(ending, "stop_reason")
        reply.output_tokens = count(child(message, "usage"), "output_tokens")
    _read_input(child(message, "usage"), reply)
    for block in children(message, "content"):
        reply.reasoning_chars += chars(block, "thinking")
        reply.answer_chars += chars(block, "text", "input")


def _read_input(usage: Json, reply: Reply) -> None:
    """`input_tokens` leaves out what was read from the cache, and what was written to it."""
    uncached, cached = count(usage, "input_tokens"), count(usage, "cache_read_input_tokens")
    if uncached or cached:
        reply.input_tokens = (
            (uncached or 0) + (cached or 0) + (count(usage, "cache_creation_input_tokens") or 0)
        )
        reply.cached_tokens = cached
