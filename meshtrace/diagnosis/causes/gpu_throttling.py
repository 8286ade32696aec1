"""A GPU whose cores are held below their clock."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rule import Alert, Cause, Claims, Finding, Order, Proposal, Rule
from meshtrace.performance.shares import clamp, ramp
from meshtrace.performance.step_cost import changed_step_s, step_cost
from meshtrace.records.verdict import Evidence

# Data-centre cards run at their power cap by design, down to a little over half of the boost clock.
# Heat and the hardware brake are faults.
_THROTTLED_CLOCK_SHARES = {"power_cap": (0.6, 0.45), "thermal": (0.9, 0.75), "hardware": (0.9, 0.75)}
# These draw their 75 W from the slot alone, so their base clock is under 40% of the boost clock.
_SLOT_POWERED, _SLOT_POWERED_CLOCK_SHARES = ("T4", "L4"), (0.37, 0.25)
_REASONS = {"power_cap": "its power cap", "thermal": "heat", "hardware": "the hardware brake"}


class GpuThrottled(Rule):
    cause = Cause(
        "gpu_throttled",
        "the GPU's clock is throttled",
        "The driver names heat, the hardware brake or the power cap, and the clock has fallen far. Prefill "
        "loses time in proportion. Decode loses less, because the memory's clock stays as it was.",
        "Fix the GPU's power limit or its cooling.",
        "#d9480f",
        "a stand-in GPU driver",
        Alert("GpuThrottled", "`nvidia-smi -q -d PERFORMANCE` gives the reason."),
    )
    phases = ("prefill", "decode")
    order = Order.THROTTLING

    def claim(self, interval: PhaseInterval) -> float:
        gpu = interval.conditions.gpu
        if gpu is None or not gpu.throttle or not gpu.clock_share:
            return 0
        shares = _THROTTLED_CLOCK_SHARES[gpu.throttle]
        if gpu.throttle == "power_cap" and gpu.name.rpartition(" ")[2] in _SLOT_POWERED:
            shares = _SLOT_POWERED_CLOCK_SHARES
        fallen = gpu.throttled_share * ramp(gpu.clock_share, *shares)
        most = fallen * (1 - gpu.clock_share)
        lost = fallen * _lost_in_decode(interval, gpu.clock_share) if interval.phase == "decode" else most
        return interval.lost_share(lost, 0, most)

    def explain(self, claims: Claims) -> Finding:
        gpu = claims.main.conditions.gpu
        assert gpu and gpu.throttle and gpu.clock_share
        return Finding(
            f"{_REASONS[gpu.throttle]} held the GPU at {gpu.clock_share:.0%} of its highest clock",
            [Evidence("gpu_clock_share", gpu.clock_share, "1", "measured")],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        text = "Fix the GPU's power limit or its cooling"
        yield claims.removal("full_gpu_clock", text, "modelled").of_kind("hardware")


def _lost_in_decode(interval: PhaseInterval, clock_share: float) -> float:
    step_s, step, device = interval.left_step_s, interval.step, interval.device
    if not (step_s and device and interval.facts.step_bytes):
        return (1 - clock_share) ** 2  # Little at first, and nearly all of it as the clock nears zero.
    slowed = replace(device, clock_share=clock_share)
    stock = step_cost(step, device)
    # Kernels that are slower than stock ones lean on the cores more than the model assumes.
    modelled_s = changed_step_s(step_s, (step, slowed), (step, device)).expected
    full_clock_s = max((modelled_s + min(modelled_s, stock.total_s)) / 2, stock.hbm_s)
    return clamp(1 - full_clock_s / step_s, 0, 1 - clock_share)


RULES = (GpuThrottled(),)
