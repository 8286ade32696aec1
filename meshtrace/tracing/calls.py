"""The life of a model call: inside this process, or seen on the wire."""

from __future__ import annotations

import threading
from collections import deque
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

from opentelemetry.context import Context

from meshtrace import faults
from meshtrace.engines import body
from meshtrace.engines.frames import Frames
from meshtrace.engines.routes import Route
from meshtrace.records import EMBEDDINGS, PULL, Engine, ModelFacts
from meshtrace.tracing import limits
from meshtrace.tracing.live import LiveSpan

if TYPE_CHECKING:
    from meshtrace.tracing.settle import Settled

# A reply waits unparsed for the worker up to this size. Beyond it, the reader's thread digests it.
_UNREAD_BYTES = 256 * 2**10
# A client library takes less than this to hand over a frame. Longer, and the consumer is at work.
_CONSUMER_PAUSE_NS = 2_000_000
_READY_READ_NS = _CONSUMER_PAUSE_NS // 4
_REMEMBERED_ENDS = 512
_TIMED_READS = 8


class Traffic:
    """This process's generating calls to one engine."""

    def __init__(self) -> None:
        self.in_flight: set[int] = set()
        self.ends_ns: deque[int] = deque(maxlen=_REMEMBERED_ENDS)


class LiveCall(LiveSpan):
    def finish(self, error: BaseException | None = None, end_ns: int = 0) -> None:
        super().finish(error, end_ns)
        if self.request.implicit and self.parent is self.request:
            self.request.finish(error, self.end_ns)


class LocalCall(LiveCall):
    steps = 0
    first_token_ns = 0
    last_token_ns = 0
    input_tokens: int | None = None
    output_tokens: int | None = None  # Where it is not one for each step.
    sequences = 1
    finish_reason: str | None = None

    def __init__(
        self, engine: Engine, model: str, facts: ModelFacts, parent: LiveSpan, outer: Context
    ) -> None:
        super().__init__("model_call", "model_unsplit", model, parent, outer)
        self.engine = engine
        self.facts = facts

    def token(self) -> None:
        if not self.end_ns:
            self.last_token_ns = monotonic_ns()
            self.first_token_ns = self.first_token_ns or self.last_token_ns
            self.steps += 1

    def on_yield(self, item: object) -> None:
        if not self.held:
            self.token()


class WireCall(LiveCall):
    """A tap tells it of the request, the headers and each read. It never touches the connection."""

    request_body: bytes | None = None
    status: int | None = None
    frames: Frames | None = None
    unreadable = False  # We could not follow the body, which says nothing of the app's luck with it.
    body_ended = False
    unfinished = False
    settled: Settled | None = None
    callers_behind = 0
    _content_type = ""
    _content_encoding = ""
    _message: body.RawMessage | None = None
    _decompress: body.Decoder | None = None

    def __init__(
        self, route: Route, endpoint: str, traffic: Traffic, parent: LiveSpan, outer: Context
    ) -> None:
        super().__init__("model_call", "model_unsplit", route.operation, parent, outer)
        self.route = route
        self.endpoint = endpoint
        self.traffic = traffic
        self.callers_ahead = len(traffic.in_flight)
        self.asked_ns = self.start_ns  # When the present read began; 0 between reads.
        # Each read's start, end and data. Flat: a tuple for each would set off the app's garbage collector.
        self._reads: list[Any] = []
        self._unread_bytes = 0
        self._digested_ns = 0
        self._digesting = threading.Lock()
        self.request.open_calls[id(self)] = self
        if route.operation not in (EMBEDDINGS, PULL):
            traffic.in_flight.add(id(self))

    @faults.guarded
    def sent(self, data: object) -> None:
        so_far = self.request_body or b""
        if isinstance(data, bytes | bytearray) and len(so_far) + len(data) <= limits.REQUEST_BODY_BYTES:
            self.request_body = so_far + data

    def responded(
        self, status: int, content_type: str, encoding: str, raw: body.RawMessage | None = None
    ) -> None:
        """`raw` is for a tap that sees the socket's own bytes."""
        self.status, self._content_type, self._content_encoding, self._message = (
            status,
            content_type,
            encoding,
            raw,
        )
        self.received(b"")

    def asking(self) -> None:
        self.asked_ns = monotonic_ns()

    def received(self, data: bytes) -> None:
        try:
            if not self.end_ns:
                now_ns = monotonic_ns()
                self._reads.extend((self.asked_ns or now_ns, now_ns, data))
                self.asked_ns = 0
                self._unread_bytes += len(data) + 128
                if self._unread_bytes > _UNREAD_BYTES and self.status is not None:
                    self.digest()
        except Exception:
            faults.contain("reading a reply")

    @faults.guarded
    def close(self, error: BaseException | None = None, *, body_ended: bool = False) -> None:
        if not self.end_ns:
            self.body_ended = body_ended
            # A reader that is closed between reads did not fail: the app has left it.
            self.finish(error if self.asked_ns else None)

    def finish(self, error: BaseException | None = None, end_ns: int = 0) -> None:
        if self.request.open_calls.pop(id(self), None) is None:
            return
        if self.asked_ns:
            self.unfinished = bool(self.request.end_ns)
            self.received(b"")
        # The call ends with its last read, however much later the stream is closed or collected.
        end_ns = self._reads[-2] if self._reads else self._digested_ns
        if id(self) in self.traffic.in_flight:
            self.traffic.in_flight.discard(id(self))
            self.traffic.ends_ns.append(end_ns)
        self.callers_behind = len(self.traffic.in_flight)
        self.request.held_bytes += self._unread_bytes + len(self.request_body or b"")
        super().finish(error, end_ns)

    def digest(self) -> None:
        """Turns the reads so far into pauses and frames, and lets go of their bytes."""
        with self._digesting:
            reads, self._reads, self._unread_bytes = self._reads, [], 0
            seen_ns, pieces = self._note_waits(reads[::3], reads[1::3]), reads[2::3]
            position, middle_end = 0, len(pieces) - _TIMED_READS
            while position < len(pieces):
                # Between the first text and the last frames, only their number matters.
                in_bulk = position < middle_end and self.frames and self.frames.first_text_ns
                stop = middle_end if in_bulk else position + 1
                if data := b"".join(pieces[position:stop]):
                    self._feed(data, seen_ns[stop - 1])
                position = stop
            self.body_ended |= bool(self._message and self._message.finished)

    def _note_waits(self, asks_ns: list[int], arrivals_ns: list[int]) -> list[int]:
        """Records the consumer's time before each read. Gives the latest time that its data can have come."""
        seen_ns, previous_ns = [], self._digested_ns or (asks_ns[0] if asks_ns else 0)
        start_ns, end_ns = self.pauses.pop() if self.pauses else (0, 0)  # It may go on.
        for asked_ns, arrived_ns in zip(asks_ns, arrivals_ns, strict=True):
            gap_ns, wait_ns = asked_ns - previous_ns, arrived_ns - asked_ns
            was_there = gap_ns > wait_ns  # The data came before the consumer was back.
            if was_there or gap_ns >= _CONSUMER_PAUSE_NS:
                if end_ns != previous_ns:
                    if end_ns:
                        self.pause(start_ns, end_ns)
                    start_ns = previous_ns
                # Taking data that is already there is part of the consumer's time.
                end_ns = arrived_ns if was_there and wait_ns < _READY_READ_NS else asked_ns
            seen_ns.append(start_ns if end_ns == arrived_ns else arrived_ns)
            previous_ns = arrived_ns
        if end_ns:
            self.pause(start_ns, end_ns)
        self._digested_ns = previous_ns
        return seen_ns

    def _feed(self, data: bytes, at_ns: int) -> None:
        try:
            if self._message:  # Even past the cap, since it tells when the body has ended.
                data = self._message(data)
            if self.unreadable:
                return
            if self.frames is None:
                self.frames = Frames(self.route, self._content_type)
                self._decompress = body.decompressor(self._content_encoding)
            self.frames.feed(self._decompress(data) if self._decompress else data, at_ns)
        except body.BodyError as error:
            if not self.unreadable:
                faults.drop(
                    "reply_too_large" if isinstance(error, body.TooLargeError) else "reply_unreadable"
                )
            self.unreadable, self.frames = True, None
