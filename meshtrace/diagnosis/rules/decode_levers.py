"""Levers that several decode rules share."""

from __future__ import annotations

from meshtrace import units
from meshtrace.diagnosis.bandwidth import Bandwidth
from meshtrace.diagnosis.case import Case

_TARGET_SPEEDUP = 1.5  # The worked example in a lever.


def fewer_bytes(case: Case, used: Bandwidth) -> str:
    work = case.work
    if not (work.steps_per_s and work.bytes_per_step and used.attainable_bytes_per_s):
        return "fewer bytes per token"
    target, step_bytes = work.steps_per_s * _TARGET_SPEEDUP, work.bytes_per_step
    holder = "this host" if used.domain == "dram" else "the GPU"
    kv_share = 1 - (work.facts.step_bytes or 0) / step_bytes
    how = "a shorter context or a quantised KV cache" if kv_share > 0.5 else "a smaller or lower-bit model"
    return (
        f"fewer bytes per token ({how}): {units.number(target)} tokens/s needs "
        f"{units.rate(target * step_bytes)} at this size; {holder} gives "
        f"{units.rate(used.attainable_bytes_per_s)}; at {units.size(step_bytes / 2)} it needs "
        f"{units.rate(target * step_bytes / 2)}"
    )


def shorter_output(case: Case) -> str:
    return f"a shorter answer: half the tokens saves {units.seconds(case.phase_s / 2)}"


def sampling(case: Case) -> list[str]:
    """Named only where constrained sampling was a noticeable part of the phase."""
    sampling_s = sum(call.sampling_s or 0 for call in case.work.calls)
    if sampling_s < case.phase_s / 10:
        return []
    return [f"Constrained (JSON) sampling took {units.seconds(sampling_s)} of it, on the CPU"]
