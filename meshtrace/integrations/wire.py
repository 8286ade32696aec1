"""What every HTTP tap shares."""

from __future__ import annotations

import re
from contextvars import ContextVar
from dataclasses import dataclass

from meshtrace import faults, tracing
from meshtrace.protocols import routes
from meshtrace.tracing.http_calls import HttpCall

_DEFAULT_PORTS = {"http": 80, "https": 443}
_LOOKED_AT_BYTES = 2048  # At each end of a body, where its options are. The prompt lies between them.
_STREAM = re.compile(rb'"stream":\s*true')
_PROMPT = re.compile(rb'"(?:%s)":' % "|".join(routes.PROMPT_KEYS).encode())


@dataclass
class OuterTap:
    """A tap around a transport that may itself send through a tapped library."""

    has_the_call: bool
    reached_a_tap: bool = False


outer_tap: ContextVar[OuterTap | None] = ContextVar("meshtrace_outer_tap", default=None)


@faults.guarded
def is_model_route(path: str) -> bool:
    return path.partition("?")[0].endswith(routes.SUFFIXES)


@faults.guarded
def asks_for_tokens(path: str, body: object) -> bool:
    """Whether a POST to any other route sends a prompt, and asks for a stream."""
    if not isinstance(body, bytes | bytearray) or not body.startswith(b"{"):
        return False
    ends = body if len(body) <= 2 * _LOOKED_AT_BYTES else body[:_LOOKED_AT_BYTES] + body[-_LOOKED_AT_BYTES:]
    return bool(("stream" in path.lower() or _STREAM.search(ends)) and _PROMPT.search(ends))


def may_trace(method: object) -> bool:
    """Outside a request, only a model call is traced."""
    return method == "POST" or bool(tracing.active and tracing.active.open_requests)


def start_call(
    method: str, scheme: str, host: str, port: int | None, target: str, body: object
) -> HttpCall | None:
    """A record is built from these parts alone, so a URL's credentials and query never reach one."""
    recorder = tracing.active
    if recorder is None:
        return None
    is_model_call = method == "POST" and (is_model_route(target) or asks_for_tokens(target, body))
    if (outer := outer_tap.get()) is not None and is_model_call:
        outer.reached_a_tap = True
    if outer is not None and outer.has_the_call:
        return None
    server = f"{f'[{host}]' if ':' in host else host}:{port or _DEFAULT_PORTS.get(scheme, 80)}"
    if not is_model_call:
        return recorder.start_service_call(method, host, server, target)
    route, prefix = routes.match(target.partition("?")[0])
    call = recorder.start_wire_call(route, host, f"{scheme}://{server}{prefix}")
    if call is not None:
        call.sent(body)
    return call


def backdate(call: HttpCall, start_ns: int) -> None:
    """For a call that was known to be ours to record only once its response had begun."""
    request = call.request
    if request.implicit:
        request.started_unix_ns -= request.start_ns - start_ns
        request.start_ns = start_ns
    call.start_ns = call.asked_ns = max(start_ns, request.start_ns)
