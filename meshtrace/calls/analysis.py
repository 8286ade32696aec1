"""Works out what a finished call on the wire was: its outcome, its stages and its figures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from meshtrace import engines
from meshtrace.calls import tokens, way
from meshtrace.calls.estimate import Prompt, estimate, is_paced
from meshtrace.calls.exchange import AnalysedCall, Exchange, Surroundings
from meshtrace.calls.history import CallHistory, EndpointHistory, ModelHistory
from meshtrace.calls.layout import Layout
from meshtrace.calls.speeds import Work
from meshtrace.calls.split import split
from meshtrace.calls.totals import read_totals
from meshtrace.engines.engine import Engine
from meshtrace.engines.observed import Observed
from meshtrace.protocols.frames import Frames
from meshtrace.protocols.reply import Reply
from meshtrace.protocols.request_body import RequestBody, read_request_body
from meshtrace.protocols.routes import UNLISTED, Route
from meshtrace.records.hardware import ProcessReading
from meshtrace.records.timeline import EMBEDDINGS, PULL, ModelCall, Outcome, PromptReuse, Rhythm
from meshtrace.units import NS_PER_S, to_ns

_RATE_TOKENS = 64  # A shorter prompt's prefill is mostly fixed cost, and gives no rate.
_NEW_TEXT_PREFIX_SHARE = 0.1
_FEWEST_TIMED_STEPS = 4
_UNLISTED_TOOL = "unknown tool"  # A name that the app did not offer is the model's text, and is not kept.
_SPIN_NS = NS_PER_S // 10  # An engine's threads go on spinning for less than this after a call.
_OLDEST_SAMPLE_NS = NS_PER_S


def analyse(
    exchange: Exchange, history: CallHistory, around: Surroundings | None = None
) -> AnalysedCall | None:
    """None where it proves to be some other service's request, on a path like an engine's."""
    route, around = exchange.route, around or Surroundings()
    body = read_request_body(route, exchange.request_body, history.conversations)
    if not body.is_model_call:
        return None
    frames = exchange.response.frames if exchange.response else None
    engine, reply = read_reply(route, frames, around.engine)
    if route is UNLISTED and not (frames and frames.token_frames > 1):
        return None
    outcome, error_type = _outcome(exchange, reply)
    call = ModelCall(
        engine=engine.name,
        operation=route.operation,
        model=body.model or reply.model or "unknown",
        endpoint=exchange.endpoint,
        input_tokens=reply.input_tokens,
        protocol=route.protocol,
        streamed=bool(frames and frames.streamed),
        is_tool_call=bool(frames and frames.tools),
        engine_busy_in_pool_wait=bool(
            exchange.callers_at_start and any(leg.name == "connection_pool" for leg in exchange.legs)
        ),
    )
    site = history.endpoint(exchange.endpoint)
    late_from_ns = way.delayed_from_ns(exchange.end_ns, around.loop_blocks)
    legs = _legs(exchange, reply)
    analysed = AnalysedCall(
        call,
        Layout("none"),
        outcome,
        error_type,
        legs=legs,
        prompt_chars=body.chars or exchange.body_bytes,
        asks_for_tools=tuple(
            sorted({one if one in body.tools else _UNLISTED_TOOL for one in (frames.tools if frames else ())})
        ),
        carries_a_tool_result=body.carries_a_tool_result,
    )
    if frames is None or route.operation in (EMBEDDINGS, PULL) or outcome not in ("accepted", "cancelled"):
        site.ended_ns = exchange.end_ns
        return replace(analysed, size_bytes=reply.size_bytes)

    known = history.model(exchange.endpoint, call.model)
    seen = _observe(exchange, frames, engine, reply, body, around, call.model, site, known)
    arrived_ns = legs[-1].end_ns if legs else exchange.start_ns
    seen = _at_the_engine(seen, exchange, around, arrived_ns, late_from_ns)
    reuse = known.compare_prompt(body.pieces)
    if late_from_ns is not None and not _worked_ns(reply):  # Nothing says when the engine ended.
        layout = Layout("none")
    else:
        layout = _lay_out(exchange, seen, engine, around, call.model, known, _prompt(seen, known, reuse))
    if not _reports_the_queue(reply, layout):
        way.check_the_queue(layout, seen, around.process)
    if seen.start_ns > arrived_ns:
        layout.stages.insert(0, ("transport", arrived_ns, seen.start_ns))
    call = _with_figures(call, exchange, seen, engine, layout)
    if (load := layout.interval("model_load")) and load[1] != known.loaded_ns:
        reason = history.reload_reason(exchange.endpoint, known, body.load_options, exchange.start_ns)
        call, known.loaded_ns = replace(call, reloaded_by=reason), load[1]
        known.prompts.clear()
        reuse = known.compare_prompt(body.pieces)
    guessed_tokens = round(body.chars * known.tokens_per_char) if call.input_tokens is None else None
    call = replace(call, reuse=reuse, estimated_input_tokens=guessed_tokens or None)
    _learn(known, call, seen, layout, exchange.end_ns)
    site.ended_ns, site.model = exchange.end_ns, known
    return replace(
        analysed, call=call, layout=layout, first_text_ns=frames.first_text_ns if frames.streamed else None
    )


def read_reply(
    route: Route, frames: Frames | None, discovered: Engine = engines.UNKNOWN
) -> tuple[Engine, Reply]:
    reply, closing = frames.finish() if frames else (Reply(), [])
    engine = engines.identify(route.protocol, closing, discovered)
    for frame in closing:
        engine.read_timings(frame, reply)
    return engine, reply


def _observe(
    exchange: Exchange,
    frames: Frames,
    engine: Engine,
    reply: Reply,
    body: RequestBody,
    around: Surroundings,
    model: str,
    site: EndpointHistory,
    known: ModelHistory,
) -> Observed:
    sequences = tokens.count_sequences(reply, body, engine)
    if around.loads:
        duration_s = (exchange.end_ns - exchange.start_ns) / NS_PER_S
        read_totals(*around.loads, reply, sequences, frames.token_frames * frames.streamed, duration_s)
    by_token = frames.streamed and not (frames.first_token_is_tool_call and engine.holds_back_tool_calls)
    swapped = site.model is not None and site.model is not known
    load_would_show = engine.loads_in_a_child and around.newest_child_ns is not None
    loads_unseen = (engine.loads_on_demand or engine is engines.UNKNOWN) and not load_would_show
    facts = around.facts(model)
    return Observed(
        exchange.start_ns,
        _end_at_the_engine(exchange, reply, frames),
        reply,
        body,
        frames.first_token_ns if by_token else None,
        frames.last_token_ns if by_token else None,
        frames.token_frames,
        exchange.callers_ahead,
        exchange.peer_ends_ns,
        around.newest_child_ns,
        known.served_ns,
        known.loaded_ns,
        may_load=loads_unseen and (swapped or known.may_be_unloaded(exchange.start_ns)),
        swapped=swapped,
        process_seen=bool(around.process),
        engine_was=None if exchange.callers_ahead else _activity(around.process, site, exchange.start_ns),
        slots=facts.slots if facts else None,
        overlapped=around.overlapped or bool(exchange.callers_ahead or exchange.peer_ends_ns),
        sequences=sequences,
        reasoning_frames=frames.reasoning_frames,
    )


def _legs(exchange: Exchange, reply: Reply) -> tuple[way.Leg, ...]:
    contended = bool(exchange.callers_ahead or exchange.peer_ends_ns)
    return way.legs_before(exchange.legs, exchange.end_ns - _worked_ns(reply), exchange.body_bytes, contended)


def _at_the_engine(
    seen: Observed, exchange: Exchange, around: Surroundings, arrived_ns: int, late_from_ns: int | None
) -> Observed:
    """The client's times, without the way to the engine and without the client's own delays."""
    if arrived_ns != seen.start_ns:
        seen = replace(seen, start_ns=arrived_ns)
    if way.delayed_from_ns(seen.first_token_ns, around.loop_blocks) is not None:
        seen = replace(seen, first_token_ns=None, last_token_ns=None)
    if late_from_ns is not None:
        earliest_ns = seen.start_ns + _worked_ns(seen.reply)
        if seen.first_token_ns:
            earliest_ns = max(earliest_ns, seen.first_token_ns + to_ns(seen.reply.decode_s))
        return replace(seen, end_ns=min(max(late_from_ns, earliest_ns), seen.end_ns))
    pauses = exchange.response.pauses if exchange.response else ()
    delays_ns = sum(end_ns - start_ns for start_ns, end_ns in (*pauses, *around.loop_blocks))
    outside_ns = way.outside_ns(seen, delays_ns, around.process)
    return replace(seen, start_ns=seen.start_ns + outside_ns) if outside_ns else seen


def _worked_ns(reply: Reply) -> int:
    """By the engine's own timings."""
    parts_s = sum(filter(None, (reply.load_s, reply.queue_s, reply.prefill_s, reply.decode_s)))
    return to_ns(max(parts_s, reply.total_s or 0))


def _reports_the_queue(reply: Reply, layout: Layout) -> bool:
    start_ns, end_ns = layout.interval("engine_queue") or (0, 0)
    reported_s = reply.queue_s
    return reply.total_s is not None or (
        reported_s is not None and 2 * to_ns(reported_s) >= end_ns - start_ns
    )


def _activity(
    process: Sequence[tuple[int, ProcessReading]], site: EndpointHistory, start_ns: int
) -> Literal["idle", "busy"] | None:
    """What the engine did just before a call, where that was not one of ours."""
    before = [sample for sample in process if sample[0] <= start_ns][-2:]
    if len(before) < 2:
        return None
    (earlier_ns, earlier), (later_ns, later) = before
    if start_ns - later_ns > _OLDEST_SAMPLE_NS or earlier_ns >= later_ns:
        return None
    cores = (later.cpu_s - earlier.cpu_s) * NS_PER_S / (later_ns - earlier_ns)
    if cores < way.IDLE_CORES:
        return "idle"
    was_ours = site.ended_ns is not None and site.ended_ns + _SPIN_NS > earlier_ns
    return "busy" if cores > way.BUSY_CORES and not was_ours else None


def _prompt(seen: Observed, known: ModelHistory, reuse: PromptReuse | None) -> Prompt:
    reply = seen.reply
    size = reply.input_tokens or seen.body.chars * known.tokens_per_char
    if reply.cached_tokens is not None:
        return Prompt(size, [max(size - reply.cached_tokens, 0)])
    if reuse and reuse.prefix_share >= _NEW_TEXT_PREFIX_SHARE:
        return Prompt(size, [size * (1 - reuse.prefix_share), size])
    return Prompt(size, [size])


def _lay_out(
    exchange: Exchange,
    seen: Observed,
    engine: Engine,
    around: Surroundings,
    model: str,
    known: ModelHistory,
    prompt: Prompt,
) -> Layout:
    """It also adds what this call shows of the model's speeds."""
    reply, speeds = seen.reply, known.speeds
    is_typical = seen.sequences == 1 and not reply.drafted and (not seen.overlapped or seen.slots == 1)
    steps = tokens.count_steps(seen, engine) or 0
    decode = Work(prompt.tokens, steps=steps) if is_typical and steps >= _FEWEST_TIMED_STEPS else None

    if (layout := split(seen, engine, known.notes)).split != "none":
        if decode and reply.decode_s:
            speeds.add(decode, reply.decode_s)
        if is_typical and reply.prefill_s and len(prompt.new_tokens) == 1:
            speeds.add(Work(prompt.tokens, prompt.new_tokens[0]), reply.prefill_s)
        return layout

    first_ns, last_ns = seen.first_token_ns or 0, seen.last_token_ns or 0
    if (
        decode
        and is_paced(seen)
        and not (tokens.was_held_back(seen) or _consumer_led(exchange, first_ns, last_ns))
    ):
        speeds.add(decode, (last_ns - first_ns) / NS_PER_S)
    on_gpu = around.process[-1][1].accelerated if around.process else None
    found = estimate(seen, engine, prompt, lambda: speeds.fit(on_gpu, around.baseline(model)))
    if found.timing and is_typical and reply.complete:
        speeds.add(*found.timing)
    return found.layout


def _end_at_the_engine(exchange: Exchange, reply: Reply, frames: Frames) -> int:
    """A reply in one piece was whole when it arrived, however much later the app read it."""
    arrived_ns = frames.last_token_ns if frames.count <= 1 else None
    return (
        arrived_ns if arrived_ns and _worked_ns(reply) <= arrived_ns - exchange.start_ns else exchange.end_ns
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
    if (
        (response and response.unreadable)
        or exchange.route.operation == EMBEDDINGS
        or exchange.route is UNLISTED
    ):
        return "accepted", None
    return "error", "incomplete_reply"


def _consumer_led(exchange: Exchange, start_ns: int, end_ns: int) -> bool:
    """Whether the consumer set the pace at which the tokens arrived."""
    pauses = exchange.response.pauses if exchange.response else ()
    return (
        2 * sum(max(min(end, end_ns) - max(start, start_ns), 0) for start, end in pauses) > end_ns - start_ns
    )


def _with_figures(
    call: ModelCall, exchange: Exchange, seen: Observed, engine: Engine, layout: Layout
) -> ModelCall:
    reply = seen.reply
    start_ns, end_ns = layout.interval("decode") or (0, 0)
    decode_s: float | None = (end_ns - start_ns) / NS_PER_S or None
    by_arrival = layout.split == "arrival" or reply.decode_s is None
    if layout.decode_is_rough or (by_arrival and _consumer_led(exchange, start_ns, end_ns)):
        decode_s = None
    return replace(
        call,
        split=layout.split,
        input_tokens=reply.input_tokens,
        cached_tokens=reply.cached_tokens,
        output_tokens=reply.output_tokens,
        reasoning_tokens=tokens.count_reasoning(seen),
        decode_steps=tokens.count_steps(seen, engine) if decode_s and not layout.decode_is_partial else None,
        decode_s=decode_s,
        sampling_s=layout.sampling_s,
        first_token_s=(seen.first_token_ns - exchange.start_ns) / NS_PER_S if seen.first_token_ns else None,
        finish_reason=reply.finish_reason,
        sequences=seen.sequences,
        callers_ahead=exchange.callers_ahead,
        queue_reported=_reports_the_queue(reply, layout),
        rhythm=_rhythm(exchange, seen),
        drafted=reply.drafted,
        prompt_words=seen.body.words,
        context_tokens=seen.body.context_tokens,
        preemptions=reply.preemptions,
    )


def _rhythm(exchange: Exchange, seen: Observed) -> Rhythm | None:
    if exchange.response and seen.first_token_ns and seen.last_token_ns:
        return exchange.response.rhythm.rhythm(seen.first_token_ns, seen.last_token_ns)
    return None


def _learn(known: ModelHistory, call: ModelCall, seen: Observed, layout: Layout, end_ns: int) -> None:
    reply, body = seen.reply, seen.body
    if reply.finish_reason == "unload":
        known.served_ns = None
        return
    known.served_ns = max(end_ns, known.served_ns or 0)
    known.load_options = body.load_options
    if call.input_tokens and call.input_tokens >= max(_RATE_TOKENS, body.words or 0) and body.pieces:
        known.tokens_per_char = min(call.input_tokens / body.chars, 1)  # More than that is images.
    size = call.input_tokens or call.estimated_input_tokens or 0
    prefill = layout.interval("prefill") if layout.split != "arrival" else None
    if prefill and call.reuse and call.reuse.prefix_share < _NEW_TEXT_PREFIX_SHARE and size >= _RATE_TOKENS:
        # The slowest: the engine may have cached a prompt that is new to this process.
        rate = size * NS_PER_S / (prefill[1] - prefill[0])
        known.uncached_tokens_per_s = min(rate, known.uncached_tokens_per_s or rate)
