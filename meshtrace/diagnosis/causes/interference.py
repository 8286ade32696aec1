"""The engine stopped this call's work for other calls' prompts, or for lack of KV memory."""

from __future__ import annotations

from collections.abc import Iterator

from meshtrace import units
from meshtrace.diagnosis.rule import Alert, Cause, Claims, Finding, Proposal, Rule, Turn
from meshtrace.diagnosis.stretch import Stretch
from meshtrace.performance.intervals import overlap_ns
from meshtrace.performance.shares import clamp, ramp
from meshtrace.records.verdict import Domain, Evidence
from meshtrace.units import NS_PER_S

# A count of bytes gives tokens, and a short prompt gives a long one's rate, only to within this factor.
_PROMPT_TIME_MARGIN = 2
# With its KV cache this full, an engine has no room for another sequence.
_FULL_KV_SHARES = (0.7, 0.9)


class PrefillInterference(Rule):
    cause = Cause(
        "prefill_interference",
        "calls stand still while other calls' prompts are evaluated",
        "Another call's prompt was evaluated at that moment: this process saw it, or the engine's count of "
        "prompt tokens grew. In a stream, the seconds are the gaps between tokens that coincide with it. In "
        "a whole reply, they are the overlap, up to the excess over the baseline.",
        "Send long prompts to a server of their own, or evaluate them in smaller pieces.",
        "#e8590c",
        "real engines",
        Alert("PrefillInterference", "The trace gives the number and the size of the other prompts."),
    )
    phases = ("engine_queue", "prefill", "decode")
    turn = Turn.STALLS

    def claim(self, stretch: Stretch) -> float:
        if stretch.call is None or stretch.facts.slots == 1 or not stretch.is_stage:
            return 0
        if stretch.call.sharing is None and not stretch.conditions.load.prompt_tokens:
            return 0  # Nothing shows another prompt.
        overlap = overlap_ns(stretch.sharing.prompts, [stretch.interval]) / NS_PER_S / stretch.duration_s
        if stretch.phase == "engine_queue":  # With every slot taken, it would have waited anyway.
            has_a_slot = stretch.call.callers_ahead < (stretch.facts.slots or float("inf"))
            return overlap if stretch.engine.batches and has_a_slot else 0
        if stretch.phase == "prefill":  # Prompts that are evaluated together share the time by their length.
            theirs = stretch.sharing.prompt_tokens
            their_share = theirs / (theirs + stretch.evaluated_tokens) if theirs else 0
            return stretch.lost_share(overlap * their_share, 0, overlap)
        if stretch.call.rhythm:
            return _in_a_stream(stretch, stretch.call.rhythm.usual_gap_s, overlap)
        unseen = _unseen_prompts_share(stretch, 0)
        return stretch.lost_share(overlap, 0, clamp(overlap + unseen))

    def explain(self, claims: Claims) -> Finding:
        sharing = claims.main.sharing
        tokens = sharing.prompt_tokens + _unseen_tokens(claims.main)
        counted = sharing.prompt_count and tokens < 2 * sharing.prompt_tokens
        whose = "other calls' prompts were"
        if counted:
            whose = (
                "another call's prompt was"
                if sharing.prompt_count == 1
                else f"{sharing.prompt_count} {whose}"
            )
        size = f"{'' if counted else 'about '}{tokens:,.0f} tokens"
        what = {"decode": "its tokens stopped", "prefill": "its prompt was held up"}.get(claims.main.phase)
        return Finding(
            f"{what or 'it waited'} while {whose} evaluated ({size})",
            [
                Evidence(
                    "stalled_time", claims.seconds, "s", "measured" if claims.main.stalls else "derived"
                ),
                Evidence("other_prompt_tokens", tokens, "{token}", "measured" if counted else "derived"),
            ],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        yield claims.removal("separate_prompts", "Send long prompts to a server of their own")
        if claims.main.phase == "decode":
            setting = claims.main.setting("prefill_chunk")
            yield Proposal("smaller_prefill_chunks", f"Evaluate prompts in smaller pieces{setting}")


def _in_a_stream(stretch: Stretch, usual_gap_s: float, overlap: float) -> float:
    overlaps_ns = [(overlap_ns([gap], stretch.sharing.prompts), share) for gap, share in stretch.stalls]
    matched = sum(length_ns * share for length_ns, share in overlaps_ns) / NS_PER_S / stretch.duration_s
    stalls = min(
        matched + _PROMPT_TIME_MARGIN * _unseen_prompts_share(stretch, usual_gap_s), stretch.stall_share
    )
    # Prompts that come in small pieces lengthen many steps, and leave no gap that stands out.
    between = overlap - sum(length_ns for length_ns, _ in overlaps_ns) / NS_PER_S / stretch.duration_s
    lengthened = clamp(1 - (stretch.usual_s or 0) / (stretch.steps * usual_gap_s)) if stretch.usual_s else 0
    return stalls + max(between, 0) * lengthened * stretch.trust_in_usual


def _unseen_tokens(stretch: Stretch) -> float:
    """Of prompts whose evaluation this process did not see: other processes', or whole replies'."""
    load, sharing = stretch.conditions.load, stretch.sharing
    own = sum(
        span.call.input_tokens or span.call.estimated_input_tokens or 0
        for span in stretch.timeline.spans
        if load.prompt_tokens and span.call and span.call.key == stretch.model
    )
    counted = (load.prompt_tokens or 0) - own - sharing.prompt_tokens
    return max(counted, sharing.unplaced_prompt_tokens, 0)


def _unseen_prompts_share(stretch: Stretch, at_most_s: float) -> float:
    """A prompt token never costs more than a decode step, which is `at_most_s`."""
    if _preemptions(stretch) or not (tokens := _unseen_tokens(stretch)):
        return 0  # A preempted call's own prompt is evaluated again, and counted.
    usual = stretch.baseline.prefill
    token_s = usual.at(tokens / 2) if usual else at_most_s or (stretch.usual_s or 0) / max(stretch.steps, 1)
    return tokens * token_s / stretch.duration_s


def _preemptions(stretch: Stretch) -> float:
    """Those that can have held this call up. Another call's preemption keeps it waiting in the queue too."""
    own = stretch.call.preemptions if stretch.call and stretch.phase == "decode" else None
    return (stretch.conditions.load.preemptions or 0) if own is None else own


class KvPreemption(Rule):
    cause = Cause(
        "kv_preemption",
        "the engine evicts sequences for lack of KV memory",
        "The engine's count of preemptions grew. The seconds are the call's own stalls; in a whole reply, "
        "the excess over the fastest call beside it; and in the queue, the wait with a full KV cache.",
        "Give the KV cache more memory, or run fewer or shorter sequences at once.",
        "#c2255c",
        "real engines",
        Alert(
            "KvPreemption",
            "Compare the trace's batch size with the sequences that `meshtrace plan` says fit.",
        ),
    )
    phases = ("engine_queue", "decode")
    domains = ("hbm", "dram")
    turn = Turn.STALLS + 1

    def claim(self, stretch: Stretch) -> float:
        load, call = stretch.conditions.load, stretch.call
        if call is None or not _preemptions(stretch):
            return 0
        if stretch.phase == "engine_queue":
            return stretch.left * (
                1 if load.kv_used_share is None else ramp(load.kv_used_share, *_FULL_KV_SHARES)
            )
        if call.rhythm:
            return max(stretch.stall_share - stretch.stalled, 0)
        if not (stretch.left_step_s and stretch.sharing.fastest_step_s):
            return 0
        slower = stretch.left_step_s / stretch.sharing.fastest_step_s
        return stretch.left * (1 - 1 / slower) * ramp(slower, 1.05, 1.2)  # Calls in one batch keep one pace.

    def domain(self, stretch: Stretch) -> Domain:
        domains: dict[str, Domain] = {"cpu": "dram", "gpu": "hbm"}
        return domains.get(stretch.conditions.processor, "unknown")

    def explain(self, claims: Claims) -> Finding:
        load, count = claims.main.conditions.load, _preemptions(claims.main)
        evidence = [Evidence("preemptions", count, "{sequence}", "measured")]
        detail = f"the engine evicted {units.plural(count, 'sequence')} for lack of KV memory"
        if load.kv_used_share is not None:
            evidence.append(Evidence("kv_used", load.kv_used_share, "1", "measured"))
            detail += f"; its KV cache was {load.kv_used_share:.0%} full"
        if load.running is not None:
            evidence.append(Evidence("batch_size", load.running, "{sequence}", "measured"))
        return Finding(detail, evidence)

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        stretch = claims.main
        # The sequence then runs beside the others. On a CPU that lengthens every step, so less is gained.
        text = f"Give the KV cache enough memory for every sequence{stretch.setting('kv_memory')}"
        yield claims.removal("more_kv_memory", text, "modelled")
        yield Proposal(
            "smaller_kv_cache", f"Keep the KV cache in 8 bits, which halves it{stretch.setting('kv_type')}"
        )


RULES = (PrefillInterference(), KvPreemption())
