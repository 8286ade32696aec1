"""Decode in which the GPU works, where the terms of the cost model add up."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from meshtrace import units
from meshtrace.diagnosis import gpu_step
from meshtrace.diagnosis.causes import steady
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rule import Cause, Claims, Finding, Order, Proposal, Rule
from meshtrace.performance.estimate import Estimate
from meshtrace.performance.shares import clamp, ramp
from meshtrace.performance.step_cost import expected_step_s, step_cost
from meshtrace.records.verdict import Domain, Evidence

_MOST_OF_A_STEP = 0.75  # Below this, a step's mean bandwidth would read as far from saturated.
_BUSY_SHARES = (0.5, 0.7)  # Below these, the gaps between kernels may be what is slow.


class GpuBatching(steady.Batching):
    order = Order.SHARING + 1

    def claim(self, interval: PhaseInterval) -> float:
        return gpu_step.batching(interval)


class _InGpuMemory(Rule):
    domains = ("hbm", "dram")

    def domain(self, interval: PhaseInterval) -> Domain:
        return "dram" if interval.conditions.gpu and interval.conditions.gpu.unified else "hbm"


class HbmSaturated(_InGpuMemory):
    cause = steady.SATURATED
    phases = ("decode",)
    order = Order.WORK + 3

    def claim(self, interval: PhaseInterval) -> float:
        return gpu_step.kernels(interval).reading

    def explain(self, claims: Claims) -> Finding:
        interval, share = claims.main, claims.largest.share
        detail = _describe_bandwidth(interval)
        if interval.step_s and share < _MOST_OF_A_STEP:
            reading_s, step_s = (units.seconds(one * interval.step_s) for one in (share, 1))
            detail = f"reading memory takes {reading_s} of each {step_s} step; over the whole step, {detail}"
        return Finding(detail, evidence(interval))

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        yield from _native_type(claims)
        yield from _share_each_layer(claims)
        yield from _speculate(claims.main)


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
    order = Order.WORK + 4

    def claim(self, interval: PhaseInterval) -> float:
        return gpu_step.kernels(interval).fixed

    def explain(self, claims: Claims) -> Finding:
        interval, step_s = claims.main, claims.main.step_s or 0
        fixed_s = claims.largest.share * step_s
        layers = f"its {interval.facts.layers} layers" if interval.facts.layers else "its layers"
        return Finding(
            f"{units.seconds(fixed_s)} of each {units.seconds(step_s)} step is the fixed cost of {layers}, "
            "which is ordinary",
            [Evidence("fixed_step_time", fixed_s, "s", "derived"), *evidence(interval)],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        return _speculate(claims.main)


class InefficientKernels(_InGpuMemory):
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
    order = Order.WORK + 5

    def claim(self, interval: PhaseInterval) -> float:
        gpu, call = interval.conditions.gpu, interval.call
        if gpu is None or gpu.busy is None or call is None:
            return 0
        # Each of these keeps a GPU busy with work that is not in our bytes.
        if gpu.shared or call.drafted or gpu_step.may_hide_a_batch(interval):
            return 0
        if interval.device and interval.device.exchanging_gpus(interval.facts) > 1:
            return 0  # So does a card that waits for another.
        if interval.engine.claims_memory_at_start and interval.engine.count("gpu_layers", interval.facts):
            return 0  # And one that fetches the weights that it was told to leave in the host's memory.
        alone = ramp(interval.step.batch, 2, 1.2)
        return gpu_step.kernels(interval).excess * alone * ramp(gpu.busy, *_BUSY_SHARES)

    def explain(self, claims: Claims) -> Finding:
        interval, gpu = claims.main, claims.main.conditions.gpu
        assert gpu and gpu.busy is not None and interval.device
        stock_s = step_cost(gpu_step.as_read(interval), interval.device.without_offload).total_s
        return Finding(
            f"{_describe_bandwidth(interval)}, though kernels ran for {gpu.busy:.0%} of the time; "
            f"a stock engine gives about {units.number(1 / stock_s)} tokens/s",
            evidence(interval),
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        text = "Use an engine or kernels that are tuned for this weight format and this GPU"
        yield down_to_stock(claims, "tuned_kernels", text).of_kind("code")


def evidence(interval: PhaseInterval) -> list[Evidence]:
    used, gpu = gpu_step.bandwidth(interval), interval.conditions.gpu
    busy = [Evidence("gpu_busy", gpu.busy, "1", "measured")] if gpu and gpu.busy is not None else []
    return [*(used.evidence() if used else ()), *busy, *interval.decode_evidence()]


def down_to_stock(claims: Claims, action: str, text: str) -> Proposal:
    """An action that removes the claimed time, but cannot make a step faster than a stock engine's."""
    proposal = claims.removal(action, text, "modelled")
    savings = dict(proposal.savings)
    for interval, share, _ in claims:
        if interval.device and interval.step_s and interval.facts.step_bytes:
            stock_s = expected_step_s(interval.own_step, interval.device.without_offload)
            usual, fast, slow = (one / interval.step_s for one in stock_s)
            saved = clamp(1 - interval.disturbed - usual, 0, share)
            most = clamp(1 - interval.disturbed - fast, 0, share + min(usual - fast, share))
            savings[interval.index] = Estimate(saved, max(saved - (slow - usual), 0), most)
    return proposal._replace(savings=savings, basis="modelled")


def _describe_bandwidth(interval: PhaseInterval) -> str:
    used = gpu_step.bandwidth(interval)
    return interval.describe_bandwidth(used, interval.working_step_s) if used else ""


def _speculate(interval: PhaseInterval) -> Iterator[Proposal]:
    """Its gain is the share of drafted tokens that are accepted, which only a trial shows."""
    if interval.call and not interval.call.drafted and interval.step.batch < 2:
        text = (
            "Try speculative decoding, which yields several tokens a step, and takes memory for a draft model"
        )
        yield Proposal("speculative_decoding", text, kind="tradeoff")


def _native_type(claims: Claims) -> Iterator[Proposal]:
    if change := claims.main.change("weight_type"):
        savings: dict[int, Estimate] = {}
        for interval, _, _ in claims:
            if interval.device:
                savings |= gpu_step.savings(interval, interval.device, weights=1 / 2)
        text = "the checkpoint has 16 bits, so each step reads twice the bytes for nothing"
        yield Proposal("native_type", text, savings, "modelled").by_setting(change)


def _share_each_layer(claims: Claims) -> Iterator[Proposal]:
    """The stages of a pipeline take turns. In tensor parallel they read at once, and pay for exchanges."""
    layout, gpu = claims.main.layout, claims.main.conditions.gpu
    if not (layout and gpu) or layout.pipeline == 1 or layout.cards_per_call != len(gpu.uuids):
        return
    cards = layout.cards_per_call
    # The cards must divide the attention heads, which are a multiple of the KV heads, and nearly always even.
    kv_heads = [group.heads for group in claims.main.facts.kv]
    is_even = cards == 2 or (kv_heads and all(heads and heads % cards == 0 for heads in kv_heads))
    if not is_even or not (change := claims.main.change("tensor_parallel", cards)):
        return
    savings: dict[int, Estimate] = {}
    for interval, _, _ in claims:
        if device := interval.device:
            shared = replace(device, gpus=cards, link=device.link or "host")
            savings |= gpu_step.savings(interval, shared)
    text = "the cards then read each layer together, instead of taking turns"
    if all(one.low > 0 for one in savings.values()):  # Under load, a slow link can take all of the gain.
        yield Proposal("tensor_parallel", text, savings, "modelled").by_setting(change)


RULES = (GpuBatching(), HbmSaturated(), StepOverhead(), InefficientKernels())
