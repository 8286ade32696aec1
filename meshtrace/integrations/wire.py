"""What every HTTP tap shares."""

from __future__ import annotations

import re
from contextvars import ContextVar
from dataclasses import dataclass

from meshtrace import faults, tracing
from meshtrace.protocols import routes
from meshtrace.tracing.calls import WireCall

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


def start_call(scheme: str, host: str, port: int | None, path: str) -> WireCall | None:
    """The endpoint is built from these parts alone, so a URL's credentials and query never reach a record."""
    recorder = tracing.active
    if recorder is None:
        return None
    if (outer := outer_tap.get()) is not None:
        outer.reached_a_tap = True
        if outer.has_the_call:
            return None
    route, prefix = routes.match(path.partition("?")[0])
    host = f"[{host}]" if ":" in host else host
    return recorder.start_wire_call(
        route, f"{scheme}://{host}:{port or _DEFAULT_PORTS.get(scheme, 80)}{prefix}"
    )


def backdate(call: WireCall, start_ns: int) -> None:
    """For a call that was known to be ours to record only once its response had begun."""
    request = call.request
    if request.implicit:
        request.started_unix_ns -= request.start_ns - start_ns
        request.start_ns = start_ns
    call.start_ns = call.asked_ns = max(start_ns, request.start_ns)
