"""From a timeline, readings and model facts to a verdict. Pure: no clock and no I/O."""

from __future__ import annotations

from collections.abc import Mapping

from meshtrace.diagnosis.case import Case, Finding
from meshtrace.diagnosis.cautions import cautions
from meshtrace.diagnosis.rules import RULES
from meshtrace.diagnosis.usage import usage
from meshtrace.performance.critical_path import critical_times_ns
from meshtrace.records.conditions import ModelRun
from meshtrace.records.hardware import Readings
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import Timeline
from meshtrace.records.verdict import Assessment, Diagnosis

_DOMAIN_NAMES = {"hbm": "HBM", "pcie": "PCIe", "dram": "DRAM", "network": "the network"}


def diagnose(
    timeline: Timeline, readings: Mapping[str, Readings], facts: Mapping[tuple[str, str], ModelFacts]
) -> Diagnosis:
    """`readings` is keyed by an engine's endpoint, `facts` by endpoint and model."""
    return assess(timeline, readings, facts).diagnosis


def assess(
    timeline: Timeline, readings: Mapping[str, Readings], facts: Mapping[tuple[str, str], ModelFacts]
) -> Assessment:
    """The verdict, with the critical path and the hardware figures behind it."""
    case = Case(timeline, readings, facts)
    finding = next(found for rule in RULES[case.phase] if (found := rule(case)))
    diagnosis = Diagnosis(
        phase=case.phase,
        share=case.share,
        domain=finding.domain,
        cause=finding.cause,
        summary=_summary(case, finding),
        detail=finding.detail,
        evidence=(case.phase_evidence(), *finding.evidence),
        levers=tuple(finding.levers),
        warnings=cautions(case),
    )
    return Assessment(
        timeline,
        critical_times_ns(timeline.spans),
        case.phases_ns,
        diagnosis,
        usage(case),
        {key: ModelRun(one) for key, one in facts.items()},
    )


def _summary(case: Case, finding: Finding) -> str:
    domain = f" in {_DOMAIN_NAMES[finding.domain]}" if finding.domain in _DOMAIN_NAMES else ""
    cause = "cause unknown" if finding.cause == "unknown" else finding.cause
    return f"bound by {case.phase} ({case.share:.0%}){domain}: {cause}"
