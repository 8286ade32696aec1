"""Spans of other instrumentations: GenAI conventions, OpenInference and OpenLLMetry.

Many get their attributes late, so what a span is gets asked only when it matters.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from time import monotonic_ns
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context

from meshtrace.probe.addresses import address, split_url
from meshtrace.records.events import Role

NOTE = "_meshtrace_note"  # The attribute of an SDK span that holds our note of it.
UNKNOWN_TOOL = "unknown tool"  # For a name that no tool has, which is the model's text.
_OPERATION = "gen_ai.operation.name"
_ROLES: dict[str, dict[str, Role]] = {
    _OPERATION: {
        **dict.fromkeys(("invoke_agent", "invoke_workflow"), "agent"),
        **dict.fromkeys(("chat", "text_completion", "generate_content", "embeddings"), "model"),
        "execute_tool": "tool",
    },
    "openinference.span.kind": {
        "AGENT": "agent",
        "CHAIN": "agent",
        "TOOL": "tool",
        "LLM": "model",
        "EMBEDDING": "model",
    },
    "traceloop.span.kind": {"workflow": "agent", "agent": "agent", "tool": "tool"},
    "llm.request.type": dict.fromkeys(("chat", "completion", "embedding"), "model"),
}
_DATABASE = ("db.system.name", "db.system")
_CLIENTS = (*_DATABASE, "rpc.system", "rpc.system.name", "http.request.method", "http.method")
_NAMES = {
    "tool": ("gen_ai.tool.name", "tool.name", "traceloop.entity.name"),
    "agent": ("gen_ai.agent.name", "agent.name", "traceloop.entity.name"),
}


def role_of(attributes: Mapping[str, Any]) -> Role | None:
    found = (roles.get(str(attributes.get(key))) for key, roles in _ROLES.items())
    return next(filter(None, found), None)


def name_of(attributes: Mapping[str, Any], span_name: str) -> str:
    named = (attributes.get(key) for key in _NAMES.get(role_of(attributes) or "", ()))
    return str(next(filter(None, named), span_name))


def service_of(attributes: Mapping[str, Any]) -> str:
    """Its host and port. Never the span's name, which may hold a path or a statement."""

    def first(*keys: str) -> Any:
        return next(filter(None, map(attributes.get, keys)), None)

    host, port = first("server.address", "net.peer.name"), first("server.port", "net.peer.port")
    scheme, url_host, url_port, _ = split_url(str(first("url.full", "http.url") or ""))
    host, port = host or url_host, port or url_port
    if not host or "/" in str(host):  # A file, or a Unix socket.
        return str(first(*_DATABASE, "rpc.system", "rpc.system.name") or "a service")
    found = address(scheme, str(host), port and str(port))
    return found.server if port or scheme in ("http", "https") else found.host


def generates(attributes: Mapping[str, Any]) -> bool:
    return not any("embedding" in str(attributes.get(key)).lower() for key in _ROLES)


class ForeignSpan:
    end_ns = 0
    failed = False
    hosted = False  # It began inside a span of ours.
    has_request = False  # It is an agent's run, for which we opened one.

    def __init__(self, span: Any, parent: ForeignSpan | None) -> None:
        self.context: trace.SpanContext = span.get_span_context()
        self.parent = parent
        self.remote_parent_id: int = span.parent.span_id if span.parent and span.parent.is_remote else 0
        self._is_client = span.kind is trace.SpanKind.CLIENT
        self.start_ns = monotonic_ns()
        self._span = weakref.ref(span)  # The span holds this note.
        self.refresh(span)

    def refresh(self, span: Any) -> None:
        self._name = str(span.name)
        self._last_seen: Mapping[str, Any] = span.attributes or {}

    @property
    def _attributes(self) -> Mapping[str, Any]:
        if not self.end_ns and (span := self._span()) is not None:
            self.refresh(span)
        return self._last_seen

    @property
    def role(self) -> Role | None:
        attributes = self._attributes
        role = role_of(attributes)
        return role or ("service" if self._is_client and any(key in attributes for key in _CLIENTS) else None)

    @property
    def name(self) -> str:
        # An MCP server's span has whatever name it was asked for. Only success shows that the tool exists.
        if "mcp.method.name" in self._attributes and (self.failed or not self.end_ns):
            return UNKNOWN_TOOL
        return (
            service_of(self._attributes) if self.role == "service" else name_of(self._attributes, self._name)
        )

    @property
    def generates(self) -> bool:
        return generates(self._attributes)

    @property
    def has_metrics(self) -> bool:
        """An instrumentation that follows the GenAI conventions records their metrics too."""
        return _OPERATION in self._attributes or "llm.request.type" in self._attributes

    def lineage(self) -> Iterator[ForeignSpan]:
        """Itself, then its ancestors in this process."""
        span: ForeignSpan | None = self
        while span is not None:
            yield span
            span = span.parent


def current_in(context: Context | None) -> ForeignSpan | None:
    found: ForeignSpan | None = getattr(trace.get_current_span(context), NOTE, None)
    return found


def running_agent(span: ForeignSpan) -> ForeignSpan | None:
    """The outermost agent's run around a span."""
    runs = [one for one in span.lineage() if not one.end_ns and one.role == "agent"]
    return next((run for run in runs if run.has_request), runs[-1] if runs else None)
