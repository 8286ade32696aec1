"""The names of tools, in every protocol's shape. Their arguments and results are not read."""

from __future__ import annotations

from collections.abc import Iterator

from meshtrace.json_fields import Json, child, children, name


def asked_for(frame: Json) -> Iterator[str]:
    """In a whole reply, or in one frame of a stream."""
    choices = children(frame, "choices") or [frame]
    messages = (child(choice, "message") or child(choice, "delta") for choice in choices)
    calls = [child(call, "function") for message in messages for call in children(message, "tool_calls")]
    blocks = [child(frame, "content_block"), child(frame, "item")]
    blocks += children(frame, "content") + children(frame, "output")
    calls += [block for block in blocks if block.get("type") in ("tool_use", "function_call")]
    return filter(None, (name(call, "name") for call in calls))


def offered(tools: list[Json]) -> frozenset[str]:
    return frozenset(filter(None, (name(child(tool, "function") or tool, "name") for tool in tools)))


def is_a_result(message: Json) -> bool:
    return (
        message.get("role") == "tool"
        or message.get("type") == "function_call_output"
        or any(block.get("type") == "tool_result" for block in children(message, "content"))
    )
