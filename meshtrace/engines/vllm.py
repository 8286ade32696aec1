"""vLLM. With default flags its timings are on its metrics page, and not in its replies."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from meshtrace.engines import weights
from meshtrace.engines.command_line import option, positive
from meshtrace.engines.engine import Engine, Setting
from meshtrace.engines.metadata import Metadata
from meshtrace.json_fields import Json, child, children, count, figure
from meshtrace.protocols.reply import Reply
from meshtrace.records.model import ModelFacts

_BLOCK_SIZE = re.compile(r'^vllm:cache_config_info.*[{,]block_size="(\d+)"', re.MULTILINE)


class Vllm(Engine):
    name = "vllm"
    title = "vLLM"
    programs = ("vllm",)
    variables = ("OMP_NUM_THREADS", *weights.HUB_VARIABLES)
    own_page = ("/version", "version")
    settings: ClassVar[Mapping[Setting, str]] = {
        "context": "--max-model-len",
        "kv_memory": "--kv-cache-memory-bytes",
        "kv_type": "--kv-cache-dtype fp8",
        "output_limit": "max_tokens",
        "prefill_chunk": "--max-num-batched-tokens",
        "prefix_cache": "--enable-prefix-caching",
        "reasoning": "reasoning_effort",
        "slots": "--max-num-seqs",
        "threads": "OMP_NUM_THREADS",
        "weight_format": "--quantization or --dtype",
    }
    load_series: ClassVar[Mapping[str, str]] = {
        "vllm:num_requests_running": "running",
        "vllm:num_requests_waiting": "waiting",
        "vllm:kv_cache_usage_perc": "kv_used_share",  # A share from 0 to 1, despite its name.
        "vllm:gpu_cache_usage_perc": "kv_used_share",
        "vllm:num_preemptions_total": "preemptions",
        'vllm:prompt_tokens_by_source_total{source="local_compute"}': "prompt_tokens",
        "vllm:prefix_cache_queries_total": "cache_queried_tokens",
        "vllm:prefix_cache_hits_total": "cache_hit_tokens",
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
    timed_by = "metrics"
    batches = tensor_parallel = claims_memory_at_start = streams_by_step = True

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
        if entry is None and not served and metadata.command:  # An API key guards that page.
            entry = {"root": option(metadata.command, "--model") or option(metadata.command, "serve")}
        if entry is None:
            return None
        block = _BLOCK_SIZE.search(metadata.text("/metrics"))
        return replace(
            weights.served_by_torch(metadata, entry.get("root")) or ModelFacts(),
            context_tokens=count(entry, "max_model_len"),
            cache_block_tokens=positive(block[1] if block else None),
            slots=positive(option(metadata.command, "--max-num-seqs")),
            threads=positive(metadata.environment.get("OMP_NUM_THREADS")),
        )


ENGINE = Vllm()
