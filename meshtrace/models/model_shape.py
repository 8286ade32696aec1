"""Arithmetic that is the same for every model format."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from meshtrace.records.model import KvKind, KvLayers

MOST_LAYERS = 1024
# Those whose cache is laid out as the readers assume, under their Hugging Face and their GGUF names.
KNOWN_ARCHITECTURES = frozenset(
    (  # noqa: SIM905
        "cohere2 deepseek2 deepseek_v2 deepseek_v3 gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text "
        "gemma4 gemma4_text gpt-oss gpt2 gpt_oss gptoss granite llama mistral mixtral olmo2 phi3 "
        "qwen2 qwen2_moe qwen2moe qwen3 qwen3_moe qwen3moe smollm3 "
        "bamba falcon-h1 falcon_h1 falcon_mamba granitehybrid granitemoehybrid jamba lfm2 lfm2_moe lfm2moe "
        "mamba mamba2 nemotron_h nemotron_h_moe olmo_hybrid qwen35 qwen35moe qwen3_5_moe_text qwen3_5_text "
        "qwen3_next qwen3next"
    ).split()
)
_STATE_VALUE_BYTES = 4  # A state sums over the whole sequence, so engines keep it in float32.


class UnreadableLayoutError(Exception):
    """The model keeps something for each sequence that the readers cannot size. A guess would mislead."""


class Cache(NamedTuple):
    """What one sequence keeps."""

    kv: tuple[KvLayers, ...] = ()
    state_bytes: int | None = None
    unreadable: str | None = None


def state_bytes(*, channels: int, kernel: int, state_values: int) -> int:
    """Of one recurrent layer: the last inputs of its short convolution, and the state itself."""
    return (channels * max(kernel - 1, 0) + state_values) * _STATE_VALUE_BYTES


def expert_share(used: int | None, total: int | None) -> float:
    return min(used / total, 1.0) if used and total else 1.0


class Layer(NamedTuple):
    bytes_per_token: int
    window_tokens: int | None
    heads: int | None


def group_layers(layers: Sequence[Layer], *, latent: bool, shared: int | None) -> tuple[KvLayers, ...]:
    """The last `shared` use others' caches."""
    groups: dict[tuple[KvKind, int | None, int | None], list[int]] = {}
    for index, layer in enumerate(layers):
        kind: KvKind = "latent" if latent else "sliding" if layer.window_tokens else "full"
        kind = "shared" if index >= len(layers) - (shared or 0) else kind
        if layer.bytes_per_token:
            key = kind, layer.window_tokens or None, None if latent else layer.heads
            groups.setdefault(key, []).append(layer.bytes_per_token)
    return tuple(
        KvLayers(sum(sizes), window, kind, len(sizes), heads)
        for (kind, window, heads), sizes in groups.items()
    )
