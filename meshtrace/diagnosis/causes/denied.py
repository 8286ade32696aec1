"""The engine is denied its CPU time or its memory."""

from __future__ import annotations

import math
from collections.abc import Iterator

from meshtrace import units
from meshtrace.diagnosis.rule import Alert, Cause, Claims, Finding, Proposal, Rule, Turn
from meshtrace.diagnosis.stretch import Stretch
from meshtrace.performance.shares import clamp, ramp
from meshtrace.records.conditions import CpuConditions
from meshtrace.records.verdict import Evidence

_MOST_LOST = 0.98
# A neighbour takes from the engine no more than it gets, give or take the error of the two readings.
_DISPLACED_PER_NEIGHBOUR_CORE = 1.25
# The engine's helper threads wait behind its own spinning workers. That stalls nothing until a whole
# worker is without a core.
_OWN_WAIT_S_PER_S = (0.8, 1.3)
# With less than most of one core at work, the engine is waiting for something else.
_WORKING_CORES = (0.3, 0.6)
# While its GPU stays busy, an engine loses nothing by waiting for a core.
_GPU_BUSY_SHARES = (0.8, 0.6)
# A disk is at least ten times slower than DRAM, so a tenth of the weights from it is most of the step.
_PAGED_WEIGHT_SHARES = (0.01, 0.1)
_FAULT_S = 100e-6  # On the fastest disks.


def worked_steadily(stretch: Stretch) -> float:
    """How far the readings show an engine at work on the CPU, with those that these rules need."""
    cpu = stretch.conditions.cpu
    if cpu.run_queue_s_per_s is None:
        return 0
    working = ramp(max(cpu.engine_cores or 0, cpu.engine_cores_at_most or 0), *_WORKING_CORES)
    # `model_call` may describe an engine in another process. No pressure means that nothing waited.
    declared = stretch.facts.device == "cpu" and stretch.call and stretch.call.engine == "custom"
    return max(working, ramp(cpu.pressure, 0.5, 0.25)) if declared and cpu.pressure is not None else working


def _needs_the_cpu(stretch: Stretch) -> float:
    conditions = stretch.conditions
    if conditions.processor == "gpu":
        busy = conditions.gpu.busy if conditions.gpu else None
        return 0 if busy is None else ramp(busy, *_GPU_BUSY_SHARES) * (1 - busy)
    return conditions.processor == "cpu" and stretch.call is not None


def _lost(stretch: Stretch, estimate: float, least: float, most: float) -> float:
    used = stretch.bandwidth(stretch.left_step_s) if stretch.phase == "decode" else None
    room = clamp(1 - ((used and used.share) or 0), 0, _MOST_LOST)  # No step outruns its memory.
    return _needs_the_cpu(stretch) * stretch.lost_share(
        min(estimate, room), min(least, room), min(most, room)
    )


class CpuQuota(Rule):
    cause = Cause(
        "cpu_quota",
        "the engine is throttled by its CPU limit",
        "The engine's cgroup was throttled. The seconds are the share of CPU time that the limit withheld.",
        "Raise the container's CPU limit, or run fewer threads.",
        "#a61e4d",
        "real engines",
        Alert("CpuQuota", "The trace gives the limit, and the share of CPU time that it withheld."),
    )
    phases = ("prefill", "decode")
    turn = Turn.DENIED + 1

    def claim(self, stretch: Stretch) -> float:
        withheld = _withheld_share(stretch.conditions.cpu)
        return withheld and _lost(stretch, withheld, withheld / 2, 1.5 * withheld)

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
        wanted = math.ceil((cpu.quota_cores or 0) + (cpu.throttled_s_per_s or 0) - 0.25)
        text = f"Raise the engine's CPU limit to {units.plural(max(wanted, 1), 'core')}"
        yield claims.removal("raise_cpu_limit", text, "modelled")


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
        Alert("Paging", "Compare the model's size with the DRAM limit on the Four domains dashboard."),
    )
    phases = ("prefill", "decode")
    turn = Turn.DENIED + 2

    def claim(self, stretch: Stretch) -> float:
        cpu = stretch.conditions.cpu
        if not cpu.major_faults_per_s:
            return 0
        passes = max(stretch.steps if stretch.phase == "decode" else 1, 1)  # A prefill reads them once.
        weights_per_s = (stretch.facts.step_bytes or math.inf) * passes / stretch.duration_s
        from_disk = (cpu.disk_bytes_per_s or 0) / weights_per_s * clamp(cpu.major_faults_per_s)
        estimate = max(
            0.75 * ramp(from_disk, *_PAGED_WEIGHT_SHARES), min(cpu.major_faults_per_s * _FAULT_S, 0.75)
        )
        return _lost(stretch, estimate, estimate / 2, 3 * estimate)

    def explain(self, claims: Claims) -> Finding:
        cpu, weights = claims.main.conditions.cpu, claims.main.facts.step_bytes
        evidence = [Evidence("major_faults", cpu.major_faults_per_s or 0, "{fault}/s", "measured")]
        detail = f"the engine took {units.number(cpu.major_faults_per_s or 0)} major page faults a second"
        if cpu.disk_bytes_per_s:
            evidence.append(Evidence("disk_read", cpu.disk_bytes_per_s, "By/s", "measured"))
            detail += f" and read {units.rate(cpu.disk_bytes_per_s)} from disk"
        return Finding(detail + (f"; its weights take {units.size(weights)}" if weights else ""), evidence)

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        yield claims.removal("more_ram", "Give the engine enough RAM to hold its weights", "modelled")


class CpuContention(Rule):
    cause = Cause(
        "cpu_contention",
        "the engine's threads wait for a core",
        "The engine's threads waited in the run queue while other processes ran, or the hypervisor took "
        "CPU time. Its threads meet after every operation, so one that waits holds up all. The seconds "
        "follow from that, or from the baseline.",
        "Move other work off the engine's cores, or give it more cores.",
        "#8d6e63",
        "real engines",
        Alert(
            "CpuContention", "The trace gives the cores that other work took. `top` on that host names it."
        ),
    )
    phases = ("prefill", "decode")
    turn = Turn.DENIED + 3

    def claim(self, stretch: Stretch) -> float:
        cpu = stretch.conditions.cpu
        waiting, running = sum(_waits(cpu)), cpu.engine_cores or 0
        if not waiting:
            return 0
        threads = max(waiting + running, 1)
        each = waiting / threads  # The share of its time in which one thread waits.
        if cpu.throttled_s_per_s:  # A throttled thread is in the run queue too, and that is counted already.
            each *= 1 - ramp(_withheld_share(cpu), 0, 0.2)
            waiting = each * threads
        any_thread = 1 - (1 - each) ** threads  # Were their waits independent.
        # Only decode's operations are far shorter than a time slice, so that each wait is felt in full.
        other_bound = min(waiting, 1) if stretch.phase == "decode" else each
        return _lost(stretch, (any_thread + other_bound) / 2, 0.8 * each, 2 * waiting)

    def explain(self, claims: Claims) -> Finding:
        cpu = claims.main.conditions.cpu
        neighbours, own, stolen = _waits(cpu)
        if stolen > neighbours + own:
            return Finding(
                f"the hypervisor withheld {cpu.stolen_share:.0%} of this machine's CPU time",
                [Evidence("cpu_steal", stolen, "s/s", "measured")],
            )
        running, waiting = cpu.engine_cores or 0, cpu.run_queue_s_per_s or 0
        rival = f"other processes had {cpu.neighbour_cores or 0:.1f}"
        if own > neighbours:
            rival = f"its own threads wanted {running + waiting:.1f}"
        return Finding(
            f"the engine's threads waited {waiting:.2f} s for a core in every second; "
            f"it had {running:.1f} cores, and {rival}",
            [
                Evidence("run_queue_wait", waiting, "s/s", "measured"),
                Evidence("engine_cores", running, "{core}", "measured"),
                Evidence("neighbour_cores", cpu.neighbour_cores or 0, "{core}", "derived"),
            ],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        stretch, cpu = claims.main, claims.main.conditions.cpu
        neighbours, own, stolen = _waits(cpu)
        if stolen > neighbours + own:
            yield claims.removal(
                "dedicated_cores", "Move the engine to a machine with dedicated cores", "modelled"
            )
        elif neighbours >= own:
            yield claims.removal("free_cores", "Move other work off the engine's cores", "modelled")
        else:  # Its thread setting may equal the cores already: its other processes need one too.
            wanted = math.ceil((cpu.engine_cores or 0) + (cpu.run_queue_s_per_s or 0))
            text = f"Give the engine {wanted} cores, one for each of its busy threads"
            yield claims.removal("more_cores", text, "modelled")
            threads = min(round(cpu.engine_cores or 0), (stretch.facts.threads or cpu.usable_cores or 0) - 1)
            if threads > 0:
                text = f"Run {units.plural(threads, 'compute thread')}{stretch.setting('threads')}"
                yield Proposal("fewer_threads", text)


def _waits(cpu: CpuConditions) -> tuple[float, float, float]:
    """Thread-seconds lost in each second: to other processes, to the engine itself, to the hypervisor."""
    waiting = cpu.run_queue_s_per_s or 0
    neighbours = min(waiting, _DISPLACED_PER_NEIGHBOUR_CORE * (cpu.neighbour_cores or 0))
    own, stolen_share = waiting - neighbours, min(cpu.stolen_share or 0, 0.9)
    stolen = (cpu.engine_cores or 0) * stolen_share / (1 - stolen_share)
    return neighbours, own * ramp(own, *_OWN_WAIT_S_PER_S), stolen


RULES = (CpuQuota(), Paging(), CpuContention())
