"""The time that steady work loses to a wrong setting."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from meshtrace.diagnosis import tuning
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rule import Claims, Proposal
from meshtrace.engines.options import Setting
from meshtrace.performance.estimate import Estimate
from meshtrace.performance.shares import clamp


def thread_setting(interval: PhaseInterval) -> Setting:
    option = interval.engine.options.get("batch_threads") if interval.phase == "prefill" else None
    return (
        "batch_threads"
        if option and (option.default or option.count(interval.served.settings))
        else "threads"
    )


def thread_action(direction: str, interval: PhaseInterval) -> str:
    """Each of the two settings has an id of its own, so that their gains are not added up."""
    return f"{direction}_{thread_setting(interval)}"


def at_best(
    action: str, fault: tuning.Fault, claims: Claims, gone: Callable[[PhaseInterval], float]
) -> Proposal:
    """`gone` is the share of the work that the mechanism removes at best. Fixed costs keep some of that."""
    most = {interval.index: share * gone(interval) for interval, share, _ in claims}
    savings = {index: Estimate(0.8 * share, 0.3 * share, share) for index, share in most.items()}
    return Proposal(action, fault.reason, savings, "modelled").by_setting(fault.change)


def on_a_cpu(claims: Claims, floor: Callable[[PhaseInterval], float] = lambda _: 0) -> Iterator[Proposal]:
    """`floor` is the share of the time that reading the weights needs, however many cores there are."""
    main = claims.main
    engine, facts, setting = main.engine, main.served, thread_setting(main)
    if fault := tuning.too_few_threads(engine, facts, main.conditions.cpu, setting):
        used = (tuning.threads_of(engine, facts, setting) or 1) / int(fault.change.proposed or 1)
        yield at_best(thread_action("more", main), fault, claims, lambda one: 1 - clamp(floor(one), used, 1))
    elif fault := tuning.too_many_threads(engine, facts, main.conditions.cpu, setting):
        # Threads that sleep while they wait for each other show no run queue, so their cost is not known.
        yield Proposal(thread_action("fewer", main), fault.reason).by_setting(fault.change)
    if fault := tuning.slow_cpu_type(engine, facts):  # Twice the products in an instruction.
        yield at_best("native_type", fault, claims, lambda _: 0.5)
