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
from meshtrace.calls.way import LegName
from meshtrace.protocols.body import RawMessage
from meshtrace.protocols.frames import holds_a_token
from meshtrace.protocols.request_body import ends_of
from meshtrace.protocols.routes import Route
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import EMBEDDINGS, PULL, Rhythm
from meshtrace.tracing.http_calls import HttpCall
from meshtrace.tracing.spans import LiveSpan

# A reply waits unparsed for the worker up to this size. Beyond it, the reader's thread digests it.
_UNREAD_BYTES = 256 * 2**10
_UNREAD_BYTES_WHEN_FULL = 8 * 2**10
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
        self.answered_ns = self.waiting_since_ns = 0
        self.is_short_of_memory = False


class LiveCall(LiveSpan):
    def finish(self, error: BaseException | None = None, end_ns: int = 0) -> None:
        super().finish(error, end_ns)
        self._ended()
        if self.request.implicit and self.parent is self.request:
            self.request.finish(error, self.end_ns)

    def _ended(self) -> None:
        pass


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


class WireCall(HttpCall, LiveCall):
    """A model call on the wire."""

    request_body: bytes | None = None
    response: Response | None = None
    taken = False  # The worker has had its exchange.
    analysed: AnalysedCall | None = None
    body_bytes = reply_bytes = counted_bytes = 0  # The last is its part of the backlog's budget.

    def __init__(
        self, route: Route, host: str, endpoint: str, traffic: Traffic, parent: LiveSpan, outer: Context
    ) -> None:
        super().__init__("model_call", "model_unsplit", route.operation, host, parent, outer)
        self.route = route
        self.endpoint = endpoint
        self.server = endpoint.split("/", 3)[2]
        self.traffic = traffic
        # Each read's start, end and data. Flat: a tuple for each would set off the app's garbage collector.
        self._reads: list[Any] = []
        self.most_unread_bytes = _UNREAD_BYTES_WHEN_FULL if traffic.is_short_of_memory else _UNREAD_BYTES
        self._digested_ns = 0
        self._digesting = threading.Lock()
        self._arrive(self.start_ns)
        self._callers_at_start = self.callers_ahead

    def _arrive(self, at_ns: int) -> None:
        self.arrived_ns, self.callers_ahead = at_ns, len(self.traffic.in_flight)
        if self.route.operation not in (EMBEDDINGS, PULL):
            self.traffic.in_flight[id(self)] = self

    def _on_leg(self, leg: LegName) -> None:
        """A call that has no connection yet is ahead of nobody at the engine."""
        if leg != "send":
            self.traffic.in_flight.pop(id(self), None)
        elif id(self) not in self.traffic.in_flight:
            self._arrive(monotonic_ns())

    @faults.guarded
    def sent(self, data: object) -> None:
        if isinstance(data, bytes | bytearray):
            self.body_bytes += len(data)
            self.request_body = self.request_body + data if self.request_body else bytes(data)
            if self.body_bytes > limits.REQUEST_BODY_BYTES:
                self.request_body = ends_of(self.request_body)

    @property
    def unread_bytes(self) -> int:
        return self.reply_bytes + len(self.request_body or b"")

    @property
    def last_read_ns(self) -> int:
        last = self._reads[-2:-1]
        return last[0] if last else self._digested_ns

    def forget_the_prompt(self) -> None:
        if self.request_body and len(ends := ends_of(self.request_body)) < len(self.request_body):
            self.request_body = ends
            faults.drop("prompt_analysis")

    def forget_the_reply(self) -> None:
        self.request_body = self.request_body and ends_of(self.request_body)
        self.taken, self.response, self._reads, self.reply_bytes = True, None, [], 0

    def responded(self, status: int, content_type: str, encoding: str, raw: RawMessage | None = None) -> None:
        self.response = Response(self.route, status, content_type, encoding, raw)
        super().responded(status, content_type, encoding, raw)

    def received(self, data: bytes) -> None:
        try:
            if not self.end_ns:
                now_ns = monotonic_ns()
                self._reads.extend((self.asked_ns or now_ns, now_ns, data))
                self.asked_ns = 0
                self.reply_bytes += len(data) + 128
                if self.reply_bytes > self.most_unread_bytes and self.response is not None:
                    self._digest()
        except Exception:
            faults.contain("reading a reply")

    def _end_of_reading(self) -> int:
        end_ns = self.last_read_ns
        if self.traffic.in_flight.pop(id(self), None):
            self.traffic.ended.append(weakref.ref(self))
            self.traffic.ends_ns.append(end_ns)
        return end_ns

    def _ended(self) -> None:
        if self.status is not None and self.outcome == "accepted":
            self.traffic.answered_ns = self.end_ns
        self.request.recorder.end_call(self)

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
        ends_ns = filter(self.arrived_ns.__lt__, self.traffic.ends_ns.copy())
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
            list(filter(self.end_ns.__gt__, ends_ns)),
            self.legs,
            self.body_bytes,
            self._callers_at_start,
        )

    def _digest(self) -> None:
        with self._digesting:
            reads, self._reads, self.reply_bytes = self._reads, [], 0
            if reads and self.response:
                self._digested_ns = reads[-2]
                self.response.add(reads[::3], reads[1::3], reads[2::3])
