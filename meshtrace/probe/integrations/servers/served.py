"""One HTTP request that a server is handling."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from opentelemetry import propagate, trace

from meshtrace import faults, probe
from meshtrace.probe import context, propagation
from meshtrace.probe.spans import LiveRequest, LiveSpan
from meshtrace.units import NS_PER_S

# No gateway waits longer. A stamp older than this comes from a wrong clock, or from the client.
_LONGEST_WAIT_S = 600
_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS", "WEBSOCKET")

# Not in OpenTelemetry's context, which a server's instrumentation replaces with the one from the headers.
serving: ContextVar[ServedRequest | None] = ContextVar("meshtrace-serving", default=None)


class ScopeIdentity:
    """Knows an ASGI scope again further in, where middleware may have changed it or passed on a copy."""

    def __init__(self, scope: Any) -> None:
        self._id, self._target = id(scope), self._target_of(scope)

    def matches(self, scope: Any) -> bool:
        return id(scope) == self._id or self._target_of(scope) == self._target

    @staticmethod
    def _target_of(scope: Any) -> tuple[object, ...]:
        return scope.get("method"), scope.get("raw_path") or scope.get("path"), scope.get("query_string")


class ServedRequest:
    scope: ScopeIdentity | None = None

    def __init__(self, request: LiveRequest) -> None:
        self.request = request
        self.status = 0

    @faults.guarded
    def join(self) -> None:
        """Makes the request current for our markers only: other libraries' spans keep their parents."""
        current = context.get_current()
        ours = current.get(context.OUR_KEY)
        if not self.request.end_ns and getattr(ours, "request", None) is not self.request:
            context.attach(context.Context({**current, context.OUR_KEY: self.request}))

    @faults.guarded
    def leave(self) -> None:
        """Takes the request out of the context, and leaves what other libraries have put there."""
        current = context.get_current()
        if current.get(context.OUR_KEY) is self.request:
            context.attach(
                context.Context({key: one for key, one in current.items() if one is not self.request})
            )

    @faults.guarded
    def route(self, template: object) -> None:
        if template and isinstance(template, str) and not self.request.named_by_app:
            self.request.name, self.request.routed = template, True

    @faults.guarded
    def saw_body(self, data: object) -> None:
        if data and self.status < 400 and isinstance(data, bytes):
            self.request.saw_text(time.monotonic_ns())

    @faults.guarded
    def finish(self, error: BaseException | None = None) -> None:
        request = self.request
        if not request.end_ns and error is None:
            if self.status >= 500:
                request.outcome = "timeout" if self.status == 504 else "error"
                request.error_type = str(self.status)
            elif self.status >= 400 and request.reject_reason is None:
                request.reject_reason = f"status {self.status}"
        request.finish(error)


@faults.guarded
def current() -> ServedRequest | None:
    served = serving.get()
    return served if served and not served.request.end_ns else None


@faults.guarded
def begin(method: str, headers: Mapping[str, str]) -> ServedRequest | None:
    """`headers` has lower-case names."""
    recorder, outer = probe.active, context.get_current()
    if recorder is None:
        return None
    outer = without_ours(outer)
    if not trace.get_current_span(outer).get_span_context().is_valid:
        # We have no use for baggage, which OpenTelemetry would write to the app's log if it is malformed.
        outer = propagate.extract({**headers, "baggage": ""}, outer)
    request = recorder.open_request(method if method in _METHODS else "HTTP", outer, "server")
    if request is None:
        return None
    propagation.note_caller(request, headers)
    # Its verdict explains its caller's wait, so it counts even if it calls no model.
    request.tentative = not request.has_traced_caller
    if waited_ns := _gateway_wait_ns(headers.get("x-request-start") or headers.get("x-queue-start")):
        wait = LiveSpan("marker", "admission", "gateway", request, context.EMPTY)
        wait.end_ns, wait.automatic = request.start_ns, True
        request.backdate(request.start_ns - waited_ns)
        wait.start_ns = request.start_ns
        request.spans.append(wait)
    return ServedRequest(request)


def without_ours(inherited: context.Context) -> context.Context:
    """A connection's task may have inherited the context of whichever request ran before it."""
    return context.Context({key: one for key, one in inherited.items() if not isinstance(one, LiveSpan)})


def asgi_route(scope: Any) -> object:
    # FastAPI keeps the prefixes of included routers beside the route.
    notes = scope.get("fastapi")
    included = notes.get("effective_route_context") if isinstance(notes, dict) else None
    return getattr(included, "path_format", None) or getattr(scope.get("route"), "path_format", None)


def _gateway_wait_ns(stamp: str | None) -> int:
    """Gateways write the time since 1970 in seconds, milliseconds or microseconds, some after `t=`."""
    try:
        figure = float((stamp or "").partition(",")[0].strip().removeprefix("t="))
    except ValueError:
        return 0
    waits_s = (time.time() - figure / scale for scale in (1, 1e3, 1e6, 1e9))
    return next((round(wait_s * NS_PER_S) for wait_s in waits_s if 0 < wait_s <= _LONGEST_WAIT_S), 0)
