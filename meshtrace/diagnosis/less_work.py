"""Actions that follow from a request's own work and not from a cause: fewer tokens, bytes or calls."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from meshtrace import units
from meshtrace.diagnosis import changes, gpu_step
from meshtrace.diagnosis.account import Account
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rule import Proposal
from meshtrace.performance.estimate import Estimate
from meshtrace.performance.step_cost import Device, expected_step_s
from meshtrace.records.conditions import ModelKey
from meshtrace.records.timeline import FAILED_OUTCOMES

# True of nearly every request, so they would only hide the fix for a fault.
_ALWAYS_TRUE = ("shorter_answer", "shorter_context", "fewer_turns", "smaller_weights", "other_format")
_SHORT_PROMPT_TOKENS, _SHORT_ANSWER_TOKENS = 500, 64  # A page and a paragraph: there is nothing to leave out.
_FEWEST_TURNS = 3  # With one tool, two is the least.
_FOUR_BIT_FORMAT = 4.85  # Bits for a weight, with the scales.
# By the phase that binds a request, the actions that are listed for it even without an estimate.
WORTH_TRYING = {
    "decode": ("use_gpu", "other_format", "fewer_choices"),
    "prefill": ("fewer_images", "no_prompt_logprobs"),
}


def proposals(account: Account) -> Iterator[Proposal]:
    decodes = account.in_phase("decode")
    main = max(decodes, key=lambda one: one.critical_s, default=None)
    if main:
        yield from _fewer_tokens(account, main)
        yield from _other_weights(account, main)
        if main.call and main.call.sequences > 1:
            yield _one_choice(main)
        if main.conditions.idle_gpu:
            yield _use_gpu(account, main)
    if savings := changes.prompt_tokens(account, 0.5):
        text = "Halve the prompt, with less history or fewer documents"
        yield Proposal("shorter_context", text, savings, "modelled", "tradeoff")
    yield from _plainer_prompt(account)
    yield from _fewer_turns(account)


def pointless(account: Account, *, has_a_fault: bool) -> Iterator[str]:
    """The ids of those that a verdict leaves out, whatever they would save."""
    if has_a_fault:
        yield from _ALWAYS_TRUE
    answers = filter(_is_an_answer, account.in_phase("decode"))
    longest = max(answers, key=lambda one: one.critical_s, default=None)
    if longest and longest.call:
        was_cut_off = longest.call.finish_reason == "length" or longest.call_span.outcome == "cancelled"
        if was_cut_off or 0 < longest.answer_tokens < _SHORT_ANSWER_TOKENS:
            yield "shorter_answer"
    is_short = 0 < max(one.prompt_tokens for one in account.intervals) < _SHORT_PROMPT_TOKENS
    if is_short or any(one.call and one.call.images for one in account.in_phase("prefill")):
        yield "shorter_context"


def _is_an_answer(interval: PhaseInterval) -> bool:
    return not (interval.call and interval.call.is_tool_call)


def _plainer_prompt(account: Account) -> Iterator[Proposal]:
    """No engine times these apart from the prompt's text."""
    main = max(account.in_phase("prefill"), key=lambda one: one.critical_s, default=None)
    if main and main.call and main.call.images:
        text = f"Send fewer or smaller images: the prompt had {main.call.images}"
        yield Proposal("fewer_images", text, kind="tradeoff")
    if main and main.call and "prompt_logprobs" in main.call.extras:
        text = "Leave out prompt_logprobs: with it, every token of the prompt is scored, and none is cached"
        yield Proposal("no_prompt_logprobs", text, kind="tradeoff")


def _one_choice(main: PhaseInterval) -> Proposal:
    text = f"Ask for one answer, with n=1: the call asked for {main.own_step.batch:g}"
    proposal, device = Proposal("fewer_choices", text, kind="tradeoff"), main.device
    if not (device and main.step_s and main.facts.step_bytes):
        return proposal
    after = replace(main.step, batch=1 + main.other_sequences)
    savings = changes.scaled([main], lambda one: gpu_step.changed(one, after, device))
    return proposal._replace(savings=savings, basis="modelled")


def _fewer_tokens(account: Account, main: PhaseInterval) -> Iterator[Proposal]:
    def without_reasoning(interval: PhaseInterval) -> float:
        call = interval.call
        return (
            1 - min((call.reasoning_tokens or 0) / call.output_tokens, 1)
            if call and call.output_tokens
            else 1
        )

    def with_half_the_answer(interval: PhaseInterval) -> float:
        return 1 - without_reasoning(interval) / 2 if _is_an_answer(interval) else 1

    calls = [one.call for one in account.in_phase("decode") if one.call]
    if reasoning := sum(call.reasoning_tokens or 0 for call in calls):
        share = min(reasoning / max(sum(call.output_tokens or 0 for call in calls), 1), 1)
        why = f"reasoning was {share:.0%} of the output tokens"
        proposal = Proposal(
            "less_reasoning", why, changes.output_tokens(account, without_reasoning), "measured"
        )
        if change := main.change("reasoning"):
            yield proposal.by_setting(change).of_kind("tradeoff")
        else:  # An engine with a switch gives no change only where it is off already.
            is_off = "reasoning" in main.engine.options
            text = "Use a model that does not reason" if is_off else "Turn reasoning off"
            yield proposal._replace(text=f"{text}: {why}", kind="tradeoff")
    if savings := changes.output_tokens(account, with_half_the_answer):
        yield Proposal("shorter_answer", "Ask for an answer half as long", savings, "modelled", "tradeoff")


def _other_weights(account: Account, main: PhaseInterval) -> Iterator[Proposal]:
    bits = main.facts.bits_per_weight
    if main.device:
        if bits is None or bits > 1.2 * _FOUR_BIT_FORMAT:
            kept = _FOUR_BIT_FORMAT / bits if bits else 0.5
            text = f"Use a checkpoint quantised to {'4-bit weights' if bits else 'half the size'}"
            text += ", if the answers stay good enough"
            savings = changes.memory(account, lambda interval: kept if interval.model == main.model else 1)
            yield Proposal("smaller_weights", text, savings, "modelled", "tradeoff")
    elif main.conditions.processor == "cpu":
        stages = _prefills_and_decodes(account, main.model)
        options = [
            (changes.scaled(stages, partial(changes.format_ratio, other=other)), other)
            for other in main.baseline.other_formats
        ]
        savings, best = max(options, key=lambda one: account.saved_s(one[0]).expected, default=({}, None))
        if best and account.saved_s(savings).expected > 0:
            bits_text = f"{best.bits_per_weight:.2g}-bit weights ({units.size(best.step_bytes)})"
            text = f"Use this model's {bits_text}, which ran faster on this host"
            yield Proposal("other_format", text, savings, "baseline", "tradeoff")
        elif not options:  # Unpacking decides, and that differs from one CPU to the next.
            text = "Try another weight format, and compare the two with `meshtrace bench`"
            yield Proposal("other_format", text, kind="tradeoff")


def _prefills_and_decodes(account: Account, model: ModelKey) -> list[PhaseInterval]:
    return [one for one in account.intervals if one.model == model and one.phase in ("prefill", "decode")]


def _use_gpu(account: Account, main: PhaseInterval) -> Proposal:
    gpu = main.conditions.idle_gpu
    assert gpu
    name = gpu.name or "GPU"
    proposal = Proposal("use_gpu", f"Run the model on the idle {name}, with a GPU build of the engine")
    if change := main.change("gpu_layers", gpu.free_bytes):
        proposal = Proposal("use_gpu", f"the {name} is idle, and has room for the model").by_setting(change)
    if not gpu.peak_bytes_per_s:
        return proposal
    device = Device(gpu.peak_bytes_per_s)

    def ratio(interval: PhaseInterval) -> Estimate:
        if interval.phase == "prefill":  # Any GPU has at least five times a CPU's arithmetic.
            return Estimate(0.05, 0.005, 0.2)
        step_s = interval.working_step_s
        if not step_s or not interval.facts.step_bytes:
            return changes.SAME
        return Estimate(*(one / step_s for one in expected_step_s(interval.step, device)))

    stages = _prefills_and_decodes(account, main.model)
    return proposal._replace(savings=changes.scaled(stages, ratio), basis="modelled")


def _fewer_turns(account: Account) -> Iterator[Proposal]:
    spans = account.timeline.spans
    by_call: dict[int, list[PhaseInterval]] = {}
    for interval in account.intervals:
        if interval.call_index is not None and spans[interval.call_index].generates:
            if spans[interval.call_index].outcome in FAILED_OUTCOMES:  # An attempt is no turn.
                continue
            by_call.setdefault(interval.call_index, []).append(interval)
    turns = [turn for turn in by_call.values() if any(one.critical_s for one in turn)]
    if len(turns) < _FEWEST_TURNS:
        return
    # The last turn is the answer. A turn that is merged into another may still have to write its tokens.
    typical = sorted(turns[:-1], key=lambda turn: sum(one.critical_s for one in turn))[(len(turns) - 2) // 2]
    savings = {
        one.index: Estimate(1, 0 if one.phase == "decode" else 0.5, 1)
        for one in typical
        if one.phase != "model_load"
    }
    text = "Make one model call fewer: ask for several tools in one turn, or merge two steps"
    yield Proposal("fewer_turns", text, savings, "modelled", "tradeoff")
