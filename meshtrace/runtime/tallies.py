"""What can be said of a request at a glance: for one that gets no verdict, and for one that is still open."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from time import monotonic_ns

from meshtrace.protocols.request_body import model_in
from meshtrace.records.activity import Activity, CallTally, OpenRequest, Silence, Tally, WaitKind
from meshtrace.records.timeline import EMBEDDINGS, IN_PROCESS, PULL, Outcome
from meshtrace.runtime.request_history import RequestHistory
from meshtrace.tracing.calls import LiveCall, LocalCall, Traffic, WireCall
from meshtrace.tracing.http_calls import HttpCall
from meshtrace.tracing.spans import LiveRequest, LiveSpan
from meshtrace.units import NS_PER_S, encodable

_LOOKED_AT_SPANS = 64  # The newest of a request. What it waits for is among them.


def tally(request: LiveRequest, history: RequestHistory) -> Tally | None:
    """None for a request that we opened on the chance of a model call, which did not come."""
    end_ns = request.end_ns
    tools = tuple(
        (encodable(span.name), ((span.end_ns or end_ns) - span.start_ns) / NS_PER_S)
        for span in request.spans
        if span.kind == "tool"
    )
    calls = [_of_call(span, end_ns) for span in request.spans if isinstance(span, LiveCall)]
    if request.tentative and not (tools or calls or _is_known_route(request, history)):
        return None
    name, outcome = request.name, request.outcome
    if request.implicit and calls:
        name, outcome = f"{calls[0][0].operation} {calls[0][0].model}", calls[0][1]
    elif request.remote and calls:
        outcome = calls[-1][1]
    if outcome == "accepted" and request.reject_reason is not None:
        outcome = "rejected"
    useful_ns = request.useful_ns or request.first_text_ns
    if (
        useful_ns is None and outcome == "accepted" and not (request.implicit or request.remote)
    ):  # Only its reply would say.
        useful_ns = end_ns
    return Tally(
        encodable(name),
        outcome,
        (end_ns - request.start_ns) / NS_PER_S,
        None if useful_ns is None else (min(useful_ns, end_ns) - request.start_ns) / NS_PER_S,
        tools,
        tuple(call for call, _ in calls if call.operation != PULL),
    )


def activity(
    requests: Iterable[LiveRequest], traffic: Mapping[str, Traffic], history: RequestHistory
) -> Activity:
    now_ns = monotonic_ns()
    found = (_of_open_request(request, history, now_ns) for request in requests)
    return Activity(tuple(filter(None, found)), tuple(_silences(traffic, now_ns)))


def _of_call(call: LiveCall, end_ns: int) -> tuple[CallTally, Outcome]:
    duration_s, outcome, error = (
        ((call.end_ns or end_ns) - call.start_ns) / NS_PER_S,
        call.outcome,
        call.error_type,
    )
    if isinstance(call, LocalCall):
        what = "text_completion", call.engine, encodable(call.name), IN_PROCESS
    else:
        assert isinstance(call, WireCall)
        what = call.route.operation, call.route.protocol, _model(call), call.endpoint
        if call.analysed:
            outcome, error = call.analysed.outcome, call.analysed.error_type
        elif (call.status or 0) >= 300:
            outcome, error = "timeout" if call.status in (408, 504) else "error", str(call.status)
    return CallTally(*what, duration_s, error or ("cancelled" if outcome == "cancelled" else "")), outcome


def _model(call: WireCall) -> str:
    return encodable(call.analysed.call.model if call.analysed else model_in(call.request_body) or "unknown")


def _is_known_route(request: LiveRequest, history: RequestHistory) -> bool:
    return request.served and request.routed and history.is_model_route(request.name, False)


def _of_open_request(request: LiveRequest, history: RequestHistory, now_ns: int) -> OpenRequest | None:
    spans, name = request.spans[-_LOOKED_AT_SPANS:], request.name
    if request.learn_name is not None:
        request.learn_name()
        name = request.name
    if request.implicit and spans:
        first = spans[0]
        name = (
            f"{first.name} {_model(first)}"
            if isinstance(first, WireCall)
            else f"text_completion {first.name}"
        )
    works = any(span.kind in ("tool", "model_call") for span in spans)
    if request.is_idle or (request.tentative and not (works or _is_known_route(request, history))):
        return None
    newest = next((span for span in reversed(spans) if not span.end_ns), request)
    kind, target, since_ns = _wait_in(newest, max((span.end_ns for span in spans), default=0))
    age_s, waited_s = (max(now_ns - at_ns, 0) / NS_PER_S for at_ns in (request.start_ns, since_ns))
    return OpenRequest(encodable(name), age_s, kind, encodable(target), waited_s, _phase(newest))


def _wait_in(span: LiveSpan, last_end_ns: int) -> tuple[WaitKind, str, int]:
    since_ns = max(span.start_ns, last_end_ns)
    if isinstance(span, HttpCall):
        if not span.asked_ns:  # The app is between two reads.
            return "app_code", "", max(span.last_read_ns, span.start_ns)
        if span.leg == "connection_pool":
            return "admission", span.server, span.start_ns
        return "model_call" if isinstance(span, WireCall) else "dependency", span.server, span.asked_ns
    if isinstance(span, LocalCall):
        return "model_call", span.name, span.last_token_ns or span.start_ns
    if span.kind == "tool":
        return "tool", span.name, since_ns
    kind: WaitKind = "admission" if span.phase == "admission" else "app_code"
    return kind, span.name if span.kind == "marker" else "", since_ns


def _phase(span: LiveSpan) -> str:
    if isinstance(span, HttpCall) and span.leg not in (None, "send"):
        return "admission" if span.leg == "connection_pool" else "transport"
    if isinstance(span, WireCall) and span.route.operation not in (EMBEDDINGS, PULL):
        return "decode" if span.first_token_ns() else "waiting for the engine"
    if isinstance(span, LocalCall):
        return "decode" if span.steps else "prefill"
    return span.parent.phase if isinstance(span, WireCall) and span.parent else span.phase


def _silences(traffic: Mapping[str, Traffic], now_ns: int) -> Iterator[Silence]:
    for endpoint, one in tuple(traffic.items()):
        if endpoint == IN_PROCESS:
            continue
        calls = list(one.in_flight.copy().values())
        waiting = [call.asked_ns for call in calls if call.asked_ns]
        heard_ns = max((one.answered_ns, *(call.last_read_ns for call in calls)))
        # Callers that give up and call again do not end the silence.
        one.waiting_since_ns = (one.waiting_since_ns or min(waiting)) if waiting else 0
        silent_ns = now_ns - max(heard_ns, one.waiting_since_ns) if waiting else 0
        yield Silence(endpoint, max(silent_ns, 0) / NS_PER_S, len(calls))
