"""What a worker's open requests are waiting for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from time import monotonic_ns

from meshtrace.probe.calls import LiveCall, LocalCall, WireCall
from meshtrace.probe.http_calls import HttpCall
from meshtrace.probe.spans import LiveRequest, LiveSpan
from meshtrace.records.activity import OpenRequest, WaitKind
from meshtrace.records.events import OpenRecord, Waiting
from meshtrace.records.timeline import EMBEDDINGS, PULL
from meshtrace.units import NS_PER_S, encodable

_LOOKED_AT_SPANS = 64  # The newest of a request. What it waits for is among them.


def open_records(requests: Iterable[LiveRequest], working_routes: set[str]) -> Iterator[OpenRecord]:
    now_ns = monotonic_ns()
    for request in requests:
        if (learn_name := request.learn_name) is not None:
            learn_name()
        spans, name = request.spans[-_LOOKED_AT_SPANS:], request.plain_name
        works = name in working_routes or any(span.kind in ("tool", "model_call") for span in spans)
        if request.is_idle or (request.tentative and not works):
            continue
        first = spans[0] if request.origin == "call" and spans else None
        if isinstance(first, LocalCall):
            name, first = f"text_completion {name}", None
        newest = next((span for span in reversed(spans) if not span.end_ns), request)
        kind, target, since_ns = _wait_in(newest, max((span.end_ns for span in spans), default=0))
        age_s, waited_s = (max(now_ns - at_ns, 0) / NS_PER_S for at_ns in (request.start_ns, since_ns))
        phase = _phase(newest)
        found = OpenRequest(encodable(name), age_s, kind, encodable(target), waited_s, phase)
        yield OpenRecord(id(request), found, first.call_id if first else 0, 0 if phase else newest.call_id)


def waiting_for_engines(calls: Iterable[LiveCall]) -> Iterator[Waiting]:
    by_endpoint: dict[str, list[WireCall]] = defaultdict(list)
    for call in calls:
        if isinstance(call, WireCall) and _generates(call) and call.arrived_ns and not call.end_ns:
            by_endpoint[call.endpoint].append(call)
    for endpoint, found in by_endpoint.items():
        asked_ns = min(filter(None, (call.asked_ns for call in found)), default=0)
        yield Waiting(endpoint, len(found), asked_ns, max(call.last_read_ns for call in found))


def _wait_in(span: LiveSpan, last_end_ns: int) -> tuple[WaitKind, str, int]:
    since_ns = max(span.start_ns, last_end_ns)
    if isinstance(span, HttpCall):
        if not span.asked_ns:  # The app is between two reads.
            return "app_code", "", max(span.last_read_ns, span.start_ns)
        if span.leg == "connection_pool":
            return "admission", span.server, span.start_ns
        return "model_call" if isinstance(span, WireCall) else "dependency", span.server, span.asked_ns
    if isinstance(span, LocalCall):
        return "model_call", span.plain_name, span.last_token_ns or span.start_ns
    if span.kind == "tool":
        return "tool", span.plain_name, since_ns
    kind: WaitKind = "admission" if span.phase == "admission" else "app_code"
    return kind, span.plain_name if span.kind == "marker" else "", since_ns


def _phase(span: LiveSpan) -> str:
    """Nothing where only the reply tells, which the analyser reads."""
    if isinstance(span, HttpCall) and span.leg not in (None, "send"):
        return "admission" if span.leg == "connection_pool" else "transport"
    if isinstance(span, WireCall):
        return "" if _generates(span) else (span.parent or span).phase
    if isinstance(span, LocalCall):
        return "decode" if span.steps else "prefill"
    return span.phase


def _generates(call: WireCall) -> bool:
    return call.name not in (EMBEDDINGS, PULL)
