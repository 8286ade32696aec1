"""An agent's requests, in columns: about a hundred bytes for each, so that a million fit."""

from __future__ import annotations

import heapq
import json
import math
import random
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import compress
from typing import get_args

from meshtrace import json_fields
from meshtrace.records.journal import Header, Line, known_phase, unix_time
from meshtrace.records.objectives import Objective, of_agent
from meshtrace.records.timeline import PHASES, Outcome
from meshtrace.records.verdict import Part
from meshtrace.report.cache import CacheTally
from meshtrace.report.conversations import TokensAndTurns
from meshtrace.report.levers import Levers
from meshtrace.report.selection import Selection
from meshtrace.report.unexplained import Unexplained

OUTCOMES: tuple[str, ...] = get_args(Outcome)
ACCEPTED = OUTCOMES.index("accepted")
MOST_AGENTS = 100
OTHER_AGENTS = "_other"
_PHASE_COLUMNS: dict[str, int] = {phase: column for column, phase in enumerate(PHASES)}
_MOST_KINDS = 255  # Of verdicts, of parts, and of readings.
_LISTED = 5  # The slowest requests.
_SAMPLED = 2000  # Whole requests kept at random, among all the agents.
_DOMAIN_FIGURES = (
    *(f"{domain}_{figure}" for domain in ("hbm", "dram") for figure in ("bandwidth", "ceiling")),
    *(f"{domain}_{figure}" for domain in ("pcie", "network") for figure in ("rx", "ceiling")),
)

VerdictKey = tuple[str, str, str]  # A phase, a domain and a cause.


def subject_of(line: Line) -> str:
    """The tool, service, function, model or agent that its verdict is about."""
    return json_fields.name(json_fields.child(line.to_json(), "diagnosis"), "subject") or ""


@dataclass(slots=True)
class PartColumn:
    """The requests that have one kind of part, and their seconds in it."""

    requests: array[int] = field(default_factory=lambda: array("I"))
    seconds: array[float] = field(default_factory=lambda: array("f"))


class Requests:
    def __init__(self, name: str, objectives: Mapping[str, Objective] | None = None) -> None:
        """`objectives` take the place of those that the requests were recorded with."""
        self.name = name
        self._objectives = objectives
        self.judged: Counter[tuple[str, float, bool]] = Counter()  # By kind, limit, and whether it was met.
        self.durations_s = array("d")
        self.first_useful_s = array("d")
        self.started_at = array("d")
        self.outcomes = bytearray()
        self.untimed: Counter[str] = Counter()  # Failures with no latency, by outcome. No column has them.
        self.verdict_codes = bytearray()
        self.verdicts: dict[VerdictKey | None, int] = {None: 0}
        self.parts: dict[VerdictKey, PartColumn] = {}
        self.subjects: Counter[tuple[str, str]] = Counter()  # Requests, by their verdict's cause and subject.
        self.with_breakdown = 0
        self.unexplained = Unexplained()
        self.levers = Levers()
        self.warnings: Counter[str] = Counter()
        self.bundles: set[str] = set()
        self.figures: dict[tuple[str, str, str], list[float]] = {}  # Each one's count, sum and peak.
        self.slowest: Line | None = None
        self.slowest_few: list[tuple[float, int, Line]] = []  # A heap.
        self.conversations = TokensAndTurns()
        self.cache = CacheTally()
        self.has_phases = False
        self._phases_s = array("f")
        self._sample: list[tuple[float, str]] = []

    def __len__(self) -> int:
        return len(self.durations_s)

    @property
    def attempts(self) -> int:
        return len(self) + self.untimed.total()

    def accepted_durations_s(self) -> Iterator[float]:
        return compress(self.durations_s, (code == ACCEPTED for code in self.outcomes))

    def phase_column(self, phase: str) -> array[float]:
        return self._phases_s[_PHASE_COLUMNS[phase] :: len(PHASES)]

    def cause_column(self, cause: str) -> array[float]:
        column = array("f", [0]) * len(self)
        for part in (part for key, part in self.parts.items() if key[2] == cause):
            for index, spent_s in zip(part.requests, part.seconds, strict=True):
                column[index] += spent_s
        return column

    def sample(self) -> Iterator[Line]:
        """All the requests, or a random sample of them."""
        return (Line(json.loads(text)) for _, text in sorted(self._sample))

    def add(self, line: Line) -> Line:
        """Gives the line whose explanation counts for it: its own, or that of a request like it."""
        request, readings = line.header, line.readings(_DOMAIN_FIGURES)  # A bad line raises here.
        if request.bundle and len(self.bundles) < _MOST_KINDS:
            self.bundles.add(request.bundle)
        if not request.has_duration:
            self.untimed[request.outcome] += 1
            return line
        explained = self.unexplained.stand_in_for(line)
        scale = 1 if explained is line else request.duration_s / explained.header.duration_s
        self._add_verdict(explained.header, scale)
        if (verdict := explained.header.diagnosis) and (subject := subject_of(explained)):
            about = verdict.cause, subject
            if about in self.subjects or len(self.subjects) < _MOST_KINDS:
                self.subjects[about] += 1
        if request.diagnosis:
            self.with_breakdown += bool(request.diagnosis.breakdown)
            self.warnings.update(request.diagnosis.warnings)
        self._judge(request)
        self.conversations.add(len(self), request, line.tokens())
        self.cache.add(line)
        keep = heapq.heappush if len(self.slowest_few) < _LISTED else heapq.heappushpop
        keep(self.slowest_few, (request.duration_s, -len(self), line))
        self.durations_s.append(request.duration_s)
        self.first_useful_s.append(math.nan if request.first_useful_s is None else request.first_useful_s)
        self.started_at.append(unix_time(request.started_at))
        self.outcomes.append(OUTCOMES.index(request.outcome))
        row = [0.0] * len(PHASES)
        for phase, spent_s in explained.header.phases_s.items():
            row[_PHASE_COLUMNS[known_phase(phase)]] += spent_s * scale
        self._phases_s.extend(row)
        self.has_phases = self.has_phases or bool(request.phases_s)
        for one in readings:
            if totals := self.figures.get(key := (one.name, one.device, one.source)):
                totals[:] = totals[0] + 1, totals[1] + one.value, max(totals[2], one.value)
            elif len(self.figures) < _MOST_KINDS:
                self.figures[key] = [1, one.value, one.value]
        if self.slowest is None or request.duration_s > self.slowest.header.duration_s:
            self.slowest = line
        return explained

    def _judge(self, request: Header) -> None:
        objective = of_agent(self._objectives, request.name) if self._objectives else request.objective
        if objective and len(self.judged) < _MOST_KINDS:
            for kind, met in objective.judge(request.outcome, request.duration_s, request.first_useful_s):
                self.judged[kind, getattr(objective, f"{kind}_s"), met] += 1

    def objectives(self) -> dict[tuple[str, float], tuple[int, int]]:
        """How many met each, and of how many."""
        found = {}
        for kind, limit_s, _ in sorted(self.judged):
            met, missed = self.judged[kind, limit_s, True], self.judged[kind, limit_s, False]
            found[kind, limit_s] = met, met + missed
        return found

    def _add_verdict(self, request: Header, scale: float) -> None:
        if (verdict := request.diagnosis) is None:
            self.verdict_codes.append(0)
            return
        key: VerdictKey = verdict.phase, verdict.domain, verdict.cause
        if len(self.verdicts) < _MOST_KINDS:
            self.verdicts.setdefault(key, len(self.verdicts))
        self.verdict_codes.append(self.verdicts.get(key, 0))
        index = len(self.durations_s)
        self.levers.add(verdict.actions, request.duration_s, scale=scale, at=unix_time(request.started_at))
        # The first release named one cause, for all of the longest phase.
        for part in verdict.breakdown or [
            Part(verdict.phase, verdict.domain, verdict.cause, request.phases_s.get(verdict.phase, 0), "")
        ]:
            key = part.phase, part.domain, part.cause
            if key not in self.parts and len(self.parts) < _MOST_KINDS:
                self.parts[key] = PartColumn()
            if column := self.parts.get(key):
                column.requests.append(index)
                column.seconds.append(part.seconds * scale)

    def finish(self) -> None:
        """After the last line."""
        newer = self.with_breakdown + self.unexplained.represented
        if (count := len(self) - self.verdict_codes.count(0) - newer) > 0:
            older = [
                line for line in self.sample() if (found := line.header.diagnosis) and not found.breakdown
            ]
            self.levers.add_older(older, count)

    def offer(self, line: Line, text: str | None, ticket: float, room: int) -> None:
        """Keeps the requests with the highest tickets."""
        sample = self._sample
        if len(sample) < room or ticket > sample[0][0]:
            heapq.heappush(sample, (ticket, text or json.dumps(line.to_json())))
        while len(sample) > room:
            heapq.heappop(sample)


class Agents(dict[str, Requests]):
    def __init__(
        self, selection: Selection | None = None, objectives: Mapping[str, Objective] | None = None
    ) -> None:
        super().__init__()
        self._objectives = objectives
        self.left_out = 0
        self._admits = selection.admits if selection and selection != Selection() else None
        self._ticket = random.Random(1).random

    def add(self, line: Line, text: str | None = None) -> bool:
        """Whether the selection admits it."""
        if self._admits and not self._admits(line.header):
            self.left_out += 1
            return False
        name = line.header.name or "request"
        if name not in self and len(self) >= MOST_AGENTS:
            name = OTHER_AGENTS
        requests = self[name] if name in self else Requests(name, self._objectives)
        explained = requests.add(line)
        self[name] = requests
        if line.header.has_duration:
            room = max(_SAMPLED // len(self), 100)
            requests.offer(explained, text if explained is line else None, self._ticket(), room)
        return True
