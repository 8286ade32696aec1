"""Finds untraced callers' prompts, from an engine that lists its slots only between two steps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from meshtrace.calls.sharing import Peer
from meshtrace.engines.observed import SHORTEST_QUEUE_NS
from meshtrace.performance.intervals import merged, overlap_ns, without
from meshtrace.records.timeline import UNTRACED, Interval, Rhythm
from meshtrace.units import to_ns

_SILENT_STEPS = 4  # A reading may wait for two pages, and steps of one decode differ by up to twice.


class PromptCount(NamedTuple):
    """Between two readings."""

    begun: int
    continued: int  # They had a slot at the first.

    def exceeds(self, traced: PromptCount) -> bool:
        return self.begun > traced.begun or sum(self) > sum(traced)


class NewPrompts(NamedTuple):
    """The engine evaluated prompts between two readings of its slots."""

    prompts: PromptCount
    after_ns: int  # When the earlier reading was answered.
    asked_ns: int
    answered_ns: int


def untraced_prompts(
    call: Peer, rhythm: Rhythm | None, peers: Sequence[Peer], readings: Iterable[NewPrompts]
) -> Iterator[Peer]:
    """Each reading has more prompts than traced calls account for."""
    step_ns = to_ns(rhythm.usual_gap_s if rhythm else call.step_s)
    found: list[Interval] = []
    for _, after_ns, asked_ns, answered_ns in readings:
        if rhythm:
            found += (gap for gap in rhythm.long_gaps if overlap_ns([gap], [(after_ns, answered_ns)]))
        if answered_ns - asked_ns > max(_SILENT_STEPS * step_ns, SHORTEST_QUEUE_NS):
            # The long step began between the two readings, or before the call did.
            began_ns = (
                (after_ns + asked_ns) // 2 if after_ns > call.start_ns else min(call.start_ns, asked_ns)
            )
            found.append((began_ns, answered_ns))
    traced = merged(one.prefill for one in (call, *peers) if one.prefill)
    for start_ns, end_ns in without(merged(found), traced):
        if end_ns - start_ns > step_ns:
            yield Peer(start_ns, end_ns, 0, (start_ns, end_ns), agent=UNTRACED)
