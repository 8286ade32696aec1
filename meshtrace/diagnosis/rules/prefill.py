"""Prefill is a wide matrix product: arithmetic binds it, so the lever is fewer tokens to evaluate."""

from __future__ import annotations

from meshtrace import units
from meshtrace.diagnosis import thresholds
from meshtrace.diagnosis.case import Case, Finding, unknown
from meshtrace.diagnosis.rules import denied
from meshtrace.diagnosis.work import Work
from meshtrace.records.timeline import IN_PROCESS, ModelCall
from meshtrace.records.verdict import Evidence


def unseparated(case: Case) -> Finding | None:
    if not any(call.split == "arrival" and call.endpoint != IN_PROCESS for call in case.work.calls):
        return None
    return unknown(
        f"the first token took {units.seconds(case.phase_s)}; the engine gave no timings, "
        "so that may hold a model load and a wait in its queue as well as prefill",
        evidence(case.work),
        "use a route with timings: Ollama's /api/chat, llama-server, or vLLM's per-request metrics",
    )


def prefix_cache_miss(case: Case) -> Finding | None:
    work = case.work
    evaluated = evaluated_tokens(work)
    wasted = sum(_evaluated_again(call, work) for call in work.calls)
    if evaluated < thresholds.FEWEST_COMPUTE_TOKENS or wasted < thresholds.REPEATED_PROMPT_SHARE * evaluated:
        return None
    share = min(wasted / evaluated, 1.0)
    saved = units.seconds(case.phase_s * share)
    if any(call.reuse and call.reuse.prefix_share * 2 < call.reuse.repeated_share for call in work.calls):
        why = "the text before them changed"
        lever = f"keep the prefix stable, with times, ids and fresh context last: that saves {saved}"
    else:
        why = "the engine had not kept them"
        lever = f"turn on prefix caching, or give each distinct prefix a slot: that saves {saved}"
    return Finding(
        "none",
        "prefix_cache_miss",
        f"{share:.0%} of the {evaluated:,} tokens evaluated repeat a recent prompt, but {why}",
        [*evidence(work), Evidence("repeated_tokens", wasted, "{token}", "derived")],
        [lever, "Faster memory will not help"],
    )


def compute(case: Case) -> Finding | None:
    work = case.work
    counted = all(call.input_tokens is not None for call in work.calls)
    if not work.calls or (
        counted and evaluated_tokens(work) < thresholds.FEWEST_COMPUTE_TOKENS * len(work.calls)
    ):
        return None
    if work.placement.processor == "cpu":
        if not denied.ruled_out(work):
            return None
    elif not _gpu_was_free_to_work(work):
        return None
    return Finding(
        "none",
        "compute",
        f"{describe(work)}; arithmetic binds a long prompt",
        evidence(work),
        [shorter_prompt(case), "Faster memory or a lower-bit model will not help"],
    )


def evaluated_tokens(work: Work) -> int:
    return sum(max((call.input_tokens or 0) - (call.cached_tokens or 0), 0) for call in work.calls)


def describe(work: Work) -> str:
    tokens = evaluated_tokens(work)
    if not tokens:
        return f"the prompt took {units.seconds(work.duration_s)}"
    return f"{tokens:,} prompt tokens at {units.number(tokens / work.duration_s)} tokens/s"


def evidence(work: Work) -> list[Evidence]:
    tokens = evaluated_tokens(work)
    if not tokens:
        return []
    return [
        Evidence("prompt_tokens", tokens, "{token}", "measured"),
        Evidence("prefill_rate", tokens / work.duration_s, "{token}/s", "derived"),
    ]


def shorter_prompt(case: Case) -> str:
    return f"shorter evidence in the prompt: half the tokens saves about {units.seconds(case.phase_s / 2)}"


def _evaluated_again(call: ModelCall, work: Work) -> float:
    reuse, tokens = call.reuse, call.input_tokens
    if reuse is None or not tokens:
        return 0
    cached: float | None = call.cached_tokens
    if cached is None:
        # Ollama counts cached tokens as evaluated. Only a prefill as slow as on new text shows a miss.
        apparent_per_s = evaluated_tokens(work) / work.duration_s
        slow = apparent_per_s < thresholds.CACHED_SPEEDUP * (reuse.uncached_tokens_per_s or 0)
        cached = 0 if slow else reuse.prefix_share * tokens
    return max(reuse.repeated_share * tokens - cached, 0)


def _gpu_was_free_to_work(work: Work) -> bool:
    if work.gpu_means("clock_share") is None or work.gpu_is_shared:
        return False
    if (work.placement.gpu_share or 1) < 1:  # The weights that did not fit may be what it waits for.
        return False
    return work.gpu_busy is None or work.gpu_busy >= thresholds.GPU_WAITING_SHARE
