"""From a timeline and the conditions of its model calls to a verdict. Pure: no clock and no I/O."""

from __future__ import annotations

from collections.abc import Sequence

from meshtrace.diagnosis.account import Account
from meshtrace.diagnosis.actions import actions
from meshtrace.diagnosis.rivals import delays
from meshtrace.diagnosis.warnings import warnings
from meshtrace.performance.critical_path import critical_times_ns
from meshtrace.records.conditions import ModelRuns
from meshtrace.records.timeline import Phase, Timeline
from meshtrace.records.verdict import Assessment, Diagnosis, Domain, Evidence, Part, Usage
from meshtrace.units import NS_PER_S

_DOMAIN_NAMES = {"hbm": "HBM", "pcie": "PCIe", "nvlink": "NVLink", "dram": "DRAM", "network": "the network"}
# Where a phase's name would tell a reader nothing, the summary says what took the time.
_PHASE_NAMES = {"other": "time outside any marker", "model_unsplit": "a model call"}
_CULPRITS = {
    "slow_tool": "tool {}",
    "slow_dependency": "calls to {}",
    "app_code": "the app's own code",
    "call_failed": "a failed model call",
    "retries": "failed attempts at {}",
    "event_loop_blocked": "a blocked event loop",
}


def assess(timeline: Timeline, runs: ModelRuns, critical_ns: Sequence[int] | None = None) -> Assessment:
    """A stored request brings its own `critical_ns`, since it no longer lists every pause."""
    return conclude(Account(timeline, runs, critical_ns or critical_times_ns(timeline.spans)))


def conclude(account: Account, usage: Sequence[Usage] = ()) -> Assessment:
    timeline, phases_ns = account.timeline, account.phases_ns
    # Entries come largest first, so each part has the detail of its largest.
    seconds: dict[tuple[Phase, Domain, str], float] = {}
    firsts = {}
    for entry in account.entries:
        key = entry.phase, entry.domain, entry.rule.cause.name
        if key in seconds:
            seconds[key] += entry.claims.seconds
        elif entry.claims.seconds or not seconds:
            seconds[key], firsts[key] = entry.claims.seconds, (entry, entry.rule.explain(entry.claims))
    parts = (Part(*key, seconds[key], finding.detail) for key, (_, finding) in firsts.items())
    breakdown = sorted(parts, key=lambda part: -part.seconds)

    phase = max(phases_ns, key=phases_ns.__getitem__, default=breakdown[0].phase)
    phase_s = phases_ns.get(phase, 0) / NS_PER_S
    share = phase_s / timeline.root.duration_s if phases_ns else 1.0
    part = next(part for part in breakdown if part.phase == phase)
    binding, finding = firsts[phase, part.domain, part.cause]
    warned, subject = warnings(account), binding.rule.names(binding.claims)
    ranked = actions(account, binding, warned)
    diagnosis = Diagnosis(
        phase=phase,
        share=share,
        domain=part.domain,
        cause=part.cause,
        summary=_summary(part, share, binding.claims.seconds / (timeline.root.duration_s or 1), subject),
        detail=part.detail,
        evidence=(Evidence("phase_time", phase_s, "s", "measured"), *finding.evidence),
        levers=tuple(action.text for action in ranked),
        warnings=warned,
        breakdown=tuple(breakdown),
        actions=ranked,
        subject=subject,
        delays=delays((one.rule, one.claims) for one in account.entries),
    )
    return Assessment(timeline, tuple(account.critical_ns), phases_ns, diagnosis, tuple(usage), account.runs)


def _summary(part: Part, share: float, subject_share: float, subject: str) -> str:
    if part.cause in _CULPRITS and part.seconds:
        return f"bound by {_CULPRITS[part.cause].format(subject)} ({subject_share:.0%}): {part.cause}"
    domain = f" in {_DOMAIN_NAMES[part.domain]}" if part.domain in _DOMAIN_NAMES else ""
    cause = "cause unknown" if part.cause == "unknown" else part.cause
    return f"bound by {_PHASE_NAMES.get(part.phase, part.phase)} ({share:.0%}){domain}: {cause}"
