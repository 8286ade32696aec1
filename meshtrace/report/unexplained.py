"""Requests that the analyser counted but did not explain, and the weight that this gives to the others.

It falls behind at the peaks, where requests are unlike the rest, so the explained ones are no fair sample.
Each unexplained request therefore adds its time to the weight of an explained one like it: the latest with
the same agent and outcome, and about the same duration. With none such, its time is given no cause.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from meshtrace.records.journal import Line, unix_time

EXPLAINED, REPRESENTED, UNREPRESENTED = range(3)
_LONGEST_APART_S = 60  # A choice: about as long as a load stays the same.
_MOST_KINDS = 1000


@dataclass(slots=True)
class _StandIn:
    line: Line
    weight: int = 1


class Unexplained:
    def __init__(self) -> None:
        self.states = bytearray()  # One for each request.
        self.unrepresented_s = 0.0
        self._latest: dict[tuple[str, str, str, int], _StandIn] = {}
        self._accepted = self._accepted_squared_weights = 0

    def __len__(self) -> int:
        return len(self.states) - self.states.count(EXPLAINED)

    @property
    def represented(self) -> int:
        return self.states.count(REPRESENTED)

    @property
    def effective_accepted(self) -> float:
        """How many independent requests the accepted ones' weighted explanations are worth (Kish)."""
        return self._accepted**2 / (self._accepted_squared_weights or 1)

    def stand_in_for(self, line: Line) -> Line:
        """Takes every request in turn. Gives the line itself where no other stands for it."""
        request, weight = line.header, 1
        kind = request.service, request.name, request.outcome, math.frexp(request.duration_s)[1]
        if not request.unexplained:
            self.states.append(EXPLAINED)
            if request.duration_s and request.diagnosis and request.diagnosis.breakdown:
                if len(self._latest) >= _MOST_KINDS:
                    self._latest.clear()
                self._latest[kind] = _StandIn(line)
        elif (alike := self._latest.get(kind)) and _seconds_apart(alike.line, line) <= _LONGEST_APART_S:
            self.states.append(REPRESENTED)
            alike.weight += 1
            line, weight = alike.line, alike.weight
        else:
            self.states.append(UNREPRESENTED)
            self.unrepresented_s += request.duration_s
            return line
        if request.outcome == "accepted":
            self._accepted += 1
            self._accepted_squared_weights += weight**2 - (weight - 1) ** 2
        return line


def _seconds_apart(one: Line, other: Line) -> float:
    return abs(unix_time(one.header.started_at) - unix_time(other.header.started_at))
