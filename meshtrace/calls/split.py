"""Splits a call on the wire into load, queue, prefill and decode. No engine reports all four."""

from __future__ import annotations

from dataclasses import dataclass, field

from meshtrace.engines.engine import Engine
from meshtrace.engines.observed import HANDOVER_NS, Notes, Observed, Remainder
from meshtrace.records.timeline import Phase, Split
from meshtrace.units import NS_PER_S, to_ns

# Tokens for each frame beyond which the engine was holding some back: a tool call, or hidden reasoning.
_MOST_TOKENS_PER_FRAME = 8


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


def split(seen: Observed, engine: Engine, notes: Notes) -> Layout:
    reply = seen.reply
    if reply.finish_reason == "load" and not reply.output_tokens:
        return _load_only(seen, engine, notes)
    timed_s = sum(filter(None, (reply.load_s, reply.queue_s, reply.prefill_s, reply.decode_s)))
    # Figures longer than the call itself are some other call's, replayed by a cache.
    believable = to_ns(timed_s) <= (seen.end_ns - seen.start_ns) * 1.05 + HANDOVER_NS / 10
    if believable and (reply.prefill_s is not None or reply.decode_s is not None):
        return _by_engine(seen, engine, notes)
    return _by_arrival(seen, engine)


def _by_engine(seen: Observed, engine: Engine, notes: Notes) -> Layout:
    reply, layout = seen.reply, Layout("engine")
    prefill_ns, decode_ns = to_ns(reply.prefill_s), to_ns(reply.decode_s)
    if reply.decode_s is None and seen.first_token_ns and seen.last_token_ns:
        decode_ns = seen.last_token_ns - seen.first_token_ns
    whole = reply.prefill_s is not None and (reply.decode_s is not None or bool(decode_ns))

    ready_ns = min(seen.start_ns + to_ns(reply.load_s), seen.end_ns)
    if reply.load_s and engine.really_loaded(reply.load_s, seen, notes):
        layout.add("model_load", seen.start_ns, ready_ns)

    # Where a timing is missing, it cannot be told from a wait.
    rest = engine.divide_remainder(seen, ready_ns, prefill_ns, decode_ns, notes) if whole else Remainder()
    decode_ns += rest.sampling_ns
    layout.sampling_s = rest.sampling_ns / NS_PER_S or None

    decode_start_ns = max(seen.decode_start_ns(decode_ns), ready_ns)
    prefill_start_ns = max(decode_start_ns - prefill_ns, ready_ns)
    if whole:
        queue_start_ns = max(prefill_start_ns - rest.queue_ns, ready_ns)
        layout.add("model_unsplit", max(queue_start_ns - rest.unsplit_ns, ready_ns), queue_start_ns)
        layout.add("engine_queue", queue_start_ns, prefill_start_ns)
    else:
        layout.add("model_unsplit", ready_ns, prefill_start_ns)
    layout.add("prefill", prefill_start_ns, decode_start_ns)
    layout.add("decode", decode_start_ns, min(decode_start_ns + decode_ns, seen.end_ns))
    return layout


def _load_only(seen: Observed, engine: Engine, notes: Notes) -> Layout:
    """A call with no messages loads the model, and gives no timings."""
    layout = Layout("engine")
    if engine.really_loaded((seen.end_ns - seen.start_ns) / NS_PER_S, seen, notes):
        layout.add("model_load", seen.start_ns, seen.end_ns)
    return layout


def _by_arrival(seen: Observed, engine: Engine) -> Layout:
    first_ns, last_ns = seen.first_token_ns, seen.last_token_ns
    if first_ns is None or last_ns is None or (first_ns == last_ns and seen.token_frames > 1):
        return Layout("none")
    layout, cursor_ns = Layout("arrival"), seen.start_ns

    freed_ns = max((end for end in seen.peer_ends_ns if end <= first_ns), default=None)
    loading = seen.start_ns <= (seen.newest_child_ns or 0) <= first_ns
    held_back = (seen.reply.output_tokens or 0) > _MOST_TOKENS_PER_FRAME * seen.token_frames
    if loading or held_back:
        layout.add("model_unsplit", cursor_ns, cursor_ns := first_ns)
    elif freed_ns is not None:
        # Where calls are served in turn, a first token just after a peer's end had waited for it.
        # An engine that batches may have been at work on this prompt all along.
        one_at_a_time = engine.serves_in_turn and not any(
            first_ns + HANDOVER_NS < end < last_ns for end in seen.peer_ends_ns
        )
        layout.add("engine_queue" if one_at_a_time else "model_unsplit", cursor_ns, cursor_ns := freed_ns)
    layout.add("prefill", cursor_ns, first_ns)
    layout.add("decode", first_ns, last_ns)
    return layout
