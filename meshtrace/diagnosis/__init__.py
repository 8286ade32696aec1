"""From a timeline and the conditions of its model calls to a verdict. Pure: no clock and no I/O."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from meshtrace.diagnosis.account import Account
from meshtrace.diagnosis.actions import actions
from meshtrace.diagnosis.warnings import warnings
from meshtrace.performance.critical_path import critical_times_ns
from meshtrace.records.conditions import ModelRuns
from meshtrace.records.timeline import Timeline
from meshtrace.records.verdict import Assessment, Diagnosis, Evidence, Part, Usage
from meshtrace.units import NS_PER_S

_DOMAIN_NAMES = {"hbm": "HBM", "pcie": "PCIe", "dram": "DRAM", "network": "the network"}


def assess(timeline: Timeline, runs: ModelRuns, critical_ns: Sequence[int] | None = None) -> Assessment:
    """A stored request brings its own `critical_ns`, since it no longer lists every pause."""
    return conclude(Account(timeline, runs, critical_ns or critical_times_ns(timeline.spans)))


def conclude(account: Account, usage: Sequence[Usage] = ()) -> Assessment:
    timeline, phases_ns = account.timeline, account.phases_ns
    # Entries come largest first, so each part has the detail of its largest.
    parts: dict[tuple[str, str, str], Part] = {}
    firsts = {}
    for entry in account.entries:
        key = entry.phase, entry.domain, entry.rule.cause.name
        if key in parts:
            parts[key] = replace(parts[key], seconds=parts[key].seconds + entry.claims.seconds)
        elif entry.claims.seconds or not parts:
            finding = entry.rule.explain(entry.claims)
            parts[key] = Part(entry.phase, entry.domain, key[2], entry.claims.seconds, finding.detail)
            firsts[key] = entry, finding
    breakdown = sorted(parts.values(), key=lambda part: -part.seconds)

    phase = max(phases_ns, key=phases_ns.__getitem__, default=breakdown[0].phase)
    phase_s = phases_ns.get(phase, 0) / NS_PER_S
    share = phase_s / timeline.root.duration_s if phases_ns else 1.0
    part = next(part for part in breakdown if part.phase == phase)
    binding, finding = firsts[phase, part.domain, part.cause]
    ranked = actions(account, binding)
    diagnosis = Diagnosis(
        phase=phase,
        share=share,
        domain=part.domain,
        cause=part.cause,
        summary=_summary(part, share),
        detail=part.detail,
        evidence=(Evidence("phase_time", phase_s, "s", "measured"), *finding.evidence),
        levers=tuple(action.text for action in ranked),
        warnings=warnings(account),
        breakdown=tuple(breakdown),
        actions=ranked,
        subject=binding.rule.names(binding.claims),
    )
    return Assessment(timeline, tuple(account.critical_ns), phases_ns, diagnosis, tuple(usage), account.runs)


def _summary(part: Part, share: float) -> str:
    domain = f" in {_DOMAIN_NAMES[part.domain]}" if part.domain in _DOMAIN_NAMES else ""
    cause = "cause unknown" if part.cause == "unknown" else part.cause
    return f"bound by {part.phase} ({share:.0%}){domain}: {cause}"
