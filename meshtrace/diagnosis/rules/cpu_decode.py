"""Decode on the CPU: each step reads every active weight from DRAM once."""

from __future__ import annotations

from meshtrace.diagnosis import thresholds
from meshtrace.diagnosis.bandwidth import Bandwidth, decode_bandwidth
from meshtrace.diagnosis.case import Case, Finding
from meshtrace.diagnosis.rules import decode_levers as levers
from meshtrace.diagnosis.rules import denied
from meshtrace.diagnosis.work import Work
from meshtrace.records.verdict import Evidence


def saturated(case: Case) -> Finding | None:
    """Needs no check for a denied processor: an engine that reaches the ceiling was not held back."""
    work = case.work
    used = _dram(work)
    if used is None or (used.share or 0) < thresholds.DRAM_SATURATED_SHARE:
        return None
    if used.source == "derived" and (fits_the_cache(work) or outgrew_calibration(work)):
        return None
    return Finding(
        "dram",
        "saturated",
        used.describe(work),
        [*used.evidence(), *work.decode_evidence()],
        [
            levers.fewer_bytes(case, used),
            "Or a GPU that holds the whole model",
            f"Or {levers.shorter_output(case)}",
            "More threads will not help",
        ],
    )


def compute(case: Case) -> Finding | None:
    work = case.work
    used = _dram(work)
    if used is None or (used.share or 0) > thresholds.DRAM_UNSATURATED_SHARE or not denied.ruled_out(work):
        return None
    evidence = [*used.evidence(), *work.decode_evidence()]
    more_cores = "More or faster cores, or a build with this CPU's vector instructions"
    cores, usable = work.busy_cores or 0, work.process.usable_cores if work.process else None
    if cores >= thresholds.WORKING_CORES:
        evidence.append(Evidence("engine_cores", cores, "{core}", "measured"))
        # Half the logical cores is usual: one thread for each physical one.
        if usable and cores < usable / 3:
            more_cores = f"More threads: the engine used {cores:.1f} of {usable} cores"
    return Finding(
        "none",
        "compute",
        f"{used.describe(work)}; the cores set the pace, not the memory",
        evidence,
        [
            levers.shorter_output(case),
            f"{more_cores}; memory allows up to {1 / (used.share or 1):.1f} times this speed",
            *levers.sampling(case),
            "A lower-bit model or faster memory will not help",
        ],
    )


def fits_the_cache(work: Work) -> bool:
    return (work.bytes_per_step or 0) < thresholds.CACHE_MULTIPLE * (work.ceilings.cache_bytes or 0)


def outgrew_calibration(work: Work) -> bool:
    """A ceiling measured on fewer cores than the engine has is too low."""
    return bool(work.ceilings.cores) and round(work.busy_cores or 0) > (work.ceilings.cores or 0)


def _dram(work: Work) -> Bandwidth | None:
    used = decode_bandwidth(work) if work.placement.processor == "cpu" else None
    return used if used and used.share and not used.impossible else None
