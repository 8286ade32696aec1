"""Follows a response from its timed reads: the frames in it, and when its reader was busy elsewhere."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from itertools import compress
from operator import sub

from meshtrace import faults, limits
from meshtrace.calls.rhythm import RhythmTracker
from meshtrace.protocols import body
from meshtrace.protocols.frames import Frames
from meshtrace.protocols.routes import Route
from meshtrace.records.timeline import Interval
from meshtrace.records.wire import CONSUMER_PAUSE_NS, Framing

_SHORTEST_PAUSE_NS = 10_000  # A shorter one is only the time that two reads take.
_READY_READ_NS = CONSUMER_PAUSE_NS // 4


class Response:
    """It keeps none of the bytes but the last few frames."""

    def __init__(
        self,
        route: Route,
        status: int,
        content_type: str = "",
        content_encoding: str = "",
        raw: Framing | None = None,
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
        self._message = body.RawMessage(*raw) if raw else None
        self._decompress: body.Decoder | None = None
        self._last_read_ns = 0

    @property
    def body_ended(self) -> bool:
        return bool(self._message and self._message.finished)

    def add(self, asks_ns: Sequence[int], arrivals_ns: Sequence[int], pieces: Sequence[bytes]) -> None:
        """Takes more reads: when each began and ended, and what it gave."""
        waits_ns = list(map(sub, arrivals_ns, asks_ns))
        self._feed(pieces, self._note_waits(asks_ns, arrivals_ns, waits_ns))
        if self.frames and (first_ns := self.frames.first_token_ns):
            first = bisect_left(asks_ns, first_ns)
            asks_ns, arrivals_ns, waits_ns = asks_ns[first:], arrivals_ns[first:], waits_ns[first:]
            # A read that found its data waiting says nothing of the engine's pace.
            slow = [wait_ns >= _READY_READ_NS for wait_ns in waits_ns]
            self.rhythm.add(list(compress(asks_ns, slow)), list(compress(arrivals_ns, slow)))

    def _note_waits(
        self, asks_ns: Sequence[int], arrivals_ns: Sequence[int], waits_ns: Sequence[int]
    ) -> list[int]:
        """Records the consumer's time before each read. Gives the latest time that its data can have come."""
        seen_ns = list(arrivals_ns)
        previous = [self._last_read_ns or (asks_ns[0] if asks_ns else 0), *arrivals_ns]
        self._last_read_ns = previous[-1]
        start_ns, end_ns = self.pauses.pop() if self.pauses else (0, 0)  # It may go on.
        for at, gap_ns in enumerate(map(sub, asks_ns, previous)):
            was_there = gap_ns > waits_ns[at]  # The data came before the consumer was back.
            if was_there or gap_ns >= CONSUMER_PAUSE_NS:
                if end_ns != previous[at]:
                    if end_ns:
                        self._pause(start_ns, end_ns)
                    start_ns = previous[at]
                # Taking data that is already there is part of the consumer's time.
                end_ns = arrivals_ns[at] if was_there and waits_ns[at] < _READY_READ_NS else asks_ns[at]
            if end_ns == arrivals_ns[at]:
                seen_ns[at] = start_ns
        if end_ns:
            self._pause(start_ns, end_ns)
        return seen_ns

    def _pause(self, start_ns: int, end_ns: int) -> None:
        if end_ns - start_ns < _SHORTEST_PAUSE_NS:
            return
        if len(self.pauses) < limits.PAUSES_PER_SPAN:
            self.pauses.append((start_ns, end_ns))
        else:
            faults.drop("pause_limit")

    def _feed(self, pieces: Sequence[bytes], seen_ns: Sequence[int]) -> None:
        try:
            if self._message:  # Even past the cap, since it tells when the body has ended.
                pieces = list(map(self._message, pieces))
            if self.unreadable or not any(pieces):
                return
            if self.frames is None:
                self.frames = Frames(self._route, self._content_type)
                self._decompress = body.decompressor(self._content_encoding)
            if self._decompress is None:
                self.frames.feed_reads(pieces, seen_ns)
                return
            for piece, at_ns in zip(pieces, seen_ns, strict=True):  # Each may expand to the cap.
                self.frames.feed(self._decompress(piece) if piece else piece, at_ns)
        except body.BodyError as error:
            if not self.unreadable:
                faults.drop(
                    "reply_too_large" if isinstance(error, body.TooLargeError) else "reply_unreadable"
                )
            self.unreadable, self.frames = True, None
