"""Hands each line to the report's tallies, and puts their results together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from meshtrace.json_fields import Json
from meshtrace.records.journal import Line
from meshtrace.records.objectives import Objective
from meshtrace.report import summary
from meshtrace.report.engines import Engines
from meshtrace.report.replicas import Replicas
from meshtrace.report.requests import Agents
from meshtrace.report.selection import Selection
from meshtrace.report.sessions import Sessions
from meshtrace.report.sub_agents import SubAgents
from meshtrace.report.what_if import WhatIf


class Report:
    def __init__(
        self, selection: Selection, objectives: Mapping[str, Objective], changes: Sequence[str]
    ) -> None:
        self.agents, self.sessions = Agents(selection, objectives), Sessions(selection.session)
        self._any_session = replace(selection, session=None)
        self._any_agent = replace(selection, agent=None)  # An agent's share is of what all agents used.
        self._is_wide = selection.session is None and selection.trace_id is None
        self._trials = [WhatIf(change) for change in changes]
        self._engines, self._replicas, self._sub_agents = Engines(), Replicas(), SubAgents()

    def add(self, line: Line, stored: str | None) -> None:
        if self.agents.add(line, stored):
            self._sub_agents.add_caller(line)
            for trial in self._trials:
                trial.notice(line)
        self._sub_agents.add_callee(line)
        if self._any_session.admits(line.header):
            self.sessions.add(line)
        if self._is_wide and self._any_agent.admits(line.header):
            self._engines.add(line)
            self._replicas.add(line)

    def finish(self) -> Json:
        self._sub_agents.finish()
        for requests in self.agents.values():
            requests.finish()
        for trial in self._trials:
            trial.resolve_names(self.agents)
        return {
            "schema": summary.SCHEMA,
            "agents": [
                summary.summarise(requests)
                | {
                    "sub_agents": self._sub_agents.of(requests.name, sum(requests.durations_s)),
                    "what_if": [trial.result(requests) for trial in self._trials],
                }
                for requests in sorted(self.agents.values(), key=lambda one: -sum(one.durations_s))
            ],
            "engines": self._engines.summary(),
            "replicas": self._replicas.summary(),
            "sessions": self.sessions.longest() if self._is_wide else [],
            "session": self.sessions.chosen(),
        }
