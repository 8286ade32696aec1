"""What a change to the model or to its tokens does to each span, under the cost model."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from meshtrace.diagnosis import gpu_step
from meshtrace.diagnosis.account import Account, Savings
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.performance.estimate import Estimate
from meshtrace.performance.shares import clamp
from meshtrace.performance.step_cost import Step
from meshtrace.records.conditions import OtherFormat

SAME = Estimate(1, 1, 1)
# On a CPU, a format with fewer bits has been seen to take this many times as long, by its unpacking.
_SLOWEST_UNPACKING = 2.5


def combined(*changes: Savings) -> dict[int, Estimate]:
    """Each change acts on what the earlier ones have left."""
    total: dict[int, Estimate] = {}
    for index, saving in (item for savings in changes for item in savings.items()):
        so_far = total.get(index, Estimate(0, 0, 0))
        total[index] = Estimate(
            *(1 - (1 - one) * (1 - other) for one, other in zip(so_far, saving, strict=True))
        )
    return total


def scaled(
    intervals: Iterable[PhaseInterval], ratio_of: Callable[[PhaseInterval], Estimate]
) -> dict[int, Estimate]:
    """For work that takes a ratio of its time. Stalls stay: they are as long as other calls' work."""
    savings = {}
    for interval in intervals:
        ratio, work = ratio_of(interval), 1 - interval.stalled
        if ratio != SAME:
            expected, low, high = ratio
            savings[interval.index] = Estimate(work * (1 - expected), work * (1 - high), work * (1 - low))
    return savings


def output_tokens(account: Account, kept_of: Callable[[PhaseInterval], float]) -> Savings:
    """`kept_of` gives a call's new number of tokens over its present one."""

    def ratio(interval: PhaseInterval) -> Estimate:
        kept, tokens = kept_of(interval), interval.answer_tokens
        # The first token comes out of prefill.
        steps = max(tokens * kept - 1, 0) / (tokens - 1) if tokens > 1 else kept
        step = _step_at(interval, interval.context_tokens - tokens * (1 - kept) / 2)
        return Estimate(steps * step.expected, steps * step.low, steps * step.high)

    return scaled((one for one in account.intervals if one.phase == "decode"), ratio)


def prompt_tokens(account: Account, kept: float) -> Savings:
    def of_prefill(interval: PhaseInterval) -> Estimate:
        usual, tokens = interval.usual, interval.context_tokens
        # Attention makes each token dearer as the prompt grows, and a call has a fixed cost too.
        each = usual.at(tokens * kept) / usual.at(tokens) if usual else 1
        fixed = 8 / (8 + interval.evaluated_tokens) if interval.prompt_tokens else 0
        # The cut may fall in the part that was cached, which took no time.
        most = clamp(kept * interval.prompt_tokens / max(interval.evaluated_tokens, 1), kept, max(kept, 1))
        bounds = (kept * each * kept**0.3, kept + (1 - kept) * clamp(2 * fixed + 0.1), most)
        expected = kept * each + (1 - kept) * fixed
        return Estimate(expected, min(*bounds, expected), max(*bounds, expected))

    def of_decode(interval: PhaseInterval) -> Estimate:
        fewer = interval.prompt_tokens * (1 - kept)
        return _step_at(interval, interval.context_tokens - fewer)

    prefills = (one for one in account.intervals if one.phase == "prefill")
    return {} if kept == 1 else scaled(prefills, of_prefill) | scaled(account.in_phase("decode"), of_decode)


def memory(
    account: Account, weights_of: Callable[[PhaseInterval], float], bytes_per_s: float | None = None
) -> Savings:
    """Other weights, as a ratio to the present ones, or memory with another bandwidth."""

    def ratio(interval: PhaseInterval) -> Estimate:
        weights, step_s, device = weights_of(interval), interval.working_step_s, interval.device
        if not step_s or not interval.facts.step_bytes:
            return SAME
        after = replace(interval.step, facts=interval.facts.with_weights_scaled(weights))
        if device:
            faster = replace(device, hbm_bytes_per_s=bytes_per_s, calibrated=False) if bytes_per_s else device
            return gpu_step.changed(interval, after, faster)
        if bytes_per_s is None and (seen := seen_format(interval, weights)):
            return format_ratio(interval, seen)
        return _on_a_cpu(interval, step_s, after, bytes_per_s)

    return scaled(account.in_phase("decode"), ratio)


def seen_format(interval: PhaseInterval, weights: float) -> OtherFormat | None:
    wanted = (interval.facts.step_bytes or 0) * weights
    return next(
        (one for one in interval.baseline.other_formats if abs(one.step_bytes - wanted) < wanted / 10), None
    )


def format_ratio(interval: PhaseInterval, other: OtherFormat) -> Estimate:
    """The phase's time with that format over its time now, both as this device has run them."""
    theirs = other.step if interval.phase == "decode" else other.prefill
    work = interval.steps if interval.phase == "decode" else interval.evaluated_tokens
    if theirs is None or not work or interval.disturbed >= 1:
        return SAME
    ours_s = interval.usual.at(interval.context_tokens) if interval.usual else None
    ratio = theirs.at(interval.context_tokens) / (
        ours_s or interval.duration_s * (1 - interval.disturbed) / work
    )
    doubt = 1.25 + 2 * theirs.spread
    return Estimate(ratio, ratio / doubt, ratio * doubt)


def _on_a_cpu(interval: PhaseInterval, step_s: float, after: Step, bytes_per_s: float | None) -> Estimate:
    """Only the time that the bytes need is known to change. With no ceiling, that is taken to be all."""
    on_cpu = interval.conditions.processor == "cpu"
    ceiling = interval.conditions.cpu.dram_ceiling_bytes_per_s if on_cpu else None
    rate = max(ceiling or 0, interval.step.size_bytes / step_s)
    reading, reading_after = (
        interval.step.size_bytes / rate / step_s,
        after.size_bytes / (bytes_per_s or rate) / step_s,
    )
    expected, weights = 1 - reading + reading_after, after.weight_bytes / interval.step.weight_bytes
    worst = max(weights, 1 + (_SLOWEST_UNPACKING - 1) * clamp(2 * (1 - weights)))
    return Estimate(expected, min(expected, reading_after / reading), max(expected, worst))


def _step_at(interval: PhaseInterval, context_tokens: float) -> Estimate:
    """A step's time at another context length, over its time now."""
    step_s, usual = interval.working_step_s, interval.baseline.step
    after = Step(interval.facts, max(context_tokens, 0), interval.step.batch)
    if not step_s or context_tokens == interval.context_tokens:
        return SAME
    # The context is at most all of a step's cost.
    least, most = sorted((1, after.context_tokens / max(interval.context_tokens, 1)))
    if interval.device and interval.facts.step_bytes:
        return Estimate(
            *(clamp(one, least, most) for one in gpu_step.changed(interval, after, interval.device))
        )
    if usual and usual.seconds_per_context_token:
        change = usual.at(after.context_tokens) / usual.at(interval.context_tokens) - 1
        return _around(change, 0.5, 1.5)
    # A CPU's attention costs at least its bytes, and has been seen to cost ten times as much.
    change = after.size_bytes / interval.step.size_bytes - 1 if interval.facts.step_bytes else 0
    limit = (most - least) / abs(change) if change else 1
    return _around(change, 0.5, clamp(limit, 1, 10))


def _around(change: float, least: float, most: float) -> Estimate:
    bounds = sorted((1 + change * least, max(1 + change * most, 0)))
    return Estimate(1 + change, *bounds)
