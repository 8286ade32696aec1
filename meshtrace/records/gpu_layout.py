"""How an engine divides a model among its GPUs."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class GpuLayout:
    tensor: int = 1  # Cards that share each layer, and exchange their results.
    pipeline: int = 1  # Groups of those that hold whole layers, and take turns.
    data: int = 1  # Copies of all that. Each serves its own calls, and they divide a mixture's experts.
    peer_to_peer: bool = True  # False where the user has turned it off.

    @property
    def cards_per_call(self) -> int:
        return self.tensor * self.pipeline
