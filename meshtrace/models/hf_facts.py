"""Bytes per step from a Hugging Face configuration and tensor names, in files or in a loaded model."""

from __future__ import annotations

import re
from collections.abc import Sequence

from meshtrace import json_fields
from meshtrace.json_fields import Json
from meshtrace.models import hf_cache, hf_config, model_shape
from meshtrace.records.model import ModelFacts

_NOT_IN_DECODE = re.compile(
    r"(^|\.)(vision_\w+|visual|audio_\w+|multi_modal_projector|embed_vision|embed_audio|encoder|mtp"
    r"|embed_tokens_per_layer|embed_positions|position_embeddings|wpe)\."
    r"|\.attn\.(masked_)?bias$"  # A stored causal mask.
)
_INPUT_EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|shared)\.weight$"
)
_OUTPUT_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.")
_BITS = {"float32": 32, "float16": 16, "bfloat16": 16}
_ROUTED_EXPERT = re.compile(r"\.experts\.")


def facts(config: Json, tensors: Sequence[tuple[str, int]], kv_value_bytes: int = 2) -> ModelFacts:
    text = hf_config.text_model(config)
    has_own_head = any(_OUTPUT_HEAD.search(name) for name, _ in tensors)
    experts, experts_used = hf_config.experts(text), hf_config.experts_used(text)
    in_decode = [
        (name, size_bytes)
        for name, size_bytes in tensors
        # The input table is looked up, unless it is also the output head.
        if not (_NOT_IN_DECODE.search(name) or (has_own_head and _INPUT_EMBEDDING.search(name)))
    ]
    expert_bytes = sum(size_bytes for name, size_bytes in in_decode if _ROUTED_EXPERT.search(name))
    idle_bytes = expert_bytes * (1 - model_shape.expert_share(experts_used, experts))
    cache = hf_cache.read(text, kv_value_bytes)
    return ModelFacts(
        step_bytes=round(sum(size_bytes for _, size_bytes in in_decode) - idle_bytes) or None,
        stored_bytes=sum(size_bytes for _, size_bytes in tensors) or None,
        kv=cache.kv,
        architecture=json_fields.name(text, "model_type"),
        trained_tokens=hf_config.first(text, "max_position_embeddings", "n_positions"),
        bits_per_weight=None
        if "quantization_config" in text
        else _BITS.get(str(text.get("dtype") or text.get("torch_dtype"))),
        layers=len(hf_config.layer_kinds(text)) or None,
        experts=experts,
        experts_used=experts_used,
        expert_bytes=expert_bytes or None,
        state_bytes=cache.state_bytes,
        unreadable_cache=cache.unreadable,
    )
