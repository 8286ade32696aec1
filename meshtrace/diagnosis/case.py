"""One request, laid out for the rules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from meshtrace.diagnosis.work import Work
from meshtrace.performance.critical_path import critical_path
from meshtrace.records.hardware import Readings
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import IN_PROCESS, PHASES, Phase, Span, Timeline
from meshtrace.records.verdict import Domain, Evidence
from meshtrace.units import NS_PER_S


@dataclass(frozen=True)
class Finding:
    domain: Domain
    cause: str
    detail: str
    evidence: Sequence[Evidence]
    levers: Sequence[str]


def unknown(detail: str, evidence: Sequence[Evidence], *levers: str) -> Finding:
    return Finding("unknown", "unknown", detail, evidence, levers)


class Case:
    def __init__(
        self,
        timeline: Timeline,
        readings: Mapping[str, Readings],
        facts: Mapping[tuple[str, str], ModelFacts],
    ) -> None:
        self.timeline = timeline
        self.spans = timeline.spans
        self.readings = readings
        self.facts = facts
        self.path = critical_path(self.spans)

        self._owned_ns: dict[int, int] = defaultdict(int)
        totals_ns: dict[Phase, int] = defaultdict(int)
        for segment in self.path:
            self._owned_ns[segment.span] += segment.end_ns - segment.start_ns
            totals_ns[self.spans[segment.span].phase] += segment.end_ns - segment.start_ns
        self.phases_ns = {phase: totals_ns[phase] for phase in PHASES if phase in totals_ns}
        self.phase: Phase = max(self.phases_ns, key=totals_ns.__getitem__, default="other")
        self.phase_s = self.phases_ns.get(self.phase, 0) / NS_PER_S
        self.share = self.phase_s / timeline.root.duration_s if self.path else 1.0
        self._works: dict[Phase, Work] = {}

    def phase_evidence(self) -> Evidence:
        return Evidence("phase_time", self.phase_s, "s", "measured")

    def binding_spans(self) -> list[tuple[Span, float]]:
        """The spans of the binding phase, each with its seconds on the critical path."""
        return [
            (self.spans[index], owned_ns / NS_PER_S)
            for index, owned_ns in self._owned_ns.items()
            if self.spans[index].phase == self.phase
        ]

    @cached_property
    def work(self) -> Work:
        return self.work_in(self.phase)

    def work_in(self, phase: Phase) -> Work:
        """The work of the one model that took most of a phase. Two models' figures are never mixed."""
        if phase not in self._works:
            self._works[phase] = self._gather(phase)
        return self._works[phase]

    def _gather(self, phase: Phase) -> Work:
        by_model: dict[tuple[str, str], list[tuple[int, int | None]]] = defaultdict(list)
        for index in self._owned_ns:
            if self.spans[index].phase == phase:
                owner = self._enclosing_call(index)
                call = None if owner is None else self.spans[owner].call
                by_model[call.key if call else (IN_PROCESS, "")].append((index, owner))
        key = max(
            by_model,
            key=lambda model: sum(self._owned_ns[index] for index, _ in by_model[model]),
            default=(IN_PROCESS, ""),
        )
        owners = dict.fromkeys(owner for _, owner in by_model[key] if owner is not None)
        return Work(
            [self.spans[index] for index, _ in by_model[key]],
            [call for owner in owners if (call := self.spans[owner].call)],
            self.facts.get(key, ModelFacts()),
            self.readings.get(key[0]),
        )

    def _enclosing_call(self, index: int | None) -> int | None:
        while index is not None and self.spans[index].call is None:
            index = self.spans[index].parent
        return index
