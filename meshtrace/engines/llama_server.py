"""llama.cpp's server. It reports prefill and decode on every route, but not the wait for a slot."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from meshtrace.engines.engine import Engine, Setting
from meshtrace.engines.metadata import Metadata
from meshtrace.json_fields import Json, child, count, figure
from meshtrace.models import gguf
from meshtrace.protocols.reply import Reply
from meshtrace.records.model import ModelFacts


class LlamaServer(Engine):
    name = native_protocol = "llama.cpp"
    title = "llama-server"
    programs = ("llama-server", "llama serve")
    settings: ClassVar[Mapping[Setting, str]] = {
        "context": "--ctx-size",
        "gpu_layers": "--n-gpu-layers",
        "kv_memory": "--ctx-size",
        "kv_type": "--cache-type-k q8_0 --cache-type-v q8_0",
        "loaded_models": "--models-max",
        "output_limit": "max_tokens",
        "prefill_chunk": "--batch-size",
        "prefix_cache": "cache_prompt and --cache-ram",
        "reasoning": "--reasoning-budget",
        "slots": "--parallel",
        "threads": "--threads",
        "weight_format": "llama-quantize",
    }
    load_series: ClassVar[Mapping[str, str]] = {
        "llamacpp:requests_processing": "running",
        "llamacpp:requests_deferred": "waiting",
        "llamacpp:kv_cache_usage_ratio": "kv_used_share",
        "llamacpp:prompt_tokens_total": "prompt_tokens",
        "llamacpp:prompt_seconds_total": "prefill_s",
        "llamacpp:tokens_predicted_seconds_total": "decode_s",
        "llamacpp:tokens_predicted_total": "output_tokens",
    }
    batches = offloads_to_cpu = True

    def recognises(self, frame: Json) -> bool:
        return bool(child(frame, "timings"))

    def read_timings(self, frame: Json, reply: Reply) -> None:
        timings = child(frame, "timings")
        if not timings:
            return
        reply.prefill_s = figure(timings, "prompt_ms", 1e-3)
        reply.decode_s = figure(timings, "predicted_ms", 1e-3)
        reply.output_tokens = count(timings, "predicted_n")
        reply.drafted = bool(count(timings, "draft_n"))
        # `prompt_n` is only what was evaluated.
        evaluated, cached = count(timings, "prompt_n"), count(timings, "cache_n")
        if evaluated is not None:
            reply.input_tokens = max(evaluated + (cached or 0), reply.input_tokens or 0)
            reply.cached_tokens = reply.input_tokens - evaluated

    def look_up(self, metadata: Metadata, model: str) -> ModelFacts | None:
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


ENGINE = LlamaServer()
