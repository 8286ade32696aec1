"""What a request's body says about a call. Its text is reduced to hashes here, and goes no further."""

from __future__ import annotations

import hashlib
import json
import re
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from meshtrace.json_fields import Json, child, children, count, name, parse
from meshtrace.protocols import ollama, tool_calls
from meshtrace.protocols.routes import Route

# A piece of a prompt is one number: the hash of its text, with its length in the lowest byte.
Pieces = tuple[int, ...]
LENGTH_BITS = 0xFF
MOST_PIECES = 4096

_SHORTEST_COMPARED_CHARS = 256
_LONGEST_PIECE_CHARS = 128
_END_BYTES = 2048  # A body's options are at its ends. The prompt lies between them.
_MODEL = re.compile(rb'"model":\s*("(?:[^"\\]|\\.){1,400}")')
_CONVERSATION = re.compile(rb'"(messages|input)":\s*\[')
_REMEMBERED_CONVERSATIONS = 16
_SHORTEST_REMEMBERED_BYTES = 8 * 2**10
_FEWEST_REMEMBERED_MESSAGES = 3
_MARK_BYTES = 64
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")


@dataclass(frozen=True)
class RequestBody:
    is_model_call: bool = True
    model: str | None = None
    constrained: bool = False  # Its output must follow a grammar or a schema.
    load_options: str | None = None
    context_tokens: int | None = None
    choices: int = 1
    output_limit: int | None = None
    words: int | None = None  # Without the tools and the calls to them, whose form is the template's choice.
    chars: int = 0
    pieces: Pieces = ()  # The prompt's first sentences, in order.
    tools: frozenset[str] = frozenset()
    carries_a_tool_result: bool = False


class _Text(NamedTuple):
    words: int = 0
    chars: int = 0
    pieces: Pieces = ()

    def then(self, more: _Text) -> _Text:
        pieces = self.pieces + more.pieces[: MOST_PIECES - len(self.pieces)]
        return _Text(self.words + more.words, self.chars + more.chars, pieces)


class _Conversation(NamedTuple):
    """The messages of an earlier body, by the bytes from its start to the end of the last of them."""

    opens_at: int
    ends_at: int
    mark: int  # Of the last few bytes, which rules most others out at no cost.
    checksum: int
    instructions: _Text
    turns: _Text


class Conversations:
    """An agent sends its whole history again with each turn. Only what is new is parsed."""

    def __init__(self) -> None:
        self._known: deque[_Conversation] = deque(maxlen=_REMEMBERED_CONVERSATIONS)

    def continued_by(self, body: bytes) -> _Conversation | None:
        found = (
            one
            for one in reversed(self._known)
            if body[one.ends_at : one.ends_at + 1] == b","
            and _marks(body, one.ends_at, one.mark, one.checksum)
        )
        if (earlier := next(found, None)) is not None:
            self._known.remove(earlier)
        return earlier

    def remember(self, body: bytes, parsed: bytes, asked: Json, instructions: _Text, turns: _Text) -> None:
        """`parsed` is the body without the messages that were known."""
        opening = _CONVERSATION.search(parsed)
        if opening is None or ("messages" in asked and "input" in asked):
            return
        try:  # In Latin-1, a position in the text is one in the bytes.
            messages, end = json.JSONDecoder().raw_decode(parsed.decode("latin-1"), opening.end() - 1)
        except (ValueError, RecursionError):
            return
        if len(messages) == len(children(asked, opening[1].decode())) > 0:
            ends_at = len(parsed[: end - 1].rstrip()) + len(body) - len(parsed)
            mark, checksum = (
                hash(body[ends_at - _MARK_BYTES : ends_at]),
                zlib.crc32(memoryview(body)[:ends_at]),
            )
            self._known.append(_Conversation(opening.end(), ends_at, mark, checksum, instructions, turns))


def _marks(body: bytes, end: int, mark: int, checksum: int) -> bool:
    return hash(body[end - _MARK_BYTES : end]) == mark and zlib.crc32(memoryview(body)[:end]) == checksum


def ends_of(body: bytes) -> bytes:
    """Enough to name the model. It is never valid JSON."""
    return body[:_END_BYTES] + b"\0" + body[max(len(body) - _END_BYTES, _END_BYTES) :]


def fingerprint(body: bytes | None) -> str:
    """The same for a body and for its ends, and in every process."""
    body = body or b""
    is_cut = body[_END_BYTES : _END_BYTES + 1] == b"\0" or (
        len(body) <= _END_BYTES + 1 and body.endswith(b"\0")
    )
    return hashlib.blake2b(body if is_cut else ends_of(body), digest_size=8).hexdigest()


def model_in(body: bytes | None) -> str | None:
    """Without parsing. Inside a prompt the quotes are escaped, so no text of it can match."""
    found = body and (
        _MODEL.search(body, 0, _END_BYTES) or _MODEL.search(body, max(len(body) - _END_BYTES, 0))
    )
    return name(parse(b'{"model":%s}' % found[1]) or {}, "model") if found else None


def read_request_body(route: Route, body: bytes | None, known: Conversations | None = None) -> RequestBody:
    if not body:
        return RequestBody()
    is_long = known is not None and len(body) >= _SHORTEST_REMEMBERED_BYTES
    earlier = known.continued_by(body) if known and is_long else None
    parsed = body[: earlier.opens_at] + body[earlier.ends_at + 1 :] if earlier else body
    asked = parse(parsed)
    if asked is None:
        return RequestBody(model=model_in(body))
    if not any(key in asked for key in route.needs):
        return RequestBody(is_model_call=False)

    messages = children(asked, "messages") + children(asked, "input")
    leading = int(not earlier and bool(messages) and messages[0].get("role") in ("system", "developer"))
    instructions = earlier.instructions if earlier else _digest(_contents(messages[:leading]))
    turns = (earlier.turns if earlier else _Text()).then(_digest(_contents(messages[leading:])))
    if known and is_long and (earlier or len(messages) >= _FEWEST_REMEMBERED_MESSAGES):
        known.remember(body, parsed, asked, instructions, turns)
    # In the order that chat templates give a prompt: instructions, tools, and then the conversation.
    plain = (asked[key] for key in ("prompt", "input", "inputs") if isinstance(asked.get(key), str))
    text = _digest(_texts(asked, "instructions", "system")).then(instructions)
    text = text.then(_digest((*children(asked, "tools"), *plain))).then(turns)

    options = child(asked, "options")
    return RequestBody(
        model=name(asked, "model") or name(asked, "name"),
        constrained=bool(asked.get("format")),
        load_options=repr([options.get(key) for key in ollama.LOAD_OPTIONS])[:200],
        context_tokens=count(options, "num_ctx"),
        choices=count(asked, "n") or 1,
        output_limit=next(filter(None, (count(asked, key) for key in _LIMITS if key in asked)), None),
        words=text.words,
        chars=max(text.chars - 1, 0),
        pieces=text.pieces if text.chars > _SHORTEST_COMPARED_CHARS else (),
        tools=tool_calls.offered(asked),
        carries_a_tool_result=tool_calls.carries_a_result(messages),
    )


def _digest(parts: Iterable[str | Json]) -> _Text:
    words = chars = 0
    pieces: list[int] = []
    for part in parts:
        text = part if isinstance(part, str) else json.dumps(part)
        words += len(text.split()) if text is part else 0
        chars += len(text) + 1
        if len(pieces) < MOST_PIECES:
            pieces += _pieces(text[: MOST_PIECES * _LONGEST_PIECE_CHARS])
    return _Text(words, chars, tuple(pieces[:MOST_PIECES]))


def _contents(messages: Iterable[Json]) -> Iterator[str | Json]:
    for message in messages:
        yield from _texts(message, "content", "output")
        yield from children(message, "tool_calls")
        if message.get("type") == "function_call":
            yield message
        for block in children(message, "content"):
            if block.get("type") == "tool_use":
                yield block
            yield from _texts(block, "content")  # A tool's result.


def _texts(source: Json, *keys: str) -> Iterator[str]:
    """Each of these fields is text, or a list of blocks."""
    for key in keys:
        if isinstance(source.get(key), str):
            yield source[key]
        elif key in source:
            yield from (
                block["text"] for block in children(source, key) if isinstance(block.get("text"), str)
            )


def _pieces(text: str) -> list[int]:
    """Cut by content, not by position, so that text still matches after something before it has changed."""
    cut = []
    for sentence in text.replace("\n", ".").split("."):
        if len(sentence) <= _LONGEST_PIECE_CHARS:
            cut.append(sentence)
        else:  # A long sentence is cut counting from its end, for the same reason.
            ends = range(len(sentence) % _LONGEST_PIECE_CHARS, len(sentence) + 1, _LONGEST_PIECE_CHARS)
            cut += [sentence[max(end - _LONGEST_PIECE_CHARS, 0) : end] for end in ends]
    return [hash(piece) & ~LENGTH_BITS | len(piece) for piece in cut if piece]
