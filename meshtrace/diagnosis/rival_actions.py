"""What to do about a shared engine: limit, move or shrink the agent that takes it, or add replicas."""

from __future__ import annotations

import math
from collections.abc import Iterator

from meshtrace import units
from meshtrace.diagnosis import kv_memory
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rivals import Culprit
from meshtrace.diagnosis.rule import Claims, Proposal
from meshtrace.performance.shares import clamp
from meshtrace.records.timeline import UNTRACED, Rival
from meshtrace.records.verdict import Basis

_TOLERATED_SLOWDOWN = 0.25  # Of a step, by one agent's sequences. It is a choice, and was not fitted.
_UTILISATION = 0.7  # A queue's wait goes as u / (1 - u), so it grows steeply above this.
_SHORTEST_CAP_TOKENS = 32
NAME_THE_CALLERS = Proposal(
    "get_evidence", "Send the engine's other callers through `meshtrace proxy`, to name them", kind=None
)


def about_the_culprit(culprit: Culprit | None, basis: Basis) -> Iterator[Proposal]:
    """For a queue or a batch."""
    if culprit is None:
        return
    rival, claims, interval = culprit.rival, culprit.claims, culprit.claims.main
    if rival.agent == UNTRACED:  # They may be this service's other hosts, which must not be moved.
        yield NAME_THE_CALLERS
    if not culprit.is_another_agent:
        return
    if (limit := _limit(interval, rival)) < rival.at_once:
        text = f"Limit agent {rival.agent} to {units.plural(limit, 'call')} at once"
        fraction = _relief(interval, callers(interval), rival.at_once - limit, rival.at_once)
        yield claims.removal(f"limit_agent:{rival.agent}", text, basis, fraction)
    else:
        yield move(culprit, basis)
    # As long as this call's own answer, rounded up so that the number holds for many requests.
    cap = 2 ** math.ceil(math.log2(max(interval.answer_tokens, _SHORTEST_CAP_TOKENS)))
    if interval.phase == "engine_queue" and (tokens := rival.longest_answer_tokens or 0) >= 2 * cap:
        text = f"Cap agent {rival.agent}'s answers at {cap:,} tokens"
        fraction = clamp(1 - rival.prompts_s / rival.ahead_s) * (1 - cap / tokens)
        yield claims.removal(f"shrink_agent:{rival.agent}", text, "modelled", fraction).of_kind("tradeoff")


def move(culprit: Culprit, basis: Basis) -> Proposal:
    agent = culprit.rival.agent
    return culprit.claims.removal(
        f"move_agent:{agent}", f"Move agent {agent} to its own server, or to a quiet time", basis
    )


def more_replicas(claims: Claims, basis: Basis) -> Proposal:
    """Enough for the rate at which calls come. The saving is what that gives if no fewer calls come."""
    interval = claims.main
    present = callers(interval)
    # Calls that share a batch end together, so until then their ends say nothing of the engine's pace.
    demand = interval.sharing.demand if interval.phase == "engine_queue" else 1
    needed = min(math.ceil(demand / _UTILISATION), math.ceil(present / _room(interval)))
    more = max(needed - 1, 1)
    text = f"Add {units.plural(more, 'replica')} of the engine, on separate hardware"
    fraction = _relief(interval, present, present * more / (more + 1), present)
    return claims.removal("more_replicas", text, basis, fraction).of_kind("hardware")


def callers(interval: PhaseInterval) -> float:
    """The calls that had or wanted a slot, with this one."""
    if interval.phase == "decode":
        return 1 + interval.other_sequences
    load, ahead = interval.conditions.load, interval.call.callers_ahead if interval.call else 0
    counted = (load.running or 0) + max(load.waiting or 0, 1)
    return max(ahead + 1 if ahead >= _room(interval) else counted, _room(interval) + 1)


def _room(interval: PhaseInterval) -> float:
    """How many calls can be there before this cause takes any time."""
    if interval.phase == "decode":
        return 1
    return _capacity(interval) or 1


def _capacity(interval: PhaseInterval) -> float | None:
    """While calls wait, as many run as can. A full KV cache may hold fewer than there are slots."""
    running = max((load.running or 0 for load in interval.loads if (load.waiting or 0) >= 1), default=0)
    is_kv_full = (interval.conditions.load.kv_used_share or 0) >= kv_memory.FULL_SHARE
    return running if running >= 1 and (is_kv_full or not interval.facts.slots) else interval.facts.slots


def _relief(interval: PhaseInterval, present: float, gone: float, blamed: float) -> float:
    """The share of the delay by `blamed` of the calls that goes when `gone` of them do."""
    # The call that is nearest to freeing its slot is half done, on average.
    excess = present - _room(interval) - (0.5 if interval.phase == "engine_queue" else 0)
    return clamp(gone / min(excess, blamed)) if excess > 0 else 1


def _limit(interval: PhaseInterval, rival: Rival) -> int:
    """The most calls at once that leave the other callers a slot each, and their steps nearly as fast."""
    others = 1 + sum(one.at_once for one in interval.sharing.rivals if one is not rival)
    most = (_capacity(interval) or (math.inf if interval.sharing.decoding else 1)) - others
    usual, beside = interval.baseline.step, interval.sharing.decoding
    if usual and beside and interval.step_s:
        slowdown = interval.step_s / usual.at(interval.prompt_tokens + interval.answer_tokens / 2) - 1
        most = min(most, beside * _TOLERATED_SLOWDOWN / slowdown) if slowdown > 0 else most
    elif beside:  # Nothing says what a sequence costs.
        most = min(most, beside / 2)
    return max(int(min(most, rival.at_once)), 1)
