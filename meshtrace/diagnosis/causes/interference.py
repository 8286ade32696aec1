"""The engine stopped this call's work for other calls' prompts, or for lack of KV memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from meshtrace import units
from meshtrace.diagnosis import kv_memory
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rival_actions import move
from meshtrace.diagnosis.rivals import RivalRule, with_untraced
from meshtrace.diagnosis.rule import Alert, Cause, Claims, Finding, Order, Proposal, Rule
from meshtrace.performance.intervals import overlap_ns
from meshtrace.performance.shares import clamp, ramp
from meshtrace.records.timeline import UNTRACED
from meshtrace.records.verdict import Domain, Evidence
from meshtrace.units import NS_PER_S

# A count of bytes gives tokens, and a short prompt gives a long one's rate, only to within this factor.
_PROMPT_TIME_MARGIN = 2
# With fewer prompt tokens in a step, reading the weights binds it, and all prompts get slower.
_SMALLEST_CHUNK_TOKENS = {"cpu": 64, "gpu": 512}


class PrefillInterference(RivalRule):
    cause = Cause(
        "prefill_interference",
        "calls stand still while other calls' prompts are evaluated",
        "Another call's prompt was evaluated at that moment: meshtrace saw it, the engine's count of prompt "
        "tokens grew, or one of its slots took a new call. In a stream, the seconds are the gaps between "
        "tokens that coincide with it. In a whole reply, they are the overlap, up to the excess over the "
        "baseline.",
        "Send long prompts to a server of their own, or evaluate them in smaller pieces.",
        "#e8590c",
        "real engines",
        Alert("PrefillInterference", "The trace names the agent whose prompts they were."),
    )
    phases = ("engine_queue", "prefill", "decode")
    order = Order.STALLS

    def claim(self, interval: PhaseInterval) -> float:
        if interval.call is None or interval.facts.slots == 1 or not interval.is_stage:
            return 0
        if interval.call.sharing is None and not _counted_tokens(interval):
            return 0  # Nothing shows another prompt.
        bounds_ns = interval.span.start_ns, interval.span.end_ns
        overlap = overlap_ns(interval.sharing.prompts, [bounds_ns]) / NS_PER_S / interval.duration_s
        if interval.phase == "engine_queue":
            return clamp(overlap + _unseen_while_waiting(interval)) * _had_a_slot(interval)
        if interval.phase == "prefill":  # Prompts that are evaluated together share the time by their length.
            theirs = interval.sharing.prompt_tokens
            their_share = theirs / (theirs + interval.evaluated_tokens) if theirs else 0
            most, estimate = clamp(overlap + _unseen_while_waiting(interval)), overlap * their_share
            if interval.may_hold_a_wait and interval.conditions.load.prompt_tokens and not theirs:
                unseen = _unseen_tokens(interval)  # Such a prefill has no baseline to go by.
                estimate = unseen and min(most, unseen / (unseen + interval.evaluated_tokens))
            return interval.lost_share(estimate, 0, most)
        if interval.call.rhythm:
            return _in_a_stream(interval, interval.call.rhythm.usual_gap_s, overlap)
        unseen = _unseen_prompts_share(interval, 0)
        return interval.lost_share(overlap, 0, clamp(overlap + unseen))

    def weights(self, interval: PhaseInterval) -> Mapping[str, float]:
        sharing = interval.sharing
        seen_s = sum(one.prompts_s for one in sharing.rivals)
        if not seen_s:  # Whole replies that are still in flight, or else other processes.
            traced = {one.agent: one.decoding_s for one in sharing.rivals if sharing.unplaced_prompt_tokens}
            return with_untraced(interval, traced, 0 if traced else 1)
        # Where the slots timed the untraced prompts, their tokens would count them again.
        timed = any(one.agent == UNTRACED for one in sharing.rivals) or not sharing.prompt_tokens
        more = (
            0
            if timed
            else max(_unseen_tokens(interval) - sharing.unplaced_prompt_tokens, 0) / sharing.prompt_tokens
        )
        return with_untraced(
            interval, {one.agent: one.prompts_s for one in sharing.rivals}, seen_s * (1 + more)
        )

    def explain(self, claims: Claims) -> Finding:
        interval, culprit = claims.main, self.culprit(claims)
        what = {"decode": "the answer stopped", "prefill": "the prompt was held up"}.get(interval.phase)
        whose = f"prompts {culprit.mostly}from {culprit.title}" if culprit else "other calls' prompts"
        detail = f"{what or 'the call waited'} while the engine evaluated {whose}"
        evidence = [
            Evidence("stalled_time", claims.seconds, "s", "measured" if interval.stalls else "derived")
        ]
        if culprit:
            evidence.append(culprit.evidence())
        if tokens := culprit and culprit.rival.longest_prompt_tokens:
            detail += f", the longest with {tokens:,} new tokens"
            evidence.append(Evidence("other_prompt_tokens", tokens, "{token}", "measured"))
        return Finding(detail, evidence)

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        interval, culprit = claims.main, self.culprit(claims)
        if culprit and culprit.is_another_agent:
            yield move(culprit, "measured")
        yield claims.removal("separate_prompts", "Send long prompts to a server of their own").of_kind(
            "hardware"
        )
        if interval.phase == "decode":
            yield from _smaller_chunks(claims)


def _smaller_chunks(claims: Claims) -> Iterator[Proposal]:
    """Each step of the call then waits for one piece, so it gains only if it ends before the prompts."""
    interval = claims.main
    chunk = _SMALLEST_CHUNK_TOKENS.get(interval.conditions.processor)
    if not (chunk and (change := interval.change("prefill_chunk", chunk))):
        return
    chunk = int(change.proposed) if change.proposed and change.proposed.isdecimal() else chunk
    tokens = interval.sharing.prompt_tokens + _unseen_tokens(interval)
    if tokens > chunk * interval.steps:
        text = "answers then go on between the pieces of a long prompt"
        fraction = 1 - chunk * interval.steps / tokens
        yield claims.removal("smaller_prefill_chunks", text, "modelled", fraction).by_setting(change)


def _had_a_slot(wait: PhaseInterval) -> float:
    """With every slot taken, or no room in the KV cache, it would have waited anyway."""
    load, ahead = wait.conditions.load, wait.call.callers_ahead if wait.call else 0
    if not wait.engine.batches or max(ahead, load.running or 0) >= (wait.facts.slots or float("inf")):
        return 0
    return 1 - kv_memory.lacks_room(load.kv_used_share or 0)


def _unseen_while_waiting(interval: PhaseInterval) -> float:
    """Under untraced load the count always grows, so it needs the engine's word that no call queued."""
    if any(load.waiting for load in interval.loads) or (
        interval.call and interval.call.queue_reported and interval.phase == "engine_queue"
    ):
        return 0
    return _PROMPT_TIME_MARGIN * _unseen_prompts_share(interval, interval.step_s or 0)


def _counted_tokens(interval: PhaseInterval) -> float:
    """An engine counts a prompt once it is done, which for a call that waited is in its next phase."""
    loads = [interval.conditions.load] if interval.phase == "decode" else interval.loads
    return max(load.prompt_tokens or 0 for load in loads)


def _in_a_stream(interval: PhaseInterval, usual_gap_s: float, overlap: float) -> float:
    overlaps_ns = [(overlap_ns([gap], interval.sharing.prompts), share) for gap, share in interval.stalls]
    matched = sum(length_ns * share for length_ns, share in overlaps_ns) / NS_PER_S / interval.duration_s
    stalls = min(
        matched + _PROMPT_TIME_MARGIN * _unseen_prompts_share(interval, usual_gap_s), interval.stall_share
    )
    # Prompts that come in small pieces lengthen many steps, and leave no gap that stands out.
    between = overlap - sum(length_ns for length_ns, _ in overlaps_ns) / NS_PER_S / interval.duration_s
    lengthened = (
        clamp(1 - (interval.usual_s or 0) / (interval.steps * usual_gap_s)) if interval.usual_s else 0
    )
    share = stalls + max(between, 0) * lengthened * interval.trust_in_usual
    if interval.conditions.processor != "gpu":
        return share
    # A GPU's steps are even, so the time beyond the median gap goes to the prompts that were seen in it.
    return max(share, min(overlap, 1 - interval.steps * usual_gap_s / interval.duration_s))


def _unseen_tokens(interval: PhaseInterval) -> float:
    """Of prompts whose evaluation meshtrace did not see: untraced callers', or whole replies'."""
    all_tokens, sharing = _counted_tokens(interval), interval.sharing
    own = sum(
        span.call.input_tokens or span.call.estimated_input_tokens or 0
        for span in interval.timeline.spans
        if all_tokens and span.call and span.call.key == interval.model
    )
    counted = all_tokens - own - sharing.prompt_tokens
    return max(counted, sharing.unplaced_prompt_tokens, 0)


def _unseen_prompts_share(interval: PhaseInterval, at_most_s: float) -> float:
    """A prompt token never costs more than a decode step, which is `at_most_s`."""
    if _preemptions(interval) or not (tokens := _unseen_tokens(interval)):
        return 0  # A preempted call's own prompt is evaluated again, and counted.
    usual = interval.baseline.prefill
    token_s = usual.at(tokens / 2) if usual else at_most_s or (interval.usual_s or 0) / max(interval.steps, 1)
    return tokens * token_s / interval.duration_s


def _preemptions(interval: PhaseInterval) -> float:
    """Those that can have held this call up. Another call's preemption keeps it waiting in the queue too."""
    own = interval.call.preemptions if interval.call and interval.phase == "decode" else None
    return (interval.conditions.load.preemptions or 0) if own is None else own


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
    order = Order.STALLS + 1

    def claim(self, interval: PhaseInterval) -> float:
        load, call = interval.conditions.load, interval.call
        if call is None or not _preemptions(interval):
            return 0
        if interval.phase == "engine_queue":
            return interval.left * (
                1 if load.kv_used_share is None else kv_memory.lacks_room(load.kv_used_share)
            )
        if call.rhythm:
            return max(interval.stall_share - interval.stalled, 0)
        if not (interval.left_step_s and interval.sharing.fastest_step_s):
            return 0
        slower = interval.left_step_s / interval.sharing.fastest_step_s
        return interval.left * (1 - 1 / slower) * ramp(slower, 1.05, 1.2)  # Calls in one batch keep one pace.

    def domain(self, interval: PhaseInterval) -> Domain:
        domains: dict[str, Domain] = {"cpu": "dram", "gpu": "hbm"}
        return domains.get(interval.conditions.processor, "unknown")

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
        interval = claims.main
        load = interval.conditions.load
        sequences = max((load.running or 0) + (load.waiting or 0), 1 + interval.sharing.decoding, 2)
        block = interval.facts.cache_block_tokens or 1
        blocks = math.ceil((interval.prompt_tokens + interval.answer_tokens) / block)
        tokens = math.ceil(sequences) * blocks * block
        # The sequence then runs beside the others. On a CPU that lengthens every step, so less is gained.
        if change := interval.change("kv_memory", tokens):
            yield claims.removal("more_kv_memory", "every sequence then fits", "modelled").by_setting(change)
        else:
            text = "Give the engine enough memory for the KV caches of all its sequences"
            yield claims.removal("more_kv_memory", text, "modelled").of_kind("hardware")
        if change := interval.change("kv_type"):
            text = "in 8 bits, the KV cache holds twice the tokens. Check the answers' quality"
            yield Proposal("smaller_kv_cache", text).by_setting(change).of_kind("tradeoff")


RULES = (PrefillInterference(), KvPreemption())
