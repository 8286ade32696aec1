"""Sets what an engine's cache could have held of a prompt against what it did."""

from __future__ import annotations

from typing import NamedTuple

from meshtrace.performance.shares import clamp, ramp
from meshtrace.records.prompts import MissReason, PromptCache, PromptReuse
from meshtrace.records.timeline import ModelCall

_LEAST_MISSED_TOKENS = 32  # Texts are compared to within a sentence.
_NEGLIGIBLE_SHARE = 0.1  # Like prefills differ by as much in time.
_SLOWER = (1.3, 1.6)  # A prefill may take the first of these times the usual, with no more work in it.
_FASTER = (2, 3)  # One that is this many times as fast as usual was cached.


class CacheUse(NamedTuple):
    """In tokens."""

    prompt: float
    hit: float = 0
    is_known: bool = False  # Otherwise the hit is only the likeliest.
    evicted: float = 0  # The engine had seen them as a prefix.
    broken: float = 0  # They had been sent, but not as a prefix that this engine saw.
    broken_by: MissReason = "edited"

    @property
    def missed(self) -> float:
        return self.evicted + self.broken

    @property
    def reason(self) -> MissReason:
        return self.broken_by if self.broken > self.evicted else "evicted"

    def counts(self) -> PromptCache | None:
        if not self.is_known:
            return None
        hit = round(self.hit)
        miss = min(round(self.missed), round(self.prompt) - hit)
        return PromptCache(hit, miss, round(self.prompt) - hit - miss, self.reason if miss else None)


def cache_use(call: ModelCall, prefill_s: float | None, block_tokens: int | None) -> CacheUse:
    prompt, reuse = call.input_tokens or call.estimated_input_tokens or 0, call.reuse
    if not prompt:
        return CacheUse(0, call.cached_tokens or 0)
    block = max(block_tokens or 0, _LEAST_MISSED_TOKENS)  # A cache keeps whole blocks.
    if call.cached_tokens is not None:
        hit, is_known = float(min(call.cached_tokens, prompt)), True
    else:
        hit, is_known = _hit_by_speed(call, reuse, prompt, prefill_s, block) if reuse else (0, False)
    if reuse is None:
        return CacheUse(prompt, hit, is_known)

    repeated = reuse.repeated_share * prompt
    held = min(reuse.prefix_share * prompt, repeated)
    slack = block + reuse.doubt_share * prompt
    evicted, broken = max(held - hit, 0), max(repeated - max(hit, held), 0)
    # A template may put the tools first, and a recurrent model goes back to its last checkpoint.
    if reuse.broken and broken > slack and (reuse.broken.place == "tools" or not reuse.other_conversations):
        evicted, broken = 0, evicted + broken
    # Beyond the slack, it is surely a miss once half of the rest is missing too.
    sure = slack + clamp((repeated - slack) / 2, slack / 8, slack)
    evicted, broken = (tokens * ramp(tokens, slack, sure) for tokens in (evicted, broken))
    return CacheUse(prompt, hit, is_known, evicted, broken, reuse.broken.reason if reuse.broken else "edited")


def _hit_by_speed(
    call: ModelCall, reuse: PromptReuse, prompt: int, prefill_s: float | None, block: int
) -> tuple[float, bool]:
    held, rate = reuse.prefix_share * prompt, reuse.uncached_tokens_per_s
    # Whether these cost anything depends on the template, or on a cache that the replicas share.
    may_be_free = reuse.broken is not None and reuse.broken.reason in ("reasoning", "moved")
    most = max(reuse.repeated_share * prompt, held) if may_be_free else held
    if not rate or prefill_s is None:
        return most, False
    evaluated, new = prefill_s * rate, max(prompt - most, 1)
    if unseen := ramp(
        new / (evaluated + _LEAST_MISSED_TOKENS), *_FASTER
    ):  # From a caller that we do not see.
        return most + unseen * (new - evaluated), False
    least = held if may_be_free and not reuse.other_conversations else min(reuse.kept_share * prompt, held)
    step_s = call.decode_s / call.decode_steps if call.decode_s and call.decode_steps else 0
    evaluated -= step_s * rate  # Any prefill reads the weights once.
    # An engine has kept a prefix or lost it, so a prefill that is only somewhat slow is still a hit.
    doubt = reuse.doubt_share * prompt
    looks_lost = ramp((evaluated - new - doubt) / max(most - least - doubt, block), 0.4, 0.7)
    lost = looks_lost * ramp(evaluated / new, *_SLOWER)
    is_known = not looks_lost or lost == 1 or most - least < _NEGLIGIBLE_SHARE * prompt
    return most - lost * (most - least), is_known
