"""An HTTP exchange while it runs. A tap tells it of each step, and it never touches the connection."""

from __future__ import annotations

from contextlib import suppress
from time import monotonic_ns

from opentelemetry.context import Context

from meshtrace import faults
from meshtrace.probe.spans import LiveSpan
from meshtrace.records.timeline import Phase, SpanKind
from meshtrace.records.wire import CONSUMER_PAUSE_NS, Framing, Leg, LegName

_SHORTEST_LEG_NS = 20_000_000  # A thread may wait nearly this long for the GIL, or for a core.

connecting: dict[int, HttpCall] = {}  # A name may be resolved in another thread, which finds its call here.


class HttpCall(LiveSpan):
    status: int | None = None
    body_ended = False
    leg: LegName | None = None  # The one that it is on.
    resolved = False
    _leg_start_ns = 0

    def __init__(
        self, kind: SpanKind, phase: Phase, name: str, host: str, parent: LiveSpan, outer: Context
    ) -> None:
        super().__init__(kind, phase, name, parent, outer)
        self.host = host
        self.asked_ns = self.start_ns  # When the present read began; 0 between reads.
        self.request.open_calls[id(self)] = self

    @faults.guarded
    def begin(self, leg: LegName | None) -> None:
        """Ends the present leg of the way to the server, and begins this one."""
        if self.end_ns or leg == self.leg:
            return
        now_ns = monotonic_ns()
        if self.leg and now_ns - self._leg_start_ns >= _SHORTEST_LEG_NS:
            self.legs += (Leg(self.leg, self._leg_start_ns, now_ns),)
        if self.leg == "send":
            self.sent_ns = now_ns
        self.leg, self._leg_start_ns = leg, now_ns
        if leg in ("connect", "dns"):
            connecting[id(self)] = self
        elif connecting:
            connecting.pop(id(self), None)
        if leg:
            self._on_leg(leg)

    def _on_leg(self, leg: LegName) -> None:
        pass

    def sent(self, data: object) -> None:
        pass

    def responded(self, status: int, content_type: str, encoding: str, raw: Framing | None = None) -> None:
        """`raw` is for a tap that sees the socket's own bytes."""
        self.status = status
        self.begin(None)
        self.received(b"")

    @property
    def last_read_ns(self) -> int:
        raise NotImplementedError

    def asking(self) -> None:
        self.asked_ns = monotonic_ns()

    def received(self, data: bytes) -> None:
        raise NotImplementedError

    @faults.guarded
    def close(self, error: BaseException | None = None, *, body_ended: bool = False) -> None:
        if not self.end_ns:
            self.body_ended = body_ended
            # A reader that is closed between reads did not fail: the app has left it.
            self.finish(error if self.asked_ns else None)

    def finish(self, error: BaseException | None = None, end_ns: int = 0) -> None:
        if self.request.open_calls.pop(id(self), None) is None:
            return
        self.begin(None)
        if self.asked_ns:
            self.unfinished = bool(self.request.end_ns)
            self.received(b"")
        # The call ends with its last read, however much later the stream is closed or collected.
        super().finish(error, self.last_read_ns)

    @faults.guarded
    def discard(self) -> None:
        """It has turned out to be another kind of call, or none that a tap can follow."""
        with suppress(ValueError):
            self.request.spans.remove(self)
        self.finish()


class ServiceCall(HttpCall):
    """To anything but a model. It keeps no byte, and nothing of the URL but the host and the port."""

    _read_ns = 0

    def __init__(
        self, method: str, host: str, server: str, target: str, parent: LiveSpan, outer: Context
    ) -> None:
        super().__init__("dependency", parent.phase, server, host, parent, outer)
        self.server = server
        self._method = method
        self.target_hash = hash((method, target))

    def responded(self, status: int, content_type: str, encoding: str, raw: Framing | None = None) -> None:
        super().responded(status, content_type, encoding, raw)
        if status >= 500 or status == 429:  # Any other is an answer.
            self.outcome, self.error_type = "timeout" if status == 504 else "error", str(status)
        if self._method == "GET" and "event-stream" in content_type:  # A subscription, which nothing awaits.
            self.finish()

    def received(self, data: bytes) -> None:
        if not self.end_ns:
            if self._read_ns and self.asked_ns - self._read_ns >= CONSUMER_PAUSE_NS:
                self.pause(self._read_ns, self.asked_ns)
            if self.asked_ns or not self._read_ns:  # Otherwise the data was there already.
                self._read_ns, self.asked_ns = monotonic_ns(), 0

    @property
    def last_read_ns(self) -> int:
        return self._read_ns
