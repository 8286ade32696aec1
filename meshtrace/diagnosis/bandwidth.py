"""The bandwidth that decode used, beside the ceiling of the memory that held the weights."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import harmonic_mean
from typing import Literal

from meshtrace import units
from meshtrace.diagnosis import thresholds
from meshtrace.diagnosis.work import Work
from meshtrace.records.verdict import Evidence, Provenance


@dataclass(frozen=True)
class Bandwidth:
    domain: Literal["dram", "hbm"]
    device: str
    bytes_per_s: float
    source: Provenance
    ceiling_bytes_per_s: float | None
    ceiling_source: Provenance

    @property
    def share(self) -> float | None:
        return self.bytes_per_s / self.ceiling_bytes_per_s if self.ceiling_bytes_per_s else None

    @property
    def attainable_bytes_per_s(self) -> float | None:
        if self.ceiling_bytes_per_s and self.ceiling_source == "spec":
            return self.ceiling_bytes_per_s * thresholds.HBM_ATTAINABLE_OF_PEAK
        return self.ceiling_bytes_per_s

    @property
    def impossible(self) -> bool:
        limit = 1.0 if self.ceiling_source == "spec" else thresholds.IMPOSSIBLE_SHARE_OF_CEILING
        return self.source == "derived" and (self.share or 0) > limit

    def evidence(self) -> list[Evidence]:
        found = [Evidence(f"{self.domain}_bandwidth", self.bytes_per_s, "By/s", self.source)]
        if self.ceiling_bytes_per_s:
            ceiling = self.ceiling_bytes_per_s
            found.append(Evidence(f"{self.domain}_ceiling", ceiling, "By/s", self.ceiling_source))
        return found

    def describe(self, work: Work) -> str:
        text = f"{units.rate(self.bytes_per_s)} ({self.source})"
        if self.source == "derived" and work.bytes_per_step and work.steps_per_s:
            steps = units.number(work.steps_per_s)
            text = f"{units.size(work.bytes_per_step)} per token at {steps} tokens/s = {text}"
        if self.ceiling_bytes_per_s:
            owner = "this host's" if self.domain == "dram" else "the GPU's"
            text += f", {self.share:.0%} of {owner} {units.rate(self.ceiling_bytes_per_s)}"
            text += f" ({self.ceiling_source})"
        return text


def decode_bandwidth(work: Work) -> Bandwidth | None:
    if work.window is None:
        return None
    if work.placement.processor == "cpu":
        measured = work.window.per_second(lambda sample: sample.dram_bytes)
        used = work.derived_bytes_per_s if measured is None else measured
        if used is None:
            return None
        source: Provenance = "derived" if measured is None else "measured"
        return Bandwidth("dram", "host", used, source, work.ceilings.dram_bytes_per_s, "measured")
    return _hbm(work) if work.placement.gpus else None


def _hbm(work: Work) -> Bandwidth | None:
    gpus = work.placement.gpus
    # The counter covers the whole device and the tick before each sample.
    measured = None if work.gpu_is_shared else work.gpu_total("hbm_bytes_per_s", thresholds.UTILISATION_LAG_S)
    used = measured
    if used is None and work.derived_bytes_per_s is not None:
        used = work.derived_bytes_per_s * (work.placement.gpu_share or 1)
    if used is None:
        return None

    calibrated = [work.ceilings.hbm_bytes_per_s.get(gpu.uuid) for gpu in gpus]
    peaks = [None if gpu.partitioned else gpu.peak_bytes_per_s for gpu in gpus]
    each = [ceiling for ceiling in (calibrated if all(calibrated) else peaks) if ceiling]
    ceiling = None
    if len(each) == len(gpus):
        ceiling = sum(each) if work.gpus_in_parallel else harmonic_mean(each)
    return Bandwidth(
        "hbm",
        ",".join(gpu.uuid for gpu in gpus),
        used,
        "derived" if measured is None else "measured",
        ceiling,
        "measured" if all(calibrated) else "spec",
    )
