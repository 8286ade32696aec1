"""Waiting for a slot, in the app or in the engine."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from meshtrace import units
from meshtrace.diagnosis import kv_memory, tuning
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rival_actions import about_the_culprit, callers, more_replicas
from meshtrace.diagnosis.rivals import RivalRule, with_untraced
from meshtrace.diagnosis.rule import Alert, Cause, Claims, Finding, Proposal
from meshtrace.diagnosis.waits import served_others
from meshtrace.engines.observed import SHORTEST_QUEUE_NS
from meshtrace.performance.estimate import Estimate
from meshtrace.performance.step_cost import Step, changed_step_s
from meshtrace.records.timeline import UNTRACED, WAITING_PHASES
from meshtrace.records.verdict import Evidence

# A sequence on a CPU adds between these shares of a lone step: its arithmetic is its own.
_CPU_COST_OF_A_SEQUENCE = (0.3, 1.5)


class Overload(RivalRule):
    cause = Cause(
        "overload",
        "there is more work than slots",
        "The app waited in `admit` or in an `admission` marker. For a wait in the engine, there was a call "
        "ahead, the engine reported the wait, or it was busy all the while.",
        "Limit or move the agent that was ahead. If it is the same agent, add slots or replicas.",
        "#fa5252",
        "real engines",
        Alert("Overload", "The trace names the agent that was ahead, and the phase that binds its requests."),
    )
    phases = WAITING_PHASES

    def claim(self, interval: PhaseInterval) -> float:
        if interval.phase == "admission" or interval.call is None:
            return interval.left
        return (
            0
            if _had_the_engine_to_itself(interval)
            else interval.left * served_others(interval.call, interval.conditions)
        )

    def weights(self, interval: PhaseInterval) -> Mapping[str, float]:
        if interval.phase != "engine_queue":
            return {}
        traced = {one.agent: one.ahead_s / interval.duration_s for one in interval.sharing.rivals}
        load = interval.conditions.load
        # No other process could have been ahead, or the wait is no more than any call's.
        if load.connections == 0 or interval.duration_s < SHORTEST_QUEUE_NS / units.NS_PER_S:
            return traced
        is_full = load.waiting or (load.running or 0) >= (interval.facts.slots or math.inf)
        return with_untraced(interval, traced, max(load.running or 1, 1) if is_full else 1)

    def explain(self, claims: Claims) -> Finding:
        interval, evidence = claims.main, []
        detail = f"waited {units.seconds(claims.seconds)} for admission"
        if interval.phase == "engine_queue":
            ahead = interval.call.callers_ahead if interval.call else 0
            evidence.append(Evidence("callers_ahead", ahead, "{call}", "measured"))
            detail = f"waited {units.seconds(claims.seconds)} for a slot in the engine"
            if culprit := self.culprit(claims):
                count = (
                    units.plural(culprit.rival.at_once, "call")
                    if culprit.rival.agent != UNTRACED
                    else "calls"
                )
                detail += f", {culprit.mostly}behind {count} from {culprit.title}"
                evidence.append(culprit.evidence())
            elif ahead:
                detail += f", behind {units.plural(ahead, 'call')}"
            if connections := interval.conditions.load.connections:
                evidence.append(Evidence("other_connections", connections, "{connection}", "measured"))
            if (waiting := interval.conditions.load.waiting) is not None:
                evidence.append(Evidence("engine_waiting", waiting, "{call}", "measured"))
        served = {
            phase: ns for phase, ns in interval.timeline.ahead_ns.items() if phase not in WAITING_PHASES
        }
        if any(served.values()):
            phase = max(served, key=served.__getitem__)
            share = served[phase] / sum(served.values())
            detail += f"; the requests ahead spent {share:.0%} of their time in {phase}"
            evidence.append(Evidence(f"ahead_{phase}_share", share, "1", "measured"))
        return Finding(detail, evidence)

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        interval = claims.main
        if interval.phase == "admission":
            text = "Add capacity, and raise the app's limit on concurrent requests"
            yield claims.removal("more_capacity", text).of_kind("hardware")
            return
        culprit = self.culprit(claims)
        yield from about_the_culprit(culprit, "measured")
        yield more_replicas(claims, "measured")
        # An agent with several calls at once would fill the new slots, and on a CPU each slows the others.
        if not (culprit and culprit.is_another_agent) or (interval.device and culprit.rival.at_once == 1):
            yield from _more_slots(claims)


def _had_the_engine_to_itself(wait: PhaseInterval) -> bool:
    """A busy engine is then no sign of a queue: it may have been saving or restoring a prompt's cache."""
    call, has_slots_to_spare = wait.call, (wait.facts.slots or 0) > 1
    if call is None or call.callers_ahead or call.queue_reported or not has_slots_to_spare:
        return False
    was_counted = any(load.running is not None for load in wait.loads)
    return was_counted and wait.was_alone and not wait.conditions.load.waiting


def _more_slots(claims: Claims) -> Iterator[Proposal]:
    interval = claims.main
    count, gpu = math.ceil(callers(interval)), interval.conditions.gpu
    fault = tuning.more_slots(interval.engine, interval.served, count, gpu.all_free_bytes if gpu else None)
    if fault is None:
        return
    slots = int(proposed) if (proposed := fault.change.proposed or "").isdecimal() else count
    savings = {
        one.interval.index: saving
        for one in claims
        if (saving := _with_slots(one.interval, one.share, slots))
    }
    has_room = (interval.conditions.load.kv_used_share or 0) < kv_memory.ROOMY_SHARE
    # A CPU gains little from a batch, so there a slot must help even at the worst.
    gain = sum(one.expected if interval.device else one.low for one in savings.values())
    if has_room and gain > 0:
        yield Proposal("more_slots", fault.reason, savings, "modelled").by_setting(fault.change)


def _with_slots(wait: PhaseInterval, share: float, slots: int) -> Estimate | None:
    """The wait would go, less what sharing each step would cost."""
    step_s, device, joining = wait.step_s, wait.device, min(callers(wait), slots) - 1
    if not step_s or wait.conditions.processor == "unknown":
        return None
    running = wait.step.batch if wait.facts.slots is None else wait.facts.slots
    if slots < callers(wait):  # A queue remains, and drains that much faster.
        share *= max(1 - running / slots, 0)
    if device and wait.facts.step_bytes:
        now, crowded = (Step(wait.facts, wait.context_tokens, batch) for batch in (running, joining + 1))
        crowded_s = changed_step_s(step_s, (now, device), (crowded, device))
    else:
        costs = (1, *_CPU_COST_OF_A_SEQUENCE)
        crowded_s = Estimate(*(step_s * (1 + cost * joining) / (1 + cost * (running - 1)) for cost in costs))
    spans = wait.timeline.spans
    prefill_s = sum(
        one.duration_s for one in spans if one.parent == wait.call_index and one.phase == "prefill"
    )

    def saved(new_step_s: float, prompts: float) -> float:
        return share - ((new_step_s - step_s) * wait.steps + prompts * prefill_s) / wait.duration_s

    # The others' prompts still have to be evaluated, some of them before this one.
    return Estimate(
        saved(crowded_s.expected, joining / 2), saved(crowded_s.high, joining), saved(crowded_s.low, 0)
    )


RULES = (Overload(),)
