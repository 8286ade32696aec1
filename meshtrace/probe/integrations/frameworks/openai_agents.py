"""The OpenAI Agents SDK. Its own tracing is not used: on a closed site it is usually switched off."""

from __future__ import annotations

from typing import Any

from meshtrace.probe.integrations import frameworks
from meshtrace.probe.integrations.patches import Args, Kwargs, Patches, argument


def install(agents: Any, patches: Patches) -> None:
    if not hasattr(agents, "RunConfig"):  # Many apps have a package of their own by this name.
        return
    runner = agents.run.AgentRunner
    patches.wrap(runner, "run", frameworks.run(_agent_name))
    patches.wrap(runner, "run_streamed", frameworks.background_run(_agent_name, "run_loop_task"))
    _, awaited = frameworks.tool(
        lambda _, __, kwargs: kwargs["function_tool"].name,
        lambda _, __, kwargs: kwargs.get("arguments"),
        lambda result: getattr(result, "output", result),
    )
    patches.wrap(agents.run_internal.tool_execution, "_invoke_function_tool_with_metadata", awaited)


def _agent_name(_: object, args: Args, kwargs: Kwargs) -> Any:
    return argument(args, kwargs, 0, "starting_agent").name
