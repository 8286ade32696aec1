"""What a model takes of a device's memory, and how much of it fits."""

from __future__ import annotations

import math

from meshtrace.records.model import KvLayers, ModelFacts

OVERHEAD_BYTES = {"hbm": 1e9, "memory": 1e9, "dram": 0.5e9}  # Scratch buffers, and on a GPU its context.


def allocated_bytes(group: KvLayers, tokens: int) -> int:
    kept = 0 if group.kind == "shared" else min(tokens, group.window_tokens or tokens)
    return round(group.bytes_per_token * kept)


def sequence_bytes(facts: ModelFacts, tokens: int) -> int:
    return sum(allocated_bytes(group, tokens) for group in facts.kv) + (facts.state_bytes or 0)


class Offload:
    """A model whose layers, or their experts, are divided between a GPU and the CPU."""

    def __init__(self, facts: ModelFacts, cache_bytes: float) -> None:
        self.layers = facts.layers or 1
        self._expert_bytes = (facts.expert_bytes or 0) / self.layers  # These two are of one layer.
        self._other_bytes = ((facts.stored_bytes or 0) + cache_bytes) / self.layers - self._expert_bytes

    def gpu_bytes(self, gpu_layers: int, cpu_expert_layers: int = 0) -> float:
        """The last layers are on the GPU, and the experts of the first ones on the CPU."""
        gpu_layers = min(gpu_layers, self.layers)
        with_experts = min(gpu_layers, max(self.layers - cpu_expert_layers, 0))
        return gpu_layers * self._other_bytes + with_experts * self._expert_bytes

    def layers_within(self, room_bytes: float) -> int:
        return min(max(int(room_bytes / self.gpu_bytes(1)), 0), self.layers)

    def cpu_expert_layers(self, room_bytes: float) -> int | None:
        """The fewest, with all else on the GPU. None where even that does not fit, or it has no experts."""
        if not self._expert_bytes or room_bytes < self.gpu_bytes(self.layers, self.layers):
            return None
        return max(math.ceil((self.gpu_bytes(self.layers) - room_bytes) / self._expert_bytes), 0)
