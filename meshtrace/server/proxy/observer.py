"""Tells the recorder of a model call that passes, as an HTTP library's tap does in an app."""

from __future__ import annotations

import re

from meshtrace import faults, limits
from meshtrace.integrations import wire
from meshtrace.protocols import routes
from meshtrace.protocols.frames import TOOL_CALL
from meshtrace.protocols.request_body import ends_of, fingerprint
from meshtrace.server.proxy.grouping import Group, Groups
from meshtrace.server.proxy.relay import Head
from meshtrace.tracing.calls import WireCall

_ID = re.compile(rb'"(?:call_)?id":\s*"([^"]{1,200})"')
_UNREAD_BYTES = 16 * 2**10  # Far less than in an app, since hundreds of streams may be open.
_MOST_IDS = 64


class CallObserver:
    def __init__(self, groups: Groups, head: Head, host: str, origin: str) -> None:
        self._groups, self._head, self._host, self._origin = groups, head, host, origin
        self._pieces: list[bytes] | None = []
        self._body_bytes = 0
        self._body = b""
        self._group: Group | None = None
        self._call: WireCall | None = None
        self._tool_ids: set[bytes] | None = None
        self._is_reading = True

    @faults.guarded
    def request_data(self, data: bytes) -> None:
        if self._pieces is not None:
            self._body_bytes += len(data)
            self._pieces.append(data)
            if self._body_bytes > limits.REQUEST_BODY_BYTES:
                self._pieces = [ends_of(b"".join(self._pieces))]

    @faults.guarded
    def request_ended(self) -> None:
        if self._pieces is None:
            return
        body, self._pieces, target = b"".join(self._pieces), None, self._head.target.decode("latin-1")
        if not (wire.is_model_route(target) or wire.asks_for_tokens(target, body)):
            return
        self._group = self._groups.join(self._head, body, fingerprint(body))
        if self._group is not None:
            self._body = body if b'"tools"' in body else b""
            route, prefix = routes.match(target.partition("?")[0])
            call = self._groups.recorder.add_wire_call(
                route, self._host, self._origin + prefix, self._group.request
            )
            if call is not None:
                call.task = call.loop = None
                call.most_unread_bytes = _UNREAD_BYTES
                call.sent(body)
                call.body_bytes, self._call = self._body_bytes, call

    @faults.guarded
    def responded(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.request_ended()
        if self._call:
            kinds = (
                headers.get(name, b"").decode("latin-1") for name in (b"content-type", b"content-encoding")
            )
            self._call.responded(status, next(kinds), next(kinds))
            self._call.asking()

    def response_data(self, data: bytes) -> None:
        if (call := self._call) is not None:
            call.received(data)
            if self._is_reading:
                call.asking()
            if self._body and TOOL_CALL.search(data):
                self._tool_ids = {*list(self._tool_ids or ())[:_MOST_IDS], *_ID.findall(data)[:_MOST_IDS]}

    def reading(self, resumed: bool) -> None:
        """While a slow client holds the stream up, the time is not the engine's."""
        self._is_reading = resumed
        if self._call and self._call.status is not None:
            self._call.asking() if resumed else setattr(self._call, "asked_ns", 0)

    @faults.guarded
    def ended(self, error: BaseException | None, *, whole: bool) -> None:
        if error is not None:
            self.request_ended()
        self._pieces = None
        if self._call:
            if error is not None:
                self._call.asking()
            self._call.close(error or (None if whole else GeneratorExit()), body_ended=whole)
        if self._group:
            self._groups.leave(self._group, self._body, self._tool_ids if whole else None)
