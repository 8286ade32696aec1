"""Predicts a recorded request's time after a change, with the same model as its own actions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from meshtrace.diagnosis import changes
from meshtrace.diagnosis.account import Account, Savings
from meshtrace.diagnosis.actions import proposals
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.performance.estimate import Estimate
from meshtrace.records.verdict import Assessment

_NO_BYTES = "Calls whose bytes per step are not in the journal were left as they were."
_NO_CEILING = "Where no ceiling was known, memory was assumed to bind decode. That is the best case."
_UNPACKING = "On a CPU, a format with fewer bits can be faster or slower. Measure it with `meshtrace bench`."
_NO_ESTIMATE = "There is no estimate for {}, so it was left out. Measure it."


@dataclass
class Change:
    tools: dict[str, float] = field(default_factory=dict)  # What each one's time is multiplied by.
    phases: dict[str, float] = field(default_factory=dict)
    output_tokens: float = 1
    prompt_tokens: float = 1
    weight_bytes: float | None = None  # That a step reads.
    weights: float = 1  # Or their ratio to the present ones.
    bytes_per_s: float | None = None
    actions: set[str] = field(default_factory=set)  # Ids. One with no ":" stands for all of its kind.


class Prediction(NamedTuple):
    duration_s: Estimate
    caveats: tuple[str, ...]


def predict(assessment: Assessment, change: Change) -> Prediction:
    account = Account(assessment.timeline, assessment.runs, assessment.critical_ns)
    caveats: list[str] = []
    saved_s = account.saved_s(changes.combined(*_savings(account, change, caveats)))
    total_s = assessment.timeline.root.duration_s
    durations_s = (max(total_s - one, 0) for one in (saved_s.expected, saved_s.high, saved_s.low))
    return Prediction(Estimate(*durations_s), tuple(dict.fromkeys(caveats)))


def _savings(account: Account, change: Change, caveats: list[str]) -> Iterator[Savings]:
    def factor(interval: PhaseInterval) -> float:
        tool = change.tools.get(interval.tool.name, 1) if interval.phase == "tool" else 1
        return tool * change.phases.get(interval.phase, 1)

    def weights(interval: PhaseInterval) -> float:
        given, present = change.weight_bytes, interval.facts.step_bytes
        return change.weights * (given / present if given and present else 1)

    yield {one.index: Estimate(*[1 - factor(one)] * 3) for one in account.intervals if factor(one) != 1}
    if change.output_tokens != 1:
        yield changes.output_tokens(account, lambda _: change.output_tokens)
    yield changes.prompt_tokens(account, change.prompt_tokens)
    if change.weight_bytes or change.weights != 1 or change.bytes_per_s:
        yield changes.memory(account, weights, change.bytes_per_s)
        for interval in account.in_phase("decode"):
            if not (interval.facts.step_bytes and interval.step_s):
                caveats.append(_NO_BYTES)
            elif not interval.device and not changes.seen_format(interval, weights(interval)):
                known = (
                    interval.conditions.processor == "cpu"
                    and interval.conditions.cpu.dram_ceiling_bytes_per_s
                )
                caveats += [_NO_CEILING] * (not known) + [_UNPACKING] * (weights(interval) != 1)
    for name, proposal in proposals(account).items() if change.actions else ():
        if not change.actions.isdisjoint((name, name.partition(":")[0])):
            yield proposal.savings
            caveats += [] if proposal.savings else [_NO_ESTIMATE.format(name)]
