"""What every HTTP tap shares."""

from __future__ import annotations

import re
from collections.abc import MutableMapping
from contextvars import ContextVar
from dataclasses import dataclass

from meshtrace import faults, probe
from meshtrace.probe.addresses import address
from meshtrace.probe.http_calls import HttpCall
from meshtrace.records.wire import END_BYTES, PROMPT_KEYS, SUFFIXES, split_route

_STREAM = re.compile(rb'"stream":\s*true')
_PROMPT = re.compile(rb'"(?:%s)":' % "|".join(PROMPT_KEYS).encode())


@dataclass
class OuterTap:
    """A tap around a transport that may itself send through a tapped library."""

    has_the_call: bool
    reached_a_tap: bool = False


outer_tap: ContextVar[OuterTap | None] = ContextVar("meshtrace_outer_tap", default=None)


@faults.guarded
def is_model_route(path: str) -> bool:
    return path.partition("?")[0].endswith(SUFFIXES)


@faults.guarded
def asks_for_tokens(path: str, body: object) -> bool:
    """Whether a POST to any other route sends a prompt, and asks for a stream."""
    if not isinstance(body, bytes | bytearray) or not body.startswith(b"{"):
        return False
    ends = body if len(body) <= 2 * END_BYTES else body[:END_BYTES] + body[-END_BYTES:]
    return bool(("stream" in path.lower() or _STREAM.search(ends)) and _PROMPT.search(ends))


def may_trace(method: object) -> bool:
    """Outside a request, only a model call is traced."""
    return method == "POST" or bool(probe.active and probe.active.open_requests)


def start_call(
    method: str, scheme: str, host: str, port: int | None, target: str, body: object
) -> HttpCall | None:
    """Every tap begins its calls here, so a URL's credentials and query never reach a record."""
    recorder = probe.active
    if recorder is None:
        return None
    is_model_call = method == "POST" and (is_model_route(target) or asks_for_tokens(target, body))
    if (outer := outer_tap.get()) is not None and is_model_call:
        outer.reached_a_tap = True
    if outer is not None and outer.has_the_call:
        return None
    host, server, origin = address(scheme, host, port)
    if not is_model_call:
        return recorder.start_service_call(method, host, server, target)
    prefix, route = split_route(target.partition("?")[0])
    call = recorder.start_wire_call(route, host, origin + prefix if prefix.startswith("/") else origin)
    if call is not None:
        call.sent(body)
    return call


@faults.guarded
def add_trace_headers(call: HttpCall, headers: MutableMapping[str, str]) -> dict[str, str]:
    """`headers` are of this one attempt, so a redirect never takes ours along. Gives what was added."""
    added = probe.active.propagator.headers_to_add(call, headers) if probe.active else {}
    for name, value in added.items():
        headers[name] = value
    return added


def backdate(call: HttpCall, start_ns: int) -> None:
    """For a call that was known to be ours to record only once its response had begun."""
    request = call.request
    if request.origin == "call":
        request.started_unix_ns -= request.start_ns - start_ns
        request.start_ns = start_ns
    call.start_ns = call.asked_ns = max(start_ns, request.start_ns)
