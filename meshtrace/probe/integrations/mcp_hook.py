"""The MCP SDK: a client's `call_tool` is a tool."""

from __future__ import annotations

from typing import Any

from meshtrace.probe.integrations import frameworks
from meshtrace.probe.integrations.patches import Patches, argument


def install(session: Any, patches: Patches) -> None:
    _, awaited = frameworks.tool(
        lambda _, args, kwargs: argument(args, kwargs, 0, "name"),
        lambda session, args, kwargs: (id(session), argument(args, kwargs, 1, "arguments")),
        # The session keeps the tools that its server has listed, and asks for the list after a first success.
        exists=lambda session, name: name in getattr(session, "_tool_output_schemas", ()),
    )
    patches.wrap(session.ClientSession, "call_tool", awaited)
