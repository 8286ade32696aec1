"""llama.cpp's native API."""

from __future__ import annotations

from meshtrace.json_fields import Json, child, figure, name
from meshtrace.protocols.reply import Reply


def read_completion(frame: Json, reply: Reply) -> None:
    reply.model = name(frame, "model") or reply.model
    if frame.get("stop") is True:
        reply.complete = True
        reply.finish_reason = "length" if frame.get("stop_type") == "limit" else "stop"


def read_durations(frame: Json, reply: Reply) -> None:
    """From `timings`, which other engines have taken over for the OpenAI-compatible routes."""
    if timings := child(frame, "timings"):
        reply.prefill_s = figure(timings, "prompt_ms", 1e-3)
        reply.decode_s = figure(timings, "predicted_ms", 1e-3)
