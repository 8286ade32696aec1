"""Warnings, which come beside any verdict."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from meshtrace.diagnosis.account import Account
from meshtrace.diagnosis.stretch import Stretch
from meshtrace.performance.baselines import is_slower_than_usual

# The next larger batch or longer context no longer fits.
_NEARLY_FULL_SHARE = 0.95
# An engine that fits its layers to the GPU leaves 1 GiB free by design, and allocates little afterwards.
_LEAST_FREE_BYTES_AFTER_FITTING = 768 * 2**20


class WarningKind(NamedTuple):
    text: str
    when: str
    applies: Callable[[Stretch], object]


def _truncated(stretch: Stretch) -> bool:
    call = stretch.span.call
    if call is None or not stretch.engine.truncates_prompts or not call.input_tokens:
        return False
    if not (context_tokens := call.context_tokens or stretch.facts.context_tokens):
        return False
    # A word is at least one token. Some versions fill the context, and others keep about half of it.
    shortened = (call.prompt_words or 0) > 1.1 * call.input_tokens > 0.45 * context_tokens
    return call.input_tokens >= context_tokens - 1 or (call.prompt_words or 0) > context_tokens or shortened


def _nearly_full(stretch: Stretch) -> bool:
    gpu, engine = stretch.conditions.gpu, stretch.engine
    if gpu is None or engine.claims_memory_at_start or (gpu.used_share or 0) < _NEARLY_FULL_SHARE:
        return False
    return not engine.offloads_to_cpu or (gpu.free_bytes or 0) < _LEAST_FREE_BYTES_AFTER_FITTING


def _slower_than_usual(stretch: Stretch) -> bool:
    """Only what no disturbance explains: the breakdown names those."""
    usual, usual_s = stretch.usual, stretch.usual_s
    if usual is None or not usual_s or stretch.trust_in_usual < 1:
        return False
    return is_slower_than_usual(stretch.duration_s * (1 - stretch.disturbed) / usual_s, usual)


WARNINGS: dict[str, WarningKind] = {
    "prompt_truncated": WarningKind(
        "the prompt did not fit the context, and the engine cut it",
        "An engine that cuts prompts counted a full context, or fewer tokens than the prompt has words.",
        _truncated,
    ),
    "output_capped": WarningKind(
        "the answer stopped at its token limit",
        "The finish reason was `length`.",
        lambda stretch: stretch.span.call and stretch.span.call.finish_reason == "length",
    ),
    "pcie_link_degraded": WarningKind(
        "under load, the PCIe link ran below its best generation, or on a quarter of its lanes",
        "An idle link slows down by design, and a slot with half the card's lanes is ordinary.",
        lambda stretch: stretch.conditions.gpu and stretch.conditions.gpu.link_degraded,
    ),
    "hbm_nearly_full": WarningKind(
        "the GPU's memory is nearly full",
        "The engine's GPU is 95% full. An engine that fills it by design is exempt.",
        _nearly_full,
    ),
    "gpu_unused": WarningKind(
        "the model runs on the CPU, beside an idle GPU that has room for it",
        "A GPU on the engine's host was under 10% busy, with free memory for the weights and 1 GB more.",
        lambda stretch: stretch.conditions.idle_gpu,
    ),
    "model_calls_failed": WarningKind(
        "a model call failed",
        "A call ended in an error or a timeout, also where it was retried or the app caught the error.",
        lambda stretch: stretch.span.call and stretch.span.outcome in ("error", "timeout"),
    ),
    "slower_than_usual": WarningKind(
        "the model ran slower than it usually does here, and nothing disturbed it",
        "Decode or prefill took at least 1.5 times its baseline, which rests on five calls or more.",
        _slower_than_usual,
    ),
}


def warnings(account: Account) -> tuple[str, ...]:
    of_calls = [stretch for stretch in account.stretches if stretch.call]
    return tuple(name for name, kind in WARNINGS.items() if any(map(kind.applies, of_calls)))
