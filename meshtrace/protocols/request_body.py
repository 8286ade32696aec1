"""What a request's body says about a call. It keeps none of its text."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import msgspec

from meshtrace.json_fields import NOT_JSON, name, parse_value
from meshtrace.protocols import prompt_parts
from meshtrace.protocols.prompt_parts import DigestCache, Prompt, PromptPart
from meshtrace.protocols.request_options import RequestOptions, read_options
from meshtrace.protocols.routes import Route
from meshtrace.records.timeline import PULL
from meshtrace.records.wire import END_BYTES, ends_of

__all__ = ["DigestCache", "RequestBody", "fingerprint", "model_in", "read_request_body"]

_EARLIER_TURNS = ("previous_response_id", "conversation", "context")  # The engine adds these to the prompt.
_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])
_MEMBER = re.compile(r'\s*([{,])\s*"((?:[^"\\]|\\.)*)"\s*:\s*')
_OBJECTS = re.compile(rb"\[\s*\{")


@dataclass(frozen=True)
class RequestBody(RequestOptions):
    is_model_call: bool = True
    model: str | None = None
    words: int | None = None  # Without the tools and the calls to them, whose form is the template's choice.
    chars: int = 0
    prompt: Prompt = ()  # Empty where the body does not hold all of it.
    tools: frozenset[str] = frozenset()
    carries_a_tool_result: bool = False
    images: int = 0


def fingerprint(body: bytes | None) -> str:
    """The same for a body and for its ends, and in every process."""
    body = body or b""
    is_cut = body[END_BYTES : END_BYTES + 1] == b"\0" or (len(body) <= END_BYTES + 1 and body.endswith(b"\0"))
    return hashlib.blake2b(body if is_cut else ends_of(body), digest_size=8).hexdigest()


def model_in(body: bytes | None) -> str | None:
    """The top-level `model`. In a body that is cut, only from its start: further on, the depth is unknown."""
    if body and (members := _members(body)) is not None:
        return _name(members, "model")
    text, position = (body or b"")[:END_BYTES].decode(errors="replace"), 0
    with suppress(*NOT_JSON):
        while (member := _MEMBER.match(text, position)) and member[1] == ("," if position else "{"):
            value, position = json.JSONDecoder().raw_decode(text, member.end())
            if member[2] == "model":
                return name({"model": value}, "model")
    return None


def read_request_body(route: Route, body: bytes | None, cache: DigestCache | None = None) -> RequestBody:
    members = _members(body) if body else None
    if members is None:
        return RequestBody(model=model_in(body))
    if members.keys().isdisjoint(route.needs):
        return RequestBody(is_model_call=False)

    parts = _prompt(members, cache or DigestCache())
    last_turn = next((one for one in reversed(parts) if one.role in ("assistant", "result")), None)
    is_whole = not any(parse_value(members[key]) for key in _EARLIER_TURNS if key in members)
    return RequestBody(
        **vars(read_options(members, route.protocol)),
        model=_name(members, "model") or (_name(members, "name") if route.operation == PULL else None),
        words=sum(map(attrgetter("words"), parts)),
        chars=max(sum(map(attrgetter("chars"), parts)) - 1, 0),
        prompt=parts if is_whole else (),
        tools=next((part.tools for part in parts if part.role == "tools"), frozenset()),
        carries_a_tool_result=last_turn is not None and last_turn.role == "result",
        images=sum(map(attrgetter("images"), parts)),
    )


def _prompt(members: dict[str, msgspec.Raw], cache: DigestCache) -> Prompt:
    def given(read: Callable[[Any], PromptPart], *keys: str) -> list[PromptPart]:
        parts = (cache.digest(members[key], read) for key in keys if key in members)
        return [part for part in parts if part.chars or part.has_media]

    items = (one for key in ("messages", "input") for one in _items(members.get(key)))
    messages = [cache.digest(one, prompt_parts.read_message) for one in items]
    leading = int(bool(messages) and messages[0].role == "system")
    plain = (
        key
        for key in ("prompt", "input", "inputs")
        if key in members and memoryview(members[key])[0] == ord('"')
    )
    return (
        *given(prompt_parts.read_instructions, "instructions", "system"),
        *messages[:leading],
        *given(prompt_parts.read_tools, "tools"),
        *given(prompt_parts.read_images, "images"),
        *given(prompt_parts.read_plain_prompt, *plain),
        *messages[leading:],
    )


def _members(body: bytes) -> dict[str, msgspec.Raw] | None:
    """The top level, with each value left unparsed."""
    with suppress(*NOT_JSON):
        try:
            return _MEMBERS.decode(body)
        except NOT_JSON:  # It may be JSON that only a lenient parser takes.
            lenient = json.loads(body, parse_constant=lambda _: None)
            return _MEMBERS.decode(json.dumps(lenient, ensure_ascii=False).encode(errors="replace"))
    return None


def _name(members: dict[str, msgspec.Raw], key: str) -> str | None:
    return name({key: parse_value(members[key])}, key) if key in members else None


def _items(value: msgspec.Raw | None) -> list[msgspec.Raw]:
    """Of a list of objects. An `input` may also be a list of texts, or of a million token ids."""
    return _ITEMS.decode(value) if value is not None and _OBJECTS.match(memoryview(value)) else []
