"""Splits a call on the wire into load, queue, prefill and decode. No engine reports all four."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from meshtrace.engines.question import Question
from meshtrace.engines.reply import Reply
from meshtrace.records import NS_PER_S, Phase, Split
from meshtrace.tracing.memory import ModelMemory

# Ollama reads a model's header on every call, which takes up to 130 ms. A load starts a process and polls it.
_SHORTEST_LOAD_S = 0.4
_LOAD_TO_WARM_RATIO = 3
# Connecting, templating and tokenising take less than this. With nobody ahead, less is no queue.
_SHORTEST_QUEUE_S = 0.1
# Ollama samples outside `eval_duration`. The most that a token takes, plainly and under a grammar, with the
# largest vocabularies in use.
_MOST_SAMPLING_S = {False: 0.005, True: 0.06}
# A peer's reply reaches its client this much after the slot is free again.
_HANDOVER_NS = NS_PER_S // 20
# Tokens for each frame beyond which the engine was holding some back: a tool call, or hidden reasoning.
_MOST_TOKENS_PER_FRAME = 8


@dataclass(frozen=True)
class Observed:
    start_ns: int
    end_ns: int
    reply: Reply
    question: Question
    first_token_ns: int | None = None  # These three only where the reply was streamed token by token.
    last_token_ns: int | None = None
    token_frames: int = 0
    callers_ahead: int = 0
    peer_ends_ns: Sequence[int] = ()  # Of this process's other calls that ended during this one.
    newest_runner_ns: int | None = None  # When Ollama last started a runner, where we can see it.


@dataclass
class Layout:
    split: Split
    stages: list[tuple[Phase, int, int]] = field(default_factory=list)
    sampling_s: float | None = None

    def add(self, phase: Phase, start_ns: int, end_ns: int) -> None:
        if end_ns > start_ns:
            self.stages.append((phase, start_ns, end_ns))

    def interval(self, phase: Phase) -> tuple[int, int] | None:
        return next(((start, end) for name, start, end in self.stages if name == phase), None)


def split(seen: Observed, known: ModelMemory) -> Layout:
    reply = seen.reply
    if reply.finish_reason == "load" and not reply.output_tokens:
        return _load_only(seen, known)
    timed_s = sum(filter(None, (reply.load_s, reply.queue_s, reply.prefill_s, reply.decode_s)))
    # Figures longer than the call itself are some other call's, replayed by a cache.
    believable = _ns(timed_s) <= (seen.end_ns - seen.start_ns) * 1.05 + _HANDOVER_NS / 10
    if believable and (reply.prefill_s is not None or reply.decode_s is not None):
        return _by_engine(seen, known)
    return _by_arrival(seen)


def _by_engine(seen: Observed, known: ModelMemory) -> Layout:
    reply, layout = seen.reply, Layout("engine")
    prefill_ns, decode_ns = _ns(reply.prefill_s), _ns(reply.decode_s)
    if reply.decode_s is None and seen.first_token_ns and seen.last_token_ns:
        decode_ns = seen.last_token_ns - seen.first_token_ns
    whole = reply.prefill_s is not None and (reply.decode_s is not None or bool(decode_ns))

    ready_ns = min(seen.start_ns + _ns(reply.load_s), seen.end_ns)
    if reply.load_s and _really_loaded(reply.load_s, seen, known):
        layout.add("model_load", seen.start_ns, ready_ns)

    unsplit_ns = 0
    if not whole:  # What is missing cannot be told from a wait.
        queue_ns = 0
    elif reply.queue_s is not None:
        queue_ns = _ns(reply.queue_s)
    elif reply.total_s is not None:
        spare_ns = max(
            min(seen.start_ns + _ns(reply.total_s), seen.end_ns) - ready_ns - prefill_ns - decode_ns, 0
        )
        queue_ns, sampling_ns, unsplit_ns = _share_out(spare_ns, ready_ns, prefill_ns, decode_ns, seen, known)
        decode_ns += sampling_ns
        layout.sampling_s = sampling_ns / NS_PER_S or None
    else:
        queue_ns = _wait(_decode_start(seen, decode_ns) - prefill_ns - ready_ns, seen)

    decode_start_ns = max(_decode_start(seen, decode_ns), ready_ns)
    prefill_start_ns = max(decode_start_ns - prefill_ns, ready_ns)
    if whole:
        queue_start_ns = max(prefill_start_ns - queue_ns, ready_ns)
        layout.add("model_unsplit", max(queue_start_ns - unsplit_ns, ready_ns), queue_start_ns)
        layout.add("engine_queue", queue_start_ns, prefill_start_ns)
    else:
        layout.add("model_unsplit", ready_ns, prefill_start_ns)
    layout.add("prefill", prefill_start_ns, decode_start_ns)
    layout.add("decode", decode_start_ns, min(decode_start_ns + decode_ns, seen.end_ns))
    return layout


def _decode_start(seen: Observed, decode_ns: int) -> int:
    return min(seen.first_token_ns or seen.end_ns, seen.end_ns - decode_ns)


def _wait(gap_ns: int, seen: Observed) -> int:
    contended = seen.callers_ahead or seen.peer_ends_ns
    return gap_ns if gap_ns > (_HANDOVER_NS / 5 if contended else _ns(_SHORTEST_QUEUE_S)) else 0


def _share_out(
    spare_ns: int, ready_ns: int, prefill_ns: int, decode_ns: int, seen: Observed, known: ModelMemory
) -> tuple[int, int, int]:
    """Divides what Ollama's figures leave of its total into the wait for a slot, sampling and the rest."""
    constrained, tokens = seen.question.constrained, seen.reply.output_tokens or 1
    unsplit_ns = 0
    if seen.first_token_ns is not None:  # The wait comes before the first token, and sampling after it.
        queue_ns = _wait(min(spare_ns, seen.first_token_ns - ready_ns - prefill_ns), seen)
    else:
        usual_s = known.sampling_s_per_token.get(constrained)
        most_s = _MOST_SAMPLING_S[constrained] if usual_s is None else 3 * usual_s
        excess_ns = spare_ns - _ns(tokens * most_s + _SHORTEST_QUEUE_S)
        # A slot is freed when a peer ends, so the last one that ended in time bounds the wait.
        latest_start_ns = ready_ns + spare_ns + _HANDOVER_NS
        freed_ns = max((end for end in seen.peer_ends_ns if end <= latest_start_ns), default=ready_ns)
        queue_ns = min(max(freed_ns - ready_ns, 0), spare_ns)
        if excess_ns > queue_ns and not constrained:
            queue_ns = spare_ns - _ns(tokens * (usual_s or 0))
        elif excess_ns > queue_ns:  # A slow grammar, or another process's calls: one caller cannot tell.
            unsplit_ns = excess_ns - queue_ns

    sampling_ns = spare_ns - queue_ns - unsplit_ns
    if not queue_ns and not unsplit_ns and not seen.callers_ahead and tokens > 1:
        per_token_s = sampling_ns / NS_PER_S / tokens
        known.sampling_s_per_token[constrained] = (
            per_token_s + known.sampling_s_per_token.get(constrained, per_token_s)
        ) / 2
    # Plain sampling is left out, so that decode is the engine's own figure, unless it is a large part.
    is_decode = constrained or sampling_ns > max(decode_ns / 4, _ns(_SHORTEST_QUEUE_S))
    return queue_ns, sampling_ns if is_decode else 0, unsplit_ns


def _really_loaded(load_s: float, seen: Observed, known: ModelMemory) -> bool:
    # Callers that arrive together read the header at once, on the same cores.
    warm_s = (known.least_warm_load_s or 0) * max(_LOAD_TO_WARM_RATIO, 1 + seen.callers_ahead)
    loaded = load_s >= max(_SHORTEST_LOAD_S, warm_s)
    if seen.newest_runner_ns is not None:
        if seen.start_ns <= seen.newest_runner_ns <= seen.start_ns + _ns(load_s):
            loaded = True
        elif known.served_ns is not None and seen.newest_runner_ns < known.served_ns < seen.start_ns:
            loaded = False  # The runner that served the last call is still the newest.
    if not loaded:
        known.least_warm_load_s = min(load_s, known.least_warm_load_s or load_s)
    return loaded


def _load_only(seen: Observed, known: ModelMemory) -> Layout:
    """A call with no messages loads the model, and gives no timings."""
    layout = Layout("engine")
    if _really_loaded((seen.end_ns - seen.start_ns) / NS_PER_S, seen, known):
        layout.add("model_load", seen.start_ns, seen.end_ns)
    return layout


def _by_arrival(seen: Observed) -> Layout:
    first_ns, last_ns = seen.first_token_ns, seen.last_token_ns
    if first_ns is None or last_ns is None or (first_ns == last_ns and seen.token_frames > 1):
        return Layout("none")
    layout, cursor_ns = Layout("arrival"), seen.start_ns

    freed_ns = max((end for end in seen.peer_ends_ns if end <= first_ns), default=None)
    loading = seen.start_ns <= (seen.newest_runner_ns or 0) <= first_ns
    held_back = (seen.reply.output_tokens or 0) > _MOST_TOKENS_PER_FRAME * seen.token_frames
    if loading or held_back:
        layout.add("model_unsplit", cursor_ns, cursor_ns := first_ns)
    elif freed_ns is not None:
        # Ollama holds a slot for a whole call, so a first token just after a peer's end had waited for it.
        # An engine that batches may have been at work on this prompt all along.
        one_at_a_time = seen.reply.engine == "ollama" and not any(
            first_ns + _HANDOVER_NS < end < last_ns for end in seen.peer_ends_ns
        )
        layout.add("engine_queue" if one_at_a_time else "model_unsplit", cursor_ns, cursor_ns := freed_ns)
    layout.add("prefill", cursor_ns, first_ns)
    layout.add("decode", first_ns, last_ns)
    return layout


def _ns(duration_s: float | None) -> int:
    return round((duration_s or 0) * NS_PER_S)
