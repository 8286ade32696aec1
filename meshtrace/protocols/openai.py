"""The OpenAI-compatible API, which gives token counts but no timings."""

from __future__ import annotations

from meshtrace.json_fields import Json, child, children, count, name
from meshtrace.protocols import llama_cpp
from meshtrace.protocols.reply import Reply


def read_completion(frame: Json, reply: Reply) -> None:
    if "stop" in frame and "choices" not in frame:  # llama-server answers /completions in its own format.
        llama_cpp.read_completion(frame, reply)
        return
    reply.model = name(frame, "model") or reply.model
    for choice in children(frame, "choices"):
        reply.finish_reason = name(choice, "finish_reason") or reply.finish_reason
        reply.complete |= bool(reply.finish_reason) or "message" in choice
    _read_usage(child(frame, "usage"), "prompt", "completion", reply)


def read_response(frame: Json, reply: Reply) -> None:
    response = child(frame, "response") or frame
    status = name(response, "status")
    reply.model = name(response, "model") or reply.model
    reply.failed |= status == "failed" or frame.get("type") == "error"
    if status in ("completed", "incomplete"):
        capped = child(response, "incomplete_details").get("reason") == "max_output_tokens"
        reply.complete, reply.finish_reason = True, "length" if capped else "stop"
    _read_usage(child(response, "usage"), "input", "output", reply)


def read_embedding(frame: Json, reply: Reply) -> None:
    reply.model = name(frame, "model")
    reply.input_tokens = count(child(frame, "usage"), "prompt_tokens")


def _read_usage(usage: Json, given: str, produced: str, reply: Reply) -> None:
    if usage:
        reply.input_tokens = count(usage, f"{given}_tokens")
        reply.output_tokens = count(usage, f"{produced}_tokens")
        reply.cached_tokens = count(child(usage, f"{given}_tokens_details"), "cached_tokens")
