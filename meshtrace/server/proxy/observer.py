"""Tells the recorder of a model call that passes, as an HTTP library's tap does in an app."""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import dataclass

from meshtrace import faults, limits
from meshtrace.probe.calls import WireCall
from meshtrace.probe.integrations import wire
from meshtrace.protocols.frames import TOOL_CALL
from meshtrace.protocols.request_body import fingerprint
from meshtrace.records.wire import ends_of, split_route
from meshtrace.server.proxy import tool_loop
from meshtrace.server.proxy.grouping import Group, Groups
from meshtrace.server.proxy.request_reader import Head

_ID = re.compile(rb'"(?:call_)?id":\s*"([^"]{1,200})"')
_MOST_IDS = 64
_ARRIVING_BYTES = 32 * 2**20  # For the copies of all the bodies that are still arriving.
_ALWAYS_COPIED_BYTES = 64 * 2**10


@dataclass
class Observers:
    groups: Groups
    host: str
    origin: str
    arriving_bytes: int = 0

    def for_request(self, head: Head) -> CallObserver | None:
        return CallObserver(self, head) if head.method == "POST" else None


class CallObserver:
    """None of its methods may raise."""

    def __init__(self, shared: Observers, head: Head) -> None:
        self._shared, self._head = shared, head
        self._copy: bytearray | None = bytearray()  # None once the recorder has had it.
        self._body_bytes = 0
        self._prompt_key: list[Hashable] | None = None  # None unless the call offers tools.
        self._group: Group | None = None
        self._call: WireCall | None = None
        self._tool_ids: set[bytes] | None = None
        self._is_reading = True

    @faults.guarded
    def request_data(self, data: bytes) -> None:
        if self._copy is None:
            return
        shared, held_bytes = self._shared, len(self._copy)
        is_cut = held_bytes < self._body_bytes or self._body_bytes + len(data) > limits.REQUEST_BODY_BYTES
        self._body_bytes += len(data)
        self._copy += data
        if is_cut or (shared.arriving_bytes > _ARRIVING_BYTES and len(self._copy) > _ALWAYS_COPIED_BYTES):
            self._copy = bytearray(ends_of(bytes(self._copy)))
        shared.arriving_bytes += len(self._copy) - held_bytes

    @faults.guarded
    def request_ended(self) -> None:
        if self._copy is None:
            return
        shared, target = self._shared, self._head.target.decode("latin-1")
        body, self._copy = bytes(self._copy), None
        shared.arriving_bytes -= len(body)
        if not (wire.is_model_route(target) or wire.asks_for_tokens(target, body)):
            return
        self._group = shared.groups.join(self._head, body, fingerprint(body))
        if self._group is not None:
            self._prompt_key = tool_loop.key_of(body) if b'"tools"' in body else None
            prefix, route = split_route(target.partition("?")[0])
            call = shared.groups.recorder.add_wire_call(
                route, shared.host, shared.origin + prefix, self._group.request
            )
            if call is not None:
                call.task = call.loop = None
                call.was_cut = len(body) < self._body_bytes <= limits.REQUEST_BODY_BYTES
                call.sent(body)
                call.body_bytes, self._call = self._body_bytes, call

    @faults.guarded
    def responded(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.request_ended()
        if self._call:
            content_type = headers.get(b"content-type", b"").decode("latin-1")
            encoding = headers.get(b"content-encoding", b"").decode("latin-1")
            self._call.responded(status, content_type, encoding)
            self._call.asking()

    def response_data(self, data: bytes) -> None:
        if (call := self._call) is not None:
            call.received(data)
            if self._is_reading:
                call.asking()
            if self._prompt_key is not None and TOOL_CALL.search(data):
                self._tool_ids = {*list(self._tool_ids or ())[:_MOST_IDS], *_ID.findall(data)[:_MOST_IDS]}

    def reading(self, resumed: bool) -> None:
        """While a slow client holds the stream up, the time is not the engine's."""
        self._is_reading = resumed
        if self._call and self._call.status is not None:
            if resumed:
                self._call.asking()
            else:
                self._call.asked_ns = 0

    @faults.guarded
    def ended(self, error: BaseException | None, *, whole: bool) -> None:
        self.request_ended()
        if self._call:
            if error is not None:
                self._call.asking()
            self._call.close(error or (None if whole else GeneratorExit()), body_ended=whole)
        if self._group:
            asked = [*self._tool_ids, *(self._prompt_key or ())] if self._tool_ids is not None else []
            self._shared.groups.leave(self._group, asked if whole else [])
