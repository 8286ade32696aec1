"""What to change, ranked by the seconds that a replay of the request says it saves."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from meshtrace import units
from meshtrace.diagnosis import changes
from meshtrace.diagnosis.account import Account, Entry, Savings
from meshtrace.diagnosis.readings.observe import ENGINE_PHASES
from meshtrace.diagnosis.rule import Proposal
from meshtrace.diagnosis.stretch import Stretch
from meshtrace.performance.estimate import Estimate
from meshtrace.performance.step_cost import Device, expected_step_s
from meshtrace.records.verdict import Action
from meshtrace.units import NS_PER_S

_LEAST_SHARE = 0.03  # Of the request's time. A smaller gain is not worth a line.
_LEAST_UNESTIMATED_SHARE = 0.2  # An action with no estimate needs a part this large behind it.
_FUTILE_SHARE = 0.1  # "Will not help" is a claim too, made only where the gain is bounded below this.
_MOST_ESTIMATED, _MOST_UNESTIMATED = 5, 3
_MOST_ENTRIES = 12
_FEWEST_TURNS = 3  # With one tool, two is the least.
_FOUR_BIT_FORMAT = 4.85  # Bits for a weight, with the scales.


def actions(account: Account, binding: Entry) -> tuple[Action, ...]:
    total_s = account.timeline.root.duration_s
    others = (entry for entry in account.entries[:_MOST_ENTRIES] if entry is not binding)
    entries = [binding, *(entry for entry in others if entry.claims.seconds >= _LEAST_SHARE * total_s / 3)]
    found = proposals(account, entries)
    if _was_cut_off(account):  # It is too short already.
        found.pop("shorter_answer", None)
    estimated = [
        Action(one.id, one.text, *account.saved_s(one.savings), one.basis)
        for one in found.values()
        if one.savings
    ]
    estimated = [action for action in estimated if (action.saves_s or 0) >= _LEAST_SHARE * total_s]
    estimated.sort(key=lambda action: -(action.saves_s or 0))

    large = [one for one in entries[1:] if one.claims.seconds >= _LEAST_UNESTIMATED_SHARE * total_s]
    wanted = [one for entry in (binding, *large) for one in entry.rule.propose(entry.claims)]
    wanted += [
        found[name] for name in ("use_gpu", "other_format") if name in found and binding.phase == "decode"
    ]
    unestimated = {one.id: Action(one.id, one.text) for one in reversed(wanted) if not found[one.id].savings}
    in_order = [unestimated.pop(one.id) for one in wanted if one.id in unestimated]
    return (*estimated[:_MOST_ESTIMATED], *in_order[:_MOST_UNESTIMATED], *_futile(account))


def describe(action: Action) -> str:
    return f"{action.text}: {describe_gain(action)}"


def describe_gain(action: Action) -> str:
    if action.saves_s is None or action.low_s is None or action.high_s is None:
        return (
            "no estimate" if action.high_s is None else f"it saves {units.seconds(action.high_s)} at the most"
        )
    low = units.seconds(action.low_s) if action.low_s > 0 else "nothing"
    return f"saves {units.seconds(action.saves_s)} ({low} to {units.seconds(action.high_s)}), {action.basis}"


def proposals(account: Account, entries: list[Entry]) -> dict[str, Proposal]:
    """By id. One action may take time from several causes and phases."""
    found: dict[str, Proposal] = {}
    of_causes = (one for entry in entries for one in entry.rule.propose(entry.claims))
    for proposal in (*of_causes, *_for_any_cause(account)):
        earlier = found.get(proposal.id)
        found[proposal.id] = (
            replace(earlier, savings=_added(earlier.savings, proposal.savings)) if earlier else proposal
        )
    return found


def _added(first: Savings, second: Savings) -> Savings:
    both = {
        index: Estimate(*map(sum, zip(first[index], second[index], strict=True)))
        for index in first.keys() & second
    }
    return {**first, **second, **both}


def _is_an_answer(stretch: Stretch) -> bool:
    return not (stretch.call and stretch.call.is_tool_call)


def _was_cut_off(account: Account) -> bool:
    answers = filter(_is_an_answer, account.in_phase("decode"))
    longest = max(answers, key=lambda one: one.critical_s, default=None)
    return bool(longest and longest.call and longest.call.finish_reason == "length")


def _futile(account: Account) -> Iterator[Action]:
    """A faster engine also shortens a wait for admission, and anything that is not known."""
    total_s, spans = account.timeline.root.duration_s, account.timeline.spans
    bound = {
        index: Estimate(1, 1, 1)
        for index, span in enumerate(spans)
        if span.call or span.phase in (*ENGINE_PHASES, "model_unsplit", "admission")
    }
    unknown_s = sum(entry.claims.seconds for entry in account.entries if entry.rule.cause.name == "unknown")
    most_s = sum(account.critical_ns[index] for index in bound) / NS_PER_S
    # Where no call was answered, nothing shows how long the model would have taken.
    answered = any(span.call and span.outcome == "accepted" for span in spans) or not any(
        span.call for span in spans
    )
    if (
        bound
        and answered
        and not account.timeline.dropped_spans
        and max(most_s, unknown_s) < _FUTILE_SHARE * total_s
    ):
        yield Action("faster_engine", "A faster model or GPU will not help", None, 0, most_s, "measured")


def _for_any_cause(account: Account) -> Iterator[Proposal]:
    decodes = account.in_phase("decode")
    main = max(decodes, key=lambda one: one.critical_s, default=None)
    if main:
        yield from _fewer_tokens(account, main)
        yield from _other_weights(account, main)
        if main.conditions.idle_gpu:
            yield _use_gpu(account, main)
    if savings := changes.prompt_tokens(account, 0.5):
        text = "Halve the prompt, with less history or fewer documents"
        yield Proposal("shorter_context", text, savings, "modelled")
    yield from _fewer_turns(account)


def _fewer_tokens(account: Account, main: Stretch) -> Iterator[Proposal]:
    def without_reasoning(stretch: Stretch) -> float:
        call = stretch.call
        return (
            1 - min((call.reasoning_tokens or 0) / call.output_tokens, 1)
            if call and call.output_tokens
            else 1
        )

    def with_half_the_answer(stretch: Stretch) -> float:
        return 1 - without_reasoning(stretch) / 2 if _is_an_answer(stretch) else 1

    calls = [one.call for one in account.in_phase("decode") if one.call]
    if reasoning := sum(call.reasoning_tokens or 0 for call in calls):
        share = min(reasoning / max(sum(call.output_tokens or 0 for call in calls), 1), 1)
        text = f"Turn reasoning off{main.setting('reasoning')}: it was {share:.0%} of the output tokens"
        yield Proposal("less_reasoning", text, changes.output_tokens(account, without_reasoning), "measured")
    if savings := changes.output_tokens(account, with_half_the_answer):
        yield Proposal("shorter_answer", "Ask for an answer half as long", savings, "modelled")


def _other_weights(account: Account, main: Stretch) -> Iterator[Proposal]:
    bits, setting = main.facts.bits_per_weight, main.setting("weight_format")
    if main.device:
        if bits is None or bits > 1.2 * _FOUR_BIT_FORMAT:
            kept = _FOUR_BIT_FORMAT / bits if bits else 0.5
            text = f"Use 4-bit weights{setting}" if bits else "Use weights of half the size"
            savings = changes.memory(account, lambda stretch: kept if stretch.model == main.model else 1)
            yield Proposal("smaller_weights", f"{text}, if the answers stay good enough", savings, "modelled")
    elif main.conditions.processor == "cpu":
        stages = [
            one for one in account.stretches if one.model == main.model and one.phase in ("prefill", "decode")
        ]
        options = [
            (changes.scaled(stages, lambda stretch, other=other: changes.format_ratio(stretch, other)), other)  # type: ignore[misc]
            for other in main.baseline.other_formats
        ]
        savings, best = max(options, key=lambda one: account.saved_s(one[0]).expected, default=({}, None))
        if best and account.saved_s(savings).expected > 0:
            bits_text = f"{best.bits_per_weight:.2g}-bit weights ({units.size(best.step_bytes)})"
            text = f"Use this model's {bits_text}, which ran faster on this host"
            yield Proposal("other_format", text, savings, "baseline")
        elif not options:  # Unpacking decides, and that differs from one CPU to the next.
            text = f"Try another weight format{setting}, and compare the two with `meshtrace bench`"
            yield Proposal("other_format", text)


def _use_gpu(account: Account, main: Stretch) -> Proposal:
    gpu = main.conditions.idle_gpu
    assert gpu
    text = f"Run the model on the idle {gpu.name or 'GPU'}, with a GPU build of the engine"
    text += main.setting("gpu_layers")
    if not gpu.peak_bytes_per_s:
        return Proposal("use_gpu", text)
    device = Device(gpu.peak_bytes_per_s)

    def ratio(stretch: Stretch) -> Estimate:
        if stretch.phase == "prefill":  # Any GPU has at least five times a CPU's arithmetic.
            return Estimate(0.05, 0.005, 0.2)
        step_s = stretch.step_s and stretch.step_s * (1 - stretch.stalled)
        if not step_s or not stretch.facts.step_bytes:
            return changes.SAME
        return Estimate(*(one / step_s for one in expected_step_s(stretch.step, device)))

    stages = [
        one for one in account.stretches if one.model == main.model and one.phase in ("prefill", "decode")
    ]
    return Proposal("use_gpu", text, changes.scaled(stages, ratio), "modelled")


def _fewer_turns(account: Account) -> Iterator[Proposal]:
    spans = account.timeline.spans
    by_call: dict[int, list[Stretch]] = {}
    for stretch in account.stretches:
        if stretch.call_index is not None and spans[stretch.call_index].generates:
            if spans[stretch.call_index].outcome in ("error", "timeout"):  # An attempt is no turn.
                continue
            by_call.setdefault(stretch.call_index, []).append(stretch)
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
    yield Proposal("fewer_turns", text, savings, "modelled")
