"""What one decode step costs on a GPU. docs/cost-model.md has the method and its measured errors.

    step = bytes in each domain ÷ what it attains + a fixed cost for each layer + the batch's own work

It does not describe a step that runs wholly on a CPU, where loads overlap arithmetic.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from meshtrace.performance.estimate import Estimate
from meshtrace.records.model import ASSUMED_BITS_PER_WEIGHT, ModelFacts

# Refresh and bus turnaround keep even a plain copy this far below the specification.
HBM_ATTAINED_OF_SPEC = 0.92
# A matrix product on a CPU comes this near to a plain streaming read.
_DRAM_ATTAINED = 0.85
# Stand-ins for rates that nobody measured: a desktop's two memory channels, and a slow PCIe 4 link.
ASSUMED_DRAM_BYTES_PER_S = 60e9
_ASSUMED_PCIE_BYTES_PER_S = 12e9
# Tensor cores do about this many operations in the time that memory delivers one byte.
_OPERATIONS_PER_BYTE = 300
# Routing is uneven, so a batch touches as many experts as batch ** this independent tokens would.
_ROUTING_SPREAD = 0.85
# Below about this share of its highest clock, a GPU's cores cannot take bytes as fast as memory sends them.
_CLOCK_THAT_FILLS_MEMORY = 0.55
_RANGE_DEVIATIONS = 1.44  # Of a normal distribution, on either side: 85%.
# The error of the model's own form, as a share of the logarithm of a predicted change.
_CHANGE_SPREAD = 0.12


@dataclass(frozen=True, slots=True)
class Constants:
    """Those that were fitted to published runs. benchmarks/gpu_data.py fits them again."""

    layer_s: float = 90e-6  # A layer is a dozen kernels, and each must start, ramp up and drain.
    all_reduce_s: float = 28e-6  # In each layer, for each doubling of the GPUs in tensor parallelism.
    sequence_s: float = 60e-6  # Scheduling, sampling and detokenising one more sequence.
    kv_slowdown: float = 1.35  # Attention reads its cache in small pieces, more slowly than weights.


FITTED = Constants()


@dataclass(frozen=True, slots=True)
class Step:
    """One pass through the model, for `batch` sequences that each hold `context_tokens`."""

    facts: ModelFacts
    context_tokens: float
    batch: float = 1

    @property
    def weight_bytes(self) -> float:
        """Weights are read once for the whole batch, but each sequence picks its own experts."""
        facts, alone = self.facts, self.facts.step_bytes or 0
        if not (facts.expert_bytes and facts.experts and facts.experts_used) or self.batch <= 1:
            return alone
        unused = 1 - min(facts.experts_used / facts.experts, 1)
        return alone + facts.expert_bytes * (unused - math.pow(unused, self.batch**_ROUTING_SPREAD))

    @property
    def kv_bytes(self) -> float:
        """Each sequence reads its cache, and reads and writes its recurrent state."""
        return self.batch * (self.facts.kv_bytes(self.context_tokens) + 2 * (self.facts.state_bytes or 0))

    @property
    def size_bytes(self) -> float:
        return self.weight_bytes + self.kv_bytes

    @property
    def active_weights(self) -> float:
        """How many weights one token is multiplied by."""
        return 8 * (self.facts.step_bytes or 0) / (self.facts.bits_per_weight or ASSUMED_BITS_PER_WEIGHT)

    @property
    def layers(self) -> float:
        """Where the model does not say: models grow in width faster than in depth."""
        return self.facts.layers or 34 * math.pow(self.active_weights / 7e9, 0.28)


@dataclass(frozen=True, slots=True)
class Device:
    """The GPUs that run a step, and the slower places that hold some of its weights."""

    hbm_bytes_per_s: float  # Of one card.
    calibrated: bool = False  # That rate was measured. Otherwise it is the specification.
    gpus: int = 1
    tensor_parallel: bool = False  # Otherwise the cards hold whole layers, and take turns.
    cpu_share: float = 0  # Of the weights that a step reads: those that the CPU multiplies, in DRAM.
    dram_bytes_per_s: float | None = None
    streamed_share: float = 0  # Of the same: those that are uploaded again for every step.
    pcie_bytes_per_s: float | None = None
    clock_share: float = 1  # The cores' clock, as a share of its highest.

    @property
    def parallel_gpus(self) -> int:
        return self.gpus if self.tensor_parallel else 1

    @property
    def attained_bytes_per_s(self) -> float:
        """What kernels that only read would get from all the cards that work at once."""
        return self.hbm_bytes_per_s * (1 if self.calibrated else HBM_ATTAINED_OF_SPEC) * self.parallel_gpus


class StepCost(NamedTuple):
    hbm_s: float
    dram_s: float
    pcie_s: float
    fixed_s: float
    batch_s: float  # Arithmetic and bookkeeping for the other sequences. Their bytes are in the terms above.

    @property
    def total_s(self) -> float:
        return sum(self)


def step_cost(step: Step, device: Device, constants: Constants = FITTED) -> StepCost:
    """What a stock engine takes, term by term."""
    weights, rate, clock = step.weight_bytes, device.attained_bytes_per_s, max(device.clock_share, 0.01)
    hbm_bytes = weights * (1 - device.cpu_share) + step.kv_bytes * constants.kv_slowdown
    dram_rate = (device.dram_bytes_per_s or ASSUMED_DRAM_BYTES_PER_S) * _DRAM_ATTAINED
    layer_s = constants.layer_s + constants.all_reduce_s * math.log2(device.parallel_gpus)
    arithmetic_s = 2 * step.active_weights / (rate * _OPERATIONS_PER_BYTE * clock)
    return StepCost(
        hbm_s=hbm_bytes / rate * _starved_by_clock(clock) / _starved_by_clock(1),
        dram_s=weights * device.cpu_share / dram_rate,
        pcie_s=weights * device.streamed_share / (device.pcie_bytes_per_s or _ASSUMED_PCIE_BYTES_PER_S),
        fixed_s=step.layers * layer_s / clock,
        batch_s=max(step.batch - 1, 0) * (constants.sequence_s + arithmetic_s),
    )


def expected_step_s(step: Step, device: Device, constants: Constants = FITTED) -> Estimate:
    """For a set-up that nobody has measured."""
    cost = step_cost(step, device, constants)
    errors = (share * spread for share, spread in zip(_shares(cost), _spreads(step, device), strict=True))
    return _with_range(cost.total_s, math.hypot(*errors))


def observed_cost(observed_s: float, step: Step, device: Device, constants: Constants = FITTED) -> StepCost:
    """The likeliest terms of a step that took `observed_s`. They sum to it."""
    cost = step_cost(step, device, constants)
    return _scaled(cost, _corrections(observed_s, cost, _spreads(step, device)))


def changed_step_s(
    observed_s: float,
    before: tuple[Step, Device],
    after: tuple[Step, Device],
    constants: Constants = FITTED,
) -> Estimate:
    """The step after a change, given that it took `observed_s` before. No change gives `observed_s`."""
    old, new = step_cost(*before, constants), step_cost(*after, constants)
    if not (observed_s > 0 and old.total_s and new.total_s):
        return Estimate(observed_s, observed_s, observed_s)
    spreads = _spreads(*before)
    corrections = _corrections(observed_s, old, spreads)
    old, new = _scaled(old, corrections), _scaled(new, corrections)

    # Each term may be wrong by a factor. That cancels, except so far as the term's share of the step changes.
    errors = [
        (share_after - share_before) * spread
        for share_before, share_after, spread in zip(_shares(old), _shares(new), spreads, strict=True)
    ]
    change = math.log(new.total_s / observed_s)
    return _with_range(new.total_s, math.hypot(*errors, _CHANGE_SPREAD * change))


def _starved_by_clock(clock_share: float) -> float:
    """A smooth maximum of the time that memory needs to send a byte and the cores need to take it."""
    return math.pow(1 + (_CLOCK_THAT_FILLS_MEMORY / clock_share) ** 4, 0.25)


def _spreads(step: Step, device: Device) -> StepCost:
    """How far each term differs between engines and machines: the deviation of its logarithm."""
    return StepCost(
        hbm_s=0.15,
        dram_s=0.3 if device.dram_bytes_per_s else 0.6,
        pcie_s=0.2 if device.pcie_bytes_per_s else 0.7,
        fixed_s=0.5 if step.facts.layers else 0.6,
        batch_s=0.7,
    )


def _corrections(observed_s: float, cost: StepCost, spreads: StepCost) -> list[float]:
    """A factor for each term, so that they sum to what was observed. Large, uncertain terms move most."""
    if not (observed_s > 0 and cost.total_s):
        return [0.0] * len(cost)
    shares = _shares(cost)
    slopes = [share * spread**2 for share, spread in zip(shares, spreads, strict=True)]
    target = math.log(observed_s / cost.total_s)
    # Newton's method on a convex function. It starts at or above the root, and so falls towards it.
    pull = target / sum(share * slope for share, slope in zip(shares, slopes, strict=True))
    for _ in range(30):
        terms = [share * math.exp(pull * slope) for share, slope in zip(shares, slopes, strict=True)]
        if abs(miss := math.log(sum(terms)) - target) < 1e-12:
            break
        pull -= miss * sum(terms) / sum(term * slope for term, slope in zip(terms, slopes, strict=True))
    return [math.exp(pull * slope) for slope in slopes]


def _scaled(cost: StepCost, factors: list[float]) -> StepCost:
    return StepCost(*(seconds * factor for seconds, factor in zip(cost, factors, strict=True)))


def _shares(cost: StepCost) -> list[float]:
    total_s = cost.total_s or 1
    return [seconds / total_s for seconds in cost]


def _with_range(seconds: float, spread: float) -> Estimate:
    factor = math.exp(_RANGE_DEVIATIONS * spread)
    return Estimate(seconds, seconds / factor, seconds * factor)
