"""Decode in which the GPU waits: for its weights, for layers on the CPU, or for the next launch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from meshtrace import units
from meshtrace.diagnosis import gpu_step
from meshtrace.diagnosis.causes import gpu_decode
from meshtrace.diagnosis.rule import Alert, Cause, Claims, Finding, Proposal, Rule, Turn
from meshtrace.diagnosis.stretch import Stretch
from meshtrace.performance.step_cost import step_cost
from meshtrace.records.verdict import Evidence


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
    turn = Turn.AVOIDABLE

    def claim(self, stretch: Stretch) -> float:
        return gpu_step.waits(stretch).streaming

    def explain(self, claims: Claims) -> Finding:
        stretch, gpu = claims.main, claims.main.conditions.gpu
        assert gpu and gpu.pcie_rx_bytes_per_s and stretch.step_s
        crossing_bytes = gpu_step.crossing_bytes(stretch)
        return Finding(
            f"{units.size(crossing_bytes)} cross PCIe for every token: {units.rate(gpu.pcie_rx_bytes_per_s)} "
            f"(measured) at {units.number(1 / stretch.step_s)} tokens/s{_speed_if_resident(stretch)}",
            [
                Evidence("pcie_rx", gpu.pcie_rx_bytes_per_s, "By/s", "measured"),
                Evidence("pcie_bytes_per_step", crossing_bytes, "By", "derived"),
                *stretch.decode_evidence(),
            ],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        text = "Make the weights fit in GPU memory and keep them there: use fewer bits, or a larger GPU"
        yield gpu_decode.down_to_stock(claims, "fit_on_gpu", text)


class PartialOffload(Rule):
    cause = Cause(
        "partial_offload",
        "a part of the model runs on the CPU",
        "The engine runs what does not fit on the CPU, and its own report, its GPU memory or its busy cores "
        "show that it did. The seconds are those in which the GPU was idle, or else the cost model's.",
        "Make the model fit in GPU memory, with fewer bits or a shorter context.",
        "#4263eb",
        "a stand-in GPU driver",
        Alert("PartialOffload", "A longer context, or a second model, often pushes layers out."),
    )
    phases = ("decode",)
    domains = ("dram",)
    turn = Turn.AVOIDABLE + 1

    def claim(self, stretch: Stretch) -> float:
        return gpu_step.waits(stretch).offload

    def explain(self, claims: Claims) -> Finding:
        stretch = claims.main
        facts, share, gpu = stretch.facts, stretch.conditions.gpu_share or 1, stretch.conditions.gpu
        if share == 1:
            cores = stretch.conditions.cpu.engine_cores or 0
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
        return Finding(detail + _speed_if_resident(stretch), [*evidence, *stretch.decode_evidence()])

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        text = "Make the model fit in GPU memory, with fewer bits, a larger GPU or a shorter context"
        yield gpu_decode.down_to_stock(claims, "fit_on_gpu", text + claims.main.setting("context"))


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

    def claim(self, stretch: Stretch) -> float:
        return gpu_step.waits(stretch).host

    def explain(self, claims: Claims) -> Finding:
        gpu = claims.main.conditions.gpu
        assert gpu and gpu.busy is not None
        detail = f"kernels ran for only {gpu.busy:.0%} of the time; the GPU waited for the host in between"
        return Finding(detail, gpu_decode.evidence(claims.main))

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        text = "Launch fewer, larger GPU operations: CUDA graphs or torch.compile, and no sync in the loop"
        yield claims.removal("fewer_launches", text, "modelled")


def _speed_if_resident(stretch: Stretch) -> str:
    if not (stretch.device and stretch.facts.step_bytes):
        return ""
    step_s = step_cost(stretch.own_step, replace(stretch.device, cpu_share=0)).total_s
    return f"; with all its weights on the GPU, expect about {units.number(1 / step_s)} tokens/s"


RULES = (WeightsNotResident(), PartialOffload(), HostOverhead())
