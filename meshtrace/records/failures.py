"""Why a model call failed. It holds counts and words from closed lists, and none of the message."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

FailureReason = Literal[
    "context",  # The prompt does not fit.
    "output_limit",  # The prompt fits, but not with the longest answer that the call allows.
    "memory",
    "kv_cache",  # The slots share a context, and it was full.
    "batch_size",  # The text to embed does not fit in one step.
    "tool_parser",  # The server was started without one.
    "loading",
    "unsupported",  # The model lacks tools, reasoning, vision or embeddings.
    "quota",
]


@dataclass(frozen=True, slots=True)
class Failure:
    """What an error's body adds to its status."""

    type: str | None = None  # As the server calls it.
    reason: FailureReason | None = None
    prompt_tokens: int | None = None
    context_tokens: int | None = None
    is_estimated: bool = False  # The prompt's tokens are worked out from its length.
    output_tokens: int | None = None  # The most that the call allowed.
