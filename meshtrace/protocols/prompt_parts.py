"""A prompt's parts, in every protocol's shape. Their text is reduced to hashes here, and goes no further."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import msgspec

from meshtrace.json_fields import Json, child, children, parse_value
from meshtrace.protocols import pieces, tool_calls

# A "call" is a model's call of a tool that stands alone, as in the Responses API. A "prompt" is plain text.
Role = Literal["system", "tools", "prompt", "user", "assistant", "call", "result"]
Signature = Literal["claude_code", "repo_map", "opencode", "pruned", "codex", "cline", "webui_context"]

# What well-known clients write near the start of a part.
_SIGNATURES: dict[str, Signature] = {
    "x-anthropic-billing-header:": "claude_code",
    "Here are summaries of some files present in my git repo": "repo_map",
    "You are opencode,": "opencode",
    "You are OpenCode,": "opencode",
    "[Old tool result content cleared]": "pruned",
    "in the Codex CLI": "codex",
    "[[NOTE] This file read has been removed to save space": "cline",
    "### Task:\nRespond to the user query using the provided context": "webui_context",
}
_SIGNED_CHARS = 400
_IMAGE_TYPES = ("image", "image_url", "input_image")
_MEDIA_TYPES = (*_IMAGE_TYPES, "document", "file", "input_file", "input_audio", "audio_url", "video_url")
_RECENT_BYTES = 4 * 2**20  # In each of two generations.
_PART_BYTES = 280  # What a part takes beside its pieces, with its entry in a dict. Measured on CPython 3.12.


class PromptPart(msgspec.Struct, gc=False):
    """A message, the instructions, or the tools."""

    role: Role
    pieces: bytes  # The first stands for its role.
    chars: int
    words: int  # Without the tools and the calls to them, whose form is the template's choice.
    signature: Signature | None = None
    images: int = 0
    has_media: bool = False
    has_reasoning: bool = False
    tools: frozenset[str] = frozenset()
    key: int = 0  # The hash of its JSON.

    @property
    def size_bytes(self) -> int:
        return _PART_BYTES + len(self.pieces) + 100 * len(self.tools)


# In the order that chat templates give: instructions, tools, the conversation.
Prompt = tuple[PromptPart, ...]


class DigestCache:
    """An agent sends its instructions, tools and history again with each turn. Each part is digested once."""

    def __init__(self) -> None:
        self.indexed: dict[int, PromptPart] = {}  # Those that the prompt index holds. Only that writes here.
        self._recent: dict[int, PromptPart] = {}
        self._older: dict[int, PromptPart] = {}
        self._size_bytes = 0

    def digest(self, raw: msgspec.Raw, read: Callable[[Any], PromptPart]) -> PromptPart:
        key = hash((bytes(raw), read))
        if (found := self.indexed.get(key) or self._recent.get(key)) is None:
            if (found := self._older.get(key)) is None:
                found = read(parse_value(raw))
                found.key = key
            if self._size_bytes > _RECENT_BYTES:
                self._older, self._recent, self._size_bytes = self._recent, {}, 0
            self._recent[key] = found
            self._size_bytes += found.size_bytes
        return found


def read_message(message: Any) -> PromptPart:
    message = message if isinstance(message, dict) else {}
    blocks = children(message, "content")
    blocks += [inner for block in blocks for inner in children(block, "content")]  # In a tool's result.
    blocks += children(message, "output")
    listed = message.get("images")
    listed = listed if isinstance(listed, list) else []
    media = listed + [_unmarked(block) for block in blocks if block.get("type") in _MEDIA_TYPES]
    part = _part(_role(message), _contents(message), media)
    part.images = len(listed) + sum(block.get("type") in _IMAGE_TYPES for block in blocks)
    part.has_reasoning = any(map(message.get, ("reasoning_content", "reasoning", "thinking"))) or any(
        one.get("type") in ("thinking", "reasoning") for one in (message, *blocks)
    )
    return part


def read_instructions(value: Any) -> PromptPart:
    return _part("system", _texts(value))


def read_plain_prompt(value: Any) -> PromptPart:
    return _part("prompt", _texts(value))


def read_images(value: Any) -> PromptPart:
    """Those that come beside a plain prompt."""
    return read_message({"images": value})


def read_tools(value: Any) -> PromptPart:
    tools = children({"tools": value}, "tools")
    part = _part("tools", map(_unmarked, tools))
    part.tools = tool_calls.offered(tools)
    return part


def _role(message: Json) -> Role:
    role, kind = message.get("role"), message.get("type")
    if tool_calls.is_a_result(message):
        return "result"
    if role in ("system", "developer"):
        return "system"
    if role == "assistant" or kind == "reasoning":
        return "assistant"
    return "call" if kind in ("function_call", "custom_tool_call") else "user"


def _part(role: Role, contents: Iterable[str | Json], media: Iterable[Any] = ()) -> PromptPart:
    opaque = [pieces.opaque(json.dumps(one)) for one in media]
    found, words, start = [pieces.opaque(role), *opaque], 0, ""
    for content in contents:
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        words += len(text.split()) if text is content else 0
        start = start or text[:_SIGNED_CHARS]
        found.append(pieces.cut(f"{text}\n"))
    joined = b"".join(found)
    signature = next((name for text, name in _SIGNATURES.items() if text in start), None)
    return PromptPart(role, joined, pieces.chars(joined), words, signature, has_media=bool(opaque))


def _contents(message: Json) -> Iterator[str | Json]:
    yield from _texts(message.get("content"))
    yield from _texts(message.get("output"))
    calls = [child(call, "function") for call in children(message, "tool_calls")]
    if _role(message) == "call":
        calls.append(message)
    for block in children(message, "content"):
        if block.get("type") == "tool_use":
            calls.append(block)
        yield from _texts(block.get("content"))  # A tool's result.
    for call in calls:  # Few templates write a call's id.
        yield {key: call[key] for key in ("name", "arguments", "input") if key in call}


def _unmarked(block: Json) -> Json:
    """A client moves its cache marks from turn to turn, and they are no part of the prompt."""
    return {key: value for key, value in block.items() if key != "cache_control"}


def _texts(value: Any) -> list[str]:
    """Of a field that is text, or a list of blocks."""
    if isinstance(value, list):
        return [one["text"] for one in value if isinstance(one, dict) and isinstance(one.get("text"), str)]
    return [value] if isinstance(value, str) else []
