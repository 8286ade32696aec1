"""Decode in which the GPU works, where the terms of the cost model add up."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from meshtrace import units
from meshtrace.diagnosis import gpu_step
from meshtrace.diagnosis.causes import steady
from meshtrace.diagnosis.rule import Cause, Claims, Finding, Proposal, Rule, Turn
from meshtrace.diagnosis.stretch import Stretch
from meshtrace.performance.estimate import Estimate
from meshtrace.performance.shares import clamp, ramp
from meshtrace.performance.step_cost import changed_step_s, expected_step_s, step_cost
from meshtrace.records.verdict import Evidence

_BUSY_SHARES = (0.5, 0.7)  # Below these, the gaps between kernels may be what is slow.


class Batching(Rule):
    cause = steady.BATCHING
    phases = ("decode",)
    turn = Turn.SHARING

    def claim(self, stretch: Stretch) -> float:
        step_s, device = stretch.left_step_s, stretch.device
        if not (stretch.other_sequences and step_s and device):
            return 0
        alone_s = step_s
        if stretch.facts.step_bytes:
            alone_s = changed_step_s(step_s, (stretch.step, device), (stretch.own_step, device)).expected
        most = 1 - stretch.own_step.batch / stretch.step.batch
        return stretch.lost_share(clamp(1 - alone_s / step_s, 0, most), 0, most)

    def explain(self, claims: Claims) -> Finding:
        return steady.explain_batching(claims)

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        yield steady.more_replicas(claims, measured=False)


class Saturated(Rule):
    cause = steady.SATURATED
    phases = ("decode",)
    domains = ("hbm",)
    turn = Turn.WORK + 1

    def claim(self, stretch: Stretch) -> float:
        return gpu_step.kernels(stretch).reading

    def explain(self, claims: Claims) -> Finding:
        return Finding(_describe_bandwidth(claims.main), evidence(claims.main))

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        return _speculate(claims.main)


class StepOverhead(Rule):
    cause = Cause(
        "step_overhead",
        "the fixed cost of each layer outweighs the bytes, and nothing is broken",
        "Each layer is a dozen kernels that start, ramp up and drain, which takes about 0.1 ms on any card. "
        "The cost model divides the observed step between that and the bytes.",
        "Ask for fewer tokens, or use speculative decoding. More bandwidth gains little.",
        "#66a80f",
        "a stand-in GPU driver",
    )
    phases = ("decode",)
    turn = Turn.WORK + 2

    def claim(self, stretch: Stretch) -> float:
        return gpu_step.kernels(stretch).fixed

    def explain(self, claims: Claims) -> Finding:
        stretch, step_s = claims.main, claims.main.step_s or 0
        fixed_s = claims.largest.share * step_s
        layers = f"its {stretch.facts.layers} layers" if stretch.facts.layers else "its layers"
        return Finding(
            f"{units.seconds(fixed_s)} of each {units.seconds(step_s)} step is the fixed cost of {layers}, "
            "which is ordinary",
            [Evidence("fixed_step_time", fixed_s, "s", "derived"), *evidence(stretch)],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        return _speculate(claims.main)


class InefficientKernels(Rule):
    cause = Cause(
        "inefficient_kernels",
        "the GPU is busy, yet far slower than it is under stock engines",
        "Kernels ran for most of the time, and a step took 1.5 to 2 times as long as the cost model expects, "
        "or more. No batch, draft model or other process can account for it. The seconds are the excess.",
        "Use kernels that are tuned for this weight format.",
        "#f76707",
        "a stand-in GPU driver",
    )
    phases = ("decode",)
    domains = ("hbm",)
    turn = Turn.WORK + 3

    def claim(self, stretch: Stretch) -> float:
        gpu, call = stretch.conditions.gpu, stretch.call
        if gpu is None or gpu.busy is None or call is None:
            return 0
        # Each of these keeps a GPU busy with work that is not in our bytes.
        if gpu.shared or call.drafted or gpu_step.may_hide_a_batch(stretch):
            return 0
        alone = ramp(stretch.step.batch, 2, 1.2)
        return gpu_step.kernels(stretch).excess * alone * ramp(gpu.busy, *_BUSY_SHARES)

    def explain(self, claims: Claims) -> Finding:
        stretch, gpu = claims.main, claims.main.conditions.gpu
        assert gpu and gpu.busy is not None and stretch.device
        stock_s = step_cost(gpu_step.as_read(stretch), replace(stretch.device, cpu_share=0)).total_s
        return Finding(
            f"{_describe_bandwidth(stretch)}, though kernels ran for {gpu.busy:.0%} of the time; "
            f"a stock engine gives about {units.number(1 / stock_s)} tokens/s",
            evidence(stretch),
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        text = "Use an engine or kernels that are tuned for this weight format and this GPU"
        yield down_to_stock(claims, "tuned_kernels", text)


def evidence(stretch: Stretch) -> list[Evidence]:
    used, gpu = gpu_step.bandwidth(stretch), stretch.conditions.gpu
    busy = [Evidence("gpu_busy", gpu.busy, "1", "measured")] if gpu and gpu.busy is not None else []
    return [*(used.evidence() if used else ()), *busy, *stretch.decode_evidence()]


def down_to_stock(claims: Claims, action: str, text: str) -> Proposal:
    """An action that removes the claimed time, but cannot make a step faster than a stock engine's."""
    proposal = claims.removal(action, text, "modelled")
    savings = dict(proposal.savings)
    for stretch, share, _ in claims:
        if stretch.device and stretch.step_s and stretch.facts.step_bytes:
            stock_s = expected_step_s(stretch.own_step, replace(stretch.device, cpu_share=0))
            usual, fast, slow = (one / stretch.step_s for one in stock_s)
            saved = clamp(1 - stretch.disturbed - usual, 0, share)
            most = clamp(1 - stretch.disturbed - fast, 0, share + min(usual - fast, share))
            savings[stretch.index] = Estimate(saved, max(saved - (slow - usual), 0), most)
    return replace(proposal, savings=savings, basis="modelled")


def _describe_bandwidth(stretch: Stretch) -> str:
    used = gpu_step.bandwidth(stretch)
    return stretch.describe_bandwidth(used, gpu_step.working_step_s(stretch)) if used else ""


def _speculate(stretch: Stretch) -> Iterator[Proposal]:
    """Its gain is the share of drafted tokens that are accepted, which only a trial shows."""
    if stretch.call and not stretch.call.drafted and stretch.step.batch < 2:
        yield Proposal("speculative_decoding", "Try speculative decoding, which yields several tokens a step")


RULES = (Batching(), Saturated(), StepOverhead(), InefficientKernels())
