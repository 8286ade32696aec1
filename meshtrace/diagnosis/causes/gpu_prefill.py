"""Prefill on a GPU, judged against what the card's arithmetic allows."""

from __future__ import annotations

from meshtrace import units
from meshtrace.diagnosis import gpu_prompt
from meshtrace.diagnosis.causes import prefill
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rule import Claims, Finding, Order
from meshtrace.performance.shares import ramp
from meshtrace.records.verdict import Evidence

_BUSY_SHARES = (0.35, 0.65)  # Below these, the GPU waited for most of the prefill.


class GpuPrefill(prefill.PrefillCompute):
    order = Order.WORK - 1

    def claim(self, interval: PhaseInterval) -> float:
        gpu = interval.conditions.gpu
        if gpu is None or interval.call is None or interval.may_hold_a_wait:
            return 0
        if gpu.has_unmeasured_neighbour and not gpu_prompt.least_token_s(interval):
            return 0
        # A GPU that lacks some of the weights may be waiting for them.
        resident = ramp(interval.conditions.gpu_share or 1, 0.9, 1)
        working = 1 if gpu.busy is None else ramp(gpu.busy, *_BUSY_SHARES)
        ordinary = interval.left - gpu_prompt.excess(interval)
        return ordinary * resident * working * prefill.enough_tokens(interval)

    def explain(self, claims: Claims) -> Finding:
        return describe(claims)


def describe(claims: Claims) -> Finding:
    found, interval = prefill.describe(claims), claims.main
    # Without the bits of a weight, the number of weights is known only to a factor of two.
    if not (interval.facts.bits_per_weight and (token_s := gpu_prompt.least_token_s(interval))):
        return found
    if (
        interval.evaluated_tokens * token_s > interval.duration_s
    ):  # Fewer bits, or a cache that was not reported.
        return found
    return Finding(
        f"{found.detail}, where the GPU's 16-bit arithmetic allows {units.number(1 / token_s)} (spec)",
        [*found.evidence, Evidence("prefill_ceiling", 1 / token_s, "{token}/s", "spec")],
    )


RULES = (GpuPrefill(),)
