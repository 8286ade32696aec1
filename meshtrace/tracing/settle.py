"""Works out what a finished model call was: its outcome, its stages and its figures."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from meshtrace.engines.frames import Frames
from meshtrace.engines.question import Question, read_question
from meshtrace.engines.reply import Reply
from meshtrace.records import EMBEDDINGS, NS_PER_S, PULL, ModelCall, Outcome
from meshtrace.tracing.calls import LocalCall, WireCall
from meshtrace.tracing.memory import Memory, ModelMemory
from meshtrace.tracing.split import Layout, Observed, split

# Takes an endpoint and a call's start and end. Gives the birth of the engine's newest child process.
RunnerFinder = Callable[[str, int, int], "int | None"]

_RATE_TOKENS = 64  # A shorter prompt's prefill is mostly fixed cost, and gives no rate.


@dataclass(frozen=True)
class Settled:
    call: ModelCall
    layout: Layout
    outcome: Outcome
    error_type: str | None
    first_text_ns: int | None = None
    size_bytes: int | None = None


def settle_local(live: LocalCall, end_ns: int, marked: bool) -> Settled:
    """`marked`: the app split the call itself, with markers or with calls inside it."""
    layout = Layout("markers" if marked else "arrival" if live.steps else "none")
    last_ns = min(live.last_token_ns, end_ns)
    if layout.split == "arrival":
        layout.add("prefill", live.start_ns, min(live.first_token_ns, end_ns))
        layout.add("decode", live.first_token_ns, last_ns)
    tokens = live.output_tokens or live.steps or None
    call = ModelCall(
        engine=live.engine,
        operation="text_completion",
        model=live.name,
        split=layout.split,
        input_tokens=live.input_tokens,
        output_tokens=tokens,
        decode_steps=live.steps - 1 if live.steps else None,
        decode_s=(last_ns - live.first_token_ns) / NS_PER_S if live.steps > 1 else None,
        first_token_s=(live.first_token_ns - live.start_ns) / NS_PER_S if live.steps else None,
        finish_reason=live.finish_reason,
        sequences=live.sequences,
        drafted=(tokens or 0) > live.steps,
    )
    return Settled(call, layout, live.outcome, live.error_type)


def settle_wire(live: WireCall, memory: Memory, newest_runner: RunnerFinder) -> Settled | None:
    """None where it proves to be some other service's request, on a path like an engine's."""
    live.digest()
    question = read_question(live.route, live.request_body)
    if not question.is_model_call:
        return None
    live.request_body = None
    frames, live.frames = live.frames, None
    reply = frames.finish() if frames else Reply(live.route.engine)
    outcome, error_type = _outcome(live, reply)
    call = ModelCall(
        engine=reply.engine,
        operation=live.route.operation,
        model=question.model or reply.model or "unknown",
        endpoint=live.endpoint,
        input_tokens=reply.input_tokens,
    )
    if (
        frames is None
        or live.route.operation in (EMBEDDINGS, PULL)
        or outcome not in ("accepted", "cancelled")
    ):
        return Settled(call, Layout("none"), outcome, error_type, size_bytes=reply.size_bytes)

    # Ollama sends a tool call in one piece, when it has generated all of it.
    by_token = frames.streamed and not (frames.first_token_is_tool_call and reply.engine == "ollama")
    seen = Observed(
        live.start_ns,
        _end_at_the_engine(live, reply, frames),
        reply,
        question,
        frames.first_token_ns if by_token else None,
        frames.last_token_ns if by_token else None,
        frames.token_frames,
        live.callers_ahead,
        [end for end in live.traffic.ends_ns.copy() if live.start_ns < end < live.end_ns],
        newest_runner(live.endpoint, live.start_ns, live.end_ns) if reply.engine == "ollama" else None,
    )
    known = memory.model(live.endpoint, call.model)
    layout = split(seen, known)
    call = _with_figures(call, live, seen, layout)
    if load := layout.interval("model_load"):
        reason = memory.reload_reason(live.endpoint, known, question.load_options, live.start_ns)
        call, known.loaded_ns = replace(call, reloaded_by=reason), load[1]
        known.prompts.clear()
    call = replace(call, reuse=known.compare_prompt(question.pieces))
    _learn(known, call, reply, question, live.end_ns)
    return Settled(call, layout, outcome, error_type, frames.first_text_ns if frames.streamed else None)


def _end_at_the_engine(live: WireCall, reply: Reply, frames: Frames) -> int:
    """A reply in one piece was whole when it arrived, however much later the app read it."""
    arrived_ns = frames.last_token_ns if frames.count <= 1 else None
    worked_s = sum(filter(None, (reply.load_s, reply.queue_s, reply.prefill_s, reply.decode_s)))
    return arrived_ns if arrived_ns and worked_s * NS_PER_S <= arrived_ns - live.start_ns else live.end_ns


def _outcome(live: WireCall, reply: Reply) -> tuple[Outcome, str | None]:
    if live.status is not None and live.status >= 300:
        return "timeout" if live.status in (408, 504) else "error", str(live.status)
    if reply.failed:
        return "error", "engine_error"
    if reply.complete:  # However the app left the stream afterwards.
        return "accepted", None
    if live.outcome != "accepted":
        return live.outcome, live.error_type
    if not live.body_ended:
        return "cancelled", None
    if live.unreadable or live.route.operation == EMBEDDINGS:
        return "accepted", None
    return "error", "incomplete_reply"


def _with_figures(call: ModelCall, live: WireCall, seen: Observed, layout: Layout) -> ModelCall:
    reply = seen.reply
    tokens = reply.output_tokens
    start_ns, end_ns = layout.interval("decode") or (0, 0)
    decode_s: float | None = (end_ns - start_ns) / NS_PER_S or None
    paused_ns = sum(max(min(end, end_ns) - max(start, start_ns), 0) for start, end in live.pauses or ())
    if (layout.split == "arrival" or reply.decode_s is None) and paused_ns * 2 > end_ns - start_ns:
        decode_s = None  # The consumer set the pace at which the tokens arrived.
    overlapped = live.callers_behind or any(end > start_ns for end in seen.peer_ends_ns)
    return replace(
        call,
        split=layout.split,
        cached_tokens=reply.cached_tokens,
        output_tokens=tokens,
        # The first token comes out of prefill.
        decode_steps=max((tokens or seen.token_frames) - 1, 0) if decode_s else None,
        decode_s=decode_s,
        sampling_s=layout.sampling_s,
        first_token_s=(seen.first_token_ns - live.start_ns) / NS_PER_S if seen.first_token_ns else None,
        finish_reason=reply.finish_reason,
        callers_ahead=live.callers_ahead,
        overlapped=bool(overlapped),
        drafted=reply.drafted,
        prompt_words=seen.question.words,
        context_tokens=seen.question.context_tokens,
    )


def _learn(known: ModelMemory, call: ModelCall, reply: Reply, question: Question, end_ns: int) -> None:
    if reply.finish_reason == "unload":
        known.served_ns = None
        return
    known.served_ns = max(end_ns, known.served_ns or 0)
    known.load_options = question.load_options
    new_text = call.reuse is not None and call.reuse.prefix_share < 0.1
    if new_text and reply.prefill_s and (call.input_tokens or 0) >= _RATE_TOKENS:
        # The slowest: the engine may have cached a prompt that is new to this process.
        rate = (call.input_tokens or 0) / reply.prefill_s
        known.uncached_tokens_per_s = min(rate, known.uncached_tokens_per_s or rate)
