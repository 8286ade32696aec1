"""How a prompt compares with earlier ones. It holds positions and counts, and nothing of the text."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

MissReason = Literal[
    "digits",  # A number, a date or an id changed.
    "order",
    "dropped",  # The client left earlier turns out.
    "edited",
    "reasoning",  # The chat template left the reasoning of earlier turns out.
    "truncated",  # The engine cut the prompt to fit its context.
    "evicted",  # The engine did not keep the prompt.
    "moved",  # The earlier turns went to another replica.
]
Place = Literal["system", "tools", "message", "prompt"]
KnownClient = Literal["claude_code", "aider", "opencode", "codex", "cline", "open_webui"]


@dataclass(frozen=True, slots=True)
class PrefixBreak:
    """Why text that was sent before is not in the prefix that the engine has seen."""

    reason: MissReason
    place: Place | None = None
    message: int | None = None  # From 1, without the system prompt.
    character: int | None = None  # In that place, to within a sentence.
    culprit: KnownClient | None = None  # The client that is known to make this change.


@dataclass(frozen=True, slots=True)
class PromptReuse:
    """How a prompt compares with earlier ones to the same model. Shares are of its tokens."""

    repeated_share: float  # What a cache could have kept, had nothing broken the prefix.
    prefix_share: float  # All that this engine's cache can hold, its own last answer included.
    uncached_tokens_per_s: float | None = None  # The model's prefill rate on new text.
    broken: PrefixBreak | None = None
    doubt_share: float = 0.05  # How far the shares may be off. Tokens are not spread evenly over text.
    kept_share: float = 0  # What the engine's latest prompt began with too, so that it outlasts an eviction.
    # Since the prefix was last sent. They are not counted where the engine reports a hit.
    other_conversations: int | None = None
    active_tokens: int | None = None  # Of those and of this one.
    sent_tokens: int | None = None  # An estimate, where the engine cut the prompt.
    # These rise by one from a start that differs in each run of the analyser.
    number: int | None = None  # Of this call.
    follows: int | None = None  # Of the call whose prompt it continues, or repeats most.
    conversation: int | None = None  # Of its conversation's first call.


@dataclass(frozen=True, slots=True)
class PromptCache:
    """What the engine's prefix cache did with a prompt's tokens. The three counts sum to the prompt."""

    hit_tokens: int
    miss_tokens: int  # They had been sent before, and were evaluated again.
    new_tokens: int
    reason: MissReason | None = None  # Of the miss.
