"""What the client saw of a call, beside what the engine reported."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from meshtrace.protocols.reply import Reply
from meshtrace.protocols.request_body import RequestBody
from meshtrace.records.hardware import ProcessReading
from meshtrace.records.timeline import EngineState
from meshtrace.units import NS_PER_S, to_ns

Samples = Sequence[tuple[int, ProcessReading]]  # Of the engine's process, each with its time.
Notes = dict[str, float]  # What an engine's code keeps about one model, from call to call.

# Connecting, templating and tokenising take less than this. With nobody ahead, less is no queue.
SHORTEST_QUEUE_NS = NS_PER_S // 10
# A peer's reply reaches its client this much after the slot is free again.
HANDOVER_NS = NS_PER_S // 20
SHORTEST_LOAD_S = 0.4  # A load starts a process and polls it.


def longer_than_fixed_cost(gap_ns: int, *, contended: bool) -> bool:
    return gap_ns > (HANDOVER_NS / 5 if contended else SHORTEST_QUEUE_NS)


@dataclass(slots=True)
class Observed:
    start_ns: int
    end_ns: int
    reply: Reply
    body: RequestBody
    first_token_ns: int | None = None  # These three only where the reply was streamed token by token.
    last_token_ns: int | None = None
    token_frames: int = 0
    callers_ahead: int = 0
    peer_ends_ns: Sequence[int] = ()  # Of the service's other calls that ended during this one.
    newest_child_ns: int | None = None  # When the engine last started a process, where we can see it.
    last_served_ns: int | None = None  # When the previous call to this model ended.
    loaded_ns: int | None = None  # When its last load ended.
    may_load: bool = False  # The model may have been unloaded, and a load would not show.
    swapped: bool = False  # The previous call at this endpoint was to another model.
    process: Samples = ()
    engine_was: EngineState | None = None  # Just before the call, with none of ours.
    slots: int | None = None
    overlapped: bool = False  # Another of the service's calls was at the engine at some time during it.
    sequences: int = 1
    reasoning_frames: int = 0

    @property
    def contended(self) -> bool:
        return bool(self.callers_ahead or self.peer_ends_ns)

    def decode_start_ns(self, decode_ns: int) -> int:
        return min(self.first_token_ns or self.end_ns, self.end_ns - decode_ns)

    def as_wait(self, gap_ns: int) -> int:
        """The gap, or zero where it is no more than a call's fixed cost."""
        return gap_ns if longer_than_fixed_cost(gap_ns, contended=self.contended) else 0

    def reports_a_queue_of(self, wait_ns: int) -> bool:
        reply = self.reply
        return reply.total_s is not None or (
            reply.queue_s is not None and 2 * to_ns(reply.queue_s) >= wait_ns
        )


class Remainder(NamedTuple):
    queue_ns: int = 0
    sampling_ns: int = 0  # It belongs to decode.
    unsplit_ns: int = 0
