"""Decode in which the GPU waits: for its weights, for layers on the CPU, or for the next launch."""

from __future__ import annotations

from collections.abc import Iterator

from meshtrace import units
from meshtrace.diagnosis import gpu_prompt, gpu_step, tuning
from meshtrace.diagnosis.causes import gpu_decode, gpu_prefill, sampling
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rule import Alert, Cause, Claims, Finding, Order, Proposal, Rule
from meshtrace.engines.options import COMPLETE
from meshtrace.models.memory import OVERHEAD_BYTES
from meshtrace.performance.estimate import Estimate
from meshtrace.performance.shares import clamp, ramp
from meshtrace.performance.step_cost import step_cost
from meshtrace.records.timeline import Phase
from meshtrace.records.verdict import Domain, Evidence

_UPLOADING_BYTES_PER_S = 1e9  # A prompt's activations take a small part of this.


class WeightsNotResident(Rule):
    cause = Cause(
        "weights_not_resident",
        "the weights cross PCIe for every token",
        "Far more flows into the GPU in each step than flows out, and it is a notable share of the weights. "
        "The seconds are the step's excess over one with all the weights on the GPU.",
        "Make the weights fit in GPU memory.",
        "#6741d9",
        "a stand-in GPU driver",
        Alert("WeightsNotResident", "Look for a new model, or for another process on the GPU."),
    )
    phases = ("decode",)
    domains = ("pcie",)
    order = Order.AVOIDABLE

    def claim(self, interval: PhaseInterval) -> float:
        return gpu_step.waits(interval).streaming

    def explain(self, claims: Claims) -> Finding:
        interval, gpu = claims.main, claims.main.conditions.gpu
        assert gpu and gpu.pcie_rx_bytes_per_s and interval.step_s
        crossing_bytes = gpu_step.crossing_bytes(interval)
        return Finding(
            f"{units.size(crossing_bytes)} cross PCIe for every token: {units.rate(gpu.pcie_rx_bytes_per_s)} "
            f"(measured) at {units.number(1 / interval.step_s)} tokens/s{_speed_if_resident(interval)}",
            [
                Evidence("pcie_rx", gpu.pcie_rx_bytes_per_s, "By/s", "measured"),
                Evidence("pcie_bytes_per_step", crossing_bytes, "By", "derived"),
                *interval.decode_evidence(),
            ],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        text = "Make the weights fit in GPU memory and keep them there: use fewer bits, or a larger GPU"
        yield from _onto_the_gpu(claims, text)


class PartialOffload(Rule):
    cause = Cause(
        "partial_offload",
        "a part of the model runs on the CPU",
        "The engine runs what does not fit on the CPU, and its own report, its GPU memory or its busy cores "
        "show that it did. The seconds are those in which the GPU was idle, or else the cost model's. "
        "In prefill, they are the excess over an ordinary one.",
        "Make the model fit in GPU memory, with fewer bits or a shorter context.",
        "#4263eb",
        "a stand-in GPU driver",
        Alert("PartialOffload", "A longer context, or a second model, often pushes layers out."),
    )
    phases: tuple[Phase, ...] = ("decode",)
    domains: tuple[Domain, ...] = ("dram",)
    order = Order.AVOIDABLE + 1

    def claim(self, interval: PhaseInterval) -> float:
        return gpu_step.waits(interval).offload

    def explain(self, claims: Claims) -> Finding:
        interval = claims.main
        facts, share, gpu = interval.facts, interval.conditions.gpu_share or 1, interval.conditions.gpu
        if share == 1:
            cores = interval.conditions.cpu.engine_cores or 0
            detail = f"the engine kept {cores:.1f} cores busy, so a part of the model runs on the CPU"
            evidence = [Evidence("engine_cores", cores, "{core}", "measured")]
        else:
            detail = f"{'' if facts.gpu_share else 'at least '}{1 - share:.0%} of the model runs on the CPU"
            evidence = [
                Evidence("gpu_resident_share", share, "1", "measured" if facts.gpu_share else "derived")
            ]
            if size_bytes := facts.stored_bytes or facts.step_bytes:
                detail += f": {units.size(size_bytes * (1 - share))} of weights are not in GPU memory"
        if gpu and gpu.busy is not None:
            detail += f"; the GPU worked for {gpu.busy:.0%} of the time"
            evidence.append(Evidence("gpu_busy", gpu.busy, "1", "measured"))
        return Finding(detail + _speed_if_resident(interval), [*evidence, *interval.decode_evidence()])

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        text = "Make the model fit in GPU memory, with fewer bits, a larger GPU or a shorter context"
        yield from _onto_the_gpu(claims, text)


class OffloadedPrefill(PartialOffload):
    """llama.cpp uploads the CPU's weights for each piece of a long prompt, and computes a short one there."""

    phases = ("prefill",)
    domains = ("dram", "pcie")
    order = Order.AVOIDABLE + 5

    def claim(self, interval: PhaseInterval) -> float:
        if not (interval.device and interval.device.cpu_share):
            return 0
        return gpu_prompt.excess(interval) * ramp(interval.conditions.gpu_share or 1, 1, 0.9)

    def domain(self, interval: PhaseInterval) -> Domain:
        gpu = interval.conditions.gpu
        return "pcie" if gpu and (gpu.pcie_rx_bytes_per_s or 0) >= _UPLOADING_BYTES_PER_S else "dram"

    def explain(self, claims: Claims) -> Finding:
        found, share = gpu_prefill.describe(claims), claims.main.conditions.gpu_share or 1
        return Finding(
            f"{1 - share:.0%} of the model or more is not in GPU memory: {found.detail}",
            [Evidence("gpu_resident_share", share, "1", "derived"), *found.evidence],
        )


class HostOverhead(Rule):
    cause = Cause(
        "host_overhead",
        "the GPU idles between small launches",
        "The GPU was idle for much more of the decode than under a stock engine, with all the weights on it. "
        "The seconds are that idle time.",
        "Use fewer and larger GPU operations: CUDA graphs, and no sync in the loop.",
        "#099268",
        "a stand-in GPU driver",
    )
    phases = ("decode",)
    order = Order.WORK + 2

    def claim(self, interval: PhaseInterval) -> float:
        return max(gpu_step.waits(interval).host - sampling.share_on_a_gpu(interval), 0)

    def explain(self, claims: Claims) -> Finding:
        gpu = claims.main.conditions.gpu
        assert gpu and gpu.busy is not None
        detail = f"kernels ran for only {gpu.busy:.0%} of the time; the GPU waited for the host in between"
        return Finding(detail, gpu_decode.evidence(claims.main))

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        interval, engine = claims.main, claims.main.engine
        if change := interval.change("graphs"):
            text = "each kernel is launched on its own, and the GPU waits in between"
            yield claims.removal("fewer_launches", text, "modelled").by_setting(change)
        elif "graphs" in engine.options and COMPLETE not in interval.facts.settings:
            text = "Check that the engine runs with CUDA graphs: not all of its settings could be read"
            yield Proposal("fewer_launches", text, kind=None)
        elif engine.batches or engine.offloads_to_cpu:  # Such engines replay CUDA graphs by default.
            text = "Run the engine on a CPU with faster cores: one of them sets the pace, not the GPU"
            yield claims.removal("faster_host", text, "modelled", 1 / 3).of_kind("hardware")
        else:
            text = (
                "Launch fewer, larger GPU operations: CUDA graphs or torch.compile, and no sync in the loop"
            )
            yield claims.removal("fewer_launches", text, "modelled").of_kind("code")


def _onto_the_gpu(claims: Claims, otherwise: str) -> Iterator[Proposal]:
    """A setting uses the memory that is free now. What does not fit there takes another model or GPU."""
    interval, gpu = claims.main, claims.main.conditions.gpu
    removal = claims.removal("fit_on_gpu", otherwise, "modelled")
    if interval.phase == "decode":
        removal = gpu_decode.down_to_stock(claims, "fit_on_gpu", otherwise)
    free_bytes = (gpu and gpu.all_free_bytes) or 0
    if change := interval.change("gpu_layers", free_bytes):
        missing_bytes = (interval.facts.stored_bytes or 0) * (1 - (interval.conditions.gpu_share or 1))
        moved = clamp((free_bytes - OVERHEAD_BYTES["hbm"]) / missing_bytes) if missing_bytes else 1
        savings = {at: Estimate(*(moved * one for one in saving)) for at, saving in removal.savings.items()}
        text = "the GPU has free memory for more of the model"
        yield Proposal("more_gpu_layers", text, savings, removal.basis).by_setting(change)
    longest = (one.longest_context for one in (interval.baseline.step, interval.baseline.prefill) if one)
    used_tokens = max((interval.prompt_tokens + interval.answer_tokens, *longest))
    if fault := tuning.oversized_context(interval.engine, interval.served, free_bytes, used_tokens):
        smaller = Proposal("smaller_context", fault.reason, removal.savings, removal.basis)
        yield smaller.by_setting(fault.change).of_kind("tradeoff")  # A longer prompt would be cut.
    yield removal.of_kind("tradeoff")


def _speed_if_resident(interval: PhaseInterval) -> str:
    if not (interval.device and interval.facts.step_bytes):
        return ""
    step_s = step_cost(interval.own_step, interval.device.without_offload).total_s
    return f"; with all its weights on the GPU, expect about {units.number(1 / step_s)} tokens/s"


RULES = (WeightsNotResident(), PartialOffload(), OffloadedPrefill(), HostOverhead())
