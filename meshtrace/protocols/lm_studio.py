"""LM Studio's native API."""

from __future__ import annotations

from meshtrace.json_fields import Json, child, children, count, figure, name
from meshtrace.protocols.reply import Reply


def read_chat(frame: Json, reply: Reply) -> None:
    result = child(frame, "result") or frame
    stats, output = child(result, "stats"), children(result, "output")
    if "total_output_tokens" not in stats:
        return
    reply.complete, reply.model = True, name(result, "model_instance_id")
    reply.input_tokens = count(stats, "input_tokens")
    reply.output_tokens = count(stats, "total_output_tokens")
    reply.reasoning_tokens = count(stats, "reasoning_output_tokens")
    # It runs tools itself, between several generations, which one set of timings cannot describe.
    if all(item.get("type") in ("message", "reasoning") for item in output):
        reply.load_s = figure(stats, "model_load_time_seconds")
        reply.prefill_s = figure(stats, "time_to_first_token_seconds")
        if reply.output_tokens and (tokens_per_s := figure(stats, "tokens_per_second")):
            reply.decode_s = (reply.output_tokens - 1) / max(tokens_per_s, 1e-6)
