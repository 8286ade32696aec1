"""llama.cpp's server. It reports prefill and decode on most routes, but not the wait for a slot."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import psutil

from meshtrace.engines import options, weights
from meshtrace.engines.command_line import option
from meshtrace.engines.engine import Engine
from meshtrace.engines.metadata import Metadata
from meshtrace.engines.options import COMPLETE, HEADROOM, Option, Setting, larger_context, rounded_up
from meshtrace.json_fields import Json, child, count, name
from meshtrace.models import gguf_facts, memory
from meshtrace.protocols import llama_cpp
from meshtrace.protocols.reply import Reply
from meshtrace.records.gpu_layout import GpuLayout
from meshtrace.records.model import ModelFacts, SettingChange

_MOST_SLOTS = 256  # LLAMA_MAX_SEQ. It does not start with more.
_MOST_CACHE_GROWTH = 4  # In one change, since it is not known how much memory is free. A judgement.
_WIDE = ("f32", "f16", "bf16")
_OPTIONS = {
    "threads": Option("--threads -t LLAMA_ARG_THREADS"),
    "batch_threads": Option("--threads-batch -tb"),
    "context": Option("--ctx-size -c LLAMA_ARG_CTX_SIZE"),
    "slots": Option("--parallel -np LLAMA_ARG_N_PARALLEL"),
    "unified_kv": Option("--kv-unified -kvu LLAMA_ARG_KV_UNIFIED", is_switch=True),
    "batching": Option("--no-cont-batching -nocb LLAMA_ARG_NO_CONT_BATCHING LLAMA_ARG_CONT_BATCHING"),
    "prefill_chunk": Option("--batch-size -b LLAMA_ARG_BATCH", "2048"),
    "batch_size": Option("--ubatch-size -ub LLAMA_ARG_UBATCH", "512"),
    "prefix_cache": Option("cache_prompt --no-cache-prompt LLAMA_ARG_NO_CACHE_PROMPT LLAMA_ARG_CACHE_PROMPT"),
    "cache_mib": Option("--cache-ram -cram LLAMA_ARG_CACHE_RAM", "8192"),
    "kv_type": Option("--cache-type-k -ctk LLAMA_ARG_CACHE_TYPE_K", "f16"),
    "value_type": Option("--cache-type-v -ctv LLAMA_ARG_CACHE_TYPE_V", "f16"),
    "attention": Option("--flash-attn -fa LLAMA_ARG_FLASH_ATTN", "auto"),
    "graphs": Option("GGML_CUDA_DISABLE_GRAPHS", is_switch=True),
    "gpu_layers": Option("--n-gpu-layers -ngl --gpu-layers LLAMA_ARG_N_GPU_LAYERS"),
    "cpu_expert_layers": Option("--n-cpu-moe -ncmoe LLAMA_ARG_N_CPU_MOE"),
    "cpu_experts": Option("--cpu-moe -cmoe LLAMA_ARG_CPU_MOE", is_switch=True),
    "placed_by_hand": Option("--override-tensor -ot --device -dev LLAMA_ARG_DEVICE", is_switch=True),
    "kv_on_gpu": Option("--no-kv-offload -nkvo LLAMA_ARG_NO_KV_OFFLOAD LLAMA_ARG_KV_OFFLOAD"),
    "split": Option("--split-mode -sm LLAMA_ARG_SPLIT_MODE", "layer"),
    "keep_loaded": Option("--sleep-idle-seconds"),
    "loaded_models": Option("--models-max LLAMA_ARG_MODELS_MAX"),
    "reasoning": Option("--reasoning-budget LLAMA_ARG_THINK_BUDGET", "-1"),
}


class LlamaServer(Engine):
    name = native_protocol = "llama.cpp"
    title = "llama-server"
    programs = ("llama-server", "llama serve")
    variables = options.variables(_OPTIONS.values())
    options = _OPTIONS
    own_page = ("/props", "default_generation_settings")
    load_series: ClassVar[Mapping[str, str]] = {
        "llamacpp:requests_processing": "running",
        "llamacpp:requests_deferred": "waiting",
        "llamacpp:kv_cache_usage_ratio": "kv_used_share",
        "llamacpp:prompt_tokens_total": "prompt_tokens",
    }
    slots_page = "/slots"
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
        settings = options.read(_OPTIONS.values(), command, metadata.environment)
        settings |= _OPTIONS["loaded_models"].read(metadata.router_command, {})
        cache_types = (_OPTIONS[part].value(settings) or "f16" for part in ("kv_type", "value_type"))
        value_bits = [8 * (gguf_facts.tensor_bytes(one.upper(), [256]) or 512) / 256 for one in cache_types]
        return replace(
            weights.with_kv_bits(facts or ModelFacts(), sum(value_bits) / 2),
            slots=count(props, "total_slots") or _OPTIONS["slots"].count(settings),
            context_tokens=count(child(props, "default_generation_settings"), "n_ctx") or None,
            threads=_threads(settings) if command else None,
            settings=settings,
        )

    def layout(self, facts: ModelFacts, cards: int) -> GpuLayout | None:
        shares_layers = _OPTIONS["split"].value(facts.settings) in ("row", "tensor")
        return GpuLayout(tensor=cards) if shares_layers else GpuLayout(pipeline=cards)

    def slot_bytes(self, facts: ModelFacts) -> int:
        grows = _has_a_cache_for_each_slot(facts) and not _OPTIONS["batching"].is_off(facts.settings)
        return memory.sequence_bytes(facts, facts.context_tokens or 0) if grows else 0

    def change(self, setting: Setting, amount: float | None, facts: ModelFacts) -> SettingChange | None:
        settings, own = facts.settings, _OPTIONS.get(setting)
        match setting:
            case "batch_threads" if not _OPTIONS[setting].count(settings):
                return None  # They follow --threads.
            case "context" if amount:
                tokens = larger_context(amount, facts.context_tokens, facts.trained_tokens)
                return _OPTIONS[setting].to(settings, tokens * _parts(facts)) if tokens else None
            case "kv_memory" if amount and _parts(facts) == 1 and (facts.slots or 1) > 1:
                is_short = amount > (facts.context_tokens or amount)
                return _OPTIONS["context"].to(settings, rounded_up(amount)) if is_short else None
            case "slots" if amount:
                return _OPTIONS["batching"].turned_on(settings) or _more_slots(amount, facts)
            case "prefix_cache":
                return _OPTIONS[setting].turned_on(settings) or _larger_cache(amount or 0, facts)
            case "batch_size" if amount and own:  # A step is cut by both sizes.
                inner, outer = (one.at_least(settings, amount) for one in (own, _OPTIONS["prefill_chunk"]))
                both = inner and outer and replace(inner, also=f"--batch-size {outer.proposed}")
                return both or inner or outer
            case "gpu_layers":
                return _onto_the_gpu(amount or 0, facts)
            case "kv_type" if own:  # A quantised value cache needs flash attention.
                v_too = _OPTIONS["value_type"].value(settings) in _WIDE and not self.is_off(
                    "attention", facts
                )
                is_wide = own.value(settings) in _WIDE
                return own.to(settings, "q8_0", "--cache-type-v q8_0" * v_too) if is_wide else None
            case "keep_loaded" if own:
                return own.to(settings, -1) if own.count(settings) else None
            case "reasoning" if own:
                return own.to(settings, 0)
        return super().change(setting, amount, facts)


ENGINE = LlamaServer()


def _threads(settings: Mapping[str, str]) -> int | None:
    """It counts the host's cores, whatever its affinity or its quota is. With -1, the logical ones too."""
    option = _OPTIONS["threads"]
    return option.count(settings) or psutil.cpu_count(logical=option.number(settings) is not None)


def _has_a_cache_for_each_slot(facts: ModelFacts) -> bool:
    # With no size given, it takes the model's whole context, or as much of it as fits.
    fills_memory = COMPLETE in facts.settings and not _OPTIONS["context"].count(facts.settings)
    is_unified = _OPTIONS["unified_kv"].given_as(facts.settings) or _parts(facts) < (facts.slots or 1)
    return bool(facts.context_tokens) and not (is_unified or fills_memory)


def _parts(facts: ModelFacts) -> int:
    """Into how many --ctx-size is divided. The slots share one cache where their number is not given."""
    settings = facts.settings
    chosen = COMPLETE in settings and not _OPTIONS["slots"].count(settings)
    return 1 if chosen or _OPTIONS["unified_kv"].given_as(settings) else facts.slots or 1


def _more_slots(calls: float, facts: ModelFacts) -> SettingChange | None:
    wanted = min(math.ceil(calls), _MOST_SLOTS)
    if not facts.slots or wanted <= facts.slots:
        return None
    # Each slot must keep its context, or long prompts would now be refused.
    also = "" if _OPTIONS["unified_kv"].given_as(facts.settings) else "--kv-unified"
    if facts.context_tokens and _has_a_cache_for_each_slot(facts):  # All of it is allocated as it starts.
        wanted = min(wanted, facts.slots * _MOST_CACHE_GROWTH)
        also = f"--ctx-size {facts.context_tokens * wanted}"
    change = _OPTIONS["slots"].to(facts.settings, wanted, also)
    return change and replace(change, current=str(facts.slots))


def _larger_cache(tokens: float, facts: ModelFacts) -> SettingChange | None:
    """Prompts that leave their slot are kept in RAM. Builds before October 2025 lack the flag."""
    size, settings = _OPTIONS["cache_mib"], facts.settings
    current, needed = size.number(settings), facts.kv_bytes(1) * tokens / 2**20
    if current is None or current < 0 or (current and current >= needed * HEADROOM):
        return None
    return size.to(settings, max(rounded_up(needed), 1024) if needed else size.default)


def _onto_the_gpu(free_bytes: float, facts: ModelFacts) -> SettingChange | None:
    """Where no number is given, it fills the GPU by itself."""
    settings, tokens = facts.settings, facts.context_tokens
    if not (facts.layers and facts.stored_bytes and tokens) or _OPTIONS["placed_by_hand"].given_as(settings):
        return None
    cache_bytes = memory.sequence_bytes(facts, tokens) * _parts(facts)
    spare_bytes = free_bytes - memory.OVERHEAD_BYTES["hbm"]
    if _OPTIONS["kv_on_gpu"].is_off(settings):
        return _OPTIONS["kv_on_gpu"].turned_on(settings) if cache_bytes <= spare_bytes else None
    model, given = memory.Offload(facts, cache_bytes), _OPTIONS["gpu_layers"].number(settings)
    layers = model.layers if given is None or given < 0 else int(given)
    all_experts = _OPTIONS["cpu_experts"].given_as(settings)
    on_cpu = model.layers if all_experts else _OPTIONS["cpu_expert_layers"].count(settings) or 0
    room_bytes = model.gpu_bytes(layers, on_cpu) + spare_bytes
    fewest = model.cpu_expert_layers(room_bytes)
    every_layer = model.layers + 1  # The output counts as one.
    # Every token reads all of the attention and few of the experts, so those are what stays on the CPU.
    if fewest is not None and (fewest < on_cpu or (fewest and layers < model.layers)):
        also = f"--n-gpu-layers {every_layer}" if layers < model.layers else ""
        if all_experts:
            return _OPTIONS["cpu_experts"].removed(settings, f"--n-cpu-moe {fewest} {also}".strip())
        return _OPTIONS["cpu_expert_layers"].to(settings, fewest, also) or _OPTIONS["gpu_layers"].to(
            settings, every_layer
        )
    most = model.layers_within(room_bytes)
    if most <= layers:
        return None
    return _OPTIONS["gpu_layers"].to(settings, every_layer if most == model.layers else most)
