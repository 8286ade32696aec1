"""The causes of steady work, which rules for the CPU and for the GPU share."""

from __future__ import annotations

from meshtrace import units
from meshtrace.diagnosis.rule import Alert, Cause, Claims, Finding, Proposal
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
    "Other calls decoded at the same time: this process saw them, or the engine's metrics count them. The "
    "seconds are the step's excess over a lone call's, by the baseline or by the cost model.",
    "Add a replica, or lower the number of slots. Batching raises throughput at each caller's cost.",
    "#0c8599",
    "real engines",
    Alert("Batching", "The trace gives the batch size, and what a lone call would get.", only_when_slow=True),
)


def explain_batching(claims: Claims) -> Finding:
    claim = claims.largest
    stretch, shared_s = claim.stretch, claim.step_s or 0
    alone_s = shared_s * (1 - claim.share / claim.left_before)
    detail = f"{stretch.step.batch:.2g} sequences shared each step"
    if not alone_s:
        return Finding(detail, stretch.decode_evidence())
    return Finding(
        f"{detail}: each got {units.number(1 / shared_s)} tokens/s, "
        f"where one alone gets about {units.number(1 / alone_s)}",
        [*stretch.decode_evidence(), Evidence("lone_step_rate", 1 / alone_s, "{step}/s", "derived")],
    )


def more_replicas(claims: Claims, *, measured: bool) -> Proposal:
    text = "Add replicas of the engine, on hardware of their own, until calls no longer have to share one"
    return claims.removal("more_replicas", text, "measured" if measured else "modelled")
