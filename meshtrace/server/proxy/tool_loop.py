"""Reads from the end of a prompt whether it goes on with an agent's tool loop, or a person has spoken."""

from __future__ import annotations

import json
import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import msgspec

from meshtrace.json_fields import NOT_JSON, Json, children, name, parse
from meshtrace.protocols import tool_calls

_RESULT = re.compile(rb'"role":\s*"tool"|"type":\s*"(?:tool_result|function_call_output)"')
_MOST_MESSAGES = 128  # Of one step: the model's turn, and the results of its calls.
# Their result is what a person says next.
_TOOLS_FOR_A_PERSON = frozenset(
    (
        *("AskUserQuestion", "ExitPlanMode"),  # Claude Code.
        "request_user_input",  # Codex.
        "question",  # OpenCode.
        *("ask_followup_question", "attempt_completion", "plan_mode_respond"),  # Cline and its forks.
        *("final_answer", "user_input"),  # smolagents.
        *("ask_user", "ask_human", "human"),
    )
)


class ToolResults(NamedTuple):
    keys: Sequence[Hashable]  # The call that asked for the tools is listed under one of these.
    may_be_a_person: bool  # A user's message follows the results, or the tool was a question.


class _Prompt(msgspec.Struct):
    """Messages are left unparsed, since this runs between the chunks of other streams."""

    messages: list[msgspec.Raw] = []
    input: list[msgspec.Raw] = []  # The Responses API's.


def results_in(body: bytes) -> ToolResults | None:
    """None unless a tool's result follows the model's last turn."""
    messages = _messages(body) if _RESULT.search(body) else []
    after: list[Json] = []
    asked: list[str] = []
    start = len(messages)
    while start > max(len(messages) - _MOST_MESSAGES, 0):
        message = parse(bytes(messages[start - 1])) or {}
        if message.get("role") == "assistant" or message.get("type") in ("function_call", "reasoning"):
            asked += tool_calls.asked_for({"message": message, "item": message, **message})
        elif asked:
            break
        else:
            after.append(message)
        start -= 1
        if message.get("role") == "assistant":
            break
    results = [one for one in after if tool_calls.is_a_result(one)]
    if not results:
        return None
    blocks = [block for one in results for block in (one, *children(one, "content"))]
    ids = (name(block, key) for block in blocks for key in ("tool_call_id", "tool_use_id", "call_id"))
    # Ollama's clients send no ids, so their call is known by the prompt that came before it.
    keys = [*(one.encode() for one in ids if one), *_prompt_key(messages[:start])]
    user_spoke = any(one.get("role") == "user" for one in after[: after.index(results[0])])
    user_spoke = user_spoke or _ends_with_typed_text(results[0])
    return ToolResults(keys, user_spoke or not _TOOLS_FOR_A_PERSON.isdisjoint(asked))


def _ends_with_typed_text(message: Json) -> bool:
    """Anthropic's protocol has results and a person's words in one message. Agents put their own in tags."""
    last = (children(message, "content") or [{}])[-1] if message.get("role") == "user" else {}
    return last.get("type") == "text" and not str(last.get("text")).lstrip().startswith("<")


def key_of(body: bytes) -> list[Hashable]:
    """What `results_in` will find this call by, so that its body need not be kept."""
    return _prompt_key(_messages(body))


def _messages(body: bytes) -> list[msgspec.Raw]:
    try:
        prompt = msgspec.json.decode(body, type=_Prompt)
    except NOT_JSON:
        return []
    return prompt.messages or prompt.input


def _prompt_key(messages: list[msgspec.Raw]) -> list[Hashable]:
    return [(len(messages), hash(json.dumps(parse(bytes(last)), sort_keys=True))) for last in messages[-1:]]
