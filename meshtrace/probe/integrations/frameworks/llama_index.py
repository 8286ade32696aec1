"""LlamaIndex: its agents, which are workflows, and its query engines."""

from __future__ import annotations

from typing import Any

from meshtrace.probe.integrations import frameworks
from meshtrace.probe.integrations.patches import Patches


def install_workflows(workflows: Any, patches: Patches) -> None:
    if not hasattr(workflows, "WorkflowMeta"):  # An app may have a package of its own by this name.
        return
    wrapper = frameworks.background_run(lambda workflow, *_: getattr(workflow, "name", None), "_result_task")
    patches.wrap(workflows.Workflow, "run", wrapper)


def install(core: Any, patches: Patches) -> None:
    plain, awaited = frameworks.tool(
        lambda tool, *_: tool.metadata.name,
        lambda _, args, kwargs: (args, kwargs),
        lambda output: getattr(output, "raw_output", output),
    )
    for kind in (core.tools.FunctionTool, core.tools.QueryEngineTool, core.tools.RetrieverTool):
        patches.wrap(kind, "call", plain)
        patches.wrap(kind, "acall", awaited)
    for method in ("query", "aquery"):
        patches.wrap(core.base.base_query_engine.BaseQueryEngine, method, frameworks.run(lambda *_: None))
    for method in ("retrieve", "aretrieve"):
        patches.wrap(core.base.base_retriever.BaseRetriever, method, frameworks.retrieval)
