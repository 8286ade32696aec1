"""llama.cpp's server. It reports prefill and decode on most routes, but not the wait for a slot."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from meshtrace.engines import weights
from meshtrace.engines.command_line import option, positive
from meshtrace.engines.engine import Engine, Setting
from meshtrace.engines.metadata import Metadata
from meshtrace.json_fields import Json, child, count, name
from meshtrace.models import gguf_facts
from meshtrace.protocols import llama_cpp
from meshtrace.protocols.reply import Reply
from meshtrace.records.model import ModelFacts


class LlamaServer(Engine):
    name = native_protocol = "llama.cpp"
    title = "llama-server"
    programs = ("llama-server", "llama serve")
    variables = ("LLAMA_ARG_THREADS",)
    own_page = ("/props", "default_generation_settings")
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
    }
    metrics_flag = "--metrics"
    timed_by = "replies"
    batches = offloads_to_cpu = True

    def recognises(self, frame: Json) -> bool:
        # Ollama gives `timings` too, and its fingerprint begins with "fp_".
        fingerprint = name(frame, "system_fingerprint") or ""
        return bool(child(frame, "timings")) and not fingerprint.startswith("fp_")

    def read_timings(self, frame: Json, reply: Reply) -> None:
        timings = child(frame, "timings")
        if not timings:
            return
        llama_cpp.read_durations(frame, reply)
        reply.output_tokens = count(timings, "predicted_n")  # Of one choice, as all its figures are.
        reply.drafted, reply.drafted_is_known = bool(count(timings, "draft_n")), True
        accepted = count(timings, "draft_n_accepted") if reply.drafted else 0
        if reply.output_tokens and accepted is not None:
            reply.decode_steps = max(reply.output_tokens - accepted - 1, 0)
        # `prompt_n` is only what was evaluated.
        evaluated, cached = count(timings, "prompt_n"), count(timings, "cache_n")
        if evaluated is not None:
            reply.input_tokens = max(evaluated + (cached or 0), reply.input_tokens or 0)
            reply.cached_tokens = reply.input_tokens - evaluated

    def look_up(self, metadata: Metadata, model: str) -> ModelFacts | None:
        props, command = metadata.get("/props"), metadata.command  # An API key may guard the first.
        facts = weights.gguf_file(metadata, props.get("model_path") or option(command, "-m", "--model"))
        if not (props or facts):
            return None
        cache_types = (option(command, f"-ct{part}", f"--cache-type-{part}") or "f16" for part in "kv")
        value_bits = [8 * (gguf_facts.tensor_bytes(one.upper(), [256]) or 512) / 256 for one in cache_types]
        return replace(
            weights.with_kv_bits(facts or ModelFacts(), sum(value_bits) / 2),
            slots=count(props, "total_slots") or positive(option(command, "-np", "--parallel")),
            context_tokens=count(child(props, "default_generation_settings"), "n_ctx") or None,
            threads=positive(
                option(command, "-t", "--threads") or metadata.environment.get("LLAMA_ARG_THREADS")
            ),
        )


ENGINE = LlamaServer()
