"""What a request's body says about a call. Its text is reduced to hashes here, and goes no further."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from meshtrace.json_fields import Json, child, children, count, name, parse
from meshtrace.protocols import ollama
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
    words: int | None = None
    pieces: tuple[tuple[int, int], ...] = ()  # The prompt's sentences, in order: (hash, length).


def read_request_body(route: Route, body: bytes | None) -> RequestBody:
    if not body:
        return RequestBody()
    asked = parse(body)
    if asked is None:
        return RequestBody()
    if not any(key in asked for key in route.needs):
        return RequestBody(is_model_call=False)
    options = child(asked, "options")
    text = "\n".join(_texts(asked))
    return RequestBody(
        model=name(asked, "model") or name(asked, "name"),
        constrained=bool(asked.get("format")),
        load_options=repr([options.get(key) for key in ollama.LOAD_OPTIONS])[:200],
        context_tokens=count(options, "num_ctx"),
        words=len(text.split()),
        pieces=tuple(_pieces(text)) if len(text) >= _SHORTEST_COMPARED_CHARS else (),
    )


def _texts(asked: Json) -> Iterator[str]:
    for key in ("instructions", "system", "prompt", "input"):
        if isinstance(asked.get(key), str):
            yield asked[key]
    for message in children(asked, "messages") + children(asked, "input"):
        if isinstance(message.get("content"), str):
            yield message["content"]
        for part in children(message, "content"):
            if isinstance(part.get("text"), str):
                yield part["text"]


def _pieces(text: str) -> Iterator[tuple[int, int]]:
    """Cut by content, not by position, so that text still matches after something before it has changed."""
    for sentence in _PIECE_END.split(text):
        # A long sentence is cut counting from its end, for the same reason.
        start, end = 0, len(sentence) % _LONGEST_PIECE_CHARS or _LONGEST_PIECE_CHARS
        while start < len(sentence):
            yield hash(sentence[start:end]), end - start
            start, end = end, end + _LONGEST_PIECE_CHARS
