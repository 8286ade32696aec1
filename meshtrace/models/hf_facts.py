"""Bytes per step from a Hugging Face configuration and tensor names, in files or in a loaded model."""

from __future__ import annotations

import re
from collections.abc import Sequence

from meshtrace import json_fields
from meshtrace.json_fields import Json, child, count
from meshtrace.models import model_shape
from meshtrace.records.model import KvLayers, ModelFacts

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
# A config.json may leave out whatever equals the default of its class in transformers.
_SHAPE = (
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "sliding_window",
    "sliding_window_pattern",
)
_USUAL_SHAPES = {
    "cohere2": (64, None, None, 4096, 4),
    "gemma": (16, 16, 256, None, None),
    "gemma2": (8, 4, 256, 4096, 2),
    "gemma3_text": (8, 4, 256, 4096, 6),
    "gemma3n_text": (8, 2, 256, 512, 5),
    "gemma4_text": (8, 4, 256, 512, 6),
    "gpt_oss": (64, 8, 64, 128, 2),
    "mistral": (32, 8, None, 4096, None),
    "mixtral": (32, 8, None, None, None),
    "qwen3": (32, 32, 128, None, None),
}
_OTHER_DEFAULTS: dict[str, Json] = {
    "gemma3n_text": {"num_kv_shared_layers": 15},
    "gemma4_text": {"global_head_dim": 512, "attention_k_eq_v": False},
}


def facts(config: Json, tensors: Sequence[tuple[str, int]], kv_value_bytes: int = 2) -> ModelFacts:
    text = _with_defaults(config | child(config, "text_config"))
    has_own_head = any(_OUTPUT_HEAD.search(name) for name, _ in tensors)
    expert_share = model_shape.expert_share(
        _first(text, "num_experts_per_tok", "experts_per_token", "top_k_experts"),
        _first(text, "num_local_experts", "n_routed_experts", "num_experts"),
    )

    def share_read(name: str) -> float:
        if _NOT_IN_DECODE.search(name):
            return 0
        if _INPUT_EMBEDDING.search(name):  # Looked up, unless it is also the output head.
            return 0 if has_own_head else 1
        return expert_share if _ROUTED_EXPERT.search(name) else 1

    return ModelFacts(
        step_bytes=round(sum(size_bytes * share_read(name) for name, size_bytes in tensors)) or None,
        stored_bytes=sum(size_bytes for _, size_bytes in tensors) or None,
        kv=_kv(text, kv_value_bytes),
        architecture=json_fields.name(text, "model_type"),
        trained_tokens=_first(text, "max_position_embeddings", "n_positions"),
        bits_per_weight=None
        if "quantization_config" in text
        else _BITS.get(str(text.get("dtype") or text.get("torch_dtype"))),
    )


def _with_defaults(text: Json) -> Json:
    family = str(text.get("model_type"))
    usual: Json = dict(zip(_SHAPE, _USUAL_SHAPES.get(family, ()), strict=False))
    return usual | _OTHER_DEFAULTS.get(family, {}) | text


def _kv(text: Json, value_bytes: int) -> tuple[KvLayers, ...]:
    windows = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
    layers = []
    for index, kind in enumerate(_layer_kinds(text)):
        if kind not in ("full_attention", "attention", *windows):
            continue  # Recurrent layers keep a fixed state, not a cache that grows.
        layer = text | _overrides(text, index, kind)
        window = count(layer, windows[kind]) if kind in windows else None
        layers.append((_values_per_token(layer) * value_bytes, window))
    latent = bool(_first(text, "kv_lora_rank"))
    return model_shape.group_layers(layers, latent=latent, shared=count(text, "num_kv_shared_layers"))


def _overrides(text: Json, index: int, kind: str) -> Json:
    if "per_layer_config" in text:  # Its keys are padded with zeros in a file.
        by_layer = child(text, "per_layer_config")
        keys = (str(index).zfill(width) for width in range(1, 5))
        return next(filter(None, (child(by_layer, key) for key in keys)), {})
    if kind != "full_attention":
        return {}
    own_heads = text.get("attention_k_eq_v", True) and _first(text, "num_global_key_value_heads")
    found = {"head_dim": _first(text, "global_head_dim"), "num_key_value_heads": own_heads}
    return {key: value for key, value in found.items() if value}


def _values_per_token(layer: Json) -> int:
    if not (heads := _first(layer, "num_attention_heads", "n_head")):
        return 0
    if latent := _first(layer, "kv_lora_rank"):
        return latent + (_first(layer, "qk_rope_head_dim") or 0)
    kv_heads = 1 if layer.get("multi_query") else _first(layer, "num_key_value_heads") or heads
    return (
        2 * kv_heads * (_first(layer, "head_dim") or (_first(layer, "hidden_size", "n_embd") or 0) // heads)
    )


def _layer_kinds(text: Json) -> list[str]:
    if isinstance(listed := text.get("layer_types"), list):
        return [str(kind) for kind in listed[: model_shape.MOST_LAYERS]]
    layer_count = min(_first(text, "num_hidden_layers", "n_layer") or 0, model_shape.MOST_LAYERS)
    if not count(text, "sliding_window") or text.get("use_sliding_window") is False:
        return ["full_attention"] * layer_count
    full_every = count(text, "sliding_window_pattern")
    full_below = count(text, "max_window_layers") if text.get("model_type") in ("qwen2", "qwen3") else None
    return [
        "full_attention"
        if index < (full_below or 0) or (full_every and (index + 1) % full_every == 0)
        else "sliding_attention"
        for index in range(layer_count)
    ]


def _first(source: Json, *keys: str) -> int | None:
    return next(filter(None, (count(source, key) for key in keys)), None)
