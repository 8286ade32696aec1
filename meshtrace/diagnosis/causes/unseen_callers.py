"""Keeps other callers' work from passing for a lone call's, where nothing shows that the call was alone."""

from __future__ import annotations

from collections.abc import Iterator

from meshtrace import units
from meshtrace.diagnosis.causes.unknown import UNKNOWN
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rival_actions import NAME_THE_CALLERS
from meshtrace.diagnosis.rule import Claims, Finding, Order, Proposal, Rule
from meshtrace.performance.shares import ramp
from meshtrace.records.verdict import Evidence

_SPREADS = (3, 6)  # Lone calls stay within the first many spreads of their baseline.


class UnseenCallers(Rule):
    cause = UNKNOWN
    phases = ("prefill", "decode")
    domains = ("unknown",)
    order = Order.AVOIDABLE - 1

    def claim(self, interval: PhaseInterval) -> float:
        usual, usual_s = interval.usual, interval.usual_s
        # A GPU's rules book no time beyond their model of the step anyway.
        if not (usual and usual_s) or interval.conditions.processor != "cpu" or interval.was_alone:
            return 0
        slower = interval.duration_s * interval.left / usual_s
        unusual = ramp((slower - 1) / usual.spread, *_SPREADS) if usual.spread else 1
        return interval.left * max(1 - 1 / slower, 0) * unusual * interval.trust_in_usual

    def explain(self, claims: Claims) -> Finding:
        interval = claims.main
        ratio = 1 / (1 - claims.largest.share / claims.largest.left_before)
        doubt = "nothing shows whether other processes were calling the engine"
        if _saw_company(interval):
            doubt = "what was seen of the other calls at the engine does not account for that"
        elif connections := max(load.connections or 0 for load in interval.loads):
            doubt = f"other processes had {units.plural(connections, 'connection')} to the engine"
        return Finding(
            f"{interval.phase} took {ratio:.1f} times as long as for a lone call, and {doubt}",
            [Evidence("ratio_to_baseline", ratio, "1", "derived")],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        if not claims.main.sharing.rivals:
            yield NAME_THE_CALLERS


def _saw_company(interval: PhaseInterval) -> bool:
    return bool(interval.sharing.rivals) or any(load.running for load in interval.loads)


RULES = (UnseenCallers(),)
