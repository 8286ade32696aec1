"""What earlier calls and requests tell us about later ones. Only the worker uses it."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from meshtrace.records import NS_PER_S, WAITING_PHASES, Assessment, Phase, PromptReuse, Timeline
from meshtrace.tracing import limits

Pieces = Sequence[tuple[int, int]]

_KEEP_ALIVE_NS = 300 * NS_PER_S  # Ollama's default. After it, a model would have been unloaded anyway.
_COMPARED_PROMPTS = 4  # An agent alternates between a few prompts.
_COMPARED_PIECES = 4096
_REMEMBERED_REQUESTS = 64


@dataclass
class ModelMemory:
    served_ns: int | None = None  # When a call to it last ended.
    loaded_ns: int | None = None
    load_options: str | None = None
    least_warm_load_s: float | None = None
    sampling_s_per_token: dict[bool, float] = field(default_factory=dict)  # By whether it was constrained.
    uncached_tokens_per_s: float | None = None
    prompts: deque[Pieces] = field(default_factory=lambda: deque(maxlen=_COMPARED_PROMPTS))

    def compare_prompt(self, pieces: Pieces) -> PromptReuse | None:
        pieces = pieces[:_COMPARED_PIECES]
        total = sum(length for _, length in pieces)
        if not total:
            return None
        prefix = max((_common_prefix(pieces, earlier) for earlier in self.prompts), default=0)
        # Pairs, because the same sentences in another order are nothing that a cache could have kept.
        seen = {pair for earlier in self.prompts for pair in pairwise(earlier)}
        repeated = sum(pair[1][1] for pair in pairwise(pieces) if pair in seen)
        self.prompts.append(pieces)
        return PromptReuse(max(repeated, prefix) / total, prefix / total, self.uncached_tokens_per_s)


class Memory:
    def __init__(self) -> None:
        self._models: dict[tuple[str, str], ModelMemory] = {}
        self._model_routes: set[str] = set()
        self._served: deque[tuple[int, set[str], Mapping[Phase, int]]] = deque(maxlen=_REMEMBERED_REQUESTS)

    def is_model_route(self, route: str, calls_a_model: bool) -> bool:
        """Once a route has called a model, all its requests count: also those that it refuses at once."""
        if calls_a_model and len(self._model_routes) < limits.MODELS:
            self._model_routes.add(route)
        return route in self._model_routes

    def model(self, endpoint: str, model: str) -> ModelMemory:
        key = endpoint, model.removesuffix(":latest")
        known = self._models.pop(key, None)  # Put back last, as the most recently used.
        self._models[key] = known or ModelMemory()
        if len(self._models) > limits.MODELS:
            del self._models[next(iter(self._models))]
        return self._models[key]

    def reload_reason(
        self, endpoint: str, known: ModelMemory, options: str | None, at_ns: int
    ) -> Literal["options", "rival"] | None:
        if known.served_ns is None or not 0 <= at_ns - known.served_ns <= _KEEP_ALIVE_NS:
            return None
        if options and known.load_options and options != known.load_options:
            return "options"
        rivals = (other for (at, _), other in self._models.items() if at == endpoint and other is not known)
        return "rival" if any((other.loaded_ns or 0) > known.served_ns for other in rivals) else None

    def remember(self, assessment: Assessment) -> None:
        timeline = assessment.timeline
        self._served.append((timeline.root.end_ns, _queues(timeline), assessment.phases_ns))

    def work_ahead_of(self, timeline: Timeline) -> dict[Phase, int]:
        """The phases of the requests that ended while this one waited for the same agent or engine."""
        waits = [span for span in timeline.spans if span.phase in WAITING_PHASES]
        totals_ns: dict[Phase, int] = {}
        if waits:
            # A slot is handed over a moment before its last holder's request ends.
            start_ns, end_ns = min(s.start_ns for s in waits), max(s.end_ns for s in waits) + NS_PER_S // 20
            queues = _queues(timeline)
            for ended_ns, theirs, phases_ns in self._served:
                if start_ns <= ended_ns <= end_ns and not queues.isdisjoint(theirs):
                    for phase, spent_ns in phases_ns.items():
                        totals_ns[phase] = totals_ns.get(phase, 0) + spent_ns
        return totals_ns


def _queues(timeline: Timeline) -> set[str]:
    return {timeline.root.name, *(span.call.endpoint for span in timeline.spans if span.call)}


def _common_prefix(pieces: Pieces, earlier: Pieces) -> int:
    length = 0
    for piece, other in zip(pieces, earlier, strict=False):
        if piece != other:
            break
        length += piece[1]
    return length
