"""How a model's bytes divide between its tables, its experts and the rest, from its configuration alone."""

from __future__ import annotations

from meshtrace.json_fields import Json, child, count
from meshtrace.models import hf_config
from meshtrace.models.hf_config import first

_MXFP4_BYTES_PER_WEIGHT = 17 / 32


def estimated_tensors(config: Json, stored_bytes: float) -> list[tuple[str, int]] | None:
    """Stand-ins for the tensors, which sum to `stored_bytes`. None where the shapes are not given."""
    text = hf_config.text_model(config)
    width, vocabulary = count(text, "hidden_size"), count(text, "vocab_size")
    kinds = hf_config.layer_kinds(text)
    inner = first(text, "moe_intermediate_size", "intermediate_size")
    if not (width and vocabulary and kinds and inner):
        return None
    mixers = sum(_mixer_weights(text, kind, width) for kind in kinds)
    dense, experts = _feed_forward_widths(text, kinds, inner)
    matrices = 2 if text.get("model_type") == "nemotron_h" else 3  # The others have a gate.
    weights = {"embed_tokens.weight": vocabulary * width, "layers.weight": mixers + matrices * width * dense}
    if text.get("tie_word_embeddings") is False:
        weights["lm_head.weight"] = vocabulary * width

    experts *= matrices * width
    expert_bytes = stored_bytes * experts / (experts + sum(weights.values()))
    if child(text, "quantization_config").get("quant_method") == "mxfp4":  # Only the experts are quantised.
        expert_bytes = min(expert_bytes, experts * _MXFP4_BYTES_PER_WEIGHT)
    scale = (stored_bytes - expert_bytes) / sum(weights.values())
    tensors = [(name, round(scale * number)) for name, number in weights.items()]
    return [*tensors, ("layers.experts.weight", round(expert_bytes))]


def _mixer_weights(text: Json, kind: str, width: int) -> int:
    if kind in ("mlp", "moe"):
        return 0
    heads = first(text, "num_attention_heads") or 1
    if kind == hf_config.RECURRENT:
        return 5 * width * width  # The input, gate and output projections, each about twice the width.
    if latent := first(text, "kv_lora_rank"):
        head_width = first(text, "v_head_dim") or 128
        query = first(text, "q_lora_rank") or width
        return heads * head_width * (width + 2 * latent + 3 * query // 2) + width * latent
    head_width = first(text, "head_dim") or width // heads
    return 2 * width * head_width * (heads + (first(text, "num_key_value_heads") or heads))


def _feed_forward_widths(text: Json, kinds: list[str], expert_width: int) -> tuple[int, int]:
    """The inner widths of all the layers, summed: of what every token uses, and of the routed experts."""
    experts, dense_width = hf_config.experts(text) or 0, first(text, "intermediate_size") or 0
    if "moe" in kinds or "mlp" in kinds:
        routed, plain = kinds.count("moe"), kinds.count("mlp")
    else:
        leading = first(text, "first_k_dense_replace", "num_dense_layers") or 0
        every = first(text, "decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period") or 1
        routed = max(len(kinds) - leading, 0) // every if experts else 0
        plain = len(kinds) - routed
    shared_width = (
        first(text, "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size")
        or first(text, "shared_intermediate_size", "intermediate_size_mlp")
        or (first(text, "n_shared_experts", "num_shared_experts") or 0) * expert_width
        or (dense_width if text.get("enable_moe_block") else 0)
    )
    dense_width = first(text, "intermediate_size_mlp") or dense_width
    return plain * dense_width + routed * shared_width, routed * experts * expert_width
