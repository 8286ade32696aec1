"""A model call while it runs: inside this process, or seen on the wire."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from time import monotonic_ns
from typing import Any

from opentelemetry.context import Context

from meshtrace import faults, limits
from meshtrace.calls.exchange import AnalysedCall, Exchange
from meshtrace.calls.response import Response
from meshtrace.calls.rhythm import RhythmTracker
from meshtrace.protocols.body import RawMessage
from meshtrace.protocols.frames import holds_a_token
from meshtrace.protocols.routes import Route
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import EMBEDDINGS, PULL, Rhythm
from meshtrace.tracing.spans import LiveSpan

# A reply waits unparsed for the worker up to this size. Beyond it, the reader's thread digests it.
_UNREAD_BYTES = 256 * 2**10
_REMEMBERED_ENDS = 512
_FIRST_READS = 8  # A stream opens with a few frames that hold no token.
_UNFOLDED_TOKENS = 1024


class Traffic:
    """This process's generating calls to one engine."""

    def __init__(self) -> None:
        self.in_flight: dict[int, WireCall] = {}
        # For the worker, which may need them before their own requests end.
        self.ended: deque[weakref.ref[WireCall]] = deque(maxlen=_REMEMBERED_ENDS)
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
    cached_tokens: int | None = None
    output_tokens: int | None = None  # Where it is not one for each step.
    sequences = 1
    finish_reason: str | None = None

    def __init__(self, engine: str, model: str, facts: ModelFacts, parent: LiveSpan, outer: Context) -> None:
        super().__init__("model_call", "model_unsplit", model, parent, outer)
        self.engine = engine
        self.facts = facts
        self._tokens_ns: list[int] = []
        self._rhythm = RhythmTracker()

    def token(self) -> None:
        if not self.end_ns:
            self.last_token_ns = monotonic_ns()
            self.first_token_ns = self.first_token_ns or self.last_token_ns
            self.steps += 1
            self._tokens_ns.append(self.last_token_ns)
            if len(self._tokens_ns) > _UNFOLDED_TOKENS:
                self._fold()

    def rhythm(self) -> Rhythm | None:
        """None for a generator, whose consumer sets the pace too."""
        self._fold()
        return (
            None if self.pauses or self.held else self._rhythm.rhythm(self.first_token_ns, self.last_token_ns)
        )

    @faults.guarded
    def _fold(self) -> None:
        tokens_ns, self._tokens_ns = self._tokens_ns, self._tokens_ns[-1:]
        self._rhythm.add(tokens_ns[:-1], tokens_ns[1:])

    def on_yield(self, item: object) -> None:
        if not self.held:
            self.token()


class WireCall(LiveCall):
    """A tap tells it of the request, the headers and each read. It never touches the connection."""

    request_body: bytes | None = None
    status: int | None = None
    response: Response | None = None
    body_ended = False
    unfinished = False
    taken = False  # The worker has had its exchange.
    analysed: AnalysedCall | None = None
    body_bytes = 0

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
            traffic.in_flight[id(self)] = self

    @faults.guarded
    def sent(self, data: object) -> None:
        so_far = self.request_body or b""
        if isinstance(data, bytes | bytearray) and len(so_far) + len(data) <= limits.REQUEST_BODY_BYTES:
            self.request_body = so_far + data
            self.body_bytes = len(self.request_body)

    def responded(self, status: int, content_type: str, encoding: str, raw: RawMessage | None = None) -> None:
        """`raw` is for a tap that sees the socket's own bytes."""
        self.status = status
        self.response = Response(self.route, status, content_type, encoding, raw)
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
                if self._unread_bytes > _UNREAD_BYTES and self.response is not None:
                    self._digest()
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
        if self.traffic.in_flight.pop(id(self), None):
            self.traffic.ended.append(weakref.ref(self))
            self.traffic.ends_ns.append(end_ns)
        self.request.held_bytes += self._unread_bytes + len(self.request_body or b"")
        super().finish(error, end_ns)

    def first_token_ns(self) -> int | None:
        """For the worker, while the call is still in flight."""
        reads, response = self._reads[: 3 * _FIRST_READS], self.response
        if response and response.frames and response.frames.first_token_ns:
            return response.frames.first_token_ns
        arrivals = zip(reads[1::3], reads[2::3], strict=False)
        return next((at_ns for at_ns, data in arrivals if holds_a_token(data)), None)

    def take_exchange(self) -> Exchange:
        """For the worker, once the call has ended. The call lets go of its bytes."""
        self._digest()
        self.taken = True
        body, response, self.request_body, self.response = self.request_body, self.response, None, None
        self.pauses = response.pauses if response else None
        return Exchange(
            self.route,
            self.endpoint,
            self.start_ns,
            self.end_ns,
            body,
            response,
            self.body_ended,
            self.outcome,
            self.error_type,
            self.callers_ahead,
            [end_ns for end_ns in self.traffic.ends_ns.copy() if self.start_ns < end_ns < self.end_ns],
        )

    def _digest(self) -> None:
        with self._digesting:
            reads, self._reads, self._unread_bytes = self._reads, [], 0
            if reads and self.response:
                self._digested_ns = reads[-2]
                self.response.add(reads[::3], reads[1::3], reads[2::3])
