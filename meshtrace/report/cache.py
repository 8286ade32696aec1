"""What the engines' prompt caches did with an agent's tokens."""

from __future__ import annotations

from array import array
from collections import Counter

from meshtrace.json_fields import Json
from meshtrace.records.journal import Line
from meshtrace.report.calls import cache_use, calls_of

_MOST_REASONS = 32


class CacheTally:
    def __init__(self) -> None:
        # One entry for each request of which it is known.
        self.tokens = {"hit": array("f"), "miss": array("f"), "new": array("f")}
        self._reasons: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self.tokens["hit"])

    def add(self, line: Line) -> None:
        if (use := cache_use(line)) is None:
            return
        for kind, column in self.tokens.items():
            column.append(getattr(use, kind))
        for call in calls_of(line):
            if call.cache and call.cache.miss and len(self._reasons) < _MOST_REASONS:
                self._reasons[call.cache.reason] += call.cache.miss

    def summary(self) -> Json | None:
        totals = {f"{kind}_tokens": round(sum(column)) for kind, column in self.tokens.items()}
        if not any(totals.values()):
            return None
        return {"requests": len(self), **totals, "miss_reasons": dict(self._reasons.most_common())}
