"""What earlier calls tell us about later ones."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from itertools import compress, count, pairwise
from operator import ne
from typing import Literal

from meshtrace import limits
from meshtrace.calls.speeds import Speeds
from meshtrace.engines.observed import Notes
from meshtrace.protocols.request_body import LENGTH_BITS, Conversations, Pieces
from meshtrace.records.timeline import PromptReuse
from meshtrace.units import NS_PER_S

_KEEP_ALIVE_NS = 300 * NS_PER_S  # The usual keep-alive. After it, a model would have been unloaded anyway.
_COMPARED_PROMPTS = 4  # An agent alternates between a few prompts.


@dataclass
class ModelHistory:
    served_ns: int | None = None  # When a call to it last ended.
    loaded_ns: int | None = None
    load_options: str | None = None
    notes: Notes = field(default_factory=dict)
    uncached_tokens_per_s: float | None = None
    tokens_per_char: float = 0.25  # Of its prompts, for the calls whose tokens are not counted.
    speeds: Speeds = field(default_factory=Speeds)
    prompts: deque[Pieces] = field(default_factory=lambda: deque(maxlen=_COMPARED_PROMPTS))

    def may_be_unloaded(self, at_ns: int) -> bool:
        return self.served_ns is None or at_ns - self.served_ns > _KEEP_ALIVE_NS

    def compare_prompt(self, pieces: Pieces) -> PromptReuse | None:
        total = _chars(pieces)
        if not total:
            return None
        same = max((_common_prefix(pieces, earlier) for earlier in self.prompts), default=0)
        prefix = repeated = _chars(pieces[:same])
        # Pairs, because the same sentences in another order are nothing that a cache could have kept.
        if self.prompts and (later := list(pairwise(pieces[max(same - 1, 0) :]))):
            wanted = set(later)
            seen = set().union(*(wanted.intersection(pairwise(earlier)) for earlier in self.prompts))
            repeated += sum(pair[1] & LENGTH_BITS for pair in later if pair in seen)
        self.prompts.append(pieces)
        return PromptReuse(repeated / total, prefix / total, self.uncached_tokens_per_s)


@dataclass
class EndpointHistory:
    ended_ns: int | None = None  # When a call of any kind last ended there.
    model: ModelHistory | None = None  # The one that last generated.


class CallHistory:
    def __init__(self) -> None:
        self._models: dict[tuple[str, str], ModelHistory] = {}
        self._endpoints: dict[str, EndpointHistory] = {}
        self.conversations = Conversations()

    def endpoint(self, endpoint: str) -> EndpointHistory:
        if endpoint not in self._endpoints and len(self._endpoints) >= limits.ENDPOINTS:
            return EndpointHistory()
        return self._endpoints.setdefault(endpoint, EndpointHistory())

    def model(self, endpoint: str, model: str) -> ModelHistory:
        key = endpoint, model.removesuffix(":latest")
        known = self._models.pop(key, None)  # Put back last, as the most recently used.
        self._models[key] = known or ModelHistory()
        if len(self._models) > limits.MODELS:
            del self._models[next(iter(self._models))]
        return self._models[key]

    def reload_reason(
        self, endpoint: str, known: ModelHistory, options: str | None, at_ns: int
    ) -> Literal["options", "rival"] | None:
        if known.served_ns is None or not 0 <= at_ns - known.served_ns <= _KEEP_ALIVE_NS:
            return None
        if options and known.load_options and options != known.load_options:
            return "options"
        rivals = (other for (at, _), other in self._models.items() if at == endpoint and other is not known)
        return "rival" if any((other.loaded_ns or 0) > known.served_ns for other in rivals) else None


def _common_prefix(pieces: Pieces, earlier: Pieces) -> int:
    """In pieces."""
    return next(compress(count(), map(ne, pieces, earlier)), min(len(pieces), len(earlier)))


def _chars(pieces: Pieces) -> int:
    return sum(map(LENGTH_BITS.__and__, pieces))
