"""A model call while it runs: inside this process, or seen on the wire."""

from __future__ import annotations

from itertools import count, islice
from time import monotonic_ns
from typing import Any

from opentelemetry.context import Context

from meshtrace import faults, limits
from meshtrace.probe import foreign, loops
from meshtrace.probe.http_calls import HttpCall
from meshtrace.probe.spans import LiveSpan
from meshtrace.records.events import CallEnding, CallUpdate, LocalCallEnded, ResponseHead, WireEnding
from meshtrace.records.wire import END_BYTES, OPERATIONS, Framing, LegName, ends_of
from meshtrace.units import NS_PER_S

CLAIM_WAIT_S = 1.5  # A traced app tells the proxy within this that a call was its own.
_FIRST_READS = 8  # They are sent at once, since they show when the first token came.
_UNSENT_BYTES = 16 * 2**10  # Later reads wait until there is this much.
_BULKY_BYTES = 256 * 2**10  # This much does not wait for the next tick.
_UNREAD_NS = 10 * NS_PER_S  # A stream that the app leaves alone for this long may be over at the engine.
# An engine's totals give one call's timings only if they are read before the next call ends. So the end of a
# call is sent at once, unless the call was so short that this would add much to it.
_LONG_CALL_NS = NS_PER_S // 10
_TIMED_TOKENS = 100_000
_NEWEST_FOREIGN_SPANS = 8
_call_ids = count(1)


class LiveCall(LiveSpan):
    is_orphan = False
    is_reported = False  # The analyser has all that it needs of it.

    def finish(self, error: BaseException | None = None, end_ns: int = 0) -> None:
        super().finish(error, end_ns)
        if self.request.origin == "call" and self.parent is self.request:
            self.request.finish(error, self.end_ns)

    def news(self, *, congested: bool) -> CallUpdate | LocalCallEnded | None:
        """What the analyser has not been told. It changes nothing, since the app may be interrupted."""
        raise NotImplementedError

    def mark_as_sent(self, news: Any) -> None:
        self.is_reported = True

    def _ending(self) -> CallEnding:
        request = self.request
        theirs = [*islice(reversed(request.foreign.copy()), _NEWEST_FOREIGN_SPANS)] if request.foreign else []
        if request.outer and (around := foreign.current_in(self.outer)):
            theirs.append(around)
        metered = bool(theirs) and any(one.role == "model" and one.has_metrics for one in theirs)
        is_orphan = self.is_orphan or bool(request.number)
        if self.end_ns:
            return CallEnding(self.end_ns, self.outcome, self.error_type, metered, is_orphan)
        return CallEnding(max(request.end_ns, self.start_ns), "cancelled", None, metered, is_orphan)


class LocalCall(LiveCall):
    steps = 0
    first_token_ns = 0
    last_token_ns = 0
    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None  # Where it is not one for each step.
    sequences = 1
    finish_reason: str | None = None

    def __init__(
        self, engine: str, model: str, described: dict[str, Any], parent: LiveSpan, outer: Context
    ) -> None:
        super().__init__("model_call", "model_unsplit", model, parent, outer)
        self.call_id = next(_call_ids)
        self.engine = engine
        self.described = described
        self._tokens_ns: list[int] = []

    def token(self) -> None:
        if not self.end_ns:
            self.last_token_ns = monotonic_ns()
            self.first_token_ns = self.first_token_ns or self.last_token_ns
            self.steps += 1
            if self.steps <= _TIMED_TOKENS:
                self._tokens_ns.append(self.last_token_ns)

    def on_yield(self, item: object) -> None:
        if not self.held:
            self.token()

    def news(self, *, congested: bool) -> LocalCallEnded | None:
        if not (self.end_ns or self.request.end_ns):
            return None
        return LocalCallEnded(
            self.call_id,
            self.engine,
            self.plain_name,
            self.described,
            self.start_ns,
            self._ending(),
            self.steps,
            self.first_token_ns,
            self.last_token_ns,
            () if self.pauses or self.held else self._tokens_ns,
            self.input_tokens,
            self.cached_tokens,
            self.output_tokens,
            self.sequences,
            self.finish_reason,
        )


class WireCall(HttpCall, LiveCall):
    """A model call on the wire. It keeps the bytes only until the analyser has them."""

    body_bytes = 0
    was_cut = False  # Its prompt was not kept whole, for want of memory.
    _body: bytes | None = b""  # None once it has been sent.
    _head: ResponseHead | None = None
    _reads_sent = _unsent_bytes = _last_sent_read_ns = 0
    _sent_arrival_ns = -1
    _ending_was_sent = False

    def __init__(self, route: str, host: str, endpoint: str, parent: LiveSpan, outer: Context) -> None:
        # Each read's start, end and data. Flat: a tuple for each would set off the app's garbage collector.
        self._reads: list[Any] = []
        super().__init__("model_call", "model_unsplit", OPERATIONS[route], host, parent, outer)
        self.call_id = next(_call_ids)
        self.route = route
        self.endpoint = endpoint
        self.server = endpoint.split("/", 3)[2]
        self.arrived_ns = self.start_ns

    def _on_leg(self, leg: LegName) -> None:
        """A call that has no connection yet is ahead of nobody at the engine."""
        self.arrived_ns = (self.arrived_ns or monotonic_ns()) if leg == "send" else 0

    @faults.guarded
    def sent(self, data: object) -> None:
        if isinstance(data, bytes | bytearray):
            self.body_bytes += len(data)
            if self._body is not None:
                body = self._body + data
                self._body = ends_of(body) if self.body_bytes > limits.REQUEST_BODY_BYTES else body
            if len(data) > _BULKY_BYTES:
                self.request.recorder.report_now(self)

    @property
    def last_read_ns(self) -> int:
        last = self._reads[-2:-1]
        return last[0] if last else self._last_sent_read_ns

    def responded(self, status: int, content_type: str, encoding: str, raw: Framing | None = None) -> None:
        self._head = ResponseHead(int(status), str(content_type), str(encoding), raw)
        super().responded(status, content_type, encoding, raw)

    def received(self, data: bytes) -> None:
        try:
            if not self.end_ns:
                now_ns = monotonic_ns()
                self._reads.extend((self.asked_ns or now_ns, now_ns, data))
                self.asked_ns = 0
                self._unsent_bytes += len(data) + 128
                if self._unsent_bytes > _BULKY_BYTES:
                    self.request.recorder.report_now(self)
        except Exception:
            faults.contain("reading a reply")

    def finish(self, error: BaseException | None = None, end_ns: int = 0) -> None:
        super().finish(error, end_ns)
        if self.end_ns - self.start_ns > _LONG_CALL_NS and not self.request.end_ns:
            self.request.recorder.report_now(self)

    def discard(self) -> None:
        self.is_orphan = True
        super().discard()

    def news(self, *, congested: bool) -> CallUpdate | None:
        has_ended, request = bool(self.end_ns), self.request  # First: nothing is added after the end.
        head, body, arrived_ns = self._head, self._body, self.arrived_ns
        if not (has_ended or self.asked_ns) and monotonic_ns() - self.last_read_ns > _UNREAD_NS:
            arrived_ns = 0
        is_unclaimed = request.end_ns or monotonic_ns() - self.end_ns > CLAIM_WAIT_S * NS_PER_S
        is_settled = request.origin != "proxy" or bool(is_unclaimed)
        if body is not None and not (head or has_ended or body[-8:].rstrip().endswith(b"}")):
            body = None  # The app may still be sending it.
        reads_are_due = self._reads and (
            self._reads_sent < _FIRST_READS or self._unsent_bytes > _UNSENT_BYTES
        )
        ending_is_due = has_ended and (is_settled or not self._ending_was_sent)
        if not (ending_is_due or reads_are_due or body is not None or arrived_ns != self._sent_arrival_ns):
            return None

        reads, reads_before, was_cut = self._reads[:], self._reads_sent, self.was_cut
        if congested and body and len(body) > 2 * END_BYTES + 1:
            body, was_cut = ends_of(body), True
        if congested and self._unsent_bytes > _BULKY_BYTES:
            reads, reads_before, was_cut = reads[-3:], reads_before + len(reads) // 3 - 1, True
        ending = None
        if has_ended:
            counts = is_settled and not (request.claimed or self.is_orphan)
            blocks = [(one.interval[0], one.block[1]) for one in loops.holds_of(self)] if self.loop else []
            ending = self._ending(), WireEnding(self.body_ended, self.legs, blocks, counts)
        if learn_name := request.learn_name:
            learn_name()
        return CallUpdate(
            self.call_id,
            id(request),
            self.endpoint,
            self.route,
            request.origin == "proxy",
            self.start_ns,
            arrived_ns,
            body,
            self.body_bytes,
            was_cut,
            head,
            reads_before,
            reads,
            ending,
            "" if request.origin == "call" else request.plain_name,
            request.session,
        )

    def mark_as_sent(self, news: CallUpdate) -> None:
        self._last_sent_read_ns = news.reads[-2] if news.reads else self._last_sent_read_ns
        reads_sent = news.reads_before + len(news.reads) // 3
        del self._reads[: 3 * (reads_sent - self._reads_sent)]
        self._reads_sent, self._unsent_bytes, self._sent_arrival_ns = reads_sent, 0, news.arrived_ns
        if news.body is not None:
            self._body = None
        if news.ending:
            self._ending_was_sent = True
            self.is_reported = news.ending[1].counts or self.request.claimed or self.is_orphan
