"""An agent's tokens, and how its latency and its prompts grow with the turn of a conversation."""

from __future__ import annotations

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby

from meshtrace.json_fields import Json
from meshtrace.records.journal import Header, Tokens
from meshtrace.report.percentiles import nearest_rank
from meshtrace.report.selection import conversation_of

_SINGLE_TURNS = 4  # Later turns are grouped by doublings.


class TokensAndTurns:
    def __init__(self) -> None:
        self._totals: Counter[str] = Counter()
        # One entry for each request that is part of a conversation.
        self._indexes = array("I")
        self._ids = array("q")
        self._prompt_tokens = array("f")

    def add(self, index: int, request: Header, tokens: Tokens) -> None:
        if tokens.calls:
            totals = self._totals
            totals["requests"] += 1
            for name in ("calls", "counted_calls", "input", "cached", "output"):
                totals[name] += getattr(tokens, name)
        if conversation := conversation_of(request):
            self._indexes.append(index)
            self._ids.append(hash((request.service, conversation)))
            self._prompt_tokens.append(tokens.longest_prompt or math.nan)

    def tokens(self) -> dict[str, int] | None:
        return dict(self._totals) or None

    def turns(self, started_at: Sequence[float], durations_s: Sequence[float]) -> list[Json]:
        """A turn is counted from the first of its conversation's requests that was read."""
        order = sorted(range(len(self._ids)), key=lambda at: started_at[self._indexes[at]])
        order.sort(key=self._ids.__getitem__)
        groups: dict[tuple[int, int], array[int]] = defaultdict(lambda: array("I"))
        for _, entries in groupby(order, self._ids.__getitem__):
            for turn, at in enumerate(entries, 1):
                last = 1 << (turn - 1).bit_length()
                groups[(turn, turn) if turn <= _SINGLE_TURNS else (last // 2 + 1, last)].append(at)
        rows = []
        for (first, last), members in sorted(groups.items()):
            prompts = sorted(size for at in members if not math.isnan(size := self._prompt_tokens[at]))
            rows.append(
                {
                    "first_turn": first,
                    "last_turn": last,
                    "requests": len(members),
                    "p50_s": nearest_rank(sorted(durations_s[self._indexes[at]] for at in members), 50),
                    "p50_prompt_tokens": round(nearest_rank(prompts, 50)) if prompts else None,
                }
            )
        return rows
