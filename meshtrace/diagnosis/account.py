"""Gives every second of a request to a cause with evidence of its own, or to `unknown`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from meshtrace.diagnosis.causes import RULES_BY_PHASE
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.readings.observe import enclosing_calls
from meshtrace.diagnosis.rule import Claim, Claims, Order, Rule
from meshtrace.performance.estimate import Estimate
from meshtrace.performance.replay import Replay
from meshtrace.records.conditions import ModelRuns
from meshtrace.records.timeline import PHASES, WAITING_PHASES, Phase, Timeline
from meshtrace.records.verdict import Domain
from meshtrace.units import NS_PER_S

Savings = Mapping[int, Estimate]  # By a span's index, the share of its own time that would go.

_NEGLIGIBLE = 1e-9  # A share that rounding has left over.
_RUN_TO_RUN = 0.1  # The time that an action removes differs by about this much from one run to the next.
# Two runs differ by less than this many median deviations of one run in 85% of cases.
_DEVIATIONS_BETWEEN_RUNS = 3
_IN_A_SLOT: tuple[Phase, ...] = ("model_load", "prefill", "decode", "model_unsplit")


class AccountEntry(NamedTuple):
    rule: Rule
    phase: Phase
    domain: Domain
    claims: Claims


class Account:
    def __init__(self, timeline: Timeline, runs: ModelRuns, critical_ns: Sequence[int]) -> None:
        self.timeline = timeline
        self.runs = runs
        self.critical_ns = critical_ns
        totals_ns: dict[Phase, int] = defaultdict(int)
        for span, owned_ns in zip(timeline.spans, critical_ns, strict=True):
            totals_ns[span.phase] += owned_ns
        self.phases_ns = {phase: totals_ns[phase] for phase in PHASES if totals_ns[phase]}

        # Spans off the critical path are accounted for too: a change may put them on it.
        self.intervals = [
            PhaseInterval(timeline, index, critical_ns[index], call_index, runs)
            for index, call_index in enumerate(enclosing_calls(timeline))
        ]
        self._of_calls: dict[Phase, list[PhaseInterval]] = defaultdict(list)
        grouped: dict[tuple[Rule, Phase, Domain, Hashable], list[Claim]] = defaultdict(list)
        for interval in self.intervals:
            if interval.call:
                self._of_calls[interval.phase].append(interval)
            for rule, claim in _share_out(interval):
                grouped[rule, interval.phase, rule.domain(interval), rule.subject(interval)].append(claim)
        entries = (
            AccountEntry(rule, phase, domain, Claims(claims))
            for (rule, phase, domain, _), claims in grouped.items()
        )
        self.entries = sorted(entries, key=lambda entry: -entry.claims.seconds)

    def in_phase(self, phase: Phase) -> list[PhaseInterval]:
        """The intervals of model calls."""
        return self._of_calls[phase]

    def saved_s(self, savings: Savings) -> Estimate:
        """By how much the request would have been shorter."""
        figures = []
        for bound, name in enumerate(Estimate._fields):
            shares = {index: saving[bound] if saving[bound] < 1 else 1 for index, saving in savings.items()}
            # At worst, those ahead in a queue are other agents' requests, which the change does not touch.
            if self._waits and name != "low":
                shares |= self._shorter_queues(shares)
            figures.append(self._replay.saved_s(shares))
        margin_s = math.hypot(_RUN_TO_RUN * figures[0], min(self._noise_s, abs(figures[0])))
        total_s = self.timeline.root.duration_s
        low_s, high_s = min(*figures, figures[0] - margin_s), max(*figures, figures[0] + margin_s)
        return Estimate(min(figures[0], total_s), min(low_s, total_s), min(high_s, total_s))

    @cached_property
    def _noise_s(self) -> float:
        """By how much the engine's work differs between two runs anyway, as its baseline shows."""
        timed = (one for one in self.intervals if one.phase in ("prefill", "decode"))
        return _DEVIATIONS_BETWEEN_RUNS * sum(one.critical_s * one.usual.spread for one in timed if one.usual)

    @cached_property
    def _replay(self) -> Replay:
        return Replay(self.timeline.spans, self.critical_ns)

    @cached_property
    def _waits(self) -> list[Claim]:
        return [
            claim for entry in self.entries if entry.rule.cause.name == "overload" for claim in entry.claims
        ]

    def _shorter_queues(self, shares: Mapping[int, float]) -> dict[int, float]:
        """A wait is the work of those ahead, so it shrinks as that work does."""
        saved_ns: dict[Phase, float] = defaultdict(float)
        for index, share in shares.items():
            saved_ns[self.timeline.spans[index].phase] += share * self.critical_ns[index]
        # Where those ahead were another process's, this request's own work is the best guide to theirs.
        ahead_ns = self.timeline.ahead_ns or self.phases_ns
        shorter = {}
        for interval, share, _ in self._waits:
            held = _IN_A_SLOT if interval.phase == "engine_queue" else set(PHASES) - set(WAITING_PHASES)
            work_ns = {phase: ns for phase, ns in ahead_ns.items() if phase in held and ns}
            gone = sum(
                ns * saved_ns[phase] / self.phases_ns[phase]
                for phase, ns in work_ns.items()
                if saved_ns[phase]
            )
            own = shares.get(interval.index, 0)
            shorter[interval.index] = own + (1 - own) * share * gone / (sum(work_ns.values()) or NS_PER_S)
        return shorter


def _share_out(interval: PhaseInterval) -> list[tuple[Rule, Claim]]:
    claims = []
    for rule in RULES_BY_PHASE[interval.phase]:
        if interval.left <= 0:
            break
        if (share := rule.claim(interval)) > _NEGLIGIBLE:
            share = interval.left if interval.left - share <= _NEGLIGIBLE else share
            claims.append((rule, Claim(interval, share, interval.left)))
            interval.left -= share
            if rule.order < Order.AVOIDABLE:
                interval.disturbed += share
            if Order.SHARING <= rule.order < Order.AVOIDABLE:
                interval.batched += share
            if rule.order < Order.THROTTLING or rule.order == Order.UNEXPLAINED_STALLS:
                interval.stalled += share
    return claims
