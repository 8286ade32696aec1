"""What other calls were doing at an engine during one call, and whose they were."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from meshtrace.engines.observed import HANDOVER_NS
from meshtrace.performance.intervals import merged, overlap_ns
from meshtrace.records.timeline import Interval, Rival, Sharing
from meshtrace.units import NS_PER_S

MOST_PEERS = 128  # Of those that have ended, and of those in flight. The engine's metrics count all.
_MOST_PROMPTS = 32
_MOST_RIVALS = 8


class Peer(NamedTuple):
    """A call, as far as it is known. One that is still in flight ends now."""

    start_ns: int
    end_ns: int
    prompt_tokens: int  # To evaluate.
    prefill: Interval | None = None
    decode: Interval | None = None
    step_s: float | None = None
    agent: str = ""
    session: str | None = None
    served_ns: int | None = None  # When the engine began on it. It is known once the call has ended.
    prompt_is_counted: bool = False  # The engine said how many tokens it evaluated.
    answer_tokens: int | None = None
    model: str = ""
    is_elsewhere: bool = False  # Another process of the engine served it, which has slots of its own.


def sharing(call: Peer, others: Iterable[Peer], demand: float = 1) -> Sharing | None:
    """None where no other call was seen."""
    peers = [one for one in others if one.start_ns < call.end_ns and call.start_ns < one.end_ns]
    if not peers:
        return None
    decode = _decode(call)
    length_ns = max(decode[1] - decode[0], 1)
    unplaced = [one for one in peers if not one.prefill]
    prompts = _with_prompts_during(call, peers)
    late = [
        one for one in peers if one.prefill and one.prefill[0] < call.end_ns < one.prefill[1] + HANDOVER_NS
    ]
    beside = [one for one in peers if one.decode and overlap_ns([one.decode], [decode]) > length_ns / 2]
    intervals = merged(one.prefill for one in prompts if one.prefill)
    by_agent = defaultdict(list)
    for one in peers:
        by_agent[one.agent].append(one)
    rivals = [_rival(call, theirs) for theirs in by_agent.values()]
    rivals.sort(key=lambda one: -(one.ahead_s + one.prompts_s + one.decoding_s))
    if len(rivals) > _MOST_RIVALS:
        rest = [one._replace(agent="") for rival in rivals[_MOST_RIVALS:] for one in by_agent[rival.agent]]
        rivals[_MOST_RIVALS:] = [_rival(call, rest)]
    return Sharing(
        decoding=sum(overlap_ns([one.decode], [decode]) for one in peers if one.decode) / length_ns,
        unplaced=sum(overlap_ns([(one.start_ns, one.end_ns)], [decode]) for one in unplaced) / length_ns,
        prompts=tuple(sorted(sorted(intervals, key=lambda one: one[0] - one[1])[:_MOST_PROMPTS])),
        prompt_count=len(prompts),
        prompt_tokens=sum(one.prompt_tokens for one in prompts),
        unplaced_prompt_tokens=sum(
            one.prompt_tokens for one in (*unplaced, *late) if one.start_ns > call.start_ns - HANDOVER_NS
        ),
        fastest_step_s=min((one.step_s for one in beside if one.step_s), default=None),
        rivals=tuple(rivals),
        demand=demand,
        is_partial=len(peers) >= MOST_PEERS - 1,
    )


def _decode(call: Peer) -> Interval:
    return call.decode or (call.start_ns, call.end_ns)


def _with_prompts_during(call: Peer, peers: Iterable[Peer]) -> list[Peer]:
    """A prompt that was not done when the call ended may have been waiting for its slot all along."""
    return [
        one for one in peers if one.prefill and call.start_ns < one.prefill[1] <= call.end_ns - HANDOVER_NS
    ]


def _rival(call: Peer, theirs: Sequence[Peer]) -> Rival:
    def seconds(intervals: Iterable[Interval | None], during: Interval) -> float:
        return round(overlap_ns(filter(None, intervals), [during]) / NS_PER_S, 4)

    whole, prompts = (call.start_ns, call.end_ns), _with_prompts_during(call, theirs)
    # Of the calls that have not ended, only an earlier one can have held a slot before this one.
    ahead = [one for one in theirs if one.served_ns or one.start_ns < call.start_ns]
    served = ((one.served_ns or one.start_ns, one.end_ns) for one in ahead if not one.is_elsewhere)
    present = ((one.start_ns, one.end_ns) for one in theirs)
    on_average = overlap_ns(present, [whole]) / max(call.end_ns - call.start_ns, 1)
    return Rival(
        theirs[0].agent,
        at_once=max(sum(one.start_ns < call.start_ns for one in theirs), round(on_average), 1),
        ahead_s=seconds(served, (call.start_ns, call.served_ns or call.start_ns)),
        prompts_s=seconds((one.prefill for one in prompts), whole),
        decoding_s=seconds(
            (one.decode if one.prefill else (one.start_ns, one.end_ns) for one in theirs), _decode(call)
        ),
        longest_prompt_tokens=max(
            (one.prompt_tokens for one in prompts if one.prompt_is_counted), default=None
        ),
        longest_answer_tokens=max(filter(None, (one.answer_tokens for one in theirs)), default=None),
        same_conversation=bool(call.session) and all(one.session == call.session for one in theirs),
        is_elsewhere=all(one.is_elsewhere for one in theirs),
    )
