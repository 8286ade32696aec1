"""Warnings, which come beside any verdict."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from meshtrace import units
from meshtrace.diagnosis.account import Account
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rule import Proposal
from meshtrace.performance.baselines import is_slower_than_usual
from meshtrace.records.model import SettingChange
from meshtrace.records.timeline import FAILED_OUTCOMES

# The next larger batch or longer context no longer fits.
_NEARLY_FULL_SHARE = 0.95
# An engine that fits its layers to the GPU leaves 1 GiB free by design, and allocates little afterwards.
_LEAST_FREE_BYTES_AFTER_FITTING = 768 * 2**20


class WarningKind(NamedTuple):
    text: str
    when: str
    applies: Callable[[PhaseInterval], object]
    remedy: Callable[[PhaseInterval], Proposal] | None = None


def _truncated(interval: PhaseInterval) -> bool:
    call = interval.span.call
    if call is None or not interval.engine.truncates_prompts or not call.input_tokens:
        return False
    if not (context_tokens := call.context_tokens or interval.facts.context_tokens):
        return False
    # A word is at least one token. Some versions fill the context, and others keep about half of it.
    shortened = (call.prompt_words or 0) > 1.1 * call.input_tokens > 0.45 * context_tokens
    return call.input_tokens >= context_tokens - 1 or (call.prompt_words or 0) > context_tokens or shortened


def _larger_context(interval: PhaseInterval) -> Proposal:
    words = (interval.call and interval.call.prompt_words) or 0
    tokens = max(units.TOKENS_PER_WORD * words, (interval.served.context_tokens or 0) + 1)
    if change := interval.change("context", tokens):
        return Proposal("context", "the engine cut the prompt to fit its context").by_setting(change)
    return Proposal("context", "Shorten the prompt, or give the model a larger context: the engine cut it")


def _no_buffering(interval: PhaseInterval) -> Proposal:
    late_s = (interval.call and interval.call.buffered_s) or 0
    text = (
        f"Turn off response buffering in the proxy at {interval.server} (nginx, `proxy_buffering off`): "
        f"it held the first token back for up to {units.seconds(late_s)}"
    )
    return Proposal(
        "no_buffering", text, kind="setting", setting=SettingChange("proxy_buffering", None, "off")
    )


def _nearly_full(interval: PhaseInterval) -> bool:
    gpu, engine = interval.conditions.gpu, interval.engine
    if gpu is None or engine.claims_memory_at_start or (gpu.used_share or 0) < _NEARLY_FULL_SHARE:
        return False
    return not engine.offloads_to_cpu or (gpu.free_bytes or 0) < _LEAST_FREE_BYTES_AFTER_FITTING


def _slower_than_usual(interval: PhaseInterval) -> bool:
    """Only what no disturbance explains: the breakdown names those."""
    usual = interval.usual
    if (
        usual is None
        or not interval.is_stage
        or not (usual_s := interval.usual_s)
        or interval.trust_in_usual < 1
        or (interval.call and interval.call.sharing)  # Even callers that only wait take CPU time.
    ):
        return False
    return is_slower_than_usual(interval.duration_s * (1 - interval.disturbed) / usual_s, usual)


WARNINGS: dict[str, WarningKind] = {
    "prompt_truncated": WarningKind(
        "the prompt did not fit the context, and the engine cut it",
        "An engine that cuts prompts counted a full context, or fewer tokens than the prompt has words.",
        _truncated,
        _larger_context,
    ),
    "stream_buffered": WarningKind(
        "tokens reached the app long after the engine made them",
        "The first token came at least 0.25 s later than the engine's timings allow, or, with no timings, "
        "the stream came in bursts of eight tokens or more. A proxy's buffer or its compression does that.",
        lambda interval: interval.span.call and interval.span.call.buffered_s,
        _no_buffering,
    ),
    "output_capped": WarningKind(
        "the answer stopped at its token limit",
        "The finish reason was `length`.",
        lambda interval: interval.span.call and interval.span.call.finish_reason == "length",
    ),
    "pcie_link_degraded": WarningKind(
        "under load, the PCIe link ran below its best generation, or on a quarter of its lanes",
        "An idle link slows down by design, and a slot with half the card's lanes is ordinary.",
        lambda interval: interval.conditions.gpu and interval.conditions.gpu.link_degraded,
    ),
    "hbm_nearly_full": WarningKind(
        "the GPU's memory is nearly full",
        "The engine's GPU is 95% full. An engine that fills it by design is exempt.",
        _nearly_full,
    ),
    "gpu_unused": WarningKind(
        "the model runs on the CPU, beside an idle GPU that has room for it",
        "A GPU on the engine's host was under 10% busy, with free memory for the weights and 1 GB more.",
        lambda interval: interval.conditions.idle_gpu,
    ),
    "model_calls_failed": WarningKind(
        "a model call failed",
        "A call ended in an error or a timeout, also where it was retried or the app caught the error.",
        lambda interval: interval.span.call and interval.span.outcome in FAILED_OUTCOMES,
    ),
    "slower_than_usual": WarningKind(
        "the model ran slower than it usually does here, and no cause for that was found",
        "Decode or prefill took at least 1.5 times its baseline, which rests on five calls or more.",
        _slower_than_usual,
    ),
}


def warnings(account: Account) -> tuple[str, ...]:
    of_calls = [interval for interval in account.intervals if interval.call]
    return tuple(name for name, kind in WARNINGS.items() if any(map(kind.applies, of_calls)))


def remedies(account: Account, names: Iterable[str]) -> Iterator[Proposal]:
    """For the warnings of this request that have one."""
    for kind in map(WARNINGS.__getitem__, names):
        if kind.remedy:
            yield kind.remedy(next(one for one in account.intervals if one.call and kind.applies(one)))
