"""Each agent's share of each engine, and what it cost the other agents there."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from meshtrace.json_fields import Json, child, children, figure, name
from meshtrace.records.journal import Line
from meshtrace.report.calls import EngineAddress, calls_of, engine_at

_MOST_PAIRS = 10_000  # Of an engine and an agent.
_MOST_DELAYED = 100  # Agents that one agent delayed.


@dataclass(slots=True)
class _Use:
    calls: int = 0
    engine_s: float | None = None
    delayed_s: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # By who lost the time.


class Engines:
    def __init__(self) -> None:
        self._uses: dict[tuple[EngineAddress, str], _Use] = {}

    def add(self, line: Line) -> None:
        agent = line.header.name
        for call in calls_of(line):
            use = self._use(call.engine, agent)
            use.calls += 1
            if call.engine_s is not None:
                use.engine_s = (use.engine_s or 0) + call.engine_s
        for delay in children(child(line.to_json(), "diagnosis"), "delays"):
            ahead, endpoint, lost_s = name(delay, "agent"), name(delay, "endpoint"), figure(delay, "seconds")
            if ahead and endpoint and lost_s and ahead != agent:
                delayed_s = self._use(engine_at(endpoint, line), ahead).delayed_s
                delayed_s[agent if agent in delayed_s or len(delayed_s) < _MOST_DELAYED else "_other"] += (
                    lost_s
                )

    def summary(self) -> list[Json]:
        """The busiest first. Shares are of the time in these journals, so untraced callers have none."""
        by_engine: dict[EngineAddress, dict[str, _Use]] = defaultdict(dict)
        for (engine, agent), use in self._uses.items():
            by_engine[engine][agent] = use
        found = [_engine(engine, uses) for engine, uses in by_engine.items()]
        return sorted(found, key=lambda one: (-one["engine_s"], one["engine"]))

    def _use(self, engine: EngineAddress, agent: str) -> _Use:
        if (engine, agent) not in self._uses and len(self._uses) >= _MOST_PAIRS:
            engine, agent = EngineAddress("_other"), "_other"
        return self._uses.get((engine, agent)) or self._uses.setdefault((engine, agent), _Use())


def _engine(engine: EngineAddress, uses: dict[str, _Use]) -> Json:
    total_s = sum(use.engine_s or 0 for use in uses.values())
    agents: list[Json] = [
        {
            "name": agent,
            "calls": use.calls,
            "engine_s": use.engine_s,
            "share": use.engine_s / total_s if total_s and use.engine_s is not None else None,
            "cost_others_s": sum(use.delayed_s.values()),
            "delayed_s": dict(sorted(use.delayed_s.items(), key=lambda item: -item[1])),
        }
        for agent, use in uses.items()
    ]
    agents.sort(key=lambda one: -max(one["engine_s"] or 0, one["cost_others_s"]))
    return {"engine": str(engine), "engine_s": total_s, "agents": agents}
