"""Bytes per step from a Hugging Face configuration and tensor names, in files or in a loaded model."""

from __future__ import annotations

import re
from collections.abc import Sequence

from meshtrace.engines import model_shape, reply
from meshtrace.engines.reply import Json, child, count
from meshtrace.records import KvLayers, ModelFacts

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
    text = config | child(config, "text_config")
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
        architecture=reply.name(text, "model_type"),
        trained_tokens=_first(text, "max_position_embeddings", "n_positions"),
        bits_per_weight=None
        if "quantization_config" in text
        else _BITS.get(str(text.get("dtype") or text.get("torch_dtype"))),
    )


def _kv(text: Json, value_bytes: int) -> tuple[KvLayers, ...]:
    heads = _first(text, "num_attention_heads", "n_head")
    if not heads:
        return ()
    kv_heads = 1 if text.get("multi_query") else _first(text, "num_key_value_heads") or heads
    head_width = _first(text, "head_dim") or (_first(text, "hidden_size", "n_embd") or 0) // heads
    latent = _first(text, "kv_lora_rank")

    layers = []
    for kind in _layer_kinds(text):
        if kind not in ("full_attention", "attention", "sliding_attention", "chunked_attention"):
            continue  # Recurrent layers keep a fixed state, not a cache that grows.
        if latent:
            values = latent + (_first(text, "qk_rope_head_dim") or 0)
        elif kind == "full_attention":
            width = _first(text, "global_head_dim") or head_width
            values = 2 * (_first(text, "num_global_key_value_heads") or kv_heads) * width
        else:
            values = 2 * kv_heads * head_width
        windows = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
        layers.append((values * value_bytes, count(text, windows[kind]) if kind in windows else None))
    return model_shape.group_layers(layers, latent=bool(latent), shared=count(text, "num_kv_shared_layers"))


def _layer_kinds(text: Json) -> list[str]:
    if isinstance(listed := text.get("layer_types"), list):
        return [str(kind) for kind in listed[: model_shape.MOST_LAYERS]]
    layer_count = min(_first(text, "num_hidden_layers", "n_layer") or 0, model_shape.MOST_LAYERS)
    if not count(text, "sliding_window") or text.get("use_sliding_window") is False:
        return ["full_attention"] * layer_count
    defaults = {"gemma2": 2, "gemma3_text": 6}
    full_every = count(text, "sliding_window_pattern") or defaults.get(str(text.get("model_type")))
    return [
        "full_attention" if full_every and (index + 1) % full_every == 0 else "sliding_attention"
        for index in range(layer_count)
    ]


def _first(source: Json, *keys: str) -> int | None:
    return next(filter(None, (count(source, key) for key in keys)), None)
