"""What a request's body says about a call. Its text is reduced to hashes here, and goes no further."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from meshtrace.json_fields import Json, child, children, count, name, parse
from meshtrace.protocols import ollama, tool_calls
from meshtrace.protocols.routes import Route

_SHORTEST_COMPARED_CHARS = 256
_LONGEST_PIECE_CHARS = 128
_PIECE_END = re.compile(r"[.\n]")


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
    pieces: tuple[tuple[int, int], ...] = ()  # The prompt's sentences, in order: (hash, length).
    tools: frozenset[str] = frozenset()
    carries_a_tool_result: bool = False


def read_request_body(route: Route, body: bytes | None) -> RequestBody:
    if not body:
        return RequestBody()
    asked = parse(body)
    if asked is None:
        return RequestBody()
    if not any(key in asked for key in route.needs):
        return RequestBody(is_model_call=False)
    options = child(asked, "options")
    parts = list(_parts(asked))
    text = "\n".join(part if isinstance(part, str) else json.dumps(part) for part in parts)
    limits = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")
    return RequestBody(
        model=name(asked, "model") or name(asked, "name"),
        constrained=bool(asked.get("format")),
        load_options=repr([options.get(key) for key in ollama.LOAD_OPTIONS])[:200],
        context_tokens=count(options, "num_ctx"),
        choices=count(asked, "n") or 1,
        output_limit=next(filter(None, (count(asked, key) for key in limits)), None),
        words=sum(len(part.split()) for part in parts if isinstance(part, str)),
        chars=len(text),
        pieces=tuple(_pieces(text)) if len(text) >= _SHORTEST_COMPARED_CHARS else (),
        tools=tool_calls.offered(asked),
        carries_a_tool_result=tool_calls.carries_a_result(asked),
    )


def _parts(asked: Json) -> Iterator[str | Json]:
    """The prompt in the order that chat templates give it: instructions, tools, and then the conversation."""
    messages = children(asked, "messages") + children(asked, "input")
    leading = int(bool(messages) and messages[0].get("role") in ("system", "developer"))
    yield from _texts(asked, "instructions", "system")
    for message in messages[:leading]:
        yield from _texts(message, "content")
    yield from children(asked, "tools")
    for key in ("prompt", "input", "inputs"):
        if isinstance(asked.get(key), str):
            yield asked[key]
    for message in messages[leading:]:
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
        yield from (block["text"] for block in children(source, key) if isinstance(block.get("text"), str))


def _pieces(text: str) -> Iterator[tuple[int, int]]:
    """Cut by content, not by position, so that text still matches after something before it has changed."""
    for sentence in _PIECE_END.split(text):
        # A long sentence is cut counting from its end, for the same reason.
        start, end = 0, len(sentence) % _LONGEST_PIECE_CHARS or _LONGEST_PIECE_CHARS
        while start < len(sentence):
            yield hash(sentence[start:end]), end - start
            start, end = end, end + _LONGEST_PIECE_CHARS
