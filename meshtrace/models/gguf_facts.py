"""Bytes per step from GGUF's metadata and tensor table, whether a file or Ollama gives them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from meshtrace import json_fields
from meshtrace.json_fields import count
from meshtrace.models import model_shape
from meshtrace.records.model import KvLayers, ModelFacts

# ggml's types: (number, name, values in a block, bytes in a block).
_TYPES = (
    (0, "F32", 1, 4),
    (1, "F16", 1, 2),
    (2, "Q4_0", 32, 18),
    (3, "Q4_1", 32, 20),
    (6, "Q5_0", 32, 22),
    (7, "Q5_1", 32, 24),
    (8, "Q8_0", 32, 34),
    (10, "Q2_K", 256, 84),
    (11, "Q3_K", 256, 110),
    (12, "Q4_K", 256, 144),
    (13, "Q5_K", 256, 176),
    (14, "Q6_K", 256, 210),
    (15, "Q8_K", 256, 292),
    (16, "IQ2_XXS", 256, 66),
    (17, "IQ2_XS", 256, 74),
    (18, "IQ3_XXS", 256, 98),
    (19, "IQ1_S", 256, 50),
    (20, "IQ4_NL", 32, 18),
    (21, "IQ3_S", 256, 110),
    (22, "IQ2_S", 256, 82),
    (23, "IQ4_XS", 256, 136),
    (24, "I8", 1, 1),
    (25, "I16", 1, 2),
    (26, "I32", 1, 4),
    (27, "I64", 1, 8),
    (28, "F64", 1, 8),
    (29, "IQ1_M", 256, 56),
    (30, "BF16", 1, 2),
    (34, "TQ1_0", 256, 54),
    (35, "TQ2_0", 256, 66),
    (39, "MXFP4", 32, 17),
    (40, "NVFP4", 64, 36),
    (41, "Q1_0", 128, 18),
)
TYPE_NAMES = {number: name for number, name, _, _ in _TYPES}
_BLOCKS = {name: (values, size_bytes) for _, name, values, size_bytes in _TYPES}

WEIGHT_COUNT = "general.parameter_count"
_KV_VALUE_BYTES = 2  # The engines' default cache type. A file does not say which one is in use.
_TOWERS = ("v.", "a.", "mm.")
_LOOKUP_TABLES = ("per_layer_token_embd.", "position_embd.", "token_types.")
# Where a file gives a window but no pattern: every nth layer sees the whole context.
_FULL_ATTENTION_EVERY = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "gptoss": 2, "cohere2": 4}


def tensor_bytes(type_name: str, shape: Sequence[int]) -> int | None:
    if type_name not in _BLOCKS:
        return None
    values, size_bytes = _BLOCKS[type_name]
    return math.prod(shape) * size_bytes // values


def facts(metadata: Mapping[str, Any], tensors: Sequence[tuple[str, int]]) -> ModelFacts:
    architecture = str(metadata.get("general.architecture"))
    shape = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    has_own_head = any(name == "output.weight" for name, _ in tensors)
    expert_share = model_shape.expert_share(count(shape, "expert_used_count"), count(shape, "expert_count"))

    def share_read(name: str) -> float:
        if name.startswith(_TOWERS + _LOOKUP_TABLES):
            return 0
        if name == "token_embd.weight":  # Looked up, unless it is also the output head.
            return 0 if has_own_head else 1
        return expert_share if "_exps." in name else 1

    stored_bytes, weights = sum(size_bytes for _, size_bytes in tensors), count(shape, WEIGHT_COUNT)
    return ModelFacts(
        step_bytes=round(sum(size_bytes * share_read(name) for name, size_bytes in tensors)) or None,
        stored_bytes=stored_bytes or None,
        kv=_kv(architecture, shape),
        architecture=json_fields.name(shape, "general.architecture"),
        trained_tokens=count(shape, "context_length"),
        bits_per_weight=8 * stored_bytes / weights if weights else None,
    )


def _kv(architecture: str, shape: dict[str, Any]) -> tuple[KvLayers, ...]:
    """Bytes that a step reads. A layer that shares another's cache still reads it."""
    layer_count = min(count(shape, "block_count") or 0, model_shape.MOST_LAYERS)
    window = count(shape, "attention.sliding_window")
    pattern = shape.get("attention.sliding_window_pattern", _FULL_ATTENTION_EVERY.get(architecture))
    attention_every = count(shape, "full_attention_interval") or 1  # The layers between are recurrent.

    layers = []
    for index in range(layer_count):
        at_layer = {key: _at(shape.get(f"attention.{key}"), index) for key in ("head_count", "head_count_kv")}
        heads, kv_heads = count(at_layer, "head_count"), count(at_layer, "head_count_kv")
        if not heads or (index + 1) % attention_every:
            continue
        if isinstance(pattern, list):
            sliding = bool(_at(pattern, index))
        else:
            sliding = isinstance(pattern, int) and pattern > 0 and (index + 1) % pattern != 0
        key_width, value_width = (
            (count(shape, f"attention.{part}_length_swa") if sliding else None)
            or count(shape, f"attention.{part}_length")
            or (count(shape, "embedding_length") or 0) // heads
            for part in ("key", "value")
        )
        values = (heads if kv_heads is None else kv_heads) * (key_width + value_width)
        if count(shape, "attention.key_length_mla"):  # Latent attention keeps one vector for keys and values.
            values = key_width
        layers.append((values * _KV_VALUE_BYTES, window if sliding else None))
    latent = bool(count(shape, "attention.key_length_mla"))
    return model_shape.group_layers(layers, latent=latent, shared=count(shape, "attention.shared_kv_layers"))


def _at(value: object, index: int) -> object:
    if isinstance(value, list):
        return value[index] if index < len(value) else None
    return value
