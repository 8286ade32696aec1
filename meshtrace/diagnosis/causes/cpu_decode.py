"""Decode on a CPU. Loads overlap arithmetic there, so a step belongs to whichever of the two binds."""

from __future__ import annotations

from collections.abc import Iterator

from meshtrace import units
from meshtrace.diagnosis.causes import steady
from meshtrace.diagnosis.causes.denied import worked_steadily
from meshtrace.diagnosis.rule import Claims, Finding, Proposal, Rule, Turn
from meshtrace.diagnosis.stretch import Bandwidth, Stretch
from meshtrace.performance.estimate import Estimate
from meshtrace.performance.shares import clamp, ramp
from meshtrace.records.verdict import Evidence

# A kernel that only waits for memory comes within a quarter of a plain streaming read. Well below that,
# arithmetic binds. In between, both do.
_SATURATED_SHARES = (0.6, 0.76)
# A model must be a few times the last-level cache before most of its reads have to reach DRAM.
_CACHE_MULTIPLES = (1.5, 2.5)
# A batch may miss the kernels that are tuned for one sequence, but costs little more than taking turns.
_MOST_COST_OF_A_SEQUENCE = 1.5


def beyond_the_cache(stretch: Stretch) -> float:
    cache_bytes = stretch.conditions.cpu.cache_bytes
    return ramp(stretch.step.size_bytes / cache_bytes, *_CACHE_MULTIPLES) if cache_bytes else 1


def within_calibration(stretch: Stretch) -> float:
    """A ceiling measured on fewer cores than the engine uses is too low."""
    cpu = stretch.conditions.cpu
    return ramp((cpu.engine_cores or 0) - cpu.calibrated_cores, 0.75, 0.25) if cpu.calibrated_cores else 1


def _dram(stretch: Stretch) -> Bandwidth | None:
    """As a lone call would draw it, since the others' share of the step has gone to `batching`."""
    used = (
        stretch.bandwidth(stretch.steady_step_s, stretch.own_step)
        if stretch.conditions.processor == "cpu"
        else None
    )
    return used if used and used.share else None


def _explain(stretch: Stretch, ending: str) -> Finding:
    step_s = stretch.steady_step_s
    used = _dram(stretch)
    assert used
    when = "undisturbed, " if stretch.disturbed >= 0.05 else ""
    evidence = [*used.evidence(), *stretch.decode_evidence()]
    if cores := stretch.conditions.cpu.engine_cores:
        evidence.append(Evidence("engine_cores", cores, "{core}", "measured"))
    return Finding(f"{when}{stretch.describe_bandwidth(used, step_s)}{ending}", evidence)


class Batching(Rule):
    """Also for an engine whose hardware is hidden, where only the baseline can size it."""

    cause = steady.BATCHING
    phases = ("decode",)
    turn = Turn.SHARING

    def claim(self, stretch: Stretch) -> float:
        others, step_s = stretch.other_sequences / stretch.own_step.batch, stretch.left_step_s
        if not others or not step_s or stretch.device:
            return 0
        estimate = 0.0
        if stretch.conditions.processor == "cpu":
            # The weights are read once for all. The arithmetic is each sequence's own.
            ceiling = stretch.conditions.cpu.dram_ceiling_bytes_per_s
            reading = clamp(stretch.own_step.size_bytes / ceiling / step_s) if ceiling else 0.25
            estimate = (1 - reading) * others / (others + 1)
        return stretch.lost_share(estimate, 0, 1 - 1 / (1 + _MOST_COST_OF_A_SEQUENCE * others))

    def explain(self, claims: Claims) -> Finding:
        return steady.explain_batching(claims)

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        yield steady.more_replicas(claims, measured=False)


class Saturated(Rule):
    cause = steady.SATURATED
    phases = ("decode",)
    domains = ("dram",)

    def claim(self, stretch: Stretch) -> float:
        used = _dram(stretch)
        if used is None:
            return 0
        sure = 1 if used.source == "measured" else beyond_the_cache(stretch) * within_calibration(stretch)
        return (1 - stretch.disturbed) * ramp(used.share or 0, *_SATURATED_SHARES) * used.plausible * sure

    def explain(self, claims: Claims) -> Finding:
        return _explain(claims.main, "")

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        yield Proposal(
            "faster_memory", "Use faster memory: more DRAM channels, or a GPU that holds the model"
        )


class Compute(Rule):
    cause = steady.COMPUTE
    phases = ("decode",)

    def claim(self, stretch: Stretch) -> float:
        used = _dram(stretch)
        if used is None:
            return 0
        unsaturated = 1 - ramp(used.share or 0, *_SATURATED_SHARES)
        return (1 - stretch.disturbed) * unsaturated * worked_steadily(stretch)

    def explain(self, claims: Claims) -> Finding:
        sampling_s = sum(claim.stretch.call.sampling_s or 0 for claim in claims if claim.stretch.call)
        grammar = f"; constrained sampling took {units.seconds(sampling_s)}"
        return _explain(
            claims.main, f", so it is compute-bound{grammar * (sampling_s > claims.seconds / 10)}"
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        cpu = claims.main.conditions.cpu
        # Half the logical cores is usual: one thread for each physical one.
        spare = (cpu.usable_cores or 0) / 2 - (cpu.neighbour_cores or 0)
        gain = spare / cpu.engine_cores if cpu.engine_cores and cpu.engine_cores > 0.5 else 0
        if gain <= 1:
            yield Proposal(
                "faster_cores", "Use more or faster cores, or a build with this CPU's vector instructions"
            )
            return
        savings = {}
        for stretch, share, _ in claims:
            used = _dram(stretch)
            most = share * (1 - max(1 / gain, (used and used.share) or 0))  # Until memory binds.
            savings[stretch.index] = Estimate(0.7 * most, 0.2 * most, most)
        text = f"Run one thread for each physical core that is free{claims.main.setting('threads')}"
        yield Proposal("more_threads", text, savings, "modelled")


RULES = (Batching(), Saturated(), Compute())
