"""Engines that serve one model: how evenly they are loaded, and the conversations that move among them."""

from __future__ import annotations

import math
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from meshtrace.json_fields import Json
from meshtrace.records.journal import Line, unix_time
from meshtrace.records.timeline import IN_PROCESS
from meshtrace.report.calls import EngineAddress, StoredCall, calls_of

_MOST_MODELS, _MOST_REPLICAS, _MOST_AGENTS = 100, 1000, 100
_UNEVEN_FACTOR = 2
_FEWEST_CALLS = 50  # On the busiest. A fair coin then gives another replica half as many once in 500 times.
# A cache that holds a conversation has nearly all of its previous prompt: all but the last block or message.
_LEAST_KEPT_SHARE = 0.8


@dataclass(slots=True)
class _Replica:
    number: int
    calls: int = 0
    calls_s: float = 0
    first_at: float = math.inf
    last_at: float = -math.inf
    agents: set[str] = field(default_factory=set)

    @property
    def in_flight(self) -> float:
        """On average while it was in use, since replicas come and go."""
        return self.calls_s / (self.last_at - self.first_at) if self.last_at > self.first_at else 0


class _Model:
    def __init__(self) -> None:
        self.replicas: dict[EngineAddress, _Replica] = {}
        # One entry for each call that is part of a conversation. Several journals come in no order of time.
        self._conversations, self._started_at, self._numbers = array("q"), array("d"), array("H")
        self._prompts, self._cached = array("f"), array("f")
        self._said_moved = bytearray()
        self._said_lost = [0, 0]  # Calls and tokens, by the analyser's own word.

    def add(self, line: Line, call: StoredCall) -> None:
        if (replica := self.replicas.get(call.engine)) is None:
            if len(self.replicas) >= _MOST_REPLICAS:
                return
            replica = self.replicas[call.engine] = _Replica(len(self.replicas))
        at = unix_time(line.header.started_at) + call.start_s
        if len(replica.agents) < _MOST_AGENTS:
            replica.agents.add(line.header.name)
        replica.calls += 1
        replica.calls_s += call.duration_s
        replica.first_at, replica.last_at = (
            min(replica.first_at, at),
            max(replica.last_at, at + call.duration_s),
        )
        moved_tokens = call.cache.miss if call.cache and call.cache.reason == "moved" else 0
        if moved_tokens:
            self._said_lost[0] += 1
            self._said_lost[1] += moved_tokens
        if line.header.session and call.generates and not math.isnan(at):
            self._conversations.append(hash((line.header.name, line.header.session)))
            self._started_at.append(at)
            self._numbers.append(replica.number)
            self._prompts.append(call.prompt_tokens or math.nan)
            self._cached.append(math.nan if call.cached_tokens is None else call.cached_tokens)
            self._said_moved.append(bool(moved_tokens))

    def is_uneven(self) -> bool:
        """Among engines that one agent used at the same time. An agent may have its own on purpose."""
        busiest = max(self.replicas.values(), key=lambda one: one.calls_s)
        return busiest.calls >= _FEWEST_CALLS and any(
            busiest.in_flight >= _UNEVEN_FACTOR * other.in_flight > 0
            for other in self.replicas.values()
            if other.first_at < busiest.last_at
            and busiest.first_at < other.last_at
            and busiest.agents & other.agents
        )

    def moves(self) -> Json:
        """An analyser says so where it sees both replicas. A sidecar sees one, so ids are followed too."""
        order = sorted(range(len(self._conversations)), key=self._started_at.__getitem__)
        order.sort(key=self._conversations.__getitem__)
        lost_calls, lost_tokens = self._said_lost
        moved = stayed = lost_in_place = conversations = 0
        for _, calls in groupby(order, self._conversations.__getitem__):
            moved_before = moved
            for earlier, later in pairwise(calls):
                reusable = min(self._prompts[earlier], self._prompts[later])
                # Never where either is not known.
                has_lost = self._cached[later] < _LEAST_KEPT_SHARE * reusable
                if self._numbers[earlier] == self._numbers[later]:
                    stayed, lost_in_place = stayed + 1, lost_in_place + has_lost
                    continue
                moved += 1
                if has_lost and not self._said_moved[later]:
                    lost_calls, lost_tokens = (
                        lost_calls + 1,
                        lost_tokens + round(reusable - self._cached[later]),
                    )
            conversations += moved > moved_before
        return {
            "conversations": conversations,
            "moved_calls": moved,
            "lost_calls": lost_calls,
            "lost_tokens": lost_tokens,
            "stayed_calls": stayed,
            "stayed_and_lost_calls": lost_in_place,
        }


class Replicas:
    def __init__(self) -> None:
        self._models: dict[str, _Model] = defaultdict(_Model)

    def add(self, line: Line) -> None:
        for call in calls_of(line):
            has_room = call.model in self._models or len(self._models) < _MOST_MODELS
            if has_room and call.engine.address != IN_PROCESS:
                self._models[call.model].add(line, call)

    def summary(self) -> list[Json]:
        found = []
        for name, model in self._models.items():
            if len(model.replicas) < 2:
                continue
            total_s = sum(one.calls_s for one in model.replicas.values()) or 1
            rows = [
                {
                    "engine": str(engine),
                    "calls": one.calls,
                    "share": one.calls_s / total_s,
                    "in_flight": one.in_flight,
                }
                for engine, one in sorted(model.replicas.items(), key=lambda item: -item[1].calls_s)
            ]
            found.append(
                {"model": name, "replicas": rows, "uneven": model.is_uneven(), "moves": model.moves()}
            )
        return found
