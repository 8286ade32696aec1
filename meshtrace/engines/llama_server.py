"""llama.cpp's server: its timings, its native replies, and the facts behind /props."""

from __future__ import annotations

from dataclasses import replace

from meshtrace.engines import gguf
from meshtrace.engines.metadata import Metadata
from meshtrace.engines.reply import Json, Reply, child, count, figure, name
from meshtrace.records import ModelFacts

LOAD_SERIES = {
    "llamacpp:requests_processing": "running",
    "llamacpp:requests_deferred": "waiting",
    "llamacpp:kv_cache_usage_ratio": "kv_used_share",
}


def read_timings(frame: Json, reply: Reply) -> None:
    timings = child(frame, "timings")
    if not timings:
        return
    reply.engine = "llama.cpp"
    reply.prefill_s = figure(timings, "prompt_ms", 1e-3)
    reply.decode_s = figure(timings, "predicted_ms", 1e-3)
    reply.output_tokens = count(timings, "predicted_n")
    reply.drafted = bool(count(timings, "draft_n"))
    # `prompt_n` is only what was evaluated.
    evaluated, cached = count(timings, "prompt_n"), count(timings, "cache_n")
    if evaluated is not None:
        reply.input_tokens = max(evaluated + (cached or 0), reply.input_tokens or 0)
        reply.cached_tokens = reply.input_tokens - evaluated


def read_native(frame: Json, reply: Reply) -> None:
    reply.engine = "llama.cpp"
    reply.model = name(frame, "model") or reply.model
    if frame.get("stop") is True:
        reply.complete = True
        reply.finish_reason = "length" if frame.get("stop_type") == "limit" else "stop"
        read_timings(frame, reply)


def look_up(metadata: Metadata, model: str) -> ModelFacts | None:
    props = metadata.get("/props")
    if not props:
        return None
    path = (
        metadata.local_path(name_of_file)
        if isinstance(name_of_file := props.get("model_path"), str)
        else None
    )
    facts = metadata.remember(path, lambda: gguf.read_facts(path)) if path else None
    return replace(
        facts or ModelFacts(),
        slots=count(props, "total_slots"),
        context_tokens=count(child(props, "default_generation_settings"), "n_ctx"),
    )
