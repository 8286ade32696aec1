"""What to change: the cheapest kind first, and within a kind what saves most in a replay of the request."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, count

from meshtrace import units
from meshtrace.diagnosis import less_work
from meshtrace.diagnosis.account import Account, AccountEntry, Savings
from meshtrace.diagnosis.causes.unknown import is_fixed_cost, was_cancelled_early
from meshtrace.diagnosis.readings.observe import ENGINE_PHASES
from meshtrace.diagnosis.rule import Proposal
from meshtrace.diagnosis.warnings import remedies
from meshtrace.performance.estimate import Estimate
from meshtrace.records.timeline import FAILED_OUTCOMES
from meshtrace.records.verdict import Action, ActionKind
from meshtrace.units import NS_PER_S

NOTHING_TO_FIX = Action("nothing_to_fix", "Nothing to fix")
FIXES: tuple[ActionKind, ...] = ("setting", "code")
_KINDS = (*FIXES, "tradeoff", "hardware", None)
_ORDINARY_CAUSES = ("compute", "saturated", "step_overhead")  # What a healthy engine does for any call.
_NO_FAULT = (*_ORDINARY_CAUSES, "slow_tool", "slow_dependency", "app_code", "unknown")
_FAILURES = ("retries", "call_failed")
# These only restate the verdict, so no verdict lists them. `--what-if` takes them.
_RESTATEMENTS = ("faster_tool", "faster_dependency")

_LEAST_SHARE = 0.1  # Of the request's time. Two runs of a healthy request differ by about as much.
_LEAST_DOUBTFUL_SHARE = 0.2  # A gain that was not measured may be twice the true one.
_LEAST_GAIN_S = 0.05  # Nobody notices less.
_LEAST_HEALTHY_SHARE = 0.75  # Of ordinary work. The rest is about the least that a doubtful fix needs.
_MOST_ACTIONS, _MOST_ENTRIES = 5, 12
_BOUND_BY_THE_ENGINE = {*ENGINE_PHASES, "model_unsplit", "admission"}


def actions(account: Account, binding: AccountEntry, warnings: Sequence[str]) -> tuple[Action, ...]:
    failures = [entry for entry in account.entries if entry.rule.cause.name in _FAILURES]
    for_failures = [one for entry in failures for one in entry.rule.propose(entry.claims)]
    # Where the request failed, its speed hardly matters.
    urgent = {one.id for one in for_failures if account.timeline.root.outcome in FAILED_OUTCOMES}
    # Where it recovered at little cost, what took its time comes first.
    is_slight = (
        sum(entry.claims.seconds for entry in failures) < _LEAST_SHARE * account.timeline.root.duration_s
    )
    is_beside = is_slight and binding.rule.cause.name not in (*_ORDINARY_CAUSES, *_FAILURES)
    slight = {one.id for one in for_failures if is_beside} - urgent

    def rank(action: Action) -> tuple[bool, bool, float, float]:
        # Until the largest part is explained, nobody should give up quality or spend money.
        explains = action.kind is None and binding.rule.cause.name in ("unknown", *_FAILURES)
        place = len(FIXES) - 0.5 if explains else _KINDS.index(action.kind)
        return action.id not in urgent, action.id in slight, place, -(action.saves_s or 0)

    found = _worth_listing(account, binding, [*for_failures, *remedies(account, warnings)])
    ranked = sorted(found, key=rank)[:_MOST_ACTIONS]
    if not any(action.kind in FIXES for action in ranked) and (healthy := _nothing_to_fix(account, warnings)):
        return healthy, *(action for action in ranked if action.kind)
    return *ranked, *_futile(account)


def _worth_listing(account: Account, binding: AccountEntry, needed: Sequence[Proposal]) -> Iterator[Action]:
    """`needed` mend a failure or a warning, which matters however little time it takes."""
    total_s = account.timeline.root.duration_s
    others = (entry for entry in account.entries[:_MOST_ENTRIES] if entry is not binding)
    entries = [binding, *(entry for entry in others if entry.claims.seconds >= _LEAST_SHARE * total_s / 10)]
    has_a_fault = binding.rule.cause.name not in _NO_FAULT

    # An action with no estimate needs a large part of the request behind it.
    is_long = account.phases_ns.get(binding.phase, 0) >= _LEAST_GAIN_S * NS_PER_S
    backed = {
        *(one.id for one in needed),
        *(less_work.WORTH_TRYING.get(binding.phase, ()) if is_long else ()),
    }
    proposed: list[Proposal] = []
    for entry in (one for one in entries if one.rule.cause.name not in _FAILURES):
        proposed += (its_own := list(entry.rule.propose(entry.claims)))
        is_large = entry.claims.seconds >= max(_LEAST_DOUBTFUL_SHARE * total_s, _LEAST_GAIN_S)
        is_beside_the_point = has_a_fault and entry.rule.cause.name in _ORDINARY_CAUSES
        if (is_large and not is_beside_the_point) or (entry is binding and is_long):
            backed |= {one.id for one in its_own}

    left_out = {*_RESTATEMENTS, *less_work.pointless(account, has_a_fault=has_a_fault)}
    for one in _merged(account, (*proposed, *needed)).values():
        if one.id.partition(":")[0] in left_out:
            continue
        saved_s = account.saved_s(one.savings) if one.savings else None
        if saved_s and _is_real(one, saved_s, total_s):
            yield Action(one.id, one.text, *saved_s, one.basis, one.kind, one.setting)
        elif one.id in backed and (saved_s is None or any(one.id == other.id for other in needed)):
            yield Action(one.id, one.text, kind=one.kind, setting=one.setting)


def _is_real(proposal: Proposal, saved_s: Estimate, total_s: float) -> bool:
    if proposal.basis == "baseline" and saved_s.low <= 0:  # The baseline's own calls differ as much.
        return False
    is_doubtful = proposal.kind in FIXES and proposal.basis != "measured"
    share = _LEAST_DOUBTFUL_SHARE if is_doubtful else _LEAST_SHARE
    return saved_s.expected >= max(share * total_s, _LEAST_GAIN_S)


def _nothing_to_fix(account: Account, warnings: Sequence[str]) -> Action | None:
    root = account.timeline.root
    if root.outcome not in ("accepted", "cancelled") or set(warnings) - {"output_capped"}:
        return None
    ordinary_s = fixed_s = cancelled_s = 0.0
    for rule, _, _, claims in account.entries:
        if rule.cause.name in _ORDINARY_CAUSES:
            ordinary_s += claims.seconds
        elif rule.cause.name == "unknown":
            for claim in claims:
                if was_cancelled_early(claim.interval):
                    cancelled_s += claim.seconds
                elif is_fixed_cost(claim.interval):
                    fixed_s += claim.seconds
    ordinary_s += min(fixed_s, ordinary_s)  # A request that is mostly unknown is not known to be healthy.
    if not ordinary_s + cancelled_s >= _LEAST_HEALTHY_SHARE * root.duration_s > 0:
        return None
    if cancelled_s:
        return replace(NOTHING_TO_FIX, text=f"{NOTHING_TO_FIX.text}: the client cancelled the call")
    return NOTHING_TO_FIX


def describe(action: Action) -> str:
    """One line: its kind, what to do, and its gain."""
    kind, gain = f"[{action.kind}] " if action.kind else "", describe_gain(action)
    return f"{kind}{action.text}. {gain[0].upper()}{gain[1:]}" if gain else kind + action.text


def numbered(listed: Iterable[Action]) -> Iterator[tuple[str, Action]]:
    """A remark that asks for nothing has no number."""
    numbers = count(1)
    for action in listed:
        yield "" if action.id in (NOTHING_TO_FIX.id, "faster_engine") else f"{next(numbers)}. ", action


def describe_gain(action: Action) -> str:
    if action.saves_s is None or action.low_s is None or action.high_s is None:
        return "" if action.high_s is None else f"it saves {units.seconds(action.high_s)} at the most"
    low = units.seconds(action.low_s) if action.low_s > 0 else "nothing"
    return f"saves {units.seconds(action.saves_s)} ({low} to {units.seconds(action.high_s)}), {action.basis}"


def proposals(account: Account) -> dict[str, Proposal]:
    """By id, also those that a verdict does not list."""
    return _merged(account, chain(*(entry.rule.propose(entry.claims) for entry in account.entries)))


def _merged(account: Account, of_causes: Iterable[Proposal]) -> dict[str, Proposal]:
    """One action may take time from several causes and phases."""
    found: dict[str, Proposal] = {}
    for proposal in (*of_causes, *less_work.proposals(account)):
        earlier = found.get(proposal.id)
        found[proposal.id] = (
            earlier._replace(savings=_added(earlier.savings, proposal.savings)) if earlier else proposal
        )
    return found


def _added(first: Savings, second: Savings) -> Savings:
    both = {
        index: Estimate(*map(sum, zip(first[index], second[index], strict=True)))
        for index in first.keys() & second
    }
    return {**first, **second, **both}


def _futile(account: Account) -> Iterator[Action]:
    """A faster engine also shortens a wait for admission, and anything that is not known."""
    total_s, spans = account.timeline.root.duration_s, account.timeline.spans
    bound = [at for at, span in enumerate(spans) if span.call or span.phase in _BOUND_BY_THE_ENGINE]
    most_s = sum(account.critical_ns[index] for index in bound) / NS_PER_S
    if not bound or most_s >= _LEAST_SHARE * total_s or account.timeline.dropped_spans:
        return
    unknown_s = sum(entry.claims.seconds for entry in account.entries if entry.rule.cause.name == "unknown")
    outcomes = {span.outcome for span in spans if span.call}
    # Where no call was answered, nothing shows how long the model would have taken.
    if unknown_s < _LEAST_SHARE * total_s and ("accepted" in outcomes or not outcomes):
        yield Action("faster_engine", "A faster model or GPU will not help", None, 0, most_s, "measured")
