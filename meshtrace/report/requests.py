"""An agent's requests, in columns: about a hundred bytes for each, so that a million fit."""

from __future__ import annotations

import heapq
import json
import math
import random
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import get_args

from meshtrace.records.timeline import PHASES, Outcome
from meshtrace.report import Entry
from meshtrace.report.selection import Selection, unix_time

OUTCOMES: tuple[str, ...] = get_args(Outcome)
MOST_AGENTS = 100
OTHER_AGENTS = "_other"
_OUTCOME_CODES = {outcome: code for code, outcome in enumerate(OUTCOMES)}
_PHASE_COLUMNS: dict[str, int] = {phase: column for column, phase in enumerate(PHASES)}
_MOST_KINDS = 255  # Of verdicts, and of readings.
_SAMPLED = 2000  # Whole requests kept at random, among all the agents.
_LONGEST_S = 1e9
_FIXABLE = {"redundant_calls", "prefix_cache_miss"}
_DOMAIN_FIGURES = {
    *(f"{domain}_{figure}" for domain in ("hbm", "dram") for figure in ("bandwidth", "ceiling")),
    *(f"{domain}_{figure}" for domain in ("pcie", "network") for figure in ("rx", "ceiling")),
}

Verdict = tuple[str, str, str]


class Requests:
    def __init__(self, name: str) -> None:
        self.name = name
        self.durations_s = array("d")
        self.first_useful_s = array("d")
        self.started_at = array("d")
        self.outcomes = bytearray()
        self.verdict_codes = bytearray()
        self.verdicts: dict[Verdict | None, int] = {None: 0}
        self.warnings: Counter[str] = Counter()
        self.bundles: set[str] = set()
        self.figures: dict[tuple[str, str, str], list[float]] = {}  # Each one's count, sum and peak.
        self.avoidable_s: dict[str, float] = defaultdict(float)  # By cause, where the evidence says how much.
        self.slowest: Entry = {"duration_s": -1}
        self.has_phases = False
        self._phases_s = array("f")
        self._sample: list[tuple[float, str]] = []

    def __len__(self) -> int:
        return len(self.durations_s)

    def phase_column(self, phase: str) -> array[float]:
        return self._phases_s[_PHASE_COLUMNS[phase] :: len(PHASES)]

    def sample(self) -> Iterator[Entry]:
        """All the requests, or a fair draw from them."""
        return (json.loads(text) for _, text in sorted(self._sample))

    def add(self, entry: Entry) -> None:
        """Raises before anything is changed, if the entry is of the wrong shape."""
        duration_s, useful_s = entry["duration_s"], entry.get("first_useful_s")
        if not 0 <= duration_s < _LONGEST_S or duration_s is True or not 0 <= (useful_s or 0) < _LONGEST_S:
            raise ValueError("its duration is negative or not a number")
        if (outcome := _OUTCOME_CODES.get(entry.get("outcome", "accepted"))) is None:
            raise ValueError("its outcome is not known")
        row, phases = [0.0] * len(PHASES), entry.get("phases_s") or {}
        for phase, spent_s in phases.items():
            if not 0 <= spent_s < _LONGEST_S:
                raise ValueError("a phase's time is negative or not a number")
            row[_PHASE_COLUMNS.get(phase, -1)] += spent_s  # A later release's phase counts as `other`.
        diagnosis, verdict = entry.get("diagnosis") or {}, None
        warnings = tuple(map(str, diagnosis.get("warnings") or ()))
        if diagnosis:
            verdict = str(diagnosis["phase"]), str(diagnosis["domain"]), str(diagnosis["cause"])
        figures = [
            ((one["name"], str(one.get("device", "")), str(one["source"])), value)
            for one in entry.get("readings") or diagnosis.get("evidence") or ()
            if one["name"] in _DOMAIN_FIGURES and 0 <= (value := one["value"]) < 1e18
        ]
        if verdict and verdict[2] in _FIXABLE:
            self.avoidable_s[verdict[2]] += _avoidable_s(diagnosis)

        self.durations_s.append(duration_s)
        self.first_useful_s.append(math.nan if useful_s is None else useful_s)
        self.started_at.append(unix_time(entry.get("started_at")))
        self.outcomes.append(outcome)
        self._phases_s.extend(row)
        self.has_phases = self.has_phases or bool(phases)
        if (code := self.verdicts.get(verdict)) is None:
            code = (
                self.verdicts.setdefault(verdict, len(self.verdicts))
                if len(self.verdicts) < _MOST_KINDS
                else 0
            )
        self.verdict_codes.append(code)
        for warning in warnings:
            self.warnings[warning] += 1
        for key, value in figures:
            if totals := self.figures.get(key):
                totals[0] += 1
                totals[1] += value
                if value > totals[2]:
                    totals[2] = value
            elif len(self.figures) < _MOST_KINDS:
                self.figures[key] = [1, value, value]
        if (bundle := entry.get("bundle")) and len(self.bundles) < _MOST_KINDS:
            self.bundles.add(str(bundle))
        if duration_s > self.slowest["duration_s"]:
            self.slowest = entry

    def offer(self, entry: Entry, text: str | None, ticket: float, room: int) -> None:
        """Keeps the requests with the highest tickets."""
        sample = self._sample
        if len(sample) < room or ticket > sample[0][0]:
            heapq.heappush(sample, (ticket, text or json.dumps(entry)))
        while len(sample) > room:
            heapq.heappop(sample)


class Agents(dict[str, Requests]):
    def __init__(self, selection: Selection | None = None) -> None:
        super().__init__()
        self.left_out = 0
        self._admits = selection.admits if selection and selection != Selection() else None
        self._ticket = random.Random(1).random

    def add(self, entry: Entry, text: str | None = None) -> Requests | None:
        if self._admits and not self._admits(entry):
            self.left_out += 1
            return None
        name = str(entry.get("name") or "request")
        if name not in self and len(self) >= MOST_AGENTS:
            name = OTHER_AGENTS
        requests = self.get(name) or Requests(name)
        requests.add(entry)
        self[name] = requests
        requests.offer(entry, text, self._ticket(), max(_SAMPLED // len(self), 50))
        return requests


def _avoidable_s(diagnosis: Entry) -> float:
    evidence = {one["name"]: one["value"] for one in diagnosis.get("evidence") or ()}
    share = min(evidence.get("repeated_tokens", 0) / (evidence.get("prompt_tokens") or 1), 1)
    spent_s = float(evidence.get("repeated_time", share * evidence.get("phase_time", 0)))
    return spent_s if 0 <= spent_s < _LONGEST_S else 0
