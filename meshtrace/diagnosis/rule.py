"""What a cause is, and how a rule claims time for it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Literal, NamedTuple

from meshtrace.diagnosis.stretch import Stretch
from meshtrace.performance.estimate import Estimate
from meshtrace.records.timeline import Phase
from meshtrace.records.verdict import Basis, Domain, Evidence


@dataclass(frozen=True)
class Alert:
    name: str
    check: str  # What to look at first.
    only_when_slow: bool = False  # A healthy service may spend most of its time this way.


@dataclass(frozen=True)
class Cause:
    """The report, the alerts, the Collector's sampling and the manual are all written from these."""

    name: str
    meaning: str  # A clause that can follow "requests are slow:".
    evidence: str  # What it needs, and how its seconds are worked out.
    advice: str
    colour: str
    tested_on: Literal["real engines", "a stand-in GPU driver", "scripted readings"]
    alert: Alert | None = None


class Turn(IntEnum):
    """Rules claim in this order. Each later one judges the work as it would have run without the earlier."""

    STALLS = 10  # The engine stopped this call for another.
    DENIED = 20  # It was denied its processor, which by speed alone looks just like slow memory.
    UNEXPLAINED_STALLS = 30
    SHARING = 40
    AVOIDABLE = 50  # Work that need not have been done, or not there.
    WORK = 60
    REST = 90


class Finding(NamedTuple):
    detail: str
    evidence: Sequence[Evidence] = ()


@dataclass(frozen=True)
class Proposal:
    """An action before its seconds are worked out. Its text holds no figure of one request."""

    id: str
    text: str
    # By a span's index, the share of its own time that would go. Empty where there is no estimate.
    savings: Mapping[int, Estimate] = field(default_factory=dict)
    basis: Basis = "none"


class Rule:
    cause: Cause
    phases: tuple[Phase, ...]
    turn: int = Turn.WORK
    domains: tuple[Domain, ...] = ("none",)

    def claim(self, stretch: Stretch) -> float:
        """The share of the span's time that the evidence gives to the cause, up to `stretch.left`."""
        raise NotImplementedError

    def domain(self, stretch: Stretch) -> Domain:
        return self.domains[0]

    def subject(self, stretch: Stretch) -> Hashable:
        """Claims with one subject are explained together."""
        return stretch.model

    def names(self, claims: Claims) -> str:
        """What an alert calls the thing at fault."""
        stretch = claims.main
        if stretch.phase == "tool":
            return stretch.tool.name
        if stretch.phase in ("admission", "transport") or stretch.span.kind == "dependency":
            return stretch.server if stretch.call or stretch.span.kind != "marker" else ""
        return stretch.call.model if stretch.call else ""

    def explain(self, claims: Claims) -> Finding:
        raise NotImplementedError

    def propose(self, claims: Claims) -> Iterable[Proposal]:
        return ()


class Claim(NamedTuple):
    stretch: Stretch
    share: float
    left_before: float  # What was left of the span when its rule's turn came.

    @property
    def seconds(self) -> float:
        return self.stretch.critical_s * self.share

    @property
    def step_s(self) -> float | None:
        """The decode step that its rule judged."""
        return self.stretch.step_s and self.stretch.step_s * self.left_before


class Claims(list[Claim]):
    """All that one rule claimed for one subject in one phase."""

    @cached_property
    def seconds(self) -> float:
        """On the critical path."""
        return sum(claim.seconds for claim in self)

    @cached_property
    def largest(self) -> Claim:
        return max(self, key=lambda claim: claim.seconds)

    @property
    def main(self) -> Stretch:
        return self.largest.stretch

    def removal(self, action: str, text: str, basis: Basis = "measured", fraction: float = 1) -> Proposal:
        """An action that takes away this time, or a fraction of it."""
        savings = {}
        for stretch, share, _ in self:
            doubt = _DOUBT[basis]
            if basis == "modelled":
                doubt += (_DOUBT["baseline"] - doubt) * stretch.trust_in_usual
            # What is in doubt is the smaller of the two: the time that goes, or the time that stays.
            low, high = (
                max(1 - (1 - share) * doubt, share / doubt),
                min(1 - (1 - share) / doubt, share * doubt),
            )
            savings[stretch.index] = Estimate(share * fraction, low * fraction, high * fraction)
        by_baseline = basis == "modelled" and self.main.trust_in_usual > 0.5
        return Proposal(action, text, savings, "baseline" if by_baseline else basis)


# The factor by which a share may be wrong. A host's own speed drifts between a baseline and a call.
_DOUBT: Mapping[Basis, float] = {"measured": 1.15, "baseline": 1.4, "modelled": 2}
