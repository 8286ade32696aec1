"""LangChain and LangGraph."""

from __future__ import annotations

from typing import Any

from meshtrace.probe.integrations import frameworks
from meshtrace.probe.integrations.patches import Patches, argument

_RUN = frameworks.run(lambda runnable, *_: runnable.get_name())
_RUN_METHODS = ("invoke", "ainvoke", "stream", "astream")


def install_graphs(pregel: Any, patches: Patches) -> None:
    for method in _RUN_METHODS:
        patches.wrap(pregel.Pregel, method, _RUN)


def install_chains(runnables: Any, patches: Patches) -> None:
    for method in ("invoke", "ainvoke", "transform", "atransform", "stream", "astream"):
        patches.wrap(runnables.RunnableSequence, method, _RUN)


def install_classic(chains: Any, patches: Patches) -> None:
    """AgentExecutor, and the other chains from before LangGraph."""
    for method in ("invoke", "ainvoke"):
        patches.wrap(chains.Chain, method, _RUN)


def install_tools(tools: Any, patches: Patches) -> None:
    plain, awaited = frameworks.tool(
        lambda tool, *_: tool.name,
        lambda _, args, kwargs: argument(args, kwargs, 0, "tool_input"),
        lambda message: getattr(message, "content", message),
    )
    patches.wrap(tools.BaseTool, "run", plain)
    patches.wrap(tools.BaseTool, "arun", awaited)


def install_retrievers(retrievers: Any, patches: Patches) -> None:
    for method in ("invoke", "ainvoke"):
        patches.wrap(retrievers.BaseRetriever, method, frameworks.retrieval)
