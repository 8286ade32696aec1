"""Takes a call's figures from the growth of the running totals on its engine's metrics page."""

from __future__ import annotations

from meshtrace.calls.tokens import MOST_EMPTY_FRAMES
from meshtrace.protocols.reply import Reply
from meshtrace.records.hardware import EngineLoad


def read_totals(
    before: EngineLoad, after: EngineLoad, reply: Reply, sequences: int, token_frames: int, duration_s: float
) -> None:
    """Adds to the reply what it lacks. `before` is from before the call ended, but maybe after it began."""

    def growth(total: str) -> float | None:
        earlier, later = getattr(before, total), getattr(after, total)
        return None if earlier is None or later is None or later < earlier else float(later - earlier)

    def mean(total: str) -> float | None:
        return None if (grown := growth(total)) is None or not finished else grown / finished

    reply.drafted |= bool(after.drafts)
    finished, output_tokens, decode_s = growth("finished"), growth("output_tokens"), growth("decode_s")
    if not finished or output_tokens is None or decode_s is None or not reply.complete:
        return
    reply.drafted_is_known = True
    if finished < sequences or decode_s / finished > duration_s:
        return
    if finished > sequences:
        # Calls that end together after as many tokens decoded in the same steps, so their mean is each one's.
        if (
            reply.decode_s is None
            and (reply.output_tokens or token_frames) * finished == output_tokens * sequences
        ):
            same_input = mean("input_tokens") == reply.input_tokens
            reply.decode_s, reply.prefill_s = mean("decode_s"), mean("prefill_s") if same_input else None
            reply.timings_are_means = True
        return

    input_tokens = mean("input_tokens")
    is_this_call = (
        reply.output_tokens in (None, output_tokens)
        and reply.input_tokens in (None, input_tokens)
        and token_frames <= output_tokens + MOST_EMPTY_FRAMES
    )
    if not is_this_call:  # Behind a load balancer, the page may be another replica's.
        return
    reply.output_tokens = round(output_tokens)
    if input_tokens is not None:
        reply.input_tokens = round(input_tokens)
        evaluated = growth("evaluated_input_tokens")
        if evaluated is not None and sequences == 1:  # Choices find each other's prompt in the cache.
            reply.cached_tokens = max(round(input_tokens - evaluated), 0)
    if (preemptions := growth("finished_preemptions")) is not None:
        reply.preemptions = round(preemptions)
    if reply.decode_s is None:
        reply.queue_s, reply.prefill_s, reply.decode_s = mean("queue_s"), mean("prefill_s"), mean("decode_s")
        reply.timings_are_means = sequences > 1
    # Drafts are counted step by step, so they are this call's only if the engine was idle at both readings.
    accepted = growth("accepted_draft_tokens")
    if accepted is not None and sequences == 1 and before.running == after.running == 0:
        reply.decode_steps = max(round(output_tokens - accepted) - 1, 0)
