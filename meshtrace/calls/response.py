"""Follows a response from its timed reads: the frames in it, and when its reader was busy elsewhere."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from operator import sub

from meshtrace import faults, limits
from meshtrace.calls.rhythm import RhythmTracker
from meshtrace.protocols import body
from meshtrace.protocols.frames import Frames
from meshtrace.protocols.routes import Route
from meshtrace.records.timeline import Interval

# A client library takes less than this to hand over a frame. Longer, and the consumer is at work.
CONSUMER_PAUSE_NS = 2_000_000
_READY_READ_NS = CONSUMER_PAUSE_NS // 4
_TIMED_READS = 8


class Response:
    """It keeps none of the bytes but the last few frames."""

    def __init__(
        self,
        route: Route,
        status: int,
        content_type: str = "",
        content_encoding: str = "",
        raw: body.RawMessage | None = None,
    ) -> None:
        """`raw` is for reads that hold the socket's own bytes."""
        self.status = status
        self.frames: Frames | None = None
        self.pauses: list[Interval] = []  # When the consumer had control.
        self.unreadable = False  # We could not follow the body. The app may well have.
        self.rhythm = RhythmTracker()
        self._route = route
        self._content_type = content_type
        self._content_encoding = content_encoding
        self._message = raw
        self._decompress: body.Decoder | None = None
        self._last_read_ns = 0

    @property
    def body_ended(self) -> bool:
        return bool(self._message and self._message.finished)

    def add(self, asks_ns: Sequence[int], arrivals_ns: Sequence[int], pieces: Sequence[bytes]) -> None:
        """Takes more reads: when each began and ended, and what it gave."""
        seen_ns = self._note_waits(asks_ns, arrivals_ns)
        position, middle_end = 0, len(pieces) - _TIMED_READS
        while position < len(pieces):
            # Between the first text and the last frames, only their number matters.
            in_bulk = position < middle_end and self.frames and self.frames.first_text_ns
            stop = middle_end if in_bulk else position + 1
            if data := b"".join(pieces[position:stop]):
                self._feed(data, seen_ns[stop - 1])
            position = stop
        if self.frames and (first_ns := self.frames.first_token_ns):
            # A read that found its data waiting says nothing of the engine's pace.
            slow = map(_READY_READ_NS.__le__, map(sub, arrivals_ns, asks_ns))
            waits = [
                wait for wait in compress(zip(asks_ns, arrivals_ns, strict=True), slow) if wait[0] >= first_ns
            ]
            self.rhythm.add([asked for asked, _ in waits], [arrived for _, arrived in waits])

    def _note_waits(self, asks_ns: Sequence[int], arrivals_ns: Sequence[int]) -> list[int]:
        """Records the consumer's time before each read. Gives the latest time that its data can have come."""
        seen_ns, previous_ns = [], self._last_read_ns or (asks_ns[0] if asks_ns else 0)
        start_ns, end_ns = self.pauses.pop() if self.pauses else (0, 0)  # It may go on.
        for asked_ns, arrived_ns in zip(asks_ns, arrivals_ns, strict=True):
            gap_ns, wait_ns = asked_ns - previous_ns, arrived_ns - asked_ns
            was_there = gap_ns > wait_ns  # The data came before the consumer was back.
            if was_there or gap_ns >= CONSUMER_PAUSE_NS:
                if end_ns != previous_ns:
                    if end_ns:
                        self._pause(start_ns, end_ns)
                    start_ns = previous_ns
                # Taking data that is already there is part of the consumer's time.
                end_ns = arrived_ns if was_there and wait_ns < _READY_READ_NS else asked_ns
            seen_ns.append(start_ns if end_ns == arrived_ns else arrived_ns)
            previous_ns = arrived_ns
        if end_ns:
            self._pause(start_ns, end_ns)
        self._last_read_ns = previous_ns
        return seen_ns

    def _pause(self, start_ns: int, end_ns: int) -> None:
        if len(self.pauses) < limits.PAUSES_PER_SPAN:
            self.pauses.append((start_ns, end_ns))
        else:
            faults.drop("pause_limit")

    def _feed(self, data: bytes, at_ns: int) -> None:
        try:
            if self._message:  # Even past the cap, since it tells when the body has ended.
                data = self._message(data)
            if self.unreadable:
                return
            if self.frames is None:
                self.frames = Frames(self._route, self._content_type)
                self._decompress = body.decompressor(self._content_encoding)
            self.frames.feed(self._decompress(data) if self._decompress else data, at_ns)
        except body.BodyError as error:
            if not self.unreadable:
                faults.drop(
                    "reply_too_large" if isinstance(error, body.TooLargeError) else "reply_unreadable"
                )
            self.unreadable, self.frames = True, None
