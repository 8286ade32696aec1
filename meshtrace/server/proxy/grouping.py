"""Joins the calls that pass into requests: the calls of one trace, or the steps of one tool loop.

A conversation's id joins nothing, since the time between two of its turns is a person's.
"""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from opentelemetry import propagate, trace

from meshtrace import faults, limits
from meshtrace.probe import context, propagation
from meshtrace.probe.calls import CLAIM_WAIT_S
from meshtrace.probe.recorder import Recorder
from meshtrace.probe.spans import LiveRequest
from meshtrace.server.proxy import callers, tool_loop
from meshtrace.server.proxy.request_reader import Head

_NEVER_TRACED = re.compile(r"curl|Go-http|node|undici|Mozilla|okhttp|Java|.*/(JS|Go|Java)\b", re.IGNORECASE)
_FASTEST_PERSON_S = 1  # Nobody reads a reply and answers it sooner, so that is a program's message.


@dataclass(eq=False)
class Group:
    request: LiveRequest
    wait_s: float  # How long it stays open after a call that asked for no tool.
    keys: set[Hashable] = field(default_factory=set)  # Its trace, and the bodies that an app may claim.
    tool_keys: set[Hashable] = field(default_factory=set)  # What a call with the tools' results would match.
    open_calls: int = 0
    replied_at: float = 0
    ending: asyncio.TimerHandle | None = None


class Groups:
    """Only the event loop's thread uses it."""

    def __init__(self, recorder: Recorder, gap_s: float, tool_wait_s: float) -> None:
        self.recorder = recorder
        self._gap_s, self._tool_wait_s = gap_s, tool_wait_s
        self._open: set[Group] = set()
        self._by_key: dict[Hashable, list[Group]] = {}

    def join(self, head: Head, body: bytes, fingerprint: str) -> Group | None:
        headers, caller = head.named, callers.identify(head, body)
        carrier = {**headers, "baggage": ""}  # OpenTelemetry would log it if it were malformed.
        outer = propagate.extract(carrier, context.EMPTY) if "traceparent" in headers else context.EMPTY
        trace_id = trace.get_current_span(outer).get_span_context().trace_id
        may_be_claimed = not _NEVER_TRACED.match(headers.get("user-agent", ""))

        group = self._tool_loop_of(body, caller.session) or self._find([trace_id])
        if group is None:
            if (request := self.recorder.open_request(caller.agent, outer, "proxy")) is None:
                return None
            request.task = request.loop = None
            request.session = caller.session
            propagation.note_caller(request, headers)
            group = Group(request, max(self._gap_s * bool(trace_id), CLAIM_WAIT_S * may_be_claimed))
            self._open.add(group)
        self._list(group, group.keys, filter(None, (trace_id, may_be_claimed and fingerprint)))
        if group.ending:
            group.ending.cancel()
        group.open_calls, group.request.is_idle = group.open_calls + 1, False
        return group

    def leave(self, group: Group, tool_keys: Iterable[Hashable]) -> None:
        """There are `tool_keys` if the reply asked for a tool."""
        group.open_calls, group.replied_at = group.open_calls - 1, time.monotonic()
        self._list(group, group.tool_keys, ((group.request.session, key) for key in tool_keys))
        self._end_later(group)

    def claim(self, fingerprints: Iterable[str]) -> None:
        """These calls were a traced app's, which counts their requests itself."""
        for fingerprint in fingerprints:
            listed = self._by_key.get(fingerprint, ())
            if group := next((one for one in listed if not one.request.claimed), None):
                group.request.claimed = True

    def end_all(self) -> None:
        for group in tuple(self._open):
            self._end(group)

    def _tool_loop_of(self, body: bytes, session: str | None) -> Group | None:
        results = tool_loop.results_in(body) if self._by_key else None
        group = results and self._find((session, key) for key in results.keys)
        if not (results and group):
            return None
        self._unlist(group, group.tool_keys)
        if results.may_be_a_person and time.monotonic() - group.replied_at > _FASTEST_PERSON_S:
            self._end_later(group)
            return None
        return group

    def _end_later(self, group: Group) -> None:
        if group.ending:
            group.ending.cancel()
        if not group.open_calls:
            group.request.is_idle = True
            wait_s = max(group.wait_s, self._tool_wait_s * bool(group.tool_keys))
            group.ending = asyncio.get_running_loop().call_later(wait_s, self._end, group)

    @faults.guarded
    def _end(self, group: Group) -> None:
        self._open.discard(group)
        self._unlist(group, group.keys)
        self._unlist(group, group.tool_keys)
        group.ending = None
        request = group.request
        request.finish(
            None, 0 if group.open_calls else max((span.end_ns for span in request.spans), default=0)
        )

    def _find(self, keys: Iterable[Hashable]) -> Group | None:
        """The newest, since a turn that was regenerated has the same prompt as the abandoned one."""
        listed = (group for key in keys for group in reversed(self._by_key.get(key, ())))
        return next((group for group in listed if not group.request.end_ns), None)

    def _list(self, group: Group, held: set[Hashable], keys: Iterable[Hashable]) -> None:
        for key in keys:
            if key not in held and len(held) < limits.SPANS_PER_REQUEST:
                held.add(key)
                self._by_key.setdefault(key, []).append(group)

    def _unlist(self, group: Group, held: set[Hashable]) -> None:
        while held:
            self._by_key[key := held.pop()].remove(group)
            if not self._by_key[key]:
                del self._by_key[key]
