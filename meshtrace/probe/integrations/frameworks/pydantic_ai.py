"""Pydantic AI. Every way to run an agent goes through `Agent.iter`."""

from __future__ import annotations

import sys
from typing import Any

from meshtrace import faults, probe
from meshtrace.probe.integrations import frameworks
from meshtrace.probe.integrations.patches import Args, Kwargs, Patches, argument
from meshtrace.probe.spans import LiveSpan


def install(pydantic_ai: Any, patches: Patches) -> None:
    patches.wrap(pydantic_ai.Agent, "iter", _iterate)
    _, awaited = frameworks.tool(
        lambda _, args, kwargs: argument(args, kwargs, 0, "name"),
        lambda _, args, kwargs: argument(args, kwargs, 1, "tool_args"),
    )
    patches.wrap(pydantic_ai.toolsets.CombinedToolset, "call_tool", awaited)


def _iterate(wrapped: Any, agent: Any, args: Args, kwargs: Kwargs) -> Any:
    # An agent with no name takes its variable's, from the frame that enters it. That frame will be ours.
    if agent.name is None and kwargs.get("infer_name", True) and hasattr(agent, "_infer_name"):
        faults.guarded(agent._infer_name)(sys._getframe())
    return _Run(agent, wrapped(*args, **kwargs))


class _Run:
    def __init__(self, agent: Any, manager: Any) -> None:
        self._agent = agent
        self._manager = manager
        self._span: LiveSpan | None = None

    async def __aenter__(self) -> Any:
        if recorder := probe.active:
            self._span = recorder.enter_run(str(self._agent.name or "agent"), sys._getframe(1))
        try:
            return await self._manager.__aenter__()
        except BaseException as error:
            self._end(error)
            raise

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> Any:
        try:
            handled = await self._manager.__aexit__(kind, error, trace)
        except BaseException as raised:
            self._end(raised)
            raise
        self._end(None if handled else error)
        return handled

    def _end(self, error: BaseException | None) -> None:
        if self._span:
            self._span.request.recorder.exit(self._span, error)
