"""Which agent a call is from, and which conversation it belongs to, by what its client says."""

from __future__ import annotations

import re
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

import msgspec

from meshtrace import limits
from meshtrace.json_fields import NOT_JSON, name, parse
from meshtrace.server.proxy.request_reader import Head

_SESSION_HEADERS = (
    "x-session-id",  # OpenCode.
    "x-conversation-id",
    "x-openwebui-chat-id",
    "x-claude-code-session-id",
    "x-litellm-session-id",
    "x-session-affinity",  # Earlier versions of OpenCode.
    "session-id",  # Codex.
    "session_id",  # Earlier versions of Codex.
)
# Of Claude Code, Codex and OpenCode.
_SUBAGENT_HEADERS = ("x-claude-code-agent-id", "x-openai-subagent", "x-parent-session-id")
_SESSION_IN_A_USER_ID = re.compile(r"user_\w*_account_[\w-]*_session_([\w-]+)")


class Caller(NamedTuple):
    agent: str
    session: str | None


class _Ids(msgspec.Struct):
    metadata: dict[str, Any] | None = None
    litellm_session_id: str | None = None


def identify(head: Head, body: bytes) -> Caller:
    """What a user has set comes before what a client sends by itself."""

    def header(*names: str) -> str:
        return _text(next(filter(None, map(head.named.get, names)), "").encode("latin-1"))

    agent = header("x-agent-name") or _text(unquote_to_bytes(head.agent)) or header("x-title")
    agent = agent or re.split(r"[/ ]", header("user-agent"), maxsplit=1)[0] or "client"
    session = _text(unquote_to_bytes(head.session)) or header(*_SESSION_HEADERS) or _session_in(body)
    return Caller(f"{agent}/subagent" if header(*_SUBAGENT_HEADERS) else agent, session or None)


def _session_in(body: bytes) -> str:
    try:
        ids = msgspec.json.decode(body, type=_Ids) if b"session_" in body else _Ids()
    except NOT_JSON:
        return ""
    metadata = ids.metadata or {}
    # Claude Code's `user_id` also names the account and the device, which are not to be recorded.
    user_id = str(metadata.get("user_id"))
    found = _SESSION_IN_A_USER_ID.fullmatch(user_id)
    session = found[1] if found else name(parse(user_id.encode()) or metadata, "session_id")
    return _text((ids.litellm_session_id or session or "").encode())


def _text(data: bytes) -> str:
    return "".join(filter(str.isprintable, data.decode(errors="replace")[: limits.NAME_CHARS])).strip()
