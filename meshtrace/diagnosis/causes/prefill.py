"""Prefill is a wide matrix product: arithmetic binds it, so what helps is fewer tokens to evaluate."""

from __future__ import annotations

import math
from collections.abc import Iterator

from meshtrace import units
from meshtrace.diagnosis import setting_gains, tuning
from meshtrace.diagnosis.causes import steady
from meshtrace.diagnosis.causes.throttling import worked_steadily
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rule import Claims, Finding, Proposal, Rule
from meshtrace.performance.shares import clamp, ramp
from meshtrace.records.verdict import Evidence

# Arithmetic outweighs the one read of the weights only when several tokens share that read.
_COMPUTE_TOKENS = {"cpu": (1, 6), "gpu": (16, 48)}


def enough_tokens(interval: PhaseInterval) -> float:
    if not interval.prompt_tokens:
        return 1
    return ramp(interval.evaluated_tokens, *_COMPUTE_TOKENS.get(interval.conditions.processor, (16, 48)))


def describe(claims: Claims) -> Finding:
    tokens = sum(claim.interval.evaluated_tokens for claim in claims)
    spent_s = sum(claim.interval.duration_s * (1 - claim.interval.disturbed) for claim in claims)
    if not tokens or not spent_s:
        return Finding(f"the prompt took {units.seconds(sum(claim.interval.duration_s for claim in claims))}")
    counted = all(claim.interval.call and claim.interval.call.input_tokens for claim in claims)
    return Finding(
        f"{'' if counted else 'about '}{units.plural(round(tokens), 'prompt token')} "
        f"at {units.number(tokens / spent_s)} tokens/s",
        [
            Evidence("prompt_tokens", round(tokens), "{token}", "measured" if counted else "derived"),
            Evidence("prefill_rate", tokens / spent_s, "{token}/s", "derived"),
        ],
    )


class PrefillCompute(Rule):
    cause = steady.COMPUTE
    phases = ("prefill",)

    def claim(self, interval: PhaseInterval) -> float:
        if interval.call is None or interval.may_hold_a_wait or interval.conditions.processor != "cpu":
            return 0
        return interval.left * worked_steadily(interval) * enough_tokens(interval)

    def explain(self, claims: Claims) -> Finding:
        return describe(claims)

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        main = claims.main
        if fault := tuning.small_batches(main.engine, main.served):
            yield setting_gains.at_best("larger_batches", fault, claims, _share_of_extra_passes)
        if main.conditions.processor == "cpu":
            yield from setting_gains.on_a_cpu(claims)
            return
        if change := main.change("weight_type"):
            fault = tuning.Fault(change, tuning.WIDE_WEIGHTS)
            yield setting_gains.at_best("native_type", fault, claims, lambda _: 0.5)
        if change := main.change("attention"):
            yield Proposal("flash_attention", tuning.PLAIN_ATTENTION).by_setting(change)


def _share_of_extra_passes(interval: PhaseInterval) -> float:
    """A pass through the model costs what a decode step does, however few tokens it holds."""
    batch, tokens = tuning.batch_tokens(interval.engine, interval.served), interval.evaluated_tokens
    if batch is None:
        return 0
    extra = math.ceil(tokens / batch) - math.ceil(tokens / tuning.BATCH_TOKENS)
    call, cpu, device = interval.call, interval.conditions.cpu, interval.device
    if call and call.decode_s and call.decode_steps:
        pass_s = call.decode_s / call.decode_steps
    else:
        rate = device.hbm_bytes_per_s if device else cpu.dram_ceiling_bytes_per_s
        pass_s = (interval.facts.step_bytes or 0) / rate if rate else 0
    return clamp(extra * pass_s / interval.duration_s)


RULES = (PrefillCompute(),)
