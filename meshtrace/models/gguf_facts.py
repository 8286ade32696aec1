"""Bytes per step from GGUF's metadata and tensor table, whether a file or Ollama gives them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from meshtrace import json_fields
from meshtrace.json_fields import count
from meshtrace.models import gguf_cache, model_shape
from meshtrace.records.model import ModelFacts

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
_TOWERS = ("v.", "a.", "mm.")
_LOOKUP_TABLES = ("per_layer_token_embd.", "position_embd.", "token_types.")


def tensor_bytes(type_name: str, shape: Sequence[int]) -> int | None:
    if type_name not in _BLOCKS:
        return None
    values, size_bytes = _BLOCKS[type_name]
    return math.prod(shape) * size_bytes // values


def facts(metadata: Mapping[str, Any], tensors: Sequence[tuple[str, int]]) -> ModelFacts:
    architecture = str(metadata.get("general.architecture"))
    shape = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    has_own_head = any(name == "output.weight" for name, _ in tensors)
    experts, experts_used = count(shape, "expert_count"), count(shape, "expert_used_count")
    # The last blocks may predict further tokens. Only speculative decoding runs them.
    blocks = min(count(shape, "block_count") or 0, model_shape.MOST_LAYERS)
    layers = max(blocks - (count(shape, "nextn_predict_layers") or 0), 0)
    unread = (*_TOWERS, *_LOOKUP_TABLES, *(f"blk.{index}." for index in range(layers, blocks)))
    if has_own_head:  # The input table is looked up, unless it is also the output head.
        unread += ("token_embd.weight",)

    in_decode = [(name, size_bytes) for name, size_bytes in tensors if not name.startswith(unread)]
    expert_bytes = sum(size_bytes for name, size_bytes in in_decode if "_exps." in name)
    idle_bytes = expert_bytes * (1 - model_shape.expert_share(experts_used, experts))
    stored_bytes, weights = sum(size_bytes for _, size_bytes in tensors), count(shape, WEIGHT_COUNT)
    cache = gguf_cache.read(architecture, shape, layers)
    return ModelFacts(
        step_bytes=round(sum(size_bytes for _, size_bytes in in_decode) - idle_bytes) or None,
        stored_bytes=stored_bytes or None,
        kv=cache.kv,
        architecture=json_fields.name(shape, "general.architecture"),
        trained_tokens=count(shape, "context_length"),
        bits_per_weight=8 * stored_bytes / weights if weights and stored_bytes else None,
        layers=layers or None,
        experts=experts or None,
        experts_used=experts_used or None,
        expert_bytes=expert_bytes or None,
        state_bytes=cache.state_bytes,
        unreadable_cache=cache.unreadable,
    )
