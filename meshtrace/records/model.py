"""What a model is, and how it is served."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

KvKind = Literal["full", "sliding", "shared", "latent"]
ASSUMED_BITS_PER_WEIGHT = 8  # Where a model does not say: within a factor of two of every common format.


@dataclass(frozen=True, slots=True)
class KvLayers:
    """Layers that keep the same number of tokens."""

    bytes_per_token: float
    window_tokens: int | None = None
    kind: KvKind = "full"  # A shared layer reads another's cache, and allocates none.
    layers: int = 1
    heads: int | None = None  # Of keys and values, in each layer.


@dataclass(frozen=True, slots=True)
class SettingChange:
    """A flag, a variable or a request's option, as the user types it."""

    name: str
    current: str | None  # None where it is not set, and its default is not known.
    proposed: str | None  # None to remove a flag, and empty for a flag that takes no value.
    also: str = ""  # What must be set with it, as typed: "--ctx-size 8192", or "NAME=value".
    set_in: str = ""  # Where it goes, if that is not the engine's command, its environment or the request.


@dataclass(frozen=True, slots=True)
class ModelFacts:
    step_bytes: int | None = None  # Weights that one decode step reads.
    stored_bytes: int | None = None
    kv: tuple[KvLayers, ...] = ()
    context_tokens: int | None = None
    gpu_share: float | None = None
    device: str | None = None  # "cpu", "cuda:N" or a GPU's UUID, where the app told us.
    slots: int | None = None
    architecture: str | None = None
    trained_tokens: int | None = None
    bits_per_weight: float | None = None
    layers: int | None = None
    experts: int | None = None
    experts_used: int | None = None  # For each token.
    expert_bytes: int | None = None  # Of all the routed experts together.
    state_bytes: int | None = None  # The recurrent state of one sequence.
    unreadable_cache: str | None = None  # What in its layout is not understood. `kv` is then empty.
    cache_block_tokens: int | None = None  # The prefix cache keeps whole blocks only.
    threads: int | None = None  # That the engine computes with, unless a call says otherwise.
    engine_age_s: float | None = None  # When the request began. Set only where it loaded a model.
    # Those of the engine's performance settings that are set, by name. See `engines/options.py`.
    settings: Mapping[str, str] = field(default_factory=dict, hash=False)

    def kv_bytes(self, tokens: float) -> float:
        return sum(group.bytes_per_token * min(tokens, group.window_tokens or tokens) for group in self.kv)

    def with_weights_scaled(self, factor: float) -> ModelFacts:
        """The same model in a format that takes `factor` times the bytes."""
        return replace(
            self,
            step_bytes=self.step_bytes and max(round(self.step_bytes * factor), 1),
            stored_bytes=self.stored_bytes and round(self.stored_bytes * factor),
            expert_bytes=self.expert_bytes and round(self.expert_bytes * factor),
            bits_per_weight=(self.bits_per_weight or ASSUMED_BITS_PER_WEIGHT) * factor,
        )
