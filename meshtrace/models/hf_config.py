"""Reads a Hugging Face configuration, whose families each have their own names for the same things."""

from __future__ import annotations

from meshtrace.json_fields import Json, child, count
from meshtrace.models.model_shape import MOST_LAYERS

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
    **{
        family: {"full_attention_interval": 4}
        for family in ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
    },
}

FULL, RECURRENT, BOTH = "full_attention", "linear_attention", "hybrid"
_OTHER_NAMES = {"attention": FULL, "mamba": RECURRENT, "conv": RECURRENT}
_PATTERN_LETTERS = {"*": FULL, "M": RECURRENT, "E": "moe", "-": "mlp"}
_ONE_KIND = {"mamba": RECURRENT, "mamba2": RECURRENT, "falcon_mamba": RECURRENT, "falcon_h1": BOTH}


def text_model(config: Json) -> Json:
    """The fields of the part that decodes text, with its family's defaults."""
    text = config | child(config, "text_config")
    family = str(text.get("model_type"))
    usual: Json = dict(zip(_SHAPE, _USUAL_SHAPES.get(family, ()), strict=False))
    return usual | _OTHER_DEFAULTS.get(family, {}) | text


def first(source: Json, *keys: str) -> int | None:
    return next(filter(None, (count(source, key) for key in keys)), None)


def experts(text: Json) -> int | None:
    return first(text, "num_local_experts", "n_routed_experts", "num_experts")


def experts_used(text: Json) -> int | None:
    return first(text, "num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts")


def lists_its_layers(text: Json) -> bool:
    return isinstance(text.get("layer_types") or text.get("layers_block_type"), list)


def layer_kinds(text: Json) -> list[str]:
    """Each layer's type, by the names of `layer_types`."""
    if lists_its_layers(text):
        listed = (text.get("layer_types") or text["layers_block_type"])[:MOST_LAYERS]
        return [_OTHER_NAMES.get(str(kind), str(kind)) for kind in listed]
    if isinstance(pattern := text.get("hybrid_override_pattern"), str):
        return [_PATTERN_LETTERS.get(letter, letter) for letter in pattern[:MOST_LAYERS]]
    layer_count = min(first(text, "num_hidden_layers", "n_layer") or 0, MOST_LAYERS)
    return [_kind(text, index) for index in range(layer_count)]


def _kind(text: Json, index: int) -> str:
    if kind := _ONE_KIND.get(str(text.get("model_type"))):
        return kind
    if every := count(text, "full_attention_interval"):
        return RECURRENT if (index + 1) % every else FULL
    if every := count(text, "attn_layer_period"):
        return FULL if index % every == count(text, "attn_layer_offset") else RECURRENT
    if isinstance(indices := text.get("attn_layer_indices", text.get("full_attn_idxs")), list):
        return FULL if index in indices else RECURRENT
    if not count(text, "sliding_window") or text.get("use_sliding_window") is False:
        return FULL
    full_every = count(text, "sliding_window_pattern")
    full_below = count(text, "max_window_layers") if text.get("model_type") in ("qwen2", "qwen3") else None
    sees_all = index < (full_below or 0) or (full_every and (index + 1) % full_every == 0)
    return FULL if sees_all else "sliding_attention"
