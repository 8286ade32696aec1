"""Prefill is a wide matrix product: arithmetic binds it, so what helps is fewer tokens to evaluate."""

from __future__ import annotations

from collections.abc import Iterator

from meshtrace import units
from meshtrace.diagnosis.causes import steady
from meshtrace.diagnosis.causes.denied import worked_steadily
from meshtrace.diagnosis.rule import Alert, Cause, Claims, Finding, Proposal, Rule, Turn
from meshtrace.diagnosis.stretch import Stretch
from meshtrace.performance.shares import clamp, ramp
from meshtrace.records.verdict import Evidence

# Arithmetic outweighs the one read of the weights only when several tokens share that read.
_COMPUTE_TOKENS = {"cpu": (1, 6), "gpu": (16, 48)}
# A cache keeps whole blocks, and our comparison of texts is good to a sentence. So much is no miss.
_LEAST_MISSED_TOKENS = 32
_ERROR_OF_CACHED_SHARE = 0.05


def enough_tokens(stretch: Stretch) -> float:
    if not stretch.prompt_tokens:
        return 1
    return ramp(stretch.evaluated_tokens, *_COMPUTE_TOKENS.get(stretch.conditions.processor, (16, 48)))


def describe(claims: Claims) -> Finding:
    tokens = sum(claim.stretch.evaluated_tokens for claim in claims)
    spent_s = sum(claim.stretch.duration_s * (1 - claim.stretch.disturbed) for claim in claims)
    if not tokens or not spent_s:
        return Finding(f"the prompt took {units.seconds(sum(claim.stretch.duration_s for claim in claims))}")
    counted = all(claim.stretch.call and claim.stretch.call.input_tokens for claim in claims)
    return Finding(
        f"{'' if counted else 'about '}{units.plural(round(tokens), 'prompt token')} "
        f"at {units.number(tokens / spent_s)} tokens/s",
        [
            Evidence("prompt_tokens", round(tokens), "{token}", "measured" if counted else "derived"),
            Evidence("prefill_rate", tokens / spent_s, "{token}/s", "derived"),
        ],
    )


def _missed_tokens(stretch: Stretch) -> float:
    call = stretch.call
    if call is None or call.reuse is None or not stretch.prompt_tokens:
        return 0
    missed = call.reuse.repeated_share * stretch.prompt_tokens - stretch.cached_tokens
    slack: float = max(stretch.facts.cache_block_tokens or 0, _LEAST_MISSED_TOKENS)
    slack += _ERROR_OF_CACHED_SHARE * stretch.cached_tokens
    return missed * ramp(missed, slack, 1.5 * slack)


def _prefix_changed(stretch: Stretch) -> bool:
    reuse = stretch.call and stretch.call.reuse
    if not reuse:
        return False
    shifted = (reuse.repeated_share - reuse.prefix_share) * stretch.prompt_tokens
    return shifted * 2 > _missed_tokens(stretch)


class PrefixCacheMiss(Rule):
    cause = Cause(
        "prefix_cache_miss",
        "prefill evaluates the same prompt text again",
        "The prompt repeats text of one of the last four, by hashes of its sentences, and the engine's "
        "count or its speed shows that the text was not cached. The seconds are those tokens' "
        "share of prefill.",
        "Keep the start of the prompt the same, with times, ids and fresh context last.",
        "#fab005",
        "real engines",
        Alert("CacheMisses", "The trace says whether the prefix changed, or the engine did not keep it."),
    )
    phases = ("prefill",)
    turn = Turn.AVOIDABLE

    def claim(self, stretch: Stretch) -> float:
        if stretch.may_hold_a_wait or not stretch.evaluated_tokens:
            return 0
        return stretch.left * clamp(_missed_tokens(stretch) / stretch.evaluated_tokens)

    def subject(self, stretch: Stretch) -> tuple[tuple[str, str], bool]:
        return stretch.model, _prefix_changed(stretch)

    def explain(self, claims: Claims) -> Finding:
        evaluated = sum(claim.stretch.evaluated_tokens for claim in claims)
        missed = min(sum(_missed_tokens(claim.stretch) for claim in claims), evaluated)
        why = (
            "the text before them changed" if _prefix_changed(claims.main) else "the engine had not kept them"
        )
        return Finding(
            f"{missed / evaluated:.0%} of the {evaluated:,.0f} tokens evaluated repeat a recent prompt, "
            f"but {why}",
            [*describe(claims).evidence, Evidence("repeated_tokens", missed, "{token}", "derived")],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        if _prefix_changed(claims.main):
            text = "Keep the start of the prompt the same, and put times, ids and fresh context last"
            yield claims.removal("stable_prefix", text)
        else:
            text = f"Let the engine keep each prefix in its cache{claims.main.setting('prefix_cache')}"
            yield claims.removal("prefix_cache", text)


class Compute(Rule):
    cause = steady.COMPUTE
    phases = ("prefill",)

    def claim(self, stretch: Stretch) -> float:
        if stretch.call is None or stretch.may_hold_a_wait:
            return 0
        working = worked_steadily(stretch) if stretch.conditions.processor == "cpu" else _gpu_worked(stretch)
        return stretch.left * working * enough_tokens(stretch)

    def explain(self, claims: Claims) -> Finding:
        return describe(claims)


def _gpu_worked(stretch: Stretch) -> float:
    gpu = stretch.conditions.gpu
    if gpu is None or gpu.clock_share is None or gpu.shared:
        return 0
    resident = ramp(
        stretch.conditions.gpu_share or 1, 0.9, 1
    )  # Else it may wait for the weights that did not fit.
    return resident * (1 if gpu.busy is None else ramp(gpu.busy, 0.35, 0.65))


RULES = (PrefixCacheMiss(), Compute())
