"""Waiting for a slot, in the app or in the engine."""

from __future__ import annotations

from meshtrace import units
from meshtrace.diagnosis.case import Case, Finding
from meshtrace.diagnosis.window import mean
from meshtrace.records.timeline import WAITING_PHASES
from meshtrace.records.verdict import Evidence


def kv_preemption(case: Case) -> Finding | None:
    window = case.work.window
    if window is None:
        return None
    engine = window.readings.engine
    evicted = window.growth(lambda sample: getattr(sample.loads.get(engine), "preemptions", None))
    if not evicted:
        return None
    evidence = [Evidence("preemptions", evicted, "{sequence}", "measured")]
    detail = f"the engine evicted {units.plural(evicted, 'sequence')} for lack of KV memory"
    if (used := mean(load.kv_used_share for load in window.loads())) is not None:
        evidence.append(Evidence("kv_used", used, "1", "measured"))
        detail += f"; its KV cache was {used:.0%} full"
    lever = "fewer or shorter sequences at once"
    if case.work.batch:
        lever += f": {units.number(case.work.batch)} were running, and did not fit"
    return Finding(
        "hbm",
        "kv_preemption",
        detail,
        evidence,
        [lever, "An 8-bit KV cache holds twice as many tokens", "More slots will make it worse"],
    )


def overload(case: Case) -> Finding:
    in_engine = case.phase == "engine_queue"
    detail = (
        f"waited {units.seconds(case.phase_s)} for {'a slot in the engine' if in_engine else 'admission'}"
    )
    evidence = []
    if in_engine:
        ahead = max((call.callers_ahead for call in case.work.calls), default=0)
        evidence.append(Evidence("callers_ahead", ahead, "{call}", "measured"))
        detail += f" behind {units.plural(ahead, 'call')}" if ahead else " behind other processes' calls"
        loads = case.work.window.loads() if case.work.window else []
        if (waiting := mean(load.waiting for load in loads)) is not None:
            evidence.append(Evidence("engine_waiting", waiting, "{call}", "measured"))

    # Where the requests ahead were another process's, this one's own work is the best guide to theirs.
    seen = case.timeline.ahead_ns
    service_ns = {p: ns for p, ns in (seen or case.phases_ns).items() if p not in WAITING_PHASES and ns}
    levers = [
        "limit admission, and reserve a slot for short work"
        if in_engine
        else "turn away or defer work beyond the limit, and reserve a slot for short work"
    ]
    if service_ns:
        phase = max(service_ns, key=service_ns.__getitem__)
        share = service_ns[phase] / sum(service_ns.values())
        whose = "the requests ahead spent" if seen else "once served, it spent"
        detail += f"; {whose} {share:.0%} of the time in {phase}"
        evidence.append(Evidence(f"ahead_{phase}_share", share, "1", "measured" if seen else "derived"))
        levers.append(
            f"Halving {phase} would cut the wait by about {units.seconds(case.phase_s * share / 2)}"
        )
    levers.append("A longer queue will not help")
    return Finding("none", "overload", detail, evidence, levers)
