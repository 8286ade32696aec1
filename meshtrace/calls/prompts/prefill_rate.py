"""Learns a model's prefill rate on new text, by which a hit is told from a miss where no count is given."""

from __future__ import annotations

from dataclasses import dataclass

from meshtrace.records.prompts import PromptReuse

FEWEST_TOKENS = 64  # A shorter prompt's prefill is mostly fixed cost, and gives no rate.
NEW_TEXT_PREFIX_SHARE = 0.1
_FADING = 0.9  # With each new prompt, so that one disturbed call does not set the rate for good.


@dataclass
class PrefillRate:
    # Of the longest prefill of new text: fixed costs weigh least in it, and it is no hit that we did not see.
    _longest_s: float = 0
    _tokens_per_s: float = 0
    _least_tokens_per_s: float = 0  # The most that the new end of a known conversation has shown.
    _is_sure: bool = False

    def learn(self, reuse: PromptReuse, tokens: float, prefill_s: float, *, was_empty: bool) -> None:
        """`was_empty`: the cache was."""
        new_tokens = tokens * (1 - max(reuse.prefix_share, reuse.repeated_share))
        if reuse.prefix_share < NEW_TEXT_PREFIX_SHARE and tokens >= FEWEST_TOKENS:
            self._is_sure |= was_empty or bool(self._longest_s)
            self._longest_s *= _FADING
            if prefill_s > self._longest_s:
                self._longest_s, self._tokens_per_s = prefill_s, tokens / prefill_s
        elif new_tokens >= FEWEST_TOKENS and reuse.conversation != reuse.number:
            self._least_tokens_per_s = max(_FADING * self._least_tokens_per_s, new_tokens / prefill_s)

    def tokens_per_s(self, reuse: PromptReuse) -> float | None:
        # The first prompt that we saw may have been cached by an earlier run of the app.
        is_usable = self._is_sure or reuse.other_conversations or reuse.broken
        return max(self._tokens_per_s if is_usable else 0, self._least_tokens_per_s) or None
