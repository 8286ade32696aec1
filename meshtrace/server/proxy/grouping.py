"""Joins the calls that pass into requests: by trace, by session, or by a tool result that answers a call."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from opentelemetry import propagate, trace

from meshtrace import faults, limits
from meshtrace.json_fields import children, parse
from meshtrace.server.proxy.relay import Head
from meshtrace.tracing import context
from meshtrace.tracing.recorder import Recorder
from meshtrace.tracing.spans import LiveRequest

AGENT_HEADERS = ("x-agent-name", "x-title")
SESSION_HEADERS = ("x-session-id", "x-conversation-id", "x-openwebui-chat-id")
CLAIM_WAIT_S = 1.5  # A traced app says within this that a call was its own.

_NEVER_TRACED = re.compile(r"curl|Go-http|node|undici|Mozilla|okhttp|Java|.*/(JS|Go|Java)\b", re.IGNORECASE)
_RESULT = re.compile(rb'"role":\s*"tool"|"type":\s*"(?:tool_result|function_call_output)"')
_ANSWERED_ID = re.compile(rb'"(?:tool_call_id|tool_use_id|call_id)":\s*"([^"]{1,200})"')


@dataclass(eq=False)
class Group:
    request: LiveRequest
    may_be_claimed: bool
    keys: set[Hashable] = field(default_factory=set)
    tool_keys: set[Hashable] = field(default_factory=set)  # What a call with the tools' results would match.
    open_calls: int = 0
    ending: asyncio.TimerHandle | None = None


class Groups:
    """Only the event loop's thread uses it."""

    def __init__(self, recorder: Recorder, gap_s: float, tool_wait_s: float) -> None:
        self.recorder = recorder
        self._gap_s, self._tool_wait_s = gap_s, tool_wait_s
        self._open: set[Group] = set()
        self._by_key: dict[Hashable, list[Group]] = {}

    def join(self, head: Head, body: bytes, fingerprint: str) -> Group | None:
        headers = head.named
        agent = next(filter(None, map(headers.get, AGENT_HEADERS)), None) or _product(headers)
        session = next(filter(None, map(headers.get, SESSION_HEADERS)), None)
        outer = propagate.extract(headers, context.EMPTY) if "traceparent" in headers else context.EMPTY
        parent = trace.get_current_span(outer).get_span_context()
        # A session may hold several traces, and each is then a request.
        keys = (
            [("trace", parent.trace_id)] if parent.is_valid else [("session", agent, session)] * bool(session)
        )

        group = self._find(_answers(body)) if self._by_key and _RESULT.search(body) else None
        if group is not None:
            self._unlist(group, group.tool_keys)
        group = group or self._find(keys)
        if group is None:
            if (request := self.recorder.open_request(_text(agent), outer)) is None:
                return None
            request.tentative = request.quiet = request.remote = True
            request.task = request.loop = None
            request.session = session and _text(session)
            group = Group(request, not _NEVER_TRACED.match(headers.get("user-agent", "")))
            self._open.add(group)
        self._list(group, group.keys, [*keys, ("body", fingerprint)] if group.may_be_claimed else keys)
        if group.ending:
            group.ending.cancel()
        group.open_calls, group.request.is_idle = group.open_calls + 1, False
        return group

    def leave(self, group: Group, body: bytes, tool_ids: Iterable[bytes] | None) -> None:
        """`tool_ids` is None unless the reply asked for a tool."""
        group.open_calls -= 1
        if tool_ids is not None:
            asked = (("id", one) for one in tool_ids)
            self._list(group, group.tool_keys, [*asked, *_turn(_messages(body))])
        if not group.open_calls:
            goes_on = any(key[0] != "body" for key in group.keys if isinstance(key, tuple))
            waits_s = (self._tool_wait_s * bool(group.tool_keys), self._gap_s * goes_on)
            wait_s = max(*waits_s, CLAIM_WAIT_S * group.may_be_claimed)
            group.request.is_idle = True
            group.ending = asyncio.get_running_loop().call_later(wait_s, self._end, group)

    def claim(self, fingerprints: Iterable[str]) -> None:
        """These calls were a traced app's, which counts their requests itself."""
        for fingerprint in fingerprints:
            listed = self._by_key.get(("body", fingerprint), ())
            if group := next((one for one in listed if not one.request.claimed), None):
                group.request.claimed = True

    def end_all(self) -> None:
        for group in tuple(self._open):
            self._end(group)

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
        listed = (group for key in keys for group in self._by_key.get(key, ()))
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


def _answers(body: bytes) -> Iterator[Hashable]:
    """By the id of a tool call. Ollama's clients send none, so also by the turn that came before it."""
    yield from (("id", one) for one in _ANSWERED_ID.findall(body)[-1:])
    messages = _messages(body)
    asked_at = max((at for at, one in enumerate(messages) if one.get("role") == "assistant"), default=0)
    yield from _turn(messages[:asked_at])


def _messages(body: bytes) -> list[dict[str, object]]:
    return children(parse(body) or {}, "messages")


def _turn(messages: list[dict[str, object]]) -> list[Hashable]:
    return [("turn", len(messages), hash(json.dumps(messages[-1], sort_keys=True)))] if messages else []


def _product(headers: dict[str, str]) -> str:
    return re.split(r"[/ ]", headers.get("user-agent", "").strip(), maxsplit=1)[0] or "client"


def _text(header: str) -> str:
    """A header's bytes are usually UTF-8."""
    return header.encode("latin-1").decode(errors="replace")[: limits.NAME_CHARS]
