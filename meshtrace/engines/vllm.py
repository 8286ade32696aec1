"""vLLM. With default flags its timings are on its metrics page, and not in its replies."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from meshtrace.engines import options, weights
from meshtrace.engines.command_line import option, positive
from meshtrace.engines.engine import Engine
from meshtrace.engines.metadata import Metadata
from meshtrace.engines.options import COMPLETE, HEADROOM, Option, Setting
from meshtrace.json_fields import Json, child, children, count, figure, name, parse
from meshtrace.models import memory
from meshtrace.protocols.reply import Reply
from meshtrace.records.model import ModelFacts, SettingChange

_CACHE_CONFIG = re.compile(r"^vllm:cache_config_info\{.*", re.MULTILINE)
_OPTIONS = {
    "threads": Option("OMP_NUM_THREADS"),
    "binding": Option("VLLM_CPU_OMP_THREADS_BIND", "auto"),
    "context": Option("--max-model-len"),
    "slots": Option("--max-num-seqs"),  # This default and the next depend on the device.
    "batch_size": Option("--max-num-batched-tokens"),
    "prefill_chunk": Option("--max-num-batched-tokens"),
    "chunking": Option("--no-enable-chunked-prefill"),
    "prefix_cache": Option(
        "--no-enable-prefix-caching enable_prefix_caching"
    ),  # The second is from its page.
    "optimisation": Option("--optimization-level -O"),
    "kv_blocks": Option("--num-gpu-blocks-override"),
    "kv_gib": Option("VLLM_CPU_KVCACHE_SPACE"),
    "kv_bytes": Option("--kv-cache-memory-bytes"),
    "memory_share": Option("--gpu-memory-utilization"),
    "kv_type": Option("--kv-cache-dtype", "auto"),
    "weight_type": Option("--dtype", "auto"),
    "graphs": Option("--enforce-eager -O0", is_switch=True),
    "gpu_layers": Option("--cpu-offload-gb"),
    "tensor_parallel": Option("--tensor-parallel-size -tp", "1"),
    "pipeline": Option("--pipeline-parallel-size -pp", "1"),
    "data_parallel": Option("--data-parallel-size -dp", "1"),
    "peer_to_peer": Option("NCCL_P2P_DISABLE", is_switch=True),
    "reasoning": Option("reasoning_effort"),
}
# These keys of the settings are no options.
_KV_TOKENS, _STORED_TYPE, _CPU_TYPES = "kv_cache_tokens", "checkpoint_type", "cpu_types"
_32_BITS = ("float32", "float")
_CPU_FLAGS = {"bfloat16": {"avx512_bf16", "amx_bf16"}, "float16 half": {"avx512_fp16", "amx_fp16"}}
_RECEIVES_KV, _NO_GRAPHS = "receives_kv", "cudagraph_mode"
# The other KV connectors load from the host's memory or from a store.
_FROM_A_PREFILL_SERVER = re.compile(r"kv_consumer|(Nixl\w*|Mooncake|MoRIIO|P2pNccl)Connector")
_MOST_MEMORY_SHARE = 0.95  # The rest is for what its profiling run misses.


class Vllm(Engine):
    name = model_owner = "vllm"
    title = "vLLM"
    programs = ("vllm",)
    variables = (*options.variables(_OPTIONS.values()), *weights.HUB_VARIABLES)
    options = _OPTIONS
    own_page = ("/version", "version")
    load_series: ClassVar[Mapping[str, str]] = {
        "vllm:num_requests_running": "running",
        "vllm:num_requests_waiting": "waiting",
        'vllm:num_requests_waiting_by_reason{reason="deferred"}': "deferred",
        "vllm:kv_cache_usage_perc": "kv_used_share",  # A share from 0 to 1, despite its name.
        "vllm:gpu_cache_usage_perc": "kv_used_share",
        "vllm:num_preemptions_total": "preemptions",
        'vllm:prompt_tokens_by_source_total{source="local_compute"}': "prompt_tokens",
        "vllm:spec_decode_num_drafts_total": "drafts",
        "vllm:spec_decode_num_accepted_tokens_total": "accepted_draft_tokens",
        "vllm:request_prefill_time_seconds_count": "finished",
        "vllm:request_queue_time_seconds_sum": "queue_s",
        "vllm:request_prefill_time_seconds_sum": "prefill_s",
        "vllm:request_decode_time_seconds_sum": "decode_s",
        "vllm:request_prompt_tokens_sum": "input_tokens",
        "vllm:request_generation_tokens_sum": "output_tokens",
        "vllm:request_prefill_kv_computed_tokens_sum": "evaluated_input_tokens",
        "vllm:request_num_preemptions_sum": "finished_preemptions",
    }
    outcome_series: ClassVar[Mapping[str, str]] = {
        'vllm:request_success_total{finished_reason="error"}': "failed",
        'vllm:request_success_total{finished_reason="abort"}': "aborted",
        "vllm:request_success_total": "other_ends",
        "vllm:prefix_cache_queries_total": "cache_queries",
        "vllm:prefix_cache_hits_total": "cache_hits",
        "vllm:gpu_prefix_cache_queries_total": "cache_queries",  # Older names. Only their ratio is used.
        "vllm:gpu_prefix_cache_hits_total": "cache_hits",
    }
    replica_label = "engine"
    timed_by = "metrics"
    default_slots = (128, 256, 1024)
    batches = claims_memory_at_start = streams_by_step = True
    free_extras = ("no_top_k", "mirostat", "dry")

    def recognises(self, frame: Json) -> bool:
        timed = "time_to_first_token_ms" in child(frame, "metrics")
        return timed or str(frame.get("system_fingerprint", "")).startswith("vllm")

    def read_timings(self, frame: Json, reply: Reply) -> None:
        metrics = child(frame, "metrics")
        if "time_to_first_token_ms" in metrics:
            reply.queue_s = figure(metrics, "queue_time_ms", 1e-3)
            reply.prefill_s = figure(metrics, "time_to_first_token_ms", 1e-3)  # It excludes the queue.
            reply.decode_s = figure(metrics, "generation_time_ms", 1e-3)
            reply.drafted = bool(child(metrics, "speculative_decoding"))
            reply.drafted_is_known = True

    def look_up(self, metadata: Metadata, model: str) -> ModelFacts | None:
        served = [
            entry for entry in children(metadata.get("/v1/models"), "data") if entry.get("owned_by") == "vllm"
        ]
        entry = next((entry for entry in served if entry.get("id") == model or not model), None)
        if entry and entry.get("parent"):  # A LoRA adapter adds little to the weights of its base model.
            entry = next((base for base in served if not base.get("parent")), None)
        if entry is None and not served and metadata.command:  # An API key guards that page.
            entry = {"root": option(metadata.command, "--model") or option(metadata.command, "serve")}
        if entry is None:
            return None
        line = _CACHE_CONFIG.search(metadata.text("/metrics"))
        cache = dict(re.findall(r'(\w+)="([\w.]{1,16})"', line[0] if line else ""))
        settings = _cache_settings(cache) | options.read(
            _OPTIONS.values(), metadata.command, metadata.environment
        )
        typed = " ".join(metadata.command)
        if _FROM_A_PREFILL_SERVER.search(typed) and "kv_producer" not in typed:
            settings[_RECEIVES_KV] = ""
        if re.search(r"cudagraph_mode\W+none", typed, re.IGNORECASE):
            settings[_NO_GRAPHS] = ""
        if option(metadata.command, "--config"):  # That file may set anything.
            del settings[COMPLETE]
        if _OPTIONS["weight_type"].value(settings) not in (None, "auto", "bfloat16"):
            settings |= _types_at_hand(metadata, entry.get("root"))
        return replace(
            weights.served_by_torch(metadata, entry.get("root")) or ModelFacts(),
            context_tokens=count(entry, "max_model_len"),
            cache_block_tokens=positive(cache.get("block_size")),
            slots=_OPTIONS["slots"].count(settings),
            threads=_OPTIONS["threads"].count(settings),
            settings=settings,
        )

    def receives_kv(self, facts: ModelFacts) -> bool:
        return _RECEIVES_KV in facts.settings

    def kv_tokens(self, facts: ModelFacts) -> int | None:
        return positive(facts.settings.get(_KV_TOKENS))

    def longest_context(self, facts: ModelFacts) -> int | None:
        """It does not start unless one sequence fits in its KV cache, and without chunks in one step."""
        held, unchunked = self.kv_tokens(facts), _OPTIONS["chunking"].is_off(facts.settings)
        limits = (
            super().longest_context(facts),
            held and held - (facts.cache_block_tokens or 0),  # It keeps one block for itself.
            unchunked and self.count("batch_size", facts),
        )
        return min(filter(None, limits), default=None)

    def change(self, setting: Setting, amount: float | None, facts: ModelFacts) -> SettingChange | None:
        settings, own = facts.settings, _OPTIONS.get(setting)
        match setting:
            case "threads" if _OPTIONS["binding"].value(settings) != "nobind":
                return None  # It overwrites OMP_NUM_THREADS with the number of cores that it binds to.
            case "kv_memory":
                return _more_kv_memory(amount or 0, facts)
            case "prefix_cache" if own and own.given_as(settings) == "enable_prefix_caching":
                # It leaves the cache off for some models. Only a real miss shows that this one could use it.
                may_help = amount or COMPLETE not in settings
                return SettingChange("--enable-prefix-caching", None, "") if may_help else None
            case "graphs" if _OPTIONS["optimisation"].value(settings) == "0":
                return _OPTIONS["optimisation"].removed(settings)
            case "graphs" if _NO_GRAPHS in settings:
                return SettingChange(_NO_GRAPHS, "NONE", None, set_in="--compilation-config")
            case "prefix_cache" if own:
                return own.turned_on(settings) or _more_kv_memory(amount or 0, facts)
            case "prefill_chunk" if _OPTIONS["chunking"].is_off(settings):
                return _OPTIONS["chunking"].turned_on(settings)
            case "slots" if own and amount:  # It refuses fewer tokens in a step than sequences.
                change, tokens = own.at_least(settings, amount), self.count("batch_size", facts)
                also = f"--max-num-batched-tokens {math.ceil(amount)}" if tokens and tokens < amount else ""
                return change and replace(change, also=also)
            case "prefill_chunk" if own and amount:
                tokens = max(int(amount), facts.slots or 1024)
                if own.given_as(settings):
                    return own.at_most(settings, tokens)
                return own.to(settings, tokens) if COMPLETE in settings and tokens < 2048 else None
            case "tensor_parallel" if own and amount:
                change = own.at_least(settings, amount)
                staged = (_OPTIONS["pipeline"].count(settings) or 1) > 1
                return change and replace(change, also="--pipeline-parallel-size 1" * staged)
            case "gpu_layers" if own:
                spare_gib = ((amount or 0) - memory.OVERHEAD_BYTES["hbm"]) / 2**30
                return own.to(settings, 0) if 0 < (own.number(settings) or 0) <= spare_gib else None
            case "kv_type" if own:
                return own.to(settings, "fp8") if own.value(settings) == "auto" else None
            case "weight_type" if own and _STORED_TYPE in settings:
                return own.to(settings, "auto") if own.value(settings) in _32_BITS else None
            case "cpu_weight_type" if settings.get(_STORED_TYPE) == "bfloat16" and "bfloat16" in settings.get(
                _CPU_TYPES, ""
            ):
                dtype = _OPTIONS["weight_type"]
                is_slower = dtype.value(settings) not in (None, "auto", *settings[_CPU_TYPES].split())
                return dtype.to(settings, "bfloat16") if is_slower else None
            case "reasoning" if own:  # gpt-oss always reasons.
                return own.to(settings, "low" if facts.architecture == "gpt_oss" else "none")
        return super().change(setting, amount, facts)


ENGINE = Vllm()


def _cache_settings(cache: Mapping[str, str]) -> dict[str, str]:
    """From the labels of its metrics page, which also a remote client can read."""
    blocks = (positive(cache.get("num_gpu_blocks")) or 0) * (positive(cache.get("block_size")) or 0)
    found = {
        _KV_TOKENS: str(positive(cache.get("kv_cache_size_tokens")) or blocks or None),
        "--num-gpu-blocks-override": cache.get("num_gpu_blocks_override"),
        "--kv-cache-memory-bytes": cache.get("kv_cache_memory_bytes"),
        "--gpu-memory-utilization": cache.get("gpu_memory_utilization"),
        "--kv-cache-dtype": cache.get("cache_dtype"),
        "enable_prefix_caching": "false" if cache.get("enable_prefix_caching") == "False" else None,
    }
    return {name: value for name, value in found.items() if value is not None and value != "None"}


def _types_at_hand(metadata: Metadata, root: object) -> dict[str, str]:
    """The checkpoint's type if it has 16 bits, and the 16-bit types that the CPU has instructions for."""
    found, folder = {}, weights.find_folder(metadata, root)
    with suppress(OSError):
        config = parse((folder / "config.json").read_bytes()) if folder else None
        stored = name(config or {}, "dtype") or name(config or {}, "torch_dtype")
        found = {_STORED_TYPE: stored} if stored in ("bfloat16", "float16") else {}
        flags = set(Path("/proc/cpuinfo").read_text().split())
        found[_CPU_TYPES] = " ".join(types for types, needed in _CPU_FLAGS.items() if flags & needed)
    return found


def _more_kv_memory(tokens: float, facts: ModelFacts) -> SettingChange | None:
    settings = facts.settings
    held = positive(settings.get(_KV_TOKENS))
    if not held or tokens <= held:
        return None
    growth = HEADROOM * tokens / held
    if change := _OPTIONS["kv_blocks"].removed(settings):
        return change
    if gib := _OPTIONS["kv_gib"].number(settings):
        return _OPTIONS["kv_gib"].to(settings, math.ceil(gib * growth))
    if size := _OPTIONS["kv_bytes"].number(settings):
        return _OPTIONS["kv_bytes"].to(settings, f"{math.ceil(size * growth / 2**20)}M")
    share, cache_bytes = _OPTIONS["memory_share"].number(settings), facts.kv_bytes(1) * held
    if not share or share > 0.9:  # Its default leaves next to nothing unused.
        return None
    wanted = _MOST_MEMORY_SHARE
    if cache_bytes and facts.stored_bytes:
        fixed_bytes = facts.stored_bytes + memory.OVERHEAD_BYTES["hbm"]
        wanted = min(share * (fixed_bytes + cache_bytes * growth) / (fixed_bytes + cache_bytes), wanted)
    return _OPTIONS["memory_share"].to(settings, math.ceil(round(wanted * 100, 6)) / 100)
