"""Whose calls took the engine while a call queued, stood still or shared its steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rule import Claim, Claims, Rule
from meshtrace.records.timeline import UNTRACED, Rival
from meshtrace.records.verdict import Delay, Evidence

_LEAST_DELAY_S = 0.001
# A slot stands empty between two calls, and the engine's count is up to half a second old.
_NOISE_SHARE = 0.15
_LEAST_CULPRIT_SHARE = 1 / 3  # Where no agent took as much, it is the crowd that takes the engine.


class Culprit(NamedTuple):
    """The agent that took most of the engine."""

    rival: Rival  # As the call that lost most to it saw it.
    claims: Claims  # Its part of each claim.
    share: float  # Of the cause's seconds.

    @property
    def is_another_agent(self) -> bool:
        return self.rival.agent not in (UNTRACED, self.claims.main.timeline.root.name)

    @property
    def title(self) -> str:
        """It can follow "calls from"."""
        if self.rival.agent == UNTRACED:
            return "processes that are not traced"
        if self.is_another_agent:
            return f"agent {self.rival.agent}"
        return "the same conversation" if self.rival.same_conversation else "the same agent"

    @property
    def mostly(self) -> str:
        return "" if self.share > 0.95 else "mostly " if self.share > 0.5 else "partly "

    def evidence(self) -> Evidence:
        return Evidence("subject_share", self.share, "1", "derived")


class RivalRule(Rule):
    """A cause whose seconds are other calls' work."""

    def weights(self, interval: PhaseInterval) -> Mapping[str, float]:
        """How much of that work was each agent's, in any unit."""
        raise NotImplementedError

    def by_agent(self, claims: Claims) -> Iterator[tuple[str, Claim]]:
        for claim in claims:
            weights = {agent: one for agent, one in self.weights(claim.interval).items() if one > 0}
            for agent in filter(None, weights):
                yield agent, claim._replace(share=claim.share * weights[agent] / sum(weights.values()))

    def culprit(self, claims: Claims) -> Culprit | None:
        parts = defaultdict(list)
        for agent, claim in self.by_agent(claims):
            parts[agent].append(claim)
        if not (parts and claims.seconds):
            return None
        agent = max(parts, key=lambda one: Claims(parts[one]).seconds)
        theirs = Claims(parts[agent])
        if theirs.seconds < _LEAST_CULPRIT_SHARE * claims.seconds:
            return None
        rival = next((one for one in theirs.main.sharing.rivals if one.agent == agent), Rival(agent))
        return Culprit(rival, theirs, theirs.seconds / claims.seconds)

    def names(self, claims: Claims) -> str:
        return culprit.rival.agent if (culprit := self.culprit(claims)) else super().names(claims)


def with_untraced(interval: PhaseInterval, traced: Mapping[str, float], total: float) -> dict[str, float]:
    """What the traced calls leave of a total was untraced callers'."""
    call = interval.call
    if call is None or ((call.sharing or call.callers_ahead) and not interval.sharing.rivals):
        return {}  # The other calls failed, or the journal is from a release that kept no names.
    rest = 0 if interval.sharing.is_partial else total - sum(traced.values())
    return {**traced, UNTRACED: traced.get(UNTRACED, 0) + (rest if rest > _NOISE_SHARE * total else 0)}


def delays(entries: Iterable[tuple[Rule, Claims]]) -> tuple[Delay, ...]:
    seconds: dict[tuple[str, str], float] = defaultdict(float)
    for rule, claims in entries:
        for agent, claim in rule.by_agent(claims) if isinstance(rule, RivalRule) else ():
            url = urlsplit(claim.interval.model[0])  # A gateway's path may hold a key.
            seconds[agent, f"{url.scheme}://{url.netloc}"] += claim.seconds
    found = (Delay(*key, lost_s) for key, lost_s in seconds.items() if lost_s >= _LEAST_DELAY_S)
    return tuple(sorted(found, key=lambda one: -one.seconds))
