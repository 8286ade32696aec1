"""Another process takes turns with the engine on its GPU."""

from __future__ import annotations

from collections.abc import Iterator

from meshtrace import units
from meshtrace.diagnosis import gpu_prompt, gpu_step
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rule import Alert, Cause, Claims, Finding, Order, Proposal, Rule
from meshtrace.performance.shares import clamp, ramp
from meshtrace.performance.step_cost import MOSTLY_BYTES, expected_step_s, step_cost
from meshtrace.records.conditions import GpuConditions
from meshtrace.records.verdict import Evidence

# Processes contend only for a GPU that has no time to spare. One engine alone may leave it a tenth.
_FULLY_BUSY_SHARES = (0.85, 0.95)
# Steps that read weights touch memory all the time. Well below that, other kernels ran in between.
_MEMORY_BUSY_SHARES = (0.9, 0.75)
_SLOWER_THAN_USUAL = (1.1, 1.25)  # Undisturbed calls differ by a few percent.


class GpuContention(Rule):
    cause = Cause(
        "gpu_contention",
        "another process takes the GPU's time",
        "Another process holds the GPU, and the seconds are the share of its time that the driver gives to "
        "that process. Where the driver does not say, the GPU must be fully busy and the call slower than "
        "its baseline; with no baseline, slower than the cost model, with memory idle for part of the time.",
        "Move the other process to another GPU, or run it at another time.",
        "#a61e4d",
        "a stand-in GPU driver",
        Alert(
            "GpuContention", "The trace names the other process. `nvidia-smi pmon` shows each one's share."
        ),
    )
    phases = ("prefill", "decode")
    order = Order.THROTTLING + 7

    def claim(self, interval: PhaseInterval) -> float:
        gpu = interval.conditions.gpu
        if gpu is None or gpu.neighbour is None or not interval.is_stage:
            return 0
        full = ramp(gpu.busy or 0, *_FULLY_BUSY_SHARES)
        if gpu.neighbour.busy is not None:
            return _by_the_driver(interval, gpu.neighbour.busy)
        if interval.usual_s and (alone_s := _alone_s(interval, interval.usual_s)):
            slower = interval.duration_s * interval.left / alone_s
            by_baseline = (1 - 1 / slower) * ramp(slower, *_SLOWER_THAN_USUAL)
            by_model = _by_the_model(interval, gpu)
            return interval.left * full * (by_model + interval.trust_in_usual * (by_baseline - by_model))
        return interval.left * full * _by_the_model(interval, gpu)

    def names(self, claims: Claims) -> str:
        gpu = claims.main.conditions.gpu
        return (gpu and gpu.neighbour and gpu.neighbour.name) or super().names(claims)

    def explain(self, claims: Claims) -> Finding:
        claim, gpu = claims.largest, claims.main.conditions.gpu
        assert gpu and gpu.neighbour
        name, busy = gpu.neighbour.name, gpu.neighbour.busy
        detail = f"another process{f' ({name})' if name else ''} "
        if busy is None:
            detail += f"shares the GPU, which was {gpu.busy:.0%} busy"
            evidence = [Evidence("gpu_busy", gpu.busy or 0, "1", "measured")]
        else:
            detail += f"took {busy:.0%} of the GPU's time"
            evidence = [Evidence("neighbour_gpu_busy", busy, "1", "measured")]
        if claim.step_s and claims.main.phase == "decode" and claim.share < claim.left_before:
            alone_s = claim.step_s * (1 - claim.share / claim.left_before)
            detail += f": {units.number(1 / claim.step_s)} tokens/s, "
            detail += f"where the engine alone gives about {units.number(1 / alone_s)}"
            evidence += claims.main.decode_evidence()
        return Finding(detail, evidence)

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        gpu = claims.main.conditions.gpu
        name = (gpu and gpu.neighbour and gpu.neighbour.name) or "the other process"
        text = f"Move {name} off the engine's GPU, or run it at another time"
        yield claims.removal("own_gpu", text, "modelled")


def _alone_s(interval: PhaseInterval, usual_s: float) -> float | None:
    """The phase with the GPU to itself, but with the calls that shared its steps."""
    if interval.phase == "prefill":
        return None if interval.sharing.prompts or (interval.conditions.load.running or 0) > 1 else usual_s
    if not interval.other_sequences:
        return None if gpu_step.may_hide_a_batch(interval) else usual_s
    batched = gpu_step.usual_step_s(interval, interval.step)
    return batched and batched.high * interval.steps


def _by_the_driver(interval: PhaseInterval, theirs: float) -> float:
    """A neighbour may run in the engine's own gaps, so no more is lost than a fast step leaves."""
    step_s, device, most = interval.left_step_s, interval.device, clamp(theirs)
    if interval.phase == "decode" and step_s and device and interval.facts.step_bytes:
        most = clamp(1 - expected_step_s(interval.step, device).low / step_s, 0, most)
    elif interval.phase == "prefill" and interval.left and (token_s := gpu_prompt.least_token_s(interval)):
        fastest_s = interval.evaluated_tokens * token_s
        most = clamp(1 - fastest_s / (interval.duration_s * interval.left), 0, most)
    return interval.lost_share(most, 0, most)


def _by_the_model(interval: PhaseInterval, gpu: GpuConditions) -> float:
    """Slow kernels beside an idle process would keep the memory busy, if the step is mostly bytes."""
    step_s, device, call = interval.left_step_s, interval.device, interval.call
    if interval.phase != "decode" or not (step_s and device and call and interval.facts.step_bytes):
        return 0
    if gpu.memory_busy is None or call.drafted or device.cpu_share or gpu_step.may_hide_a_batch(interval):
        return 0
    expected_s, fast_s, _ = expected_step_s(interval.step, device)
    sure = ramp(step_s / expected_s, *gpu_step.SLOWER_BESIDE_A_NEIGHBOUR)
    sure *= ramp(gpu.memory_busy, *_MEMORY_BUSY_SHARES)
    sure *= ramp(step_cost(interval.step, device).hbm_s / expected_s, 1 / 2, MOSTLY_BYTES)
    # The driver gives two busy processes equal turns.
    return sure * clamp(1 / 2, 1 - expected_s / step_s, 1 - fast_s / step_s)


RULES = (GpuContention(),)
