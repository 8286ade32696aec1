"""The OpenAI-compatible API, which gives token counts but no timings."""

from __future__ import annotations

from meshtrace.json_fields import Json, child, children, count, name
from meshtrace.protocols import llama_cpp
from meshtrace.protocols.reply import Reply, chars, finish_reason


def read_completion(frame: Json, reply: Reply) -> None:
    if "stop" in frame and "choices" not in frame:  # llama-server answers /completions in its own format.
        llama_cpp.read_completion(frame, reply)
        return
    reply.model = name(frame, "model") or reply.model
    for choice in children(frame, "choices"):
        reply.finish_reason = finish_reason(choice, "finish_reason") or reply.finish_reason
        reply.complete |= bool(reply.finish_reason) or "message" in choice
        if message := child(choice, "message"):
            # Some servers give the reasoning under both names.
            reply.reasoning_chars += chars(message, "reasoning") or chars(message, "reasoning_content")
            reply.answer_chars += chars(message, "content", "tool_calls")
    if len(choices := children(frame, "choices")) > 1 or any("message" in choice for choice in choices):
        reply.choices = len(choices)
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
    reply.cached_tokens = reply.cached_tokens or None  # Some servers write zero without counting.
    for item in children(response, "output") if reply.complete else ():
        parts = children(item, "content") or children(item, "summary")
        size = chars(item, "arguments") + sum(chars(part, "text") for part in parts)
        if item.get("type") == "reasoning":
            reply.reasoning_chars += size
        else:
            reply.answer_chars += size


def read_embedding(frame: Json, reply: Reply) -> None:
    reply.model = name(frame, "model")
    reply.input_tokens = count(child(frame, "usage"), "prompt_tokens")


def _read_usage(usage: Json, given: str, produced: str, reply: Reply) -> None:
    if usage:
        reply.input_tokens = count(usage, f"{given}_tokens")
        reply.output_tokens = count(usage, f"{produced}_tokens")
        reply.cached_tokens = count(child(usage, f"{given}_tokens_details"), "cached_tokens")
        details = child(usage, f"{produced}_tokens_details")
        reply.reasoning_tokens = count(details, "reasoning_tokens") or count(usage, "reasoning_tokens")
