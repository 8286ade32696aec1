"""vLLM: its per-request metrics, and the facts in the folder that it serves."""

from __future__ import annotations

from dataclasses import replace

from meshtrace.engines import safetensors
from meshtrace.engines.metadata import Metadata
from meshtrace.engines.reply import Json, Reply, child, children, count, figure
from meshtrace.records import ModelFacts

LOAD_SERIES = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:kv_cache_usage_perc": "kv_used_share",  # A share from 0 to 1, despite its name.
    "vllm:gpu_cache_usage_perc": "kv_used_share",
    "vllm:num_preemptions_total": "preemptions",
}


def read_metrics(frame: Json, reply: Reply) -> None:
    if str(frame.get("system_fingerprint", "")).startswith("vllm"):
        reply.engine = "vllm"
    metrics = child(frame, "metrics")
    if "time_to_first_token_ms" in metrics:
        reply.engine = "vllm"
        reply.queue_s = figure(metrics, "queue_time_ms", 1e-3)
        reply.prefill_s = figure(metrics, "time_to_first_token_ms", 1e-3)  # It excludes the queue.
        reply.decode_s = figure(metrics, "generation_time_ms", 1e-3)
        reply.drafted = bool(child(metrics, "speculative_decoding"))


def look_up(metadata: Metadata, model: str) -> ModelFacts | None:
    served = [
        entry for entry in children(metadata.get("/v1/models"), "data") if entry.get("owned_by") == "vllm"
    ]
    entry = next((entry for entry in served if entry.get("id") == model or not model), None)
    if entry is None:
        return None
    root = entry.get("root")
    folder = None
    if isinstance(root, str) and metadata.resolve is not None:
        folder = metadata.local_path(root) or safetensors.cached_snapshot(root)
    facts = metadata.remember(folder, lambda: safetensors.read_facts(folder)) if folder else None
    return replace(facts or ModelFacts(), context_tokens=count(entry, "max_model_len"))
