"""What a plan is asked to serve."""

from __future__ import annotations

from dataclasses import dataclass

# Bytes for one value, with the scales that ggml's block types carry.
CACHE_TYPES = {
    "f32": 4,
    "f16": 2,
    "bf16": 2,
    "fp8": 1,
    "q8_0": 34 / 32,
    "q5_1": 24 / 32,
    "q5_0": 22 / 32,
    "q4_1": 20 / 32,
    "q4_0": 18 / 32,
}


@dataclass(frozen=True)
class Workload:
    context_tokens: int = 4096
    sequences: int = 1
    cache_type: str = "f16"
    target_tokens_per_s: float | None = None
    overhead_bytes: float | None = None
    network_bytes_per_s: float | None = None
    disk_bytes_per_s: float | None = None
    cpu_expert_share: float = 0  # Of the routed experts: those kept on the CPU even if they would fit.
