"""Reads what a finished call was, from the call alone. These facts are counted even under overload."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from meshtrace import engines
from meshtrace.calls.exchange import Exchange
from meshtrace.engines.engine import Engine
from meshtrace.json_fields import Json
from meshtrace.protocols.errors import read_error
from meshtrace.protocols.frames import Frames
from meshtrace.protocols.reply import Reply
from meshtrace.protocols.routes import UNLISTED, Route
from meshtrace.records.timeline import EMBEDDINGS, FAILED_OUTCOMES, PULL, ModelCall, Outcome
from meshtrace.units import NS_PER_S

_UNLISTED_TOOL = "unknown tool"  # A name that the app did not offer is the model's text, and is not kept.


@dataclass(slots=True)
class CallFacts:
    call: ModelCall
    outcome: Outcome
    error_type: str | None
    first_text_ns: int | None
    size_bytes: int | None  # Of a pulled model.
    prompt_chars: int  # Attempts at one call have the same.
    asks_for_tools: tuple[str, ...]
    carries_a_tool_result: bool
    generated: bool  # The engine generated tokens and did not fail, so the call has stages.
    reply: Reply
    closing: Sequence[Json]  # The reply's last frames. They hold its text, so they must not be kept.


def read_facts(exchange: Exchange) -> CallFacts | None:
    """None where it proves to be some other service's request, on a path like an engine's."""
    route, body = exchange.route, exchange.body
    if not body.is_model_call:
        return None
    frames = exchange.frames
    engine, reply, closing = read_reply(route, frames)
    is_hosted = engines.is_hosted(body.model, closing)
    if route.is_common and not reply.complete:
        route = UNLISTED
    if is_hosted or route is not exchange.route:
        engine = engines.UNKNOWN
    if route is UNLISTED and not (frames and frames.token_frames > 1):
        return None
    outcome, error_type = _outcome(exchange, route, reply)
    generates = route.operation not in (EMBEDDINGS, PULL) and outcome in ("accepted", "cancelled")
    output = frames if generates else None
    first_token_ns = output.first_token_ns if output and came_token_by_token(output, engine) else None
    tools = frames.tools if frames else ()
    failure = read_error(frames.last, body.chars) if frames and outcome in FAILED_OUTCOMES else None
    call = ModelCall(
        engine=engine.name,
        operation=route.operation,
        model=body.model or reply.model or "unknown",
        endpoint=exchange.endpoint,
        input_tokens=reply.input_tokens,
        cached_tokens=reply.cached_tokens if output else None,
        output_tokens=reply.output_tokens if output else None,
        first_token_s=(first_token_ns - exchange.start_ns) / NS_PER_S if first_token_ns else None,
        finish_reason=reply.finish_reason if output else None,
        protocol=route.protocol,
        streamed=bool(frames and frames.streamed),
        is_tool_call=bool(tools),
        is_hosted=is_hosted,
        images=body.images,
        failure=failure,
        context_tokens=(failure and failure.context_tokens) or body.context_tokens,
        options=body.overrides,
    )
    return CallFacts(
        call,
        outcome,
        error_type,
        first_text_ns=output.first_text_ns if output and output.streamed else None,
        size_bytes=None if output else reply.size_bytes,
        prompt_chars=body.chars or exchange.body_bytes,
        asks_for_tools=tuple(sorted({one if one in body.tools else _UNLISTED_TOOL for one in tools})),
        carries_a_tool_result=body.carries_a_tool_result,
        generated=output is not None,
        reply=reply,
        closing=closing,
    )


def read_reply(route: Route, frames: Frames | None) -> tuple[Engine, Reply, Sequence[Json]]:
    reply, closing = frames.finish() if frames else (Reply(), [])
    engine = engines.identify(route.protocol, closing)
    for frame in closing:
        engine.read_timings(frame, reply)
    return engine, reply, closing


def came_token_by_token(frames: Frames, engine: Engine) -> bool:
    return frames.streamed and not (frames.first_token_is_tool_call and engine.holds_back_tool_calls)


def _outcome(exchange: Exchange, route: Route, reply: Reply) -> tuple[Outcome, str | None]:
    response = exchange.response
    if response and response.status >= 300:
        return "timeout" if response.status in (408, 504) else "error", str(response.status)
    if reply.failed:
        return "error", "engine_error"
    if reply.complete:  # However the app left the stream afterwards.
        return "accepted", None
    if exchange.outcome != "accepted":
        return exchange.outcome, exchange.error_type
    if not (exchange.body_ended or (response and response.body_ended)):
        return "cancelled", None
    if (response and response.unreadable) or route.operation == EMBEDDINGS or route is UNLISTED:
        return "accepted", None
    return "error", "incomplete_reply"
