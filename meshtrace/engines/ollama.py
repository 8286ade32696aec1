"""Ollama: its native replies, and the facts on /api/show and /api/ps."""

from __future__ import annotations

import os
import re
from dataclasses import replace

from meshtrace.engines import gguf_facts
from meshtrace.engines.metadata import Metadata
from meshtrace.engines.reply import Json, Reply, child, children, count, figure, name
from meshtrace.records import ModelFacts

# Request options that Ollama can change only by loading the model again.
LOAD_OPTIONS = ("num_ctx", "num_batch", "num_gpu", "main_gpu", "use_mmap", "num_thread")


def default_url() -> str:
    """As Ollama's own clients read OLLAMA_HOST."""
    host = os.environ.get("OLLAMA_HOST", "").strip().rstrip("/") or "127.0.0.1"
    if "://" in host:
        return host
    return (
        f"http://{'127.0.0.1' * host.startswith(':')}{host}{'' if re.search(r':[0-9]+$', host) else ':11434'}"
    )


def read_generation(frame: Json, reply: Reply) -> None:
    reply.model = name(frame, "model") or reply.model
    if frame.get("done") is not True:
        return
    reply.complete = True
    reply.finish_reason = name(frame, "done_reason")
    reply.input_tokens = count(frame, "prompt_eval_count")
    reply.cached_tokens = count(frame, "prompt_eval_cached_count")
    reply.output_tokens = count(frame, "eval_count")
    reply.total_s = figure(frame, "total_duration", 1e-9)
    reply.load_s = figure(frame, "load_duration", 1e-9)
    reply.prefill_s = figure(frame, "prompt_eval_duration", 1e-9)
    reply.decode_s = figure(frame, "eval_duration", 1e-9)
    if reply.decode_s is None and reply.output_tokens == 1:  # Zero durations are left out.
        reply.decode_s = 0.0


def read_embedding(frame: Json, reply: Reply) -> None:
    reply.model = name(frame, "model")
    reply.input_tokens = count(frame, "prompt_eval_count")


def read_pull(frame: Json, reply: Reply) -> None:
    reply.complete |= frame.get("status") == "success"
    reply.size_bytes = max(reply.size_bytes or 0, count(frame, "total") or 0) or None


def read_compatible(frame: Json, reply: Reply) -> None:
    if frame.get("system_fingerprint") == "fp_ollama":
        reply.engine = "ollama"


def look_up(metadata: Metadata, model: str) -> ModelFacts | None:
    loaded = loaded_entry(metadata, model)
    # /api/show parses the model's file on every call, so it is asked once for each digest.
    facts = metadata.remember((model, name(loaded, "digest")), lambda: _shape(metadata, model))
    allocated, on_gpu = figure(loaded, "size"), figure(loaded, "size_vram")
    if not allocated or on_gpu is None:
        return facts
    return replace(
        facts or ModelFacts(),
        gpu_share=min(on_gpu / allocated, 1.0),
        context_tokens=count(loaded, "context_length"),
    )


def loaded_models(metadata: Metadata) -> list[str]:
    return [found for entry in children(metadata.get("/api/ps"), "models") if (found := name(entry, "name"))]


def smallest_chat_model(metadata: Metadata) -> str | None:
    stored = sorted(
        children(metadata.get("/api/tags"), "models"), key=lambda entry: figure(entry, "size") or 0
    )
    for entry in stored:
        model = name(entry, "name")
        if model and not entry.get("remote_host"):  # A cloud model's prompts would leave the site.
            abilities = metadata.post("/api/show", {"model": model}).get("capabilities")
            if not isinstance(abilities, list) or "completion" in abilities:
                return model
    return None


def _shape(metadata: Metadata, model: str) -> ModelFacts | None:
    shown = metadata.post("/api/show", {"model": model})
    tensors = []
    for tensor in children(shown, "tensors"):
        shape = tensor.get("shape")
        if not isinstance(shape, list) or not all(isinstance(size, int) and size >= 0 for size in shape):
            return None
        size_bytes = gguf_facts.tensor_bytes(name(tensor, "type") or "", shape)
        if size_bytes is None:
            return None
        tensors.append((name(tensor, "name") or "", size_bytes))
    return gguf_facts.facts(child(shown, "model_info"), tensors) if tensors else None


def loaded_entry(metadata: Metadata, model: str) -> Json:
    wanted = {model.lower(), f"{model.lower()}:latest"}
    entries = children(metadata.get("/api/ps"), "models")
    return next((entry for entry in entries if (name(entry, "name") or "").lower() in wanted), {})
