"""Follows a reply as it arrives: one JSON document, JSON lines, or server-sent events.

Only the first frame and the last few are parsed. The rest are counted.
"""

from __future__ import annotations

import re
from collections import deque

from meshtrace.json_fields import Json, parse
from meshtrace.protocols import tool_calls
from meshtrace.protocols.body import LARGEST_FRAME_BYTES, TooLargeError
from meshtrace.protocols.reply import Reply
from meshtrace.protocols.routes import Route
from meshtrace.records.timeline import PULL

_KEPT_FRAMES = 6  # The finish reason, the usage and the timings may each have a frame of their own.
_FEW_LINES = 4 * _KEPT_FRAMES  # An event may take up to four lines.
_DONE = b"[DONE]"
_TEXT = re.compile(rb'"(?:content|response|text)":\s*"[^"]|output_text\.delta"')
_REASONING = re.compile(rb'"(?:thinking|reasoning|reasoning_content)":\s*"[^"]|reasoning\w*\.delta"')
TOOL_CALL = re.compile(
    rb'"tool_calls":\s*\[\s*\{|function_call_arguments|"type":\s*"(?:tool_use|input_json_delta)"'
)
_TOKEN = re.compile(
    b"|".join((_TEXT.pattern, _REASONING.pattern, TOOL_CALL.pattern, rb'"(?:refusal|delta|token)":\s*"[^"]'))
)
# What sets a frame with figures or an ending apart from one that only holds a token.
_FIGURES = re.compile(
    rb'(?:finish_reason|stop_reason|status)":\s*"|(?:usage|timings|metrics)":\s*\{|(?:done|stop)":\s*true'
)
_REPEAT = re.compile(rb'\.(?:done|completed|incomplete)"')  # These events repeat text that has been sent.
_NAME = re.compile(rb'"name":\s*"')
_MOST_TOOLS = 16
_ERROR = re.compile(rb'\{\s*"(?:error":\s*["{]|object":\s*"error"|type":\s*"error")')


def holds_a_token(data: bytes) -> bool:
    return bool(_TOKEN.search(data))


class Frames:
    def __init__(self, route: Route, content_type: str) -> None:
        self._route = route
        self._events = "event-stream" in content_type
        self._partial = bytearray()
        self._document: bytearray | None = None  # Set once the body proves to be indented JSON.
        self._tail: deque[tuple[bytes, int]] = deque(maxlen=_KEPT_FRAMES)
        self._opening = b""  # Anthropic's protocol counts the prompt there.
        self._last_ns = 0
        self._failed = False
        self._done = False
        self._pulled = Reply()
        self.count = 0
        self.first_token_ns: int | None = None
        self.first_text_ns: int | None = None  # Reasoning and tool calls are tokens, but not text.
        self.first_token_is_tool_call = False
        self.last_token_ns: int | None = None
        self.token_frames = 0
        self.reasoning_frames = 0  # Those before the first text.
        self.tools: set[str] = set()  # That the reply asks for.

    @property
    def streamed(self) -> bool:
        return self._events or self.count > 1

    def feed(self, data: bytes, at_ns: int) -> None:
        self._last_ns = at_ns
        if self._document is not None:
            self._grow(self._document, data)
            return
        *lines, rest = data.split(b"\n")
        if lines and self._partial:
            self._grow(self._partial, lines[0])
            lines[0] = bytes(self._partial)
            self._partial.clear()
        in_bulk = len(lines) > _FEW_LINES and self.first_text_ns is not None
        if in_bulk and not any(b"error" in part or b'"name"' in part for part in (data, lines[0])):
            lines = self._count_all_but_the_last(lines)
        for line in lines:
            if line:
                self._take_line(line, at_ns)
        if rest:
            self._grow(self._partial if self._document is None else self._document, rest)

    def finish(self) -> tuple[Reply, list[Json]]:
        """The reply, and the frames that close it, where an engine adds figures of its own."""
        if self._partial:
            self._take_line(bytes(self._partial), self._last_ns)
        if self._document is not None:
            self._tail.append((bytes(self._document), self._last_ns))
            self._note_tools(self._tail[-1][0])

        reply, closing = Reply(size_bytes=self._pulled.size_bytes), []
        if self.count > _KEPT_FRAMES and self._opening:
            self._route.read(parse(self._opening) or {}, reply)
        for position, (payload, _) in enumerate(self._tail):
            if (position == 0 or _FIGURES.search(payload)) and (frame := parse(payload)) is not None:
                self._route.read(frame, reply)
                closing.append(frame)
        reply.failed |= self._failed
        reply.complete |= self._done

        # The frames that close a stream hold no token.
        for payload, at_ns in reversed(self._tail):
            self.last_token_ns = at_ns
            if not self.token_frames or (_TOKEN.search(payload) and not _REPEAT.search(payload)):
                break
            self.token_frames -= 1
        return reply, closing

    def _count_all_but_the_last(self, lines: list[bytes]) -> list[bytes]:
        passed = b"\n".join([b"", *lines[:-_FEW_LINES]])
        frames = passed.count(b"\ndata:" if self._events else b"\n{")
        self.count += frames
        self.token_frames += frames
        return lines[-_FEW_LINES:]

    def _take_line(self, line: bytes, at_ns: int) -> None:
        if self._document is not None:
            self._grow(self._document, line)
            return
        if line.startswith(b"data:"):
            self._events = True
            line = line[5:]
        elif self._events or line.startswith((b":", b"event:", b"id:", b"retry:")):
            self._failed |= line.startswith(b"error:")
            return
        payload = line.strip()
        if payload == _DONE:
            self._done = True
        elif not self.count and not self._events and payload and not payload.endswith(b"}"):
            self._document = bytearray(payload)
        elif payload:
            self._take_frame(payload, at_ns)

    def _take_frame(self, payload: bytes, at_ns: int) -> None:
        self.count += 1
        if self.count == 1 and b'"message_start"' in payload:
            self._opening = payload
        self._tail.append((payload, at_ns))
        self._note_tools(payload)
        if b"error" in payload and _ERROR.match(payload):
            self._failed = True
        elif self._route.operation == PULL:  # Its largest layer is long gone by the last frames.
            self._route.read(parse(payload) or {}, self._pulled)
        elif self.first_text_ns is not None:
            self.token_frames += 1
        elif self.token_frames or _TOKEN.search(payload):
            self.token_frames += 1
            if _TEXT.search(payload):
                self.first_text_ns = at_ns
            elif _REASONING.search(payload):
                self.reasoning_frames += 1
            if self.first_token_ns is None:
                self.first_token_ns = at_ns
                self.first_token_is_tool_call = not self.first_text_ns and bool(TOOL_CALL.search(payload))

    def _note_tools(self, payload: bytes) -> None:
        if b'"name"' in payload and _NAME.search(payload) and len(self.tools) < _MOST_TOOLS:
            self.tools.update(tool_calls.asked_for(parse(payload) or {}))

    @staticmethod
    def _grow(buffer: bytearray, data: bytes) -> None:
        if len(buffer) + len(data) > LARGEST_FRAME_BYTES:
            raise TooLargeError
        buffer += data
