"""Ollama's native API."""

from __future__ import annotations

from meshtrace.json_fields import Json, child, count, figure, name
from meshtrace.protocols.reply import Reply, chars, finish_reason

# Request options that take effect only when the model is loaded again.
LOAD_OPTIONS = ("num_ctx", "num_batch", "num_gpu", "main_gpu", "use_mmap", "num_thread", "draft_num_predict")


def read_generation(frame: Json, reply: Reply) -> None:
    reply.model = name(frame, "model") or reply.model
    if frame.get("done") is not True:
        return
    reply.complete = True
    reply.finish_reason = finish_reason(frame, "done_reason")
    reply.input_tokens = count(frame, "prompt_eval_count")
    reply.cached_tokens = count(frame, "prompt_eval_cached_count")
    reply.output_tokens = count(frame, "eval_count")
    message = child(frame, "message") or frame
    reply.reasoning_chars = chars(message, "thinking")
    reply.answer_chars = chars(message, "content", "response", "tool_calls")
    reply.total_s = figure(frame, "total_duration", 1e-9)
    reply.load_s = figure(frame, "load_duration", 1e-9)
    reply.prefill_s = figure(frame, "prompt_eval_duration", 1e-9)
    reply.decode_s = figure(frame, "eval_duration", 1e-9)
    if reply.decode_s is None and reply.output_tokens == 1:  # Zero durations are left out.
        reply.decode_s = 0.0


def read_embedding(frame: Json, reply: Reply) -> None:
    reply.model = name(frame, "model")
    reply.input_tokens = count(frame, "prompt_eval_count")
    reply.load_s = figure(frame, "load_duration", 1e-9)


def read_pull(frame: Json, reply: Reply) -> None:
    reply.complete |= frame.get("status") == "success"
    reply.size_bytes = max(reply.size_bytes or 0, count(frame, "total") or 0) or None
