"""An agent's latency objectives, and whether a request met them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from meshtrace.records.timeline import FAILED_OUTCOMES, Outcome

ANY_AGENT = "*"
KINDS = ("duration", "first_useful")


@dataclass(frozen=True, slots=True)
class Objective:
    duration_s: float | None = None
    first_useful_s: float | None = None

    def judge(
        self, outcome: Outcome, duration_s: float, first_useful_s: float | None
    ) -> Iterator[tuple[str, bool]]:
        """Each kind that the request counts for, and whether it was met.

        A failure misses. One that was refused or left before its time was up says nothing of the speed.
        """
        answered_s = duration_s if outcome == "accepted" else None
        for kind, limit_s, took_s in zip(
            KINDS, (self.duration_s, self.first_useful_s), (answered_s, first_useful_s), strict=True
        ):
            if limit_s is not None and took_s is not None:
                yield kind, took_s <= limit_s
            elif limit_s is not None and (outcome in FAILED_OUTCOMES or duration_s > limit_s):
                yield kind, False


def of_agent(objectives: Mapping[str, Objective], name: str) -> Objective | None:
    return objectives.get(name) or objectives.get(ANY_AGENT)
