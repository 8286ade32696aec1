"""Counts a call's steps and its reasoning. Steps are not tokens: choices, drafts and reasoning all differ."""

from __future__ import annotations

from meshtrace.engines.engine import Engine
from meshtrace.engines.observed import Observed
from meshtrace.protocols.reply import Reply
from meshtrace.protocols.request_body import RequestBody

# Tokens for each frame beyond which the engine was holding some back: a tool call, or hidden reasoning.
_MOST_TOKENS_PER_FRAME = 8
# A character of several tokens is sent in one frame. Beyond this, a step must have given several.
_MOST_UNDRAFTED_TOKENS_PER_FRAME = 1.3
MOST_EMPTY_FRAMES = 8  # They open and close the parts of an answer.
_MOST_CHARS_PER_TOKEN = 8  # English has about four.


def count_sequences(reply: Reply, body: RequestBody, engine: Engine) -> int:
    return reply.choices or (body.choices if engine.serves_choices else 1)


def count_steps(seen: Observed, engine: Engine) -> int | None:
    """The passes through the model after prefill, which gives the first token. None where it is not known."""
    reply, frames = seen.reply, seen.token_frames if seen.first_token_ns else 0
    tokens = reply.output_tokens
    if reply.decode_steps is not None:
        return reply.decode_steps
    if seen.sequences > 1:  # The longest choice sets the steps, and only their sum is given.
        limit = seen.body.output_limit
        all_ran_to_the_limit = limit and (tokens or frames) == limit * seen.sequences
        return limit - 1 if limit and all_ran_to_the_limit and not reply.drafted else None
    if tokens is None or frames > tokens + MOST_EMPTY_FRAMES:  # The count may leave reasoning out.
        return frames - 1 if frames else None
    if reply.reasoning_chars and reply.reasoning_chars + reply.answer_chars > _MOST_CHARS_PER_TOKEN * tokens:
        return None
    if reply.drafted:
        return frames - 1 if frames and engine.streams_by_step and not was_held_back(seen) else None
    bunched = frames and tokens > _MOST_UNDRAFTED_TOKENS_PER_FRAME * frames + MOST_EMPTY_FRAMES
    if bunched and engine.streams_by_step and not reply.drafted_is_known and not was_held_back(seen):
        return None  # Drafts, or a server that fell behind its engine.
    return max(tokens - 1, 0)


def was_held_back(seen: Observed) -> bool:
    """Whether many tokens were generated that did not arrive one by one."""
    reply = seen.reply
    hidden_reasoning = (reply.reasoning_tokens or 0) > MOST_EMPTY_FRAMES and not seen.reasoning_frames
    return hidden_reasoning or (reply.output_tokens or 0) > _MOST_TOKENS_PER_FRAME * seen.token_frames


def count_reasoning(seen: Observed) -> int | None:
    reply, tokens = seen.reply, seen.reply.output_tokens
    if reply.reasoning_tokens:  # Some servers write zero without counting.
        return reply.reasoning_tokens
    if seen.reasoning_frames and seen.token_frames > 1:
        share = min(seen.reasoning_frames / seen.token_frames, 1)
        return round(share * max(tokens or 0, seen.token_frames))
    if reply.reasoning_chars and tokens:
        return round(tokens * reply.reasoning_chars / (reply.reasoning_chars + reply.answer_chars))
    return None
