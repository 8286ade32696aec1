"""The engine is denied its processor. By its speed alone, that looks just like slow memory."""

from __future__ import annotations

from operator import attrgetter

from meshtrace import units
from meshtrace.diagnosis import thresholds
from meshtrace.diagnosis.case import Case, Finding
from meshtrace.diagnosis.window import mean
from meshtrace.diagnosis.work import Work
from meshtrace.records.verdict import Evidence

_THROTTLE_NAMES = {"power_cap": "its power cap", "thermal": "heat", "hardware": "the hardware brake"}


def gpu_throttled(case: Case) -> Finding | None:
    work = case.work
    for gpu in work.placement.gpus:
        readings = work.window.gpu(gpu.uuid) if work.window else []
        slowed = [
            reading
            for reading in readings
            if reading.throttle
            and reading.clock_share is not None
            and reading.clock_share
            < (
                thresholds.POWER_CAPPED_CLOCK_SHARE
                if reading.throttle == "power_cap"
                else thresholds.SLOWED_CLOCK_SHARE
            )
        ]
        clock_share = mean(reading.clock_share for reading in slowed)
        if clock_share and len(slowed) * 2 > len(readings):
            reason = _THROTTLE_NAMES[slowed[-1].throttle or "hardware"]
            return Finding(
                "none",
                "gpu_throttled",
                f"{reason} held the GPU at {clock_share:.0%} of its highest clock",
                [Evidence("gpu_clock_share", clock_share, "1", "measured")],
                [
                    f"fix its power limit or cooling: the full clock is {1 / clock_share:.1f} times as fast",
                    "Tuning the model will not help until then",
                ],
            )
    return None


def cpu_quota(case: Case) -> Finding | None:
    work = case.work
    throttled = work.process_rate("throttled_s")
    quota = work.process.quota_cores if work.process else None
    if not throttled or not quota or not _needs_the_cpu(work):
        return None
    # Both are summed over cores: time withheld, against time granted.
    withheld_share = throttled / (throttled + quota)
    if withheld_share < thresholds.THROTTLED_SHARE:
        return None
    return Finding(
        "none",
        "cpu_quota",
        f"a limit of {units.plural(quota, 'core')} withheld {withheld_share:.0%} of the CPU time it wanted",
        [
            Evidence("cpu_quota", quota, "{core}", "measured"),
            Evidence("cpu_throttled", throttled, "s/s", "measured"),
        ],
        [
            f"raise the CPU limit to {units.number(quota + throttled)} cores, or run fewer threads",
            "Faster memory will not help",
        ],
    )


def paging(case: Case) -> Finding | None:
    work = case.work
    faults_per_s = work.process_rate("major_faults")
    if not faults_per_s or not _needs_the_cpu(work):
        return None
    disk_bytes_per_s = work.process_rate("disk_read_bytes")
    # A prefill reads the weights at least once.
    passes_per_s = work.steps_per_s if case.phase == "decode" else len(work.stages) / work.duration_s
    weights_per_s = (work.facts.step_bytes or 0) * (passes_per_s or 0)
    rereads = weights_per_s and (disk_bytes_per_s or 0) >= thresholds.PAGED_WEIGHT_SHARE * weights_per_s
    if not rereads and faults_per_s < thresholds.PAGING_FAULTS_PER_S:
        return None

    evidence = [Evidence("major_faults", faults_per_s, "{fault}/s", "measured")]
    detail = f"the engine took {units.number(faults_per_s)} major faults a second"
    if disk_bytes_per_s:
        evidence.append(Evidence("disk_read", disk_bytes_per_s, "By/s", "measured"))
        detail += f" and read {units.rate(disk_bytes_per_s)} from disk"
    lever = "more RAM or a smaller model"
    if work.facts.step_bytes:
        lever += f": {units.size(work.facts.step_bytes)} of weights must stay in memory"
    return Finding("none", "paging", detail, evidence, [lever, "More cores will not help"])


def cpu_contention(case: Case) -> Finding | None:
    work = case.work
    if work.window is None or not _needs_the_cpu(work):
        return None
    waiting, running = work.process_rate("run_queue_s") or 0, work.busy_cores or 0
    stolen = work.window.per_second(attrgetter("cpu_steal_s")) or 0
    host_busy = work.window.per_second(attrgetter("cpu_busy_s")) or 0

    others = max(host_busy - running, 0)
    has_neighbour = others >= thresholds.NEIGHBOUR_CORES
    least_wait = thresholds.RUN_QUEUE_S_PER_S if has_neighbour else thresholds.OWN_RUN_QUEUE_S_PER_S
    if waiting >= max(least_wait, thresholds.RUN_QUEUE_SHARE_OF_DEMAND * (waiting + running)):
        detail = (
            f"the engine's threads waited {waiting:.2f} s for a core in every second; "
            f"it had {running:.1f} cores and other work had {others:.1f}"
        )
        evidence = [
            Evidence("run_queue_wait", waiting, "s/s", "measured"),
            Evidence("engine_cores", running, "{core}", "measured"),
            Evidence("neighbour_cores", others, "{core}", "derived"),
        ]
        lever = f"run no more threads than the {running:.1f} cores that the engine gets"
        lever = f"move the neighbour, or {lever}" if has_neighbour else lever
    elif (
        running >= thresholds.WORKING_CORES / 2
        and stolen >= thresholds.STOLEN_SHARE * (stolen + host_busy) > 0
    ):
        detail = f"the hypervisor withheld {stolen / (stolen + host_busy):.0%} of this machine's CPU time"
        evidence = [Evidence("cpu_steal", stolen, "s/s", "measured")]
        lever = "move to dedicated cores, or to a less crowded host"
    else:
        return None
    return Finding("none", "cpu_contention", detail, evidence, [lever, "Faster memory will not help"])


def ruled_out(work: Work) -> bool:
    """Whether the readings that the rules above need were there, and show a CPU that was at work."""
    if work.process_rate("run_queue_s") is None or work.window is None:
        return False
    if _was_working(work):
        return True
    # `model_call` may describe an engine in another process. No pressure means that nothing waited.
    pressure = work.window.per_second(attrgetter("cpu_pressure_s"))
    declared = work.facts.device == "cpu" and all(call.engine == "custom" for call in work.calls)
    return declared and pressure is not None and pressure < thresholds.RUN_QUEUE_S_PER_S


def _was_working(work: Work) -> bool:
    assert work.window is not None
    # A phase shorter than a tick has a diluted rate, so the total over the ticks that touch it counts too.
    spent_s = work.window.growth(work.window.process("cpu_s")) or 0
    return max(work.busy_cores or 0, spent_s / work.duration_s) >= thresholds.WORKING_CORES


def _needs_the_cpu(work: Work) -> bool:
    """While its GPU stays busy, an engine loses nothing by waiting for a core."""
    if work.placement.processor == "gpu":
        return work.gpu_busy is not None and work.gpu_busy < thresholds.GPU_BUSY_SHARE
    return work.placement.processor == "cpu" and bool(work.calls)
