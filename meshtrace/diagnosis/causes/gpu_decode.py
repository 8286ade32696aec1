"""Decode on a GPU, where the terms of the cost model add up."""

from __future__ import annotations

from collections.abc import Iterator

from meshtrace import units
from meshtrace.diagnosis.causes import steady
from meshtrace.diagnosis.rule import Alert, Cause, Claims, Finding, Proposal, Rule, Turn
from meshtrace.diagnosis.stretch import Stretch
from meshtrace.performance.shares import clamp, ramp
from meshtrace.performance.step_cost import (
    StepCost,
    changed_step_s,
    expected_step_s,
    observed_cost,
    step_cost,
)
from meshtrace.records.verdict import Evidence

# Data-centre cards run at their power cap by design, down to a little over half of the boost clock.
# Heat and the hardware brake are faults.
_THROTTLED_CLOCK_SHARES = {"power_cap": (0.6, 0.45), "thermal": (0.9, 0.75), "hardware": (0.9, 0.75)}
_THROTTLE_NAMES = {"power_cap": "its power cap", "thermal": "heat", "hardware": "the hardware brake"}
# Launch commands, inputs and activations stay well below this for a step.
_STREAMED_STEP_BYTES = 64e6
# PCIe is 10 to 100 times slower than HBM, so a few percent of the weights cost as much as all the rest.
_STREAMED_WEIGHT_SHARE = 0.03


def _readable(stretch: Stretch) -> float:
    gpu, used = stretch.conditions.gpu, stretch.bandwidth(stretch.steady_step_s, stretch.own_step)
    if (
        gpu is None
        or used is None
        or not stretch.device
        or not stretch.facts.step_bytes
        or not stretch.left_step_s
    ):
        return 0
    return used.plausible * (1 if gpu.busy is None else ramp(gpu.busy, 0.01, 0.04))


def _stock_cost(stretch: Stretch) -> StepCost:
    """The terms of a lone step, as far as a stock engine would have taken as long."""
    assert stretch.device
    slowest_s = expected_step_s(stretch.own_step, stretch.device).high
    return observed_cost(min(stretch.steady_step_s or 0, slowest_s), stretch.own_step, stretch.device)


def _describe(stretch: Stretch, ending: str = "") -> Finding:
    step_s = stretch.steady_step_s
    used, gpu = stretch.bandwidth(step_s, stretch.own_step), stretch.conditions.gpu
    evidence = [*(used.evidence() if used else ()), *stretch.decode_evidence()]
    if gpu and gpu.busy is not None:
        evidence.append(Evidence("gpu_busy", gpu.busy, "1", "measured"))
    return Finding(
        "; ".join(filter(None, (stretch.describe_bandwidth(used, step_s) if used else "", ending))), evidence
    )


class GpuThrottled(Rule):
    cause = Cause(
        "gpu_throttled",
        "the GPU's clock is throttled",
        "The driver names heat, the hardware brake or the power cap, and the clock has fallen far.",
        "Fix the GPU's power limit or its cooling.",
        "#d9480f",
        "a stand-in GPU driver",
        Alert("GpuThrottled", "`nvidia-smi -q -d PERFORMANCE` gives the reason."),
    )
    phases = ("prefill", "decode")
    turn = Turn.DENIED

    def claim(self, stretch: Stretch) -> float:
        gpu = stretch.conditions.gpu
        if gpu is None or not gpu.throttle or not gpu.clock_share:
            return 0
        fallen = ramp(gpu.clock_share, *_THROTTLED_CLOCK_SHARES[gpu.throttle])
        return stretch.left * gpu.throttled_share * fallen * (1 - gpu.clock_share)

    def explain(self, claims: Claims) -> Finding:
        gpu = claims.main.conditions.gpu
        assert gpu and gpu.throttle and gpu.clock_share
        return Finding(
            f"{_THROTTLE_NAMES[gpu.throttle]} held the GPU at {gpu.clock_share:.0%} of its highest clock",
            [Evidence("gpu_clock_share", gpu.clock_share, "1", "measured")],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        yield claims.removal("full_gpu_clock", "Fix the GPU's power limit or its cooling", "modelled")


class Batching(Rule):
    cause = steady.BATCHING
    phases = ("decode",)
    turn = Turn.SHARING

    def claim(self, stretch: Stretch) -> float:
        step_s, device = stretch.left_step_s, stretch.device
        if not (stretch.other_sequences and step_s and device and stretch.facts.step_bytes):
            return 0
        alone_s = changed_step_s(step_s, (stretch.step, device), (stretch.own_step, device)).expected
        return stretch.lost_share(1 - alone_s / step_s, 0, 1 - stretch.own_step.batch / stretch.step.batch)

    def explain(self, claims: Claims) -> Finding:
        return steady.explain_batching(claims)

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        yield steady.more_replicas(claims, measured=False)


class WeightsNotResident(Rule):
    cause = Cause(
        "weights_not_resident",
        "the weights cross PCIe for every token",
        "Far more flows into the GPU in each step than flows out, and it is a notable share of the weights.",
        "Make the weights fit in GPU memory.",
        "#6741d9",
        "a stand-in GPU driver",
        Alert("WeightsNotResident", "Look for a new model, or for another process on the GPU."),
    )
    phases = ("decode",)
    domains = ("pcie",)
    turn = Turn.AVOIDABLE

    def claim(self, stretch: Stretch) -> float:
        gpu, step_s = stretch.conditions.gpu, stretch.step_s
        if gpu is None or not gpu.pcie_rx_bytes_per_s or not step_s or gpu.shared or gpu.unified:
            return 0
        least = max(_STREAMED_STEP_BYTES, _STREAMED_WEIGHT_SHARE * (stretch.facts.step_bytes or 0))
        one_way = ramp((gpu.pcie_tx_bytes_per_s or 0) / gpu.pcie_rx_bytes_per_s, 0.5, 0.25)
        resident = step_cost(stretch.own_step, stretch.device).total_s / step_s if stretch.device else 0
        return (
            ramp(gpu.pcie_rx_bytes_per_s * step_s, least / 2, least)
            * one_way
            * clamp(stretch.left - resident)
        )

    def explain(self, claims: Claims) -> Finding:
        stretch, gpu = claims.main, claims.main.conditions.gpu
        assert gpu and gpu.pcie_rx_bytes_per_s and stretch.step_s
        crossing = gpu.pcie_rx_bytes_per_s * stretch.step_s
        return Finding(
            f"{units.size(crossing)} cross PCIe for every token: {units.rate(gpu.pcie_rx_bytes_per_s)} "
            f"(measured) at {units.number(1 / stretch.step_s)} tokens/s",
            [
                Evidence("pcie_rx", gpu.pcie_rx_bytes_per_s, "By/s", "measured"),
                Evidence("pcie_bytes_per_step", crossing, "By", "derived"),
                *stretch.decode_evidence(),
            ],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        yield claims.removal(
            "fit_on_gpu", "Make the weights fit in GPU memory, and keep them there", "modelled"
        )


class PartialOffload(Rule):
    cause = Cause(
        "partial_offload",
        "some layers run on the CPU",
        "A part of the weights is not on the GPU, in an engine that runs those layers on the CPU.",
        "Make the model fit in GPU memory, with fewer bits or a shorter context.",
        "#4263eb",
        "a stand-in GPU driver",
        Alert("PartialOffload", "A longer context, or a second model, often pushes layers out."),
    )
    phases = ("decode",)
    domains = ("dram",)
    turn = Turn.AVOIDABLE + 1

    def claim(self, stretch: Stretch) -> float:
        step_s, device = stretch.left_step_s, stretch.device
        if not (step_s and device and device.cpu_share and stretch.facts.step_bytes):
            return 0
        return stretch.left * observed_cost(step_s, stretch.own_step, device).dram_s / step_s

    def explain(self, claims: Claims) -> Finding:
        share = claims.main.conditions.gpu_share or 0
        return Finding(
            f"{1 - share:.0%} of the model runs on the CPU",
            [Evidence("gpu_resident_share", share, "1", "derived"), *claims.main.decode_evidence()],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        yield claims.removal("fit_on_gpu", "Make the model fit in GPU memory", "modelled")


class HostOverhead(Rule):
    cause = Cause(
        "host_overhead",
        "the GPU idles between small launches",
        "The GPU was idle for much of the decode, with all the weights on it.",
        "Use fewer and larger GPU operations: CUDA graphs, and no sync in the loop.",
        "#099268",
        "a stand-in GPU driver",
    )
    phases = ("decode",)

    def claim(self, stretch: Stretch) -> float:
        gpu = stretch.conditions.gpu
        if gpu is None or gpu.busy is None or (stretch.conditions.gpu_share or 1) < 1:
            return 0
        return stretch.left * (1 - gpu.busy) * ramp(gpu.busy, 0.01, 0.04) * ramp(gpu.busy, 0.85, 0.6)

    def explain(self, claims: Claims) -> Finding:
        return _describe(claims.main, "the GPU waited for the host between kernels")

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        yield claims.removal("fewer_launches", "Use CUDA graphs, with no sync in the decode loop", "modelled")


class Saturated(Rule):
    cause = steady.SATURATED
    phases = ("decode",)
    domains = ("hbm",)
    turn = Turn.WORK + 1

    def claim(self, stretch: Stretch) -> float:
        sure = _readable(stretch)
        return sure and sure * _stock_cost(stretch).hbm_s / (stretch.step_s or 1)

    def explain(self, claims: Claims) -> Finding:
        return _describe(claims.main)


class StepOverhead(Rule):
    cause = Cause(
        "step_overhead",
        "the fixed cost of each layer outweighs the bytes, and nothing is broken",
        "Each layer is a dozen kernels that start, ramp up and drain. The cost model gives the seconds.",
        "Ask for fewer tokens, or use speculative decoding.",
        "#66a80f",
        "a stand-in GPU driver",
    )
    phases = ("decode",)
    turn = Turn.WORK + 2

    def claim(self, stretch: Stretch) -> float:
        sure = _readable(stretch)
        return sure and sure * _stock_cost(stretch).fixed_s / (stretch.step_s or 1)

    def explain(self, claims: Claims) -> Finding:
        return _describe(claims.main, "the rest of the step is each layer's fixed cost")


class InefficientKernels(Rule):
    cause = Cause(
        "inefficient_kernels",
        "the GPU is busy, yet far slower than stock engines are",
        "Kernels ran nearly all the time, and a lone step took longer than the cost model allows.",
        "Use kernels that are tuned for this weight format.",
        "#f76707",
        "a stand-in GPU driver",
    )
    phases = ("decode",)
    domains = ("hbm",)
    turn = Turn.WORK + 3

    def claim(self, stretch: Stretch) -> float:
        gpu = stretch.conditions.gpu
        if gpu is None or gpu.shared or gpu.busy is None:
            return 0
        return stretch.left * _readable(stretch) * ramp(gpu.busy, 0.5, 0.7)

    def explain(self, claims: Claims) -> Finding:
        return _describe(claims.main, "a stock engine would be much faster")

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        yield claims.removal("tuned_kernels", "Use kernels that are tuned for this weight format", "modelled")


RULES = (
    GpuThrottled(),
    Batching(),
    WeightsNotResident(),
    PartialOffload(),
    HostOverhead(),
    Saturated(),
    StepOverhead(),
    InefficientKernels(),
)
