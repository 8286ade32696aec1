"""Follows a reply as it arrives: one JSON document, JSON lines, or server-sent events.

Only the first frame and the last few are parsed. The rest are counted.
"""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain

from meshtrace.json_fields import Json, parse
from meshtrace.protocols import tool_calls
from meshtrace.protocols.body import LARGEST_FRAME_BYTES, TooLargeError
from meshtrace.protocols.reply import Reply
from meshtrace.protocols.routes import Route
from meshtrace.records.timeline import PULL

_KEPT_FRAMES = 6  # The finish reason, the usage and the timings may each have a frame of their own.
_SHORTEST_COUNTED_BYTES = 2048
_DONE = b"[DONE]"
_TEXT = re.compile(rb'"(?:(?:content|response|text)":\s*"[^"]|response\.output_text\.delta")')
_REASONING = re.compile(rb'"(?:thinking|reasoning|reasoning_content)":\s*"[^"]|reasoning\w*\.delta"')
TOOL_CALL = re.compile(
    rb'"tool_calls":\s*\[\s*\{|function_call_arguments|"type":\s*"(?:tool_use|input_json_delta)"'
)
TOKEN = re.compile(
    b"|".join((_TEXT.pattern, _REASONING.pattern, TOOL_CALL.pattern, rb'"(?:refusal|delta|token)":\s*"[^"]'))
)
# What sets a frame with figures or an ending apart from one that only holds a token.
_FIGURES = re.compile(
    rb'"(?:(?:finish_reason|stop_reason|status)":\s*"|(?:usage|timings|metrics|stats)":\s*\{|(?:done|stop)":\s*true)'
)
# These events repeat text that has been sent.
_REPEAT = re.compile(rb'(?:\.done|\.completed|\.incomplete|"chat\.end)"')
_NAME = re.compile(rb'"name":\s*"')
_MOST_TOOLS = 16
_ERROR = re.compile(rb'\{\s*"(?:error":\s*["{]|object":\s*"error"|type":\s*"error")')


class _LineFinder:
    """Finds the lines that may hold more than another token: an error, a tool, the first text, the ending."""

    def __init__(self, data: bytes, frame_start: bytes) -> None:
        self.data = data
        self.frame_start = frame_start
        self.closing_at = len(data)
        for _ in range(_KEPT_FRAMES + 2):  # The last may be incomplete, and the one before it `[DONE]`.
            self.closing_at = max(data.rfind(frame_start, 0, self.closing_at), 0)
        self._text_at = -1
        self._words_at = sorted(chain(self._places(b'"error"'), self._places(b'"name"'), [self.closing_at]))

    def next_line(self, position: int, *, wants_text: bool) -> int:
        found = self._words_at[bisect_left(self._words_at, position)]
        if wants_text:
            if self._text_at < position:
                text = _TEXT.search(self.data, position, self.closing_at)
                self._text_at = text.start() if text else self.closing_at
            found = min(found, self._text_at)
        return self.data.rfind(b"\n", 0, found + 1) + 1

    def _places(self, word: bytes) -> Iterator[int]:
        at = self.closing_at
        while (at := self.data.rfind(word, 0, at)) >= 0:  # Twice as fast as `find`.
            yield at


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
        self._is_reasoning = False  # The last frame that was looked at held reasoning.
        self._pulled = Reply()
        self.count = 0
        self.first_token_ns: int | None = None
        self.first_text_ns: int | None = None  # Reasoning and tool calls are tokens, but not text.
        self.first_token_is_tool_call = False
        self.last_token_ns: int | None = None
        self.token_frames = 0
        self.reasoning_frames = 0  # Only reasoning before the first text is counted.
        self.tools: set[str] = set()  # The names of the tools that the reply asks for.

    @property
    def streamed(self) -> bool:
        return self._events or self.count > 1

    @property
    def last(self) -> Json:
        return (parse(self._tail[-1][0]) if self._tail else None) or {}

    def feed(self, data: bytes, at_ns: int) -> None:
        self.feed_reads((data,), (at_ns,))

    def feed_reads(self, reads: Sequence[bytes], arrivals_ns: Sequence[int]) -> None:
        """A frame has the time of the read that completed it."""
        if not (data := b"".join(reads)):
            return
        read_ends = list(accumulate(map(len, reads)))
        self._last_ns = arrivals_ns[bisect_right(read_ends, len(data) - 1)]
        position, finder = 0, None
        while self._document is None and (line_end := data.find(b"\n", position)) >= 0:
            line, position = data[position:line_end], line_end + 1
            if self._partial:
                self._grow(self._partial, line)
                line, self._partial = bytes(self._partial), bytearray()
            if line:
                self._take_line(line, arrivals_ns[bisect_right(read_ends, line_end)])
            if self.token_frames and len(data) - position > _SHORTEST_COUNTED_BYTES:
                finder = finder or _LineFinder(data, b"\ndata:" if self._events else b"\n{")
                position = self._count_plain_tokens(finder, position)
        self._grow(self._partial if self._document is None else self._document, data[position:])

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
            if not self.token_frames or (TOKEN.search(payload) and not _REPEAT.search(payload)):
                break
            self.token_frames -= 1
        return reply, closing

    def _count_plain_tokens(self, finder: _LineFinder, position: int) -> int:
        """Gives the start of the next line that must be looked at."""
        if position >= finder.closing_at:
            return position
        stop = finder.next_line(position, wants_text=self.first_text_ns is None)
        frames = finder.data.count(finder.frame_start, position - 1, stop)
        self.count += frames
        self.token_frames += frames
        self.reasoning_frames += frames if self._is_reasoning else 0
        return stop

    def _take_line(self, line: bytes, at_ns: int) -> None:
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
        elif self.token_frames or TOKEN.search(payload):
            self.token_frames += 1
            if _TEXT.search(payload) and b'"reasoning.delta"' not in payload:
                self.first_text_ns = at_ns
            self._is_reasoning = self.first_text_ns is None and bool(_REASONING.search(payload))
            self.reasoning_frames += self._is_reasoning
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
