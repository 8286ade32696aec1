"""Decode on a CPU. Loads overlap arithmetic there, so a step belongs to whichever of the two binds."""

from __future__ import annotations

from collections.abc import Iterator

from meshtrace.diagnosis import setting_gains
from meshtrace.diagnosis.causes import steady
from meshtrace.diagnosis.causes.throttling import worked_steadily
from meshtrace.diagnosis.phase_interval import Bandwidth, PhaseInterval, remembered
from meshtrace.diagnosis.rule import Claims, Finding, Order, Proposal, Rule
from meshtrace.performance.shares import clamp, ramp
from meshtrace.records.verdict import Evidence

# A kernel that only waits for memory comes within a quarter of a plain streaming read. Well below that,
# arithmetic binds. In between, both do.
_SATURATED_SHARES = (0.6, 0.76)
# A shared host's bandwidth drifts from second to second. Fitted to rough ceilings beside full ones.
_ROUGH_CEILING_ERROR = 1.25
# A model must be a few times the last-level cache before most of its reads have to reach DRAM.
_CACHE_MULTIPLES = (1.5, 2.5)
# A batch may miss the kernels that are tuned for one sequence, but costs little more than taking turns.
_MOST_COST_OF_A_SEQUENCE = 1.5


def beyond_the_cache(interval: PhaseInterval) -> float:
    cache_bytes = interval.conditions.cpu.cache_bytes
    return ramp(interval.step.size_bytes / cache_bytes, *_CACHE_MULTIPLES) if cache_bytes else 1


def within_calibration(interval: PhaseInterval) -> float:
    """A ceiling measured on fewer cores than the engine uses is too low."""
    cpu = interval.conditions.cpu
    return ramp((cpu.engine_cores or 0) - cpu.calibrated_cores, 0.75, 0.25) if cpu.calibrated_cores else 1


def saturation(interval: PhaseInterval, drawn_share: float) -> tuple[float, float]:
    """The least and the most of a step that memory binds. They differ where the ceiling is rough."""
    error = _ROUGH_CEILING_ERROR if interval.conditions.cpu.dram_ceiling_is_rough else 1
    return ramp(drawn_share / error, *_SATURATED_SHARES), ramp(drawn_share * error, *_SATURATED_SHARES)


@remembered
def _dram(interval: PhaseInterval) -> Bandwidth | None:
    """As a lone call would draw it, since the others' share of the step has gone to `batching`."""
    used = (
        interval.bandwidth(interval.steady_step_s, interval.own_step)
        if interval.conditions.processor == "cpu"
        else None
    )
    return used if used and used.share else None


def _drawn_share(interval: PhaseInterval) -> float:
    used = _dram(interval)
    return (used and used.share) or 0


def _explain(interval: PhaseInterval, finding: str) -> Finding:
    step_s = interval.steady_step_s
    used = _dram(interval)
    assert used
    when = "without the other delays, " if interval.disturbed >= 0.05 else ""
    evidence = [*used.evidence(), *interval.decode_evidence()]
    if cores := interval.conditions.cpu.engine_cores:
        evidence.append(Evidence("engine_cores", cores, "{core}", "measured"))
    return Finding(f"{finding}{when}{interval.describe_bandwidth(used, step_s)}", evidence)


class CpuBatching(steady.Batching):
    """Also for an engine whose hardware is hidden, where only the baseline can size it."""

    order = Order.SHARING

    def claim(self, interval: PhaseInterval) -> float:
        others, step_s = interval.other_sequences / interval.own_step.batch, interval.left_step_s
        if not others or not step_s or interval.device:
            return 0
        estimate = 0.0
        if interval.conditions.processor == "cpu":
            # The weights are read once for all. The arithmetic is each sequence's own.
            ceiling = interval.conditions.cpu.dram_ceiling_bytes_per_s
            reading = clamp(interval.own_step.size_bytes / ceiling / step_s) if ceiling else 0.25
            estimate = (1 - reading) * others / (others + 1)
        return interval.lost_share(estimate, 0, 1 - 1 / (1 + _MOST_COST_OF_A_SEQUENCE * others))


class DramSaturated(Rule):
    cause = steady.SATURATED
    phases = ("decode",)
    domains = ("dram",)

    def claim(self, interval: PhaseInterval) -> float:
        used = _dram(interval)
        if used is None:
            return 0
        sure = 1 if used.source == "measured" else beyond_the_cache(interval) * within_calibration(interval)
        return (1 - interval.disturbed) * saturation(interval, used.share or 0)[0] * used.plausible * sure

    def explain(self, claims: Claims) -> Finding:
        return _explain(claims.main, "")

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        yield from setting_gains.on_a_cpu(claims, _drawn_share)
        text = "Use faster memory: more DRAM channels, or a GPU that holds the model"
        yield Proposal("faster_memory", text, kind="hardware")


class DecodeCompute(Rule):
    cause = steady.COMPUTE
    phases = ("decode",)
    order = Order.WORK + 1

    def claim(self, interval: PhaseInterval) -> float:
        used = _dram(interval)
        if used is None:
            return 0
        unsaturated = 1 - saturation(interval, used.share or 0)[1]
        return (1 - interval.disturbed) * unsaturated * worked_steadily(interval)

    def explain(self, claims: Claims) -> Finding:
        return _explain(claims.main, "arithmetic sets the pace, not memory: ")

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        yield from setting_gains.on_a_cpu(claims, _drawn_share)
        yield Proposal("faster_cores", "Use more or faster cores, or a GPU", kind="hardware")


RULES = (CpuBatching(), DramSaturated(), DecodeCompute())
