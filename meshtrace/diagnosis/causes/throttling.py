"""The engine is denied its CPU time or its memory."""

from __future__ import annotations

import math
from collections.abc import Iterator

from meshtrace import units
from meshtrace.diagnosis import engine_activity, tuning
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rival_actions import move
from meshtrace.diagnosis.rivals import Culprit
from meshtrace.diagnosis.rule import Alert, Cause, Claims, Finding, Order, Proposal, Rule
from meshtrace.diagnosis.setting_gains import thread_action, thread_setting
from meshtrace.performance.estimate import Estimate
from meshtrace.performance.shares import clamp, ramp
from meshtrace.records.conditions import CpuConditions
from meshtrace.records.timeline import Rival
from meshtrace.records.verdict import Evidence

_MOST_LOST = 0.98
# A neighbour takes from the engine no more than it gets, give or take the error of the two readings.
_DISPLACED_PER_NEIGHBOUR_CORE = 1.25
# The engine's helper threads wait behind its own spinning workers. That stalls nothing until a whole
# worker is without a core.
_OWN_WAIT_S_PER_S = (0.8, 1.3)
# The app, meshtrace and a host's daemons take about this much, and nobody can move them.
_NOISE_CORES = 0.25
# While its GPU stays busy, an engine loses nothing by waiting for a core.
_GPU_BUSY_SHARES = (0.8, 0.6)
# A disk is at least ten times slower than DRAM, so a tenth of the weights from it is most of the step.
_PAGED_WEIGHT_SHARES = (0.01, 0.1)
_FAULT_S = 100e-6  # On the fastest disks.


def worked_steadily(interval: PhaseInterval) -> float:
    """How sure it is, from 0 to 1, that the engine worked on the CPU. 0 without its run-queue time."""
    cpu = interval.conditions.cpu
    if cpu.run_queue_s_per_s is None:
        return 0
    working = engine_activity.working(max(cpu.engine_cores or 0, cpu.engine_cores_at_most or 0))
    # `model_call` may describe an engine in another process. No pressure means that nothing waited.
    declared = interval.facts.device == "cpu" and interval.call and interval.call.engine == "custom"
    return max(working, ramp(cpu.pressure, 0.5, 0.25)) if declared and cpu.pressure is not None else working


def _needs_the_cpu(interval: PhaseInterval) -> float:
    conditions = interval.conditions
    if conditions.processor == "gpu":
        busy = conditions.gpu.busy if conditions.gpu else None
        return 0 if busy is None else ramp(busy, *_GPU_BUSY_SHARES) * (1 - busy)
    return conditions.processor == "cpu" and interval.call is not None


def _lost(interval: PhaseInterval, estimate: float, least: float, most: float) -> float:
    used = interval.bandwidth(interval.left_step_s) if interval.phase == "decode" else None
    room = clamp(1 - ((used and used.share) or 0), 0, _MOST_LOST)  # No step outruns its memory.
    if interval.phase == "decode" and interval.other_sequences:
        least = most = estimate  # The baseline is a lone call's, so the batch would count as lost here.
    return _needs_the_cpu(interval) * interval.lost_share(
        min(estimate, room), min(least, room), min(most, room)
    )


class CpuQuota(Rule):
    cause = Cause(
        "cpu_quota",
        "the engine is throttled by its CPU limit",
        "The engine's cgroup was throttled. The seconds are the share of CPU time that the limit withheld.",
        "Run no more threads than the container's CPU limit has cores, or raise the limit.",
        "#a61e4d",
        "real engines",
        Alert("CpuQuota", "The trace gives the limit, and the share of CPU time that it withheld."),
    )
    phases = ("prefill", "decode")
    order = Order.THROTTLING + 1

    def claim(self, interval: PhaseInterval) -> float:
        withheld = _withheld_share(interval.conditions.cpu)
        return withheld and _lost(interval, withheld, withheld / 2, 1.5 * withheld)

    def explain(self, claims: Claims) -> Finding:
        cpu = claims.main.conditions.cpu
        return Finding(
            f"a limit of {units.plural(cpu.quota_cores or 0, 'core')} withheld {_withheld_share(cpu):.0%} "
            "of the CPU time that the engine wanted",
            [
                Evidence("cpu_quota", cpu.quota_cores or 0, "{core}", "measured"),
                Evidence("cpu_throttled", cpu.throttled_s_per_s or 0, "s/s", "measured"),
            ],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        cpu = claims.main.conditions.cpu
        if fault := _too_many_threads(claims.main):
            # Fewer threads get no more CPU time. They save what spinning wasted, which is not measured.
            savings = {one.index: Estimate(share / 2, 0, share) for one, share, _ in claims}
            fewer = Proposal(thread_action("fewer", claims.main), fault.reason, savings, "modelled")
            yield fewer.by_setting(fault.change)
        wanted = math.ceil((cpu.quota_cores or 0) + (cpu.throttled_s_per_s or 0) - 0.25)
        text = f"Raise the engine's CPU limit to {units.plural(max(wanted, 1), 'core')}"
        yield claims.removal("raise_cpu_limit", text, "modelled").of_kind("hardware")


def _withheld_share(cpu: CpuConditions) -> float:
    """Both figures are summed over cores: time withheld, against time granted."""
    throttled = cpu.throttled_s_per_s
    return throttled / (throttled + cpu.quota_cores) if throttled and cpu.quota_cores else 0


class Paging(Rule):
    cause = Cause(
        "paging",
        "weights are read back from disk",
        "The engine took major page faults. The seconds follow from the share of the weights that each step "
        "read from disk, or from the number of faults.",
        "Give the engine more RAM, or use a smaller model.",
        "#862e9c",
        "real engines",
        Alert(
            "Paging", "Compare the model's size with the DRAM limit on the Bandwidth and memory dashboard."
        ),
    )
    phases = ("prefill", "decode")
    order = Order.THROTTLING + 2

    def claim(self, interval: PhaseInterval) -> float:
        cpu = interval.conditions.cpu
        if not cpu.major_faults_per_s:
            return 0
        passes = max(interval.steps if interval.phase == "decode" else 1, 1)  # A prefill reads them once.
        weights_per_s = (interval.facts.step_bytes or math.inf) * passes / interval.duration_s
        from_disk = (cpu.disk_bytes_per_s or 0) / weights_per_s * clamp(cpu.major_faults_per_s)
        estimate = max(
            0.75 * ramp(from_disk, *_PAGED_WEIGHT_SHARES), min(cpu.major_faults_per_s * _FAULT_S, 0.75)
        )
        return _lost(interval, estimate, estimate / 2, 3 * estimate)

    def explain(self, claims: Claims) -> Finding:
        cpu, weights = claims.main.conditions.cpu, claims.main.facts.step_bytes
        evidence = [Evidence("major_faults", cpu.major_faults_per_s or 0, "{fault}/s", "measured")]
        detail = f"the engine took {units.number(cpu.major_faults_per_s or 0)} major page faults a second"
        if cpu.disk_bytes_per_s:
            evidence.append(Evidence("disk_read", cpu.disk_bytes_per_s, "By/s", "measured"))
            detail += f" and read {units.rate(cpu.disk_bytes_per_s)} from disk"
        return Finding(detail + (f"; its weights take {units.size(weights)}" if weights else ""), evidence)

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        size = claims.main.facts.stored_bytes or claims.main.facts.step_bytes
        weights = f"{units.size(size)} of weights" if size else "weights"
        text = f"Give the engine enough RAM for its {weights} and its cache"
        yield claims.removal("more_ram", text, "modelled").of_kind("hardware")


class CpuContention(Rule):
    cause = Cause(
        "cpu_contention",
        "the engine's threads wait for a core",
        "The engine's threads waited in the run queue while other processes ran, or the hypervisor took "
        "CPU time. Its threads meet after every operation, so one that waits holds up all. The seconds "
        "follow from that, or from the baseline.",
        "Run no more threads than the engine has cores, and move other work off those cores.",
        "#8d6e63",
        "real engines",
        Alert(
            "CpuContention", "The trace gives the cores that other work took. `top` on that host names it."
        ),
    )
    phases = ("prefill", "decode")
    order = Order.THROTTLING + 3

    def claim(self, interval: PhaseInterval) -> float:
        cpu = interval.conditions.cpu
        waiting, running = sum(_waits(interval)), cpu.engine_cores or 0
        if not waiting:
            return 0
        threads = max(waiting + running, 1)
        each = waiting / threads  # The share of its time in which one thread waits.
        if cpu.throttled_s_per_s:  # A throttled thread is in the run queue too, and that is counted already.
            each *= 1 - ramp(_withheld_share(cpu), 0, 0.2)
            waiting = each * threads
        any_thread = 1 - (1 - each) ** threads  # Were their waits independent.
        # Only decode's operations are far shorter than a time slice, so that each wait is felt in full.
        other_bound = min(waiting, 1) if interval.phase == "decode" else each
        return _lost(interval, (any_thread + other_bound) / 2, 0.8 * each, 2 * waiting)

    def explain(self, claims: Claims) -> Finding:
        cpu = claims.main.conditions.cpu
        neighbours, own, stolen = _waits(claims.main)
        if stolen > neighbours + own:
            return Finding(
                f"the hypervisor withheld {cpu.stolen_share:.0%} of this machine's CPU time",
                [Evidence("cpu_steal", stolen, "s/s", "measured")],
            )
        running, waiting = cpu.engine_cores or 0, cpu.run_queue_s_per_s or 0
        waited = waiting / ((running + waiting) or 1)
        why = f"other processes used {cpu.neighbour_cores or 0:.1f} cores beside the engine"
        if own > neighbours:
            fault = _too_many_threads(claims.main)
            wanted = f"the engine wanted {running + waiting:.1f} cores and got {running:.1f}"
            if rival := _on_another_model(claims.main):
                wanted = f"with a second model at work for agent {rival.agent}, {wanted}"
            why = fault.reason if fault else wanted
        return Finding(
            f"{why}, so each of its threads waited {waited:.0%} of the time for a core",
            [
                Evidence("run_queue_wait", waiting, "s/s", "measured"),
                Evidence("engine_cores", running, "{core}", "measured"),
                Evidence("neighbour_cores", cpu.neighbour_cores or 0, "{core}", "derived"),
            ],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        interval, cpu = claims.main, claims.main.conditions.cpu
        neighbours, own, stolen = _waits(interval)
        if fault := _too_many_threads(interval):
            fewer = claims.removal(thread_action("fewer", interval), fault.reason, "modelled")
            yield fewer.by_setting(fault.change)
        if stolen > neighbours + own:
            text = "Move the engine to a machine with dedicated cores"
            yield claims.removal("dedicated_cores", text, "modelled").of_kind("hardware")
        elif neighbours >= own:
            if (cpu.neighbour_cores or 0) >= _NOISE_CORES:
                yield claims.removal("free_cores", "Move other work off the engine's cores", "modelled")
        elif not fault:  # Its threads equal its cores already, and its other processes need one too.
            if (rival := _on_another_model(interval)) and rival.agent != interval.timeline.root.name:
                yield move(Culprit(rival, claims, 1), "modelled")
            wanted = math.ceil((cpu.engine_cores or 0) + (cpu.run_queue_s_per_s or 0))
            text = f"Give the engine {wanted} cores, one for each of its busy threads"
            yield claims.removal("more_cores", text, "modelled").of_kind("hardware")


def _on_another_model(interval: PhaseInterval) -> Rival | None:
    """Each model's process starts a thread for every core."""
    return next((one for one in interval.sharing.rivals if one.is_elsewhere and one.agent), None)


def _too_many_threads(interval: PhaseInterval) -> tuning.Fault | None:
    if interval.conditions.processor != "cpu":
        return None
    cpu, setting = interval.conditions.cpu, thread_setting(interval)
    return tuning.too_many_threads(interval.engine, interval.served, cpu, setting)


def _waits(interval: PhaseInterval) -> tuple[float, float, float]:
    """Thread-seconds lost in each second: to other processes, to the engine itself, to the hypervisor."""
    cpu = interval.conditions.cpu
    waiting = cpu.run_queue_s_per_s or 0
    neighbours = min(waiting, _DISPLACED_PER_NEIGHBOUR_CORE * (cpu.neighbour_cores or 0))
    own, stolen_share = waiting - neighbours, min(cpu.stolen_share or 0, 0.9)
    stolen = (cpu.engine_cores or 0) * stolen_share / (1 - stolen_share)
    workers_wait = 1 if own and _too_many_threads(interval) else ramp(own, *_OWN_WAIT_S_PER_S)
    return neighbours, own * workers_wait, stolen


RULES = (CpuQuota(), Paging(), CpuContention())
