"""Works out what a finished call on the wire was: its outcome, its stages and its figures."""

from __future__ import annotations

from dataclasses import replace

from meshtrace import engines
from meshtrace.calls.exchange import AnalysedCall, Exchange
from meshtrace.calls.history import CallHistory, ModelHistory
from meshtrace.calls.split import Layout, split
from meshtrace.engines.engine import Engine
from meshtrace.engines.observed import Observed
from meshtrace.protocols.frames import Frames
from meshtrace.protocols.reply import Reply
from meshtrace.protocols.request_body import RequestBody, read_request_body
from meshtrace.protocols.routes import Route
from meshtrace.records.timeline import EMBEDDINGS, PULL, ModelCall, Outcome, Rhythm
from meshtrace.units import NS_PER_S

_RATE_TOKENS = 64  # A shorter prompt's prefill is mostly fixed cost, and gives no rate.


def analyse(
    exchange: Exchange, history: CallHistory, newest_child_ns: int | None = None
) -> AnalysedCall | None:
    """None where it proves to be some other service's request, on a path like an engine's."""
    route = exchange.route
    body = read_request_body(route, exchange.request_body)
    if not body.is_model_call:
        return None
    frames = exchange.response.frames if exchange.response else None
    engine, reply = read_reply(route, frames)
    outcome, error_type = _outcome(exchange, reply)
    call = ModelCall(
        engine=engine.name,
        operation=route.operation,
        model=body.model or reply.model or "unknown",
        endpoint=exchange.endpoint,
        input_tokens=reply.input_tokens,
        protocol=route.protocol,
    )
    if frames is None or route.operation in (EMBEDDINGS, PULL) or outcome not in ("accepted", "cancelled"):
        return AnalysedCall(call, Layout("none"), outcome, error_type, size_bytes=reply.size_bytes)

    known = history.model(exchange.endpoint, call.model)
    by_token = frames.streamed and not (frames.first_token_is_tool_call and engine.holds_back_tool_calls)
    seen = Observed(
        exchange.start_ns,
        _end_at_the_engine(exchange, reply, frames),
        reply,
        body,
        frames.first_token_ns if by_token else None,
        frames.last_token_ns if by_token else None,
        frames.token_frames,
        exchange.callers_ahead,
        exchange.peer_ends_ns,
        newest_child_ns if engine.loads_in_a_child else None,
        known.served_ns,
    )
    layout = split(seen, engine, known.notes)
    call = _with_figures(call, exchange, seen, layout)
    if load := layout.interval("model_load"):
        reason = history.reload_reason(exchange.endpoint, known, body.load_options, exchange.start_ns)
        call, known.loaded_ns = replace(call, reloaded_by=reason), load[1]
        known.prompts.clear()
    call = replace(call, reuse=known.compare_prompt(body.pieces))
    _learn(known, call, reply, body, exchange.end_ns)
    return AnalysedCall(call, layout, outcome, error_type, frames.first_text_ns if frames.streamed else None)


def read_reply(route: Route, frames: Frames | None) -> tuple[Engine, Reply]:
    reply, closing = frames.finish() if frames else (Reply(), [])
    engine = engines.identify(route.protocol, closing)
    for frame in closing:
        engine.read_timings(frame, reply)
    return engine, reply


def _end_at_the_engine(exchange: Exchange, reply: Reply, frames: Frames) -> int:
    """A reply in one piece was whole when it arrived, however much later the app read it."""
    arrived_ns = frames.last_token_ns if frames.count <= 1 else None
    worked_s = sum(filter(None, (reply.load_s, reply.queue_s, reply.prefill_s, reply.decode_s)))
    return (
        arrived_ns
        if arrived_ns and worked_s * NS_PER_S <= arrived_ns - exchange.start_ns
        else exchange.end_ns
    )


def _outcome(exchange: Exchange, reply: Reply) -> tuple[Outcome, str | None]:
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
    if (response and response.unreadable) or exchange.route.operation == EMBEDDINGS:
        return "accepted", None
    return "error", "incomplete_reply"


def _with_figures(call: ModelCall, exchange: Exchange, seen: Observed, layout: Layout) -> ModelCall:
    reply = seen.reply
    tokens = reply.output_tokens
    start_ns, end_ns = layout.interval("decode") or (0, 0)
    decode_s: float | None = (end_ns - start_ns) / NS_PER_S or None
    pauses = exchange.response.pauses if exchange.response else ()
    paused_ns = sum(max(min(end, end_ns) - max(start, start_ns), 0) for start, end in pauses)
    if (layout.split == "arrival" or reply.decode_s is None) and paused_ns * 2 > end_ns - start_ns:
        decode_s = None  # The consumer set the pace at which the tokens arrived.
    return replace(
        call,
        split=layout.split,
        cached_tokens=reply.cached_tokens,
        output_tokens=tokens,
        # The first token comes out of prefill.
        decode_steps=max((tokens or seen.token_frames) - 1, 0) if decode_s else None,
        decode_s=decode_s,
        sampling_s=layout.sampling_s,
        first_token_s=(seen.first_token_ns - exchange.start_ns) / NS_PER_S if seen.first_token_ns else None,
        finish_reason=reply.finish_reason,
        callers_ahead=exchange.callers_ahead,
        queue_reported=reply.queue_s is not None or reply.total_s is not None,
        rhythm=_rhythm(exchange, seen),
        drafted=reply.drafted,
        prompt_words=seen.body.words,
        context_tokens=seen.body.context_tokens,
    )


def _rhythm(exchange: Exchange, seen: Observed) -> Rhythm | None:
    if exchange.response and seen.first_token_ns and seen.last_token_ns:
        return exchange.response.rhythm.rhythm(seen.first_token_ns, seen.last_token_ns)
    return None


def _learn(known: ModelHistory, call: ModelCall, reply: Reply, body: RequestBody, end_ns: int) -> None:
    if reply.finish_reason == "unload":
        known.served_ns = None
        return
    known.served_ns = max(end_ns, known.served_ns or 0)
    known.load_options = body.load_options
    new_text = call.reuse is not None and call.reuse.prefix_share < 0.1
    if new_text and reply.prefill_s and (call.input_tokens or 0) >= _RATE_TOKENS:
        # The slowest: the engine may have cached a prompt that is new to this process.
        rate = (call.input_tokens or 0) / reply.prefill_s
        known.uncached_tokens_per_s = min(rate, known.uncached_tokens_per_s or rate)
