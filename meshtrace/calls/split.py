"""Splits a call into load, queue, prefill and decode by its engine's timings. No engine reports all four."""

from __future__ import annotations

from meshtrace.calls.layout import Layout
from meshtrace.calls.waits import add_wait, wait_inside
from meshtrace.engines.engine import Engine
from meshtrace.engines.observed import HANDOVER_NS, Notes, Observed, Remainder
from meshtrace.units import NS_PER_S, to_ns


def split(seen: Observed, engine: Engine, notes: Notes) -> Layout:
    """Its split is "none" where the engine gave no timings."""
    reply = seen.reply
    if reply.finish_reason == "load" and not reply.output_tokens:
        return _load_only(seen, engine, notes)
    # Figures longer than the call itself are some other call's, replayed by a cache.
    believable = to_ns(reply.timed_s) <= (seen.end_ns - seen.start_ns) * 1.05 + HANDOVER_NS / 10
    if believable and (reply.prefill_s is not None or reply.decode_s is not None):
        return _by_engine(seen, engine, notes)
    return Layout("none")


def _by_engine(seen: Observed, engine: Engine, notes: Notes) -> Layout:
    reply, layout = seen.reply, Layout("estimated" if seen.reply.timings_are_means else "engine")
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
        if rest.queue_ns:
            add_wait(layout, wait_inside(seen, "timings", queue_start_ns, prefill_start_ns))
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
