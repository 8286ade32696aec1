"""Waiting for a slot, in the app or in the engine."""

from __future__ import annotations

from collections.abc import Iterator

from meshtrace import units
from meshtrace.diagnosis.causes import steady
from meshtrace.diagnosis.queues import served_others
from meshtrace.diagnosis.rule import Alert, Cause, Claims, Finding, Proposal, Rule
from meshtrace.diagnosis.stretch import Stretch
from meshtrace.performance.estimate import Estimate
from meshtrace.performance.step_cost import Step, changed_step_s
from meshtrace.records.timeline import WAITING_PHASES
from meshtrace.records.verdict import Evidence


class Overload(Rule):
    cause = Cause(
        "overload",
        "there is more work than slots",
        "The app waited in `admit` or in an `admission` marker. For a wait in the engine, there was a call "
        "ahead, the engine reported the wait, or it was busy all the while.",
        "Add replicas or slots, or shorten the work of the requests ahead.",
        "#fa5252",
        "real engines",
        Alert("Overload", "The trace names the phase that binds the requests ahead. Shorten that."),
    )
    phases = WAITING_PHASES

    def claim(self, stretch: Stretch) -> float:
        if stretch.phase == "admission" or stretch.call is None:
            return stretch.left
        return stretch.left * served_others(stretch.call, stretch.conditions)

    def explain(self, claims: Claims) -> Finding:
        stretch, evidence = claims.main, []
        detail = f"waited {units.seconds(claims.seconds)} for admission"
        if stretch.phase == "engine_queue":
            ahead = stretch.call.callers_ahead if stretch.call else 0
            evidence.append(Evidence("callers_ahead", ahead, "{call}", "measured"))
            behind = units.plural(ahead, "call") if ahead else "other processes' calls"
            detail = f"waited {units.seconds(claims.seconds)} for a slot in the engine, behind {behind}"
            if (waiting := stretch.conditions.load.waiting) is not None:
                evidence.append(Evidence("engine_waiting", waiting, "{call}", "measured"))
        served = {phase: ns for phase, ns in stretch.timeline.ahead_ns.items() if phase not in WAITING_PHASES}
        if any(served.values()):
            phase = max(served, key=served.__getitem__)
            share = served[phase] / sum(served.values())
            detail += f"; the requests ahead spent {share:.0%} of their time in {phase}"
            evidence.append(Evidence(f"ahead_{phase}_share", share, "1", "measured"))
        return Finding(detail, evidence)

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        stretch = claims.main
        if stretch.phase == "admission":
            yield claims.removal(
                "more_capacity", "Add capacity, and admit as many requests as arrive at once"
            )
            return
        yield steady.more_replicas(claims, measured=True)
        savings = {claim.stretch.index: _with_a_slot(claim.stretch, claim.share) for claim in claims}
        known = {index: saving for index, saving in savings.items() if saving}
        text = f"Serve more calls at once, if their KV caches fit{stretch.setting('slots')}"
        yield Proposal("more_slots", text, known, "modelled" if known else "none")


def _with_a_slot(wait: Stretch, share: float) -> Estimate | None:
    """The wait would go, less what sharing each step would cost. No formula gives that for a CPU."""
    call, device = wait.call, wait.device
    if not (call and call.callers_ahead and device and wait.step_s and wait.facts.step_bytes):
        return None
    crowded = Step(wait.facts, wait.context_tokens, wait.own_step.batch + call.callers_ahead)
    step_s = changed_step_s(wait.step_s, (wait.step, device), (crowded, device))
    spans = wait.timeline.spans
    prefill_s = sum(
        one.duration_s for one in spans if one.parent == wait.call_index and one.phase == "prefill"
    )

    def saved(new_step_s: float, prompts: float) -> float:
        cost_s = (new_step_s - (wait.step_s or 0)) * wait.steps + prompts * prefill_s
        return share - cost_s / wait.duration_s

    ahead = call.callers_ahead  # Their prompts still have to be evaluated, some of them before this one.
    return Estimate(saved(step_s.expected, ahead / 2), saved(step_s.high, ahead), saved(step_s.low, 0))


RULES = (Overload(),)
