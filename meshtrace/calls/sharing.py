"""What a process's other calls were doing at an engine during one call."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from meshtrace.engines.observed import HANDOVER_NS
from meshtrace.performance.intervals import merged, overlap_ns
from meshtrace.records.timeline import Interval, Sharing

_MOST_PROMPTS = 32
BYTES_PER_TOKEN = 4  # For a prompt whose tokens the engine has not counted yet.


class Peer(NamedTuple):
    """A call, as far as it is known. One that is still in flight ends now."""

    start_ns: int
    end_ns: int
    prompt_tokens: int  # To evaluate.
    prefill: Interval | None = None
    decode: Interval | None = None
    step_s: float | None = None


def sharing(call: Peer, others: Iterable[Peer]) -> Sharing | None:
    """None for a call that was alone."""
    peers = [one for one in others if one.start_ns < call.end_ns and call.start_ns < one.end_ns]
    if not peers:
        return None
    decode = call.decode or (call.start_ns, call.end_ns)
    length_ns = max(decode[1] - decode[0], 1)
    # A prompt that was not done when this call ended may have been waiting for its slot all along.
    placed = [one for one in peers if one.prefill and one.prefill[1] <= call.end_ns - HANDOVER_NS]
    unplaced = [one for one in peers if not one.prefill]
    prompts = [one for one in placed if one.prefill and one.prefill[1] > call.start_ns]
    late = [
        one for one in peers if one.prefill and one.prefill[0] < call.end_ns < one.prefill[1] + HANDOVER_NS
    ]
    beside = [one for one in peers if one.decode and overlap_ns([one.decode], [decode]) > length_ns / 2]
    intervals = merged(one.prefill for one in prompts if one.prefill)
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
    )
