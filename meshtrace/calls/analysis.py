"""Lays a finished call out in stages, by its reply and by what else is known of its engine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter

from meshtrace import engines
from meshtrace.calls import buffering, tokens, transport, waits
from meshtrace.calls.estimate import Prompt, estimate, is_paced
from meshtrace.calls.exchange import AnalysedCall, Exchange, Surroundings
from meshtrace.calls.facts import CallFacts, came_token_by_token
from meshtrace.calls.history import CallHistory, EndpointHistory, ModelHistory, model_key
from meshtrace.calls.layout import Layout
from meshtrace.calls.prompts.prefill_rate import FEWEST_TOKENS, NEW_TEXT_PREFIX_SHARE
from meshtrace.calls.prompts.reuse import SentPrompt
from meshtrace.calls.speeds import Work
from meshtrace.calls.split import split
from meshtrace.calls.totals import read_totals
from meshtrace.engines.engine import Engine
from meshtrace.engines.observed import Observed
from meshtrace.performance.intervals import overlap_ns
from meshtrace.performance.prompt_cache import cache_use
from meshtrace.protocols.frames import Frames
from meshtrace.protocols.reply import Reply
from meshtrace.records.prompts import PromptReuse
from meshtrace.records.timeline import EMBEDDINGS, ModelCall, Rhythm, Wait
from meshtrace.records.wire import Leg
from meshtrace.units import NS_PER_S, to_ns

_FEWEST_TIMED_STEPS = 4


def analyse(exchange: Exchange, facts: CallFacts, history: CallHistory, around: Surroundings) -> AnalysedCall:
    """Calls to one engine must come in the order of their ends."""
    body = exchange.body
    if facts.call.is_hosted:
        around = Surroundings(loop_blocks=around.loop_blocks)
    engine, reply = engines.named(facts.call.engine), Reply(**vars(facts.reply))
    if engine is engines.UNKNOWN:
        engine = around.engine
        for frame in facts.closing:
            engine.read_timings(frame, reply)
    endpoint = history.endpoint(exchange.endpoint)
    legs = transport.legs_before(
        exchange.legs, exchange.end_ns - _worked_ns(reply), exchange.body_bytes, around.contended
    )
    busy_in_pool_wait = bool(
        around.callers_at_start and any(leg.name == "connection_pool" for leg in exchange.legs)
    )
    frames = exchange.frames
    if frames is None or not facts.generated:
        endpoint.ended_ns = exchange.end_ns
        call = replace(facts.call, engine=engine.name, engine_busy_in_pool_wait=busy_in_pool_wait)
        if call.operation != EMBEDDINGS:  # A replay needs the size of a prompt that failed, too.
            call = replace(call, prompt_words=body.words or None)
        if call.operation == EMBEDDINGS and facts.outcome == "accepted" and engine.loads_in_a_child:
            return _embedding(exchange, call, reply, history, around, legs)
        return AnalysedCall(call, Layout("none"), legs)

    known = history.model(exchange.endpoint, facts.call.model)
    late_from_ns = transport.delayed_from_ns(exchange.end_ns, around.loop_blocks)
    seen = _observe(exchange, frames, engine, reply, around, endpoint, known)
    arrived_ns = legs[-1].end_ns if legs else exchange.start_ns
    outside = _leave_out_the_client(seen, exchange, around, arrived_ns, late_from_ns)
    context = (body.context_tokens or around.facts.context_tokens or 0) if engine.truncates_prompts else None
    sent = SentPrompt(
        body.prompt, exchange.start_ns, exchange.end_ns, reply, context, around.engine_started_ns
    )
    reuse = history.prompts.compare(model_key(exchange.endpoint, facts.call.model), known, sent)
    buffered_s = (
        buffering.held_back_s(seen, exchange.response) if exchange.response and not frames.tools else None
    )
    if buffered_s:  # It is as good as a whole reply. With no timings, its frames still count its steps.
        seen.first_token_ns = seen.last_token_ns = seen.end_ns if reply.decode_s is None else None
    if late_from_ns is not None and not _worked_ns(reply):  # Nothing says when the engine ended.
        layout = Layout("none")
    else:
        layout = _lay_out(exchange, seen, engine, around, known, _prompt(seen, known, reuse))
    queue_reported = layout.waits[0].queue_reported if layout.waits else seen.reports_a_queue_of(0)
    if outside:
        waits.add_wait(layout, outside)
        layout.stages.sort(key=itemgetter(1))
    call = facts.call
    if (load := layout.interval("model_load")) and load[1] != known.loaded_ns:
        call = history.with_load(call, body.load_options, exchange.start_ns, load[1])
        reuse = reuse and replace(reuse, repeated_share=0, prefix_share=0, kept_share=0, broken=None)
    guessed_tokens = round(body.chars * known.tokens_per_char) if reply.input_tokens is None else None
    if guessed_tokens and context and reuse and reuse.sent_tokens:
        guessed_tokens = context
    decode_s = _decode_s(exchange, reply, layout)
    call = replace(
        call,
        engine=engine.name,
        split=layout.split,
        input_tokens=reply.input_tokens,
        cached_tokens=reply.cached_tokens,
        output_tokens=reply.output_tokens,
        reasoning_tokens=tokens.count_reasoning(seen),
        decode_steps=tokens.count_steps(seen, engine) if decode_s and not layout.decode_is_partial else None,
        decode_s=decode_s,
        sampling_s=layout.sampling_s,
        first_token_s=facts.call.first_token_s if seen.first_token_ns or buffered_s else None,
        sequences=seen.sequences,
        callers_ahead=around.callers_ahead,
        queue_reported=queue_reported,
        rhythm=None if buffered_s else _rhythm(exchange, seen),
        drafted=reply.drafted,
        prompt_words=body.words,
        extras=tuple(one for one in body.extras if one not in engine.free_extras),
        buffered_s=buffered_s,
        reuse=reuse,
        idle_s=known.idle_s(exchange.start_ns) if load or layout.waits else None,
        estimated_input_tokens=guessed_tokens or None,
        preemptions=reply.preemptions,
        waits=tuple(layout.waits),
        engine_busy_in_pool_wait=busy_in_pool_wait,
    )
    if facts.call.cached_tokens:
        known.routes_with_hits.add(exchange.route.suffix)
    elif exchange.route.suffix in known.routes_with_hits and call.input_tokens:
        call = replace(call, cached_tokens=call.cached_tokens or 0)
    call = _with_cache(call, known, layout, around.facts.cache_block_tokens)
    _learn(known, call, seen, exchange.end_ns)
    endpoint.ended_ns, endpoint.model = exchange.end_ns, known
    return AnalysedCall(call, layout, legs)


def _embedding(
    exchange: Exchange,
    call: ModelCall,
    reply: Reply,
    history: CallHistory,
    around: Surroundings,
    legs: Sequence[Leg],
) -> AnalysedCall:
    """Only its load is split off. An embedding model and a chat model may unload each other."""
    known, layout = history.model(*call.key), Layout("none")
    start_ns, end_ns = legs[-1].end_ns if legs else exchange.start_ns, exchange.end_ns
    seen = Observed(start_ns, end_ns, reply, exchange.body, callers_ahead=around.callers_ahead)
    seen.newest_child_ns, seen.last_served_ns = around.newest_child_ns, known.served_ns
    if reply.load_s and engines.named(call.engine).really_loaded(reply.load_s, seen, known.notes):
        loaded_ns = min(start_ns + to_ns(reply.load_s), end_ns)
        layout.add("model_load", start_ns, loaded_ns)
        call = replace(history.with_load(call, None, start_ns, loaded_ns), idle_s=known.idle_s(start_ns))
    elif (around.newest_child_ns or 0) > start_ns:  # A route with no timings.
        known.loaded_ns = end_ns
    known.served_ns = end_ns
    return AnalysedCall(call, layout, legs)


def _observe(
    exchange: Exchange,
    frames: Frames,
    engine: Engine,
    reply: Reply,
    around: Surroundings,
    endpoint: EndpointHistory,
    known: ModelHistory,
) -> Observed:
    sequences = tokens.count_sequences(reply, exchange.body, engine)
    if around.loads:
        duration_s = (exchange.end_ns - exchange.start_ns) / NS_PER_S
        read_totals(*around.loads, reply, sequences, frames.token_frames * frames.streamed, duration_s)
    by_token = came_token_by_token(frames, engine)
    swapped = endpoint.model is not None and endpoint.model is not known
    load_would_show = engine.loads_in_a_child and around.newest_child_ns is not None
    loads_unseen = (engine.loads_on_demand or engine is engines.UNKNOWN) and not load_would_show
    return Observed(
        exchange.start_ns,
        _end_at_the_engine(exchange, reply, frames),
        reply,
        exchange.body,
        frames.first_token_ns if by_token else None,
        frames.last_token_ns if by_token else None,
        frames.token_frames,
        around.callers_ahead,
        around.peer_ends_ns,
        around.newest_child_ns,
        known.served_ns,
        known.loaded_ns,
        may_load=loads_unseen and (swapped or known.may_be_unloaded(exchange.start_ns)),
        swapped=swapped,
        process=around.process,
        engine_was=None
        if around.callers_ahead or around.callers_at_start
        else waits.state_before(around.process, exchange.start_ns, endpoint.ended_ns),
        slots=around.facts.slots,
        overlapped=around.overlapped or around.contended,
        sequences=sequences,
        reasoning_frames=frames.reasoning_frames,
    )


def _leave_out_the_client(
    seen: Observed, exchange: Exchange, around: Surroundings, arrived_ns: int, late_from_ns: int | None
) -> Wait | None:
    """Narrows `seen` to the call's time at the engine. Gives the wait outside the engine, if one shows."""
    seen.start_ns = arrived_ns
    if transport.delayed_from_ns(seen.first_token_ns, around.loop_blocks) is not None:
        seen.first_token_ns = seen.last_token_ns = None
    if late_from_ns is not None:
        earliest_ns = seen.start_ns + _worked_ns(seen.reply)
        if seen.first_token_ns:
            earliest_ns = max(earliest_ns, seen.first_token_ns + to_ns(seen.reply.decode_s))
        seen.end_ns = min(max(late_from_ns, earliest_ns), seen.end_ns)
        return None
    delays_ns = sum(end_ns - start_ns for start_ns, end_ns in (*exchange.pauses, *around.loop_blocks))
    if outside := waits.wait_outside(seen, delays_ns):
        seen.start_ns = outside.end_ns
    return outside


def _worked_ns(reply: Reply) -> int:
    """How long the engine says that it spent on the call."""
    return to_ns(max(reply.timed_s, reply.total_s or 0))


def _with_cache(call: ModelCall, known: ModelHistory, layout: Layout, block_tokens: int | None) -> ModelCall:
    prefill = layout.interval("prefill") if layout.split != "arrival" else None
    prefill_s = (prefill[1] - prefill[0]) / NS_PER_S if prefill else None
    if (reuse := call.reuse) and call.cached_tokens is None:
        if prefill_s:
            size = call.input_tokens or call.estimated_input_tokens or 0
            known.prefill_rate.learn(reuse, size, prefill_s, was_empty=bool(layout.interval("model_load")))
        call = replace(
            call, reuse=replace(reuse, uncached_tokens_per_s=known.prefill_rate.tokens_per_s(reuse))
        )
    return replace(call, cache=cache_use(call, prefill_s, block_tokens).counts())


def _prompt(seen: Observed, known: ModelHistory, reuse: PromptReuse | None) -> Prompt:
    reply = seen.reply
    size = reply.input_tokens or seen.body.chars * known.tokens_per_char
    if reply.cached_tokens is not None:
        return Prompt(size, [max(size - reply.cached_tokens, 0)])
    if reuse and reuse.prefix_share >= NEW_TEXT_PREFIX_SHARE:
        return Prompt(size, [size * (1 - reuse.prefix_share), size])
    return Prompt(size, [size])


def _lay_out(
    exchange: Exchange,
    seen: Observed,
    engine: Engine,
    around: Surroundings,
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
    found = estimate(seen, engine, prompt, lambda: speeds.fit(on_gpu, around.baseline()))
    if found.timing and is_typical and reply.complete:
        speeds.add(*found.timing)
    return found.layout


def _end_at_the_engine(exchange: Exchange, reply: Reply, frames: Frames) -> int:
    """A reply in one piece was whole when it arrived, however much later the app read it."""
    arrived_ns = frames.last_token_ns if frames.count <= 1 else None
    return (
        arrived_ns if arrived_ns and _worked_ns(reply) <= arrived_ns - exchange.start_ns else exchange.end_ns
    )


def _consumer_led(exchange: Exchange, start_ns: int, end_ns: int) -> bool:
    """Whether the consumer set the pace at which the tokens arrived."""
    return 2 * overlap_ns(exchange.pauses, [(start_ns, end_ns)]) > end_ns - start_ns


def _decode_s(exchange: Exchange, reply: Reply, layout: Layout) -> float | None:
    """None where the decode stage is not exact enough to give a speed."""
    start_ns, end_ns = layout.interval("decode") or (0, 0)
    by_arrival = layout.split == "arrival" or reply.decode_s is None
    if layout.decode_is_rough or (by_arrival and _consumer_led(exchange, start_ns, end_ns)):
        return None
    return (end_ns - start_ns) / NS_PER_S or None


def _rhythm(exchange: Exchange, seen: Observed) -> Rhythm | None:
    if exchange.response and seen.first_token_ns and seen.last_token_ns:
        return exchange.response.rhythm.rhythm(seen.first_token_ns, seen.last_token_ns)
    return None


def _learn(known: ModelHistory, call: ModelCall, seen: Observed, end_ns: int) -> None:
    reply, body = seen.reply, seen.body
    if reply.finish_reason == "unload":
        known.served_ns = None
        return
    known.served_ns = max(end_ns, known.served_ns or 0)
    known.load_options, known.options = body.load_options, call.options
    is_all_text = (
        call.reuse and not call.reuse.sent_tokens and not body.images and body.chars > 4 * FEWEST_TOKENS
    )
    if is_all_text and call.input_tokens and call.input_tokens >= max(FEWEST_TOKENS, body.words or 0):
        known.tokens_per_char = min(call.input_tokens / body.chars, 1)
