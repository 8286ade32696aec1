"""The MCP SDK: a client's `call_tool` is a tool."""

from __future__ import annotations

from typing import Any

from meshtrace.integrations import frameworks
from meshtrace.integrations.patches import Patches, argument


def install(session: Any, patches: Patches) -> None:
    _, awaited = frameworks.tool(
        lambda _, args, kwargs: argument(args, kwargs, 0, "name"),
        lambda session, args, kwargs: (id(session), argument(args, kwargs, 1, "arguments")),
    )
    patches.wrap(session.ClientSession, "call_tool", awaited)
