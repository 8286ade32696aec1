"""What one sequence keeps, from a Hugging Face configuration: its KV cache and its recurrent state."""

from __future__ import annotations

import re

from meshtrace.json_fields import Json, child, count
from meshtrace.models import hf_config, model_shape
from meshtrace.models.hf_config import BOTH, FULL, RECURRENT, first
from meshtrace.models.model_shape import Cache, Layer, UnreadableLayoutError

_WINDOW_FIELDS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
_KEEP_NOTHING = ("mlp", "moe")
_OF_RECURRENCE = re.compile(r"mamba|ssm|rwkv|lru_|^linear_|conv_?(kernel|L_cache)|state_size|lightning")
# Fields by which a family departs from plain attention in a way that is not read here.
_OF_OTHER_LAYOUTS = re.compile(
    r"^index_|^compress_|^hybrid_|^block_(configs|types)|^att(n|ention)_(type|layer)|^cross_attention_layers"
    r"|^is_encoder_decoder|^swa_|^cla_|^attention_(head_dim|window)|^num_key_value_heads_per_layer"
)


def read(text: Json, value_bytes: int) -> Cache:
    try:
        return _cache(text, value_bytes)
    except UnreadableLayoutError as error:
        return Cache(unreadable=str(error))


def _cache(text: Json, value_bytes: int) -> Cache:
    kinds = hf_config.layer_kinds(text)
    _refuse_strange_layouts(text, kinds)
    layers = []
    for index, kind in enumerate(kinds):
        if kind in (FULL, BOTH, *_WINDOW_FIELDS):
            layer = text | _overrides(text, index, kind)
            window = count(layer, _WINDOW_FIELDS[kind]) if kind in _WINDOW_FIELDS else None
            layers.append(Layer(_values_per_token(layer) * value_bytes, window, _kv_heads(layer)))
    latent = bool(first(text, "kv_lora_rank"))
    kv = model_shape.group_layers(layers, latent=latent, shared=count(text, "num_kv_shared_layers"))
    recurrent = kinds.count(RECURRENT) + kinds.count(BOTH)
    return Cache(kv, recurrent * _state_bytes(text) if recurrent else None)


def _refuse_strange_layouts(text: Json, kinds: list[str]) -> None:
    for kind in kinds:
        if kind not in (FULL, RECURRENT, BOTH, *_WINDOW_FIELDS, *_KEEP_NOTHING):
            raise UnreadableLayoutError(f"layers of the type {kind!r:.60}")
    known = str(text.get("model_type")) in model_shape.KNOWN_ARCHITECTURES
    placed = RECURRENT in kinds or BOTH in kinds or hf_config.lists_its_layers(text)
    for key, value in text.items():
        if value and (
            (not known and _OF_OTHER_LAYOUTS.search(key)) or (not placed and _OF_RECURRENCE.search(key))
        ):
            raise UnreadableLayoutError(f"the field {key!r:.60}")
    windows_placed = known or hf_config.lists_its_layers(text) or count(text, "sliding_window_pattern")
    if "sliding_attention" in kinds and not windows_placed:
        raise UnreadableLayoutError("a sliding window, with no list of the layers that use it")


def _overrides(text: Json, index: int, kind: str) -> Json:
    if "per_layer_config" in text:  # Its keys are padded with zeros in a file.
        by_layer = child(text, "per_layer_config")
        keys = (str(index).zfill(width) for width in range(1, 5))
        return next(filter(None, (child(by_layer, key) for key in keys)), {})
    if kind != FULL:
        return {}
    own_heads = text.get("attention_k_eq_v", True) and first(text, "num_global_key_value_heads")
    found = {"head_dim": first(text, "global_head_dim"), "num_key_value_heads": own_heads}
    return {key: value for key, value in found.items() if value}


def _kv_heads(layer: Json) -> int | None:
    if layer.get("multi_query") and not layer.get("new_decoder_architecture"):
        return 1
    return first(layer, "num_key_value_heads", "num_kv_heads", "num_attention_heads", "n_head")


def _values_per_token(layer: Json) -> int:
    if not (heads := first(layer, "num_attention_heads", "n_head")):
        return 0
    if latent := first(layer, "kv_lora_rank"):
        return latent + (first(layer, "qk_rope_head_dim") or 0)
    kv_heads = _kv_heads(layer) or heads
    return 2 * kv_heads * (first(layer, "head_dim") or (first(layer, "hidden_size", "n_embd") or 0) // heads)


def _state_bytes(text: Json) -> int:
    """Of one recurrent layer."""

    def needed(*keys: str) -> int:
        if not (value := first(text, *keys)):
            raise UnreadableLayoutError(f"recurrent layers, with no {keys[0]!r} to size them by")
        return value

    if "conv_L_cache" in text:  # A short convolution alone.
        channels, kernel, state_values = needed("hidden_size"), needed("conv_L_cache"), 0
    elif "linear_num_value_heads" in text:  # A gated delta net: a matrix of keys by values for each head.
        key_width, kernel = needed("linear_key_head_dim"), needed("linear_conv_kernel_dim")
        values = needed("linear_num_value_heads") * needed("linear_value_head_dim")
        channels, state_values = 2 * needed("linear_num_key_heads") * key_width + values, key_width * values
    else:  # Mamba. Its second version also convolves the groups' projections.
        state = needed("ssm_state_size", "mamba_d_state", "state_size")
        by_heads = (first(text, "mamba_num_heads") or 0) * (first(text, "mamba_head_dim") or 0)
        inner = (
            first(text, "mamba_d_ssm") or by_heads or needed("mamba_expand", "expand") * needed("hidden_size")
        )
        channels = inner + 2 * (first(text, "mamba_n_groups", "n_groups") or 0) * state
        kernel, state_values = needed("conv_kernel", "mamba_d_conv"), inner * state
    return model_shape.state_bytes(channels=channels, kernel=kernel, state_values=state_values)
