"""What one decode step costs on a GPU. The README here has the method and its measured errors.

    step = bytes in each domain ÷ what it attains + a fixed cost for each layer + the batch's own work
           + the exchanges between cards

It does not describe a step that runs wholly on a CPU, where loads overlap arithmetic.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, NamedTuple

from meshtrace.models.model_shape import expert_share
from meshtrace.performance.estimate import Estimate
from meshtrace.performance.shares import clamp
from meshtrace.records.gpu_layout import GpuLayout
from meshtrace.records.model import ASSUMED_BITS_PER_WEIGHT, ModelFacts

Link = Literal["nvlink", "pcie", "host", "network"]  # "host": PCIe without peer-to-peer.
# What a large all-reduce attains, one way. Through the host's memory, it was fitted to prefills on A40s. The
# others are about two thirds of the ratings of an A100's NVLink, of PCIe 4.0 x16 and of 100 Gbit/s.
LINK_BYTES_PER_S: dict[Link, float] = {"nvlink": 200e9, "pcie": 20e9, "host": 8.5e9, "network": 8e9}
# NCCL sends small messages, such as a decode step's, with a flag word beside each word of data.
_SMALL_MESSAGE_SHARE = 0.5
# Refresh and bus turnaround keep even a plain copy this far below the specification.
HBM_ATTAINED_OF_SPEC = 0.92
# A matrix product on a CPU comes this near to a plain streaming read.
_DRAM_ATTAINED = 0.85
# Where nobody has measured it: a desktop's two memory channels.
ASSUMED_DRAM_BYTES_PER_S = 60e9
# Routing is uneven, so a batch touches as many experts as batch ** this independent tokens would.
_ROUTING_SPREAD = 0.85
# Below about this share of its highest clock, a GPU's cores cannot take bytes as fast as memory sends them.
_CLOCK_THAT_FILLS_MEMORY = 0.55
MOSTLY_BYTES = 0.7  # Of a step. With less, the error of the other terms hides what the memory does.
_RANGE_DEVIATIONS = 1.44  # Of a normal distribution, on either side: 85%.
# Errors that observing one step does not remove, as deviations of a logarithm:
_OTHER_KERNELS_SPREAD = 0.11  # Another format, model, batch or number of GPUs runs other kernels.
_OTHER_CARD_SPREAD = 0.13  # Cards also differ in their cores and their clocks.
_ATTENTION_SPREAD = 1.5  # Without flash attention, a longer context costs several times its bytes.


@dataclass(frozen=True, slots=True)
class Constants:
    """Those that were fitted to published runs. benchmarks/gpu_data.py fits them again."""

    layer_s: float = 96e-6  # A layer is a dozen kernels, and each must start, ramp up and drain.
    all_reduce_s: float = 25e-6  # In each layer, for each doubling of the GPUs in tensor parallelism.
    sequence_s: float = 63e-6  # Scheduling, sampling and detokenising one more sequence.
    kv_slowdown: float = 1.27  # Attention reads its cache in small pieces, more slowly than weights.
    operations_per_byte: float = 570  # What the cores get done in the time that memory delivers one byte.


FITTED = Constants()


@dataclass(frozen=True, slots=True)
class Step:
    """One pass through the model, for `batch` sequences that each hold `context_tokens`."""

    facts: ModelFacts
    context_tokens: float
    batch: float = 1
    exchanged_tokens: float | None = None  # Where the cards exchange more than this batch's.

    @property
    def weight_bytes(self) -> float:
        """Weights are read once for the whole batch, but each sequence picks its own experts."""
        facts, alone = self.facts, self.facts.step_bytes or 0
        if not (facts.expert_bytes and facts.experts and facts.experts_used) or self.batch <= 1:
            return alone
        unused = 1 - expert_share(facts.experts_used, facts.experts)
        return alone + facts.expert_bytes * (unused - math.pow(unused, self.batch**_ROUTING_SPREAD))

    @property
    def kv_bytes(self) -> float:
        """Each sequence reads its cache, and reads and writes its recurrent state."""
        return self.batch * (self.facts.kv_bytes(self.context_tokens) + 2 * (self.facts.state_bytes or 0))

    @property
    def size_bytes(self) -> float:
        return self.weight_bytes + self.kv_bytes

    @property
    def dense_bytes(self) -> float:
        """The weights that every step reads, whichever experts it picks."""
        facts = self.facts
        picked = (facts.expert_bytes or 0) * expert_share(facts.experts_used, facts.experts)
        return max((facts.step_bytes or 0) - picked, 0)

    def share_read_outside(self, outside_bytes: float) -> float:
        """Of this step's weights, when so many bytes are not on the GPU. Experts leave it first."""
        experts, dense, weights = self.facts.expert_bytes or 0, self.dense_bytes, self.weight_bytes
        of_experts = (weights - dense) * min(outside_bytes / experts, 1) if experts else 0
        return (of_experts + clamp(outside_bytes - experts, 0, dense)) / weights if weights else 0

    @property
    def active_weights(self) -> float:
        """How many weights one token is multiplied by."""
        return 8 * (self.facts.step_bytes or 0) / (self.facts.bits_per_weight or ASSUMED_BITS_PER_WEIGHT)

    @property
    def layers(self) -> float:
        """Where the model does not say: models grow in width faster than in depth."""
        return self.facts.layers or 34 * math.pow(self.active_weights / 7e9, 0.28)

    @property
    def width(self) -> float:
        """A layer holds about 14 squares of it, in attention and the feed-forward block together."""
        return math.sqrt(self.active_weights / (14 * self.layers))


@dataclass(frozen=True, slots=True)
class Device:
    """The GPUs that run a step, and the CPU, where that holds some of its weights."""

    hbm_bytes_per_s: float  # Of one card.
    calibrated: bool = False  # That rate was measured. Otherwise it is the specification.
    gpus: int = 1
    tensor_parallel: bool = False  # Otherwise the cards hold whole layers, and take turns.
    cpu_share: float = 0  # Of the weights that a step reads: those that the CPU multiplies, in DRAM.
    dram_bytes_per_s: float | None = None
    clock_share: float = 1  # The cores' clock, as a share of its highest.
    link: Link | None = None  # Between the cards. If it is not known, exchanges are a fixed cost.
    expert_ranks: int = 1  # Data parallel copies of these cards, which divide a mixture's experts.
    learnt_share: float | None = None  # Of the rate above: what this card's own calls have attained.

    def laid_out(self, layout: GpuLayout) -> Device:
        """A pipeline's stages take turns, so a step takes what it would on one of them."""
        link = self.link if layout.peer_to_peer or self.link == "network" else "host"
        return replace(self, gpus=layout.tensor, tensor_parallel=True, link=link, expert_ranks=layout.data)

    def exchanging_gpus(self, facts: ModelFacts) -> int:
        return self.parallel_gpus * (self.expert_ranks if facts.expert_bytes else 1)

    def weight_bytes(self, step: Step) -> float:
        """What these cards read. Ranks step together, and each reads its own experts for all the batches."""
        if self.expert_ranks == 1 or not step.facts.expert_bytes:
            return step.weight_bytes
        of_all = replace(step, batch=step.batch * self.expert_ranks).weight_bytes
        return step.dense_bytes + (of_all - step.dense_bytes) / self.expert_ranks

    @property
    def without_offload(self) -> Device:
        return replace(self, cpu_share=0) if self.cpu_share else self

    @property
    def parallel_gpus(self) -> int:
        return self.gpus if self.tensor_parallel else 1

    @property
    def attained_bytes_per_s(self) -> float:
        """What kernels that only read would get from all the cards that work at once."""
        share = self.learnt_share or (1 if self.calibrated else HBM_ATTAINED_OF_SPEC)
        return self.hbm_bytes_per_s * share * self.parallel_gpus


Setup = tuple[Step, Device]


class StepCost(NamedTuple):
    hbm_s: float
    dram_s: float
    fixed_s: float
    batch_s: float  # Arithmetic and bookkeeping for the other sequences. Their bytes are in the terms above.
    exchange_s: float = 0

    @property
    def total_s(self) -> float:
        return sum(self)


def step_cost(step: Step, device: Device, constants: Constants = FITTED) -> StepCost:
    """What a stock engine takes, term by term."""
    weights, rate, clock = (
        device.weight_bytes(step),
        device.attained_bytes_per_s,
        max(device.clock_share, 0.01),
    )
    hbm_bytes = weights * (1 - device.cpu_share) + step.kv_bytes * constants.kv_slowdown
    dram_rate = (device.dram_bytes_per_s or ASSUMED_DRAM_BYTES_PER_S) * _DRAM_ATTAINED
    latency_s = step.layers * constants.all_reduce_s * math.log2(device.exchanging_gpus(step.facts))
    sending_s = (step.exchanged_tokens or step.batch) * token_exchange_s(step, device) / _SMALL_MESSAGE_SHARE
    arithmetic_s = 2 * step.active_weights / (rate * constants.operations_per_byte * clock)
    # No link has less latency than NVLink, so there it is a fixed cost, as it is where the link is not known.
    link_latency_s = 0 if device.link in (None, "nvlink") else latency_s
    return StepCost(
        hbm_s=hbm_bytes / rate * _starved_by_clock(clock) / _starved_by_clock(1),
        dram_s=weights * device.cpu_share / dram_rate,
        fixed_s=(step.layers * constants.layer_s + latency_s - link_latency_s) / clock,
        batch_s=max(step.batch - 1, 0) * (constants.sequence_s + arithmetic_s),
        exchange_s=link_latency_s / clock + sending_s,
    )


def exchanged_bytes(step: Step, device: Device) -> float:
    """What each card sends for one token. Twice in each layer, a ring sums its 16-bit activations."""
    cards = device.exchanging_gpus(step.facts)
    tokens = cards / device.parallel_gpus  # Ranks that divide the experts pass on each other's tokens too.
    return 2 * step.layers * 2 * step.width * 2 * (cards - 1) / cards * (1 + tokens) / 2 if cards > 1 else 0


def token_exchange_s(step: Step, device: Device) -> float:
    """In a large message, such as a prompt's."""
    return exchanged_bytes(step, device) / LINK_BYTES_PER_S[device.link] if device.link else 0


def expected_step_s(step: Step, device: Device, constants: Constants = FITTED) -> Estimate:
    """For a set-up that nobody has measured."""
    cost = step_cost(step, device, constants)
    faster, slower = (
        math.hypot(*map(operator.mul, _shares(cost), _spreads(step, device, slower=slower)))
        for slower in (False, True)
    )
    return Estimate(cost.total_s, cost.total_s / _range_factor(faster), cost.total_s * _range_factor(slower))


def observed_cost(observed_s: float, step: Step, device: Device, constants: Constants = FITTED) -> StepCost:
    """The likeliest terms of a step that took `observed_s`. They sum to it."""
    return _scaled(*_fitted(observed_s, (step, device), constants))


def attained_share(
    observed_s: float, step: Step, device: Device, constants: Constants = FITTED
) -> float | None:
    """Of a card's bandwidth. None where the step is not mostly bytes, or was impossibly fast."""
    device = replace(device, learnt_share=None)
    cost = step_cost(step, device, constants)
    faster = cost.hbm_s / observed_cost(observed_s, step, device, constants).hbm_s
    share = faster * device.attained_bytes_per_s / device.parallel_gpus / device.hbm_bytes_per_s
    return share if share <= 1 and cost.hbm_s >= MOSTLY_BYTES * cost.total_s else None


def changed_cost(observed_s: float, before: Setup, after: Setup) -> StepCost:
    """The likeliest terms after a change, given that the step took `observed_s` before."""
    return _scaled(step_cost(*after), _fitted(observed_s, before, FITTED)[1])


def changed_step_s(observed_s: float, before: Setup, after: Setup, constants: Constants = FITTED) -> Estimate:
    """The step after a change, given that it took `observed_s` before. No change gives `observed_s`."""
    (old, corrections), new = _fitted(observed_s, before, constants), step_cost(*after, constants)
    if not (observed_s > 0 and old.total_s and new.total_s):
        return Estimate(observed_s, observed_s, observed_s)
    surprise = abs(math.log(observed_s / old.total_s))
    old, new = _scaled(old, corrections), _scaled(new, corrections)

    # Each term may be wrong by a factor. That cancels, except so far as the term's share of the step changes.
    moved = map(operator.sub, _shares(new), _shares(old))
    of_terms = math.hypot(*map(operator.mul, moved, _spreads(*after, slower=True)))
    of_attention = _ATTENTION_SPREAD * _added_context_s(before[0], *after) / max(new.total_s, observed_s)
    of_kernels = _OTHER_KERNELS_SPREAD * _extent(new.total_s / observed_s, after[1].gpus / before[1].gpus)
    of_card = _OTHER_CARD_SPREAD * _extent(after[1].hbm_bytes_per_s / before[1].hbm_bytes_per_s)
    # The further the observed step was from the model, the less the model knows about this set-up.
    factor = _range_factor(math.hypot(of_terms, of_attention, of_kernels, of_card) * (1 + min(surprise, 1)))
    return Estimate(new.total_s, new.total_s / factor, new.total_s * factor)


def _extent(*ratios: float) -> float:
    """0 where nothing changes, and near 1 once anything changes by a fifth."""
    return math.tanh(math.hypot(*map(math.log, ratios)) / 0.1)


def _added_context_s(before: Step, after: Step, device: Device) -> float:
    added_bytes = after.facts.kv_bytes(after.context_tokens) - after.facts.kv_bytes(before.context_tokens)
    return added_bytes * after.batch / device.attained_bytes_per_s


def _starved_by_clock(clock_share: float) -> float:
    """A smooth maximum of the time that memory needs to send a byte and the cores need to take it."""
    return math.pow(1 + (_CLOCK_THAT_FILLS_MEMORY / clock_share) ** 4, 0.25)


def _spreads(step: Step, device: Device, *, slower: bool) -> StepCost:
    """How far each term differs between engines and machines: the deviation of its logarithm.

    Kernels can fall far short of the memory's rate but cannot exceed it. So a step that is slower than
    expected has mostly lost time on its bytes, and one that is faster has a lower fixed cost.
    """
    return StepCost(
        hbm_s=0.35 if slower else 0.05,
        dram_s=0.3 if device.dram_bytes_per_s else 0.6,
        fixed_s=(0.3 if slower else 0.55) + (0 if step.facts.layers else 0.05),
        batch_s=0.7,
        exchange_s=0.5,
    )


@lru_cache(maxsize=64)  # Each action asks about the same observed step.
def _fitted(observed_s: float, setup: Setup, constants: Constants) -> tuple[StepCost, Sequence[float]]:
    cost = step_cost(*setup, constants)
    return cost, _corrections(observed_s, cost, setup)


def _corrections(observed_s: float, cost: StepCost, setup: Setup) -> list[float]:
    """A factor for each term, so that they sum to what was observed. Large, uncertain terms move most."""
    if not (observed_s > 0 and cost.total_s):
        return [0.0] * len(cost)
    shares, spreads = _shares(cost), _spreads(*setup, slower=observed_s > cost.total_s)
    slopes = [share * spread**2 for share, spread in zip(shares, spreads, strict=True)]
    target = math.log(observed_s / cost.total_s)
    # Newton's method on a convex function. It starts at or above the root, and so falls towards it.
    pull = target / sum(map(operator.mul, shares, slopes))
    for _ in range(30):
        terms = [share * math.exp(pull * slope) for share, slope in zip(shares, slopes, strict=True)]
        if abs(miss := math.log(sum(terms)) - target) < 1e-12:
            break
        pull -= miss * sum(terms) / sum(map(operator.mul, terms, slopes))
    return [math.exp(pull * slope) for slope in slopes]


def _scaled(cost: StepCost, factors: Sequence[float]) -> StepCost:
    return StepCost(*map(operator.mul, cost, factors))


def _shares(cost: StepCost) -> list[float]:
    total_s = cost.total_s or 1
    return [seconds / total_s for seconds in cost]


def _range_factor(spread: float) -> float:
    return math.exp(_RANGE_DEVIATIONS * min(spread, 1))  # A wider range would say nothing more.
