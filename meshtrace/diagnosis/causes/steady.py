"""The causes of steady work, which rules for the CPU and for the GPU share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from meshtrace import units
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rival_actions import about_the_culprit, more_replicas
from meshtrace.diagnosis.rivals import RivalRule, with_untraced
from meshtrace.diagnosis.rule import Alert, Cause, Claims, Finding, Proposal
from meshtrace.records.timeline import UNTRACED
from meshtrace.records.verdict import Evidence

SATURATED = Cause(
    "saturated",
    "decode is bound by memory bandwidth",
    "Each step reads the active weights and the KV cache once. On a GPU, the seconds are those bytes "
    "divided by what its memory attains. On a CPU, loads overlap arithmetic, so the whole step counts once "
    "it draws three quarters of the DRAM ceiling, and none of it below 60%.",
    "Read fewer bytes in each step, with a smaller model or a shorter context, or use faster memory.",
    "#1c7ed6",
    "a stand-in GPU driver",
)
COMPUTE = Cause(
    "compute",
    "the work is compute-bound",
    "The engine worked steadily. Prefill is a wide matrix product, which arithmetic binds. Decode on a CPU "
    "is compute-bound where it stays well below the DRAM ceiling.",
    "Send fewer tokens, ask for fewer, or use more or faster cores.",
    "#f59f00",
    "real engines",
)
BATCHING = Cause(
    "batching",
    "other sequences share each decode step and lengthen it",
    "Other calls decoded at the same time: meshtrace saw them, or the engine counts them. The "
    "seconds are the step's excess over a lone call's, by the baseline or by the cost model.",
    "Limit the agent that fills the batch, or add a replica. Batches trade each call's speed for throughput.",
    "#0c8599",
    "real engines",
    Alert("Batching", "The trace gives the batch size, and what a lone call would get.", only_when_slow=True),
)


class Batching(RivalRule):
    cause = BATCHING
    phases = ("decode",)

    def weights(self, interval: PhaseInterval) -> Mapping[str, float]:
        traced = {one.agent: one.decoding_s / interval.duration_s for one in interval.sharing.rivals}
        # The engine counts a call as running while it evaluates its prompt too.
        prompts_s = sum(one.prompts_s for one in interval.sharing.rivals if one.agent != UNTRACED)
        in_prefill = prompts_s / interval.duration_s if any(traced.values()) else 0
        return with_untraced(interval, traced, max(interval.other_sequences - in_prefill, 0))

    def explain(self, claims: Claims) -> Finding:
        claim = claims.largest
        interval, shared_s = claim.interval, claim.step_s or 0
        alone_s = shared_s * (1 - claim.share / claim.left_before)
        detail = f"on average {units.number(round(interval.step.batch, 1))} calls shared each step"
        evidence = interval.decode_evidence()
        if culprit := self.culprit(claims):
            detail += f" (the others {culprit.mostly}from {culprit.title})"
            evidence.append(culprit.evidence())
        if not alone_s:
            return Finding(detail, evidence)
        return Finding(
            f"{detail}, so each got {units.number(1 / shared_s)} tokens/s "
            f"and not about {units.number(1 / alone_s)}",
            [*evidence, Evidence("lone_step_rate", 1 / alone_s, "{step}/s", "derived")],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        yield from about_the_culprit(self.culprit(claims), "modelled")
        yield more_replicas(claims, "modelled")
