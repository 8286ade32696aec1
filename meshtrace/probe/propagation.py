"""W3C trace context between our own services: the headers that go out, and those that come in."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from meshtrace.probe.http_calls import HttpCall
from meshtrace.probe.identifiers import Identifiers
from meshtrace.probe.spans import LiveRequest

TRACEPARENT, TRACESTATE = "traceparent", "tracestate"
# Gateways send `traceparent` too. This member of `tracestate` says that the caller has a verdict of its own.
_TRACED_CALLER = "meshtrace=1"
_PARENT = re.compile(r"\s*[0-9a-f]{2}-[0-9a-f]{32}-([0-9a-f]{16})-[0-9a-f]{2}")


class Propagator:
    def __init__(self, servers: Sequence[str], identifiers: Identifiers) -> None:
        """Each of `servers` is a pattern for a host and a port."""
        self._servers, self._identifiers = servers, identifiers

    def headers_to_add(self, call: HttpCall, present: Mapping[str, str]) -> dict[str, str]:
        """The headers that are `present` stay as they are."""
        if not any(fnmatchcase(call.server.lower(), pattern) for pattern in self._servers):
            return {}
        added = {TRACESTATE: _TRACED_CALLER}
        if TRACEPARENT not in present:
            ids = self._identifiers
            ours = ids.trace_context(call.request)
            flags = ids.lets_others_sample(call.request)
            added[TRACEPARENT] = f"00-{ours.trace_id:032x}-{ids.span_id(call):016x}-{flags:02x}"
            others = [f"{key}={value}" for key, value in ours.trace_state.items() if key != "meshtrace"]
            added[TRACESTATE] = ",".join([_TRACED_CALLER, *others][:32])  # The standard allows no more.
        return {name: value for name, value in added.items() if name not in present}


def note_sent(call: HttpCall, traceparent: str | None) -> None:
    """Whoever wrote the header, its span's id is what the other service knows this call by."""
    call.sent_span_id = _span_id(traceparent)
    if call.sent_span_id and call.sent_span_id == call.span_id:
        call.id_was_given_out = True


def note_caller(request: LiveRequest, headers: Mapping[str, str]) -> None:
    """`headers` has lower-case names."""
    if span_id := _span_id(headers.get(TRACEPARENT)):
        request.caller_span_id = span_id
        request.has_traced_caller = _TRACED_CALLER in map(str.strip, headers.get(TRACESTATE, "").split(","))


def _span_id(traceparent: str | None) -> int:
    found = traceparent and _PARENT.match(traceparent)
    return int(found[1], 16) if found else 0
