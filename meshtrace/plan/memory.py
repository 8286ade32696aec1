"""What a model needs of a device's memory, and what goes to the CPU where it does not fit."""

from __future__ import annotations

import math
from dataclasses import replace

from meshtrace.json_fields import Json
from meshtrace.models.memory import OVERHEAD_BYTES, allocated_bytes
from meshtrace.performance.step_cost import Step
from meshtrace.plan.devices import PlannedDevice
from meshtrace.plan.figures import Figure, given_or, plain, plain_estimate
from meshtrace.plan.sources import FoundModel
from meshtrace.plan.workload import CACHE_TYPES, Workload
from meshtrace.records.model import KvLayers, ModelFacts

_CONTEXTS = (2048, 4096, 8192, 16_384, 32_768, 65_536, 131_072)


class Footprint:
    def __init__(self, facts: ModelFacts, device: PlannedDevice, workload: Workload) -> None:
        self._given_facts = facts
        self.facts = replace(facts, kv=tuple(_as_served(group, device, workload) for group in facts.kv))
        self.device = device
        self.workload = workload
        each = given_or(workload.overhead_bytes, OVERHEAD_BYTES[device.domain])
        self.overhead = replace(each, value=each.value * device.gpus)
        self.capacity_bytes = device.memory.value * device.gpus if device.memory else None
        self.cpu_expert_bytes = (facts.expert_bytes or 0) * workload.cpu_expert_share

    def with_weights_scaled(self, factor: float) -> Footprint:
        return Footprint(self._given_facts.with_weights_scaled(factor), self.device, self.workload)

    def kv_bytes(self, tokens: int) -> int:
        return sum(allocated_bytes(group, tokens) for group in self.facts.kv)

    def sequence_bytes(self, tokens: int) -> int:
        return self.kv_bytes(tokens) + (self.facts.state_bytes or 0)

    @property
    def weight_bytes(self) -> float:
        """Those that are meant to be on the device."""
        return (self.facts.stored_bytes or 0) - self.cpu_expert_bytes

    @property
    def total_bytes(self) -> float:
        cache_bytes = self.sequence_bytes(self.workload.context_tokens) * self.workload.sequences
        return self.weight_bytes + cache_bytes + self.overhead.value

    @property
    def missing_bytes(self) -> float:
        return max(self.total_bytes - self.capacity_bytes, 0) if self.capacity_bytes else 0

    @property
    def fits(self) -> bool | None:
        if not (self.facts.stored_bytes and self.capacity_bytes):
            return None
        if self.missing_bytes:
            return False
        return None if self.facts.unreadable_cache else True

    @property
    def step(self) -> Step:
        return Step(self.facts, self.workload.context_tokens, self.workload.sequences)

    @property
    def cpu_share(self) -> float:
        """Of the weights that a step reads. Lookup tables leave the GPU first, and at no cost."""
        facts, step = self.facts, self.step
        never_read = max((facts.stored_bytes or 0) - step.dense_bytes - (facts.expert_bytes or 0), 0)
        return step.share_read_outside(self.cpu_expert_bytes + max(self.missing_bytes - never_read, 0))


def describe(model: FoundModel, footprint: Footprint) -> Json:
    facts, workload = footprint.facts, footprint.workload
    kv_bytes, weights = footprint.kv_bytes(workload.context_tokens), facts.stored_bytes
    weights_read = model.from_artifact and not model.weights_given
    sized = bool(weights) and not facts.unreadable_cache
    return {
        "weights": plain(Figure(weights, "measured" if weights_read else "given") if weights else None, "By"),
        "experts_on_cpu": plain_estimate(footprint.cpu_expert_bytes, "By"),
        "kv_layers": [
            {"kind": group.kind, "layers": group.layers, "window_tokens": group.window_tokens}
            | {"bytes_per_sequence": allocated_bytes(group, workload.context_tokens)}
            for group in facts.kv
        ],
        "kv_per_sequence": plain_estimate(kv_bytes, "By"),
        "kv_total": plain_estimate(kv_bytes * workload.sequences, "By"),
        "state_per_sequence": plain_estimate(facts.state_bytes, "By"),
        "state_total": plain_estimate((facts.state_bytes or 0) * workload.sequences, "By"),
        "overhead": plain(footprint.overhead, "By"),
        "total": plain_estimate(footprint.total_bytes if sized else None, "By"),
        "fits": footprint.fits,
        "sequences_that_fit": _sequences_that_fit(footprint),
        "observed": model.observed and model.observed | {"basis": "measured"},
    }


def _sequences_that_fit(footprint: Footprint) -> list[Json]:
    facts, asked = footprint.facts, footprint.workload.context_tokens
    if not (footprint.capacity_bytes and facts.stored_bytes and footprint.sequence_bytes(1)):
        return []
    longest = facts.trained_tokens or _CONTEXTS[-1]
    free_bytes = max(footprint.capacity_bytes - footprint.weight_bytes - footprint.overhead.value, 0)
    return [
        {
            "context_tokens": tokens,
            "bytes_each": footprint.sequence_bytes(tokens),
            "sequences": int(free_bytes // footprint.sequence_bytes(tokens)),
            "basis": "estimate",
        }
        for tokens in sorted({asked, *(one for one in _CONTEXTS if one <= longest)})
    ]


def kv_copies(group: KvLayers, device: PlannedDevice) -> float:
    """In tensor parallelism a GPU holds whole heads, and at least one. A latent cache is like one head."""
    heads = 1 if group.kind == "latent" else group.heads
    cards = device.layout.tensor
    return math.ceil(heads / cards) * cards / heads if heads else 1


def _as_served(group: KvLayers, device: PlannedDevice, workload: Workload) -> KvLayers:
    """The facts are for two-byte values."""
    scale = CACHE_TYPES[workload.cache_type] / CACHE_TYPES["f16"]
    return replace(group, bytes_per_token=group.bytes_per_token * scale * kv_copies(group, device))
