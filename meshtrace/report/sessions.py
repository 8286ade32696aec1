"""The conversations to choose from, and the chosen one turn by turn."""

from __future__ import annotations

import heapq
import math
from dataclasses import dataclass

from meshtrace.json_fields import Json
from meshtrace.records.journal import Header, Line, unix_time
from meshtrace.report.calls import cache_use, calls_of
from meshtrace.report.selection import conversation_of
from meshtrace.report.summary import listed

_LISTED = 5
_MOST_KEPT = 100_000  # Then the half with the least time is forgotten.


@dataclass(slots=True)
class _Session:
    agent: str
    turns: int = 0
    total_s: float = 0


class Sessions:
    def __init__(self, chosen: str | None) -> None:
        self._chosen = chosen
        self._known: dict[str, _Session] = {}
        self._turns: list[tuple[Header, Json]] = []

    def add(self, line: Line) -> None:
        if (name := conversation_of(line.header)) is None:
            return
        if len(self._known) >= _MOST_KEPT:
            self._known = dict(self._longest(_MOST_KEPT // 2))
        session = self._known.setdefault(name, _Session(line.header.name))
        session.turns += 1
        session.total_s += line.header.duration_s
        if name == self._chosen:
            self._turns.append((line.header, _turn(line)))

    def longest(self) -> list[Json]:
        return [
            {"id": name, "agent": one.agent, "turns": one.turns, "total_s": one.total_s}
            for name, one in self._longest(_LISTED)
        ]

    def chosen(self) -> Json | None:
        """A turn that began before the last had ended, such as a request for a title, has no pause."""
        turns: list[Json] = []
        ended_at = math.nan
        for request, turn in sorted(self._turns, key=lambda one: unix_time(one[0].started_at)):
            at = unix_time(request.started_at)
            turns.append(
                {"turn": len(turns) + 1, "pause_s": at - ended_at if at >= ended_at else None, **turn}
            )
            ended_at = max(at + request.duration_s, ended_at)
        return {"id": self._chosen, "turns": turns} if turns else None

    def _longest(self, most: int) -> list[tuple[str, _Session]]:
        return heapq.nlargest(most, self._known.items(), key=lambda item: item[1].total_s)


def _turn(line: Line) -> Json:
    request, cache = line.header, cache_use(line)
    parts = request.diagnosis.breakdown if request.diagnosis else ()
    return listed(line) | {
        "agent": request.name,
        "first_useful_s": request.first_useful_s,
        "prompt_tokens": line.tokens().longest_prompt or None,
        "cache": cache
        and {
            "hit_tokens": cache.hit,
            "miss_tokens": cache.miss,
            "new_tokens": cache.new,
            "reason": cache.reason if cache.miss else None,
            "detail": next((part.detail for part in parts if part.cause == "prefix_cache_miss"), None),
        },
        "engines": list(dict.fromkeys(str(call.engine) for call in calls_of(line) if call.generates)),
    }
