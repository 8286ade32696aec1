"""What a cause is, and how a rule claims time for it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from types import MappingProxyType
from typing import Literal, NamedTuple

from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.performance.estimate import Estimate
from meshtrace.records.model import SettingChange
from meshtrace.records.timeline import Phase
from meshtrace.records.verdict import ActionKind, Basis, Domain, Evidence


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


class Order(IntEnum):
    """Rules claim in this order. Each later one judges the work as it would have run without the earlier.

    No two rules of one phase have the same place: add to these numbers to put one after another.
    """

    STALLS = 10  # The engine stopped this call for another.
    THROTTLING = 20  # It was denied its processor, which by speed alone looks just like slow memory.
    UNEXPLAINED_STALLS = 30
    SHARING = 40
    AVOIDABLE = 50  # Work that need not have been done, or not there.
    WORK = 60
    REST = 90


class Finding(NamedTuple):
    detail: str
    evidence: Sequence[Evidence] = ()


class Proposal(NamedTuple):
    """An action before its seconds are worked out. Its text holds no figure of one request."""

    id: str
    text: str
    # By a span's index, the share of its own time that would go. Empty where there is no estimate.
    savings: Mapping[int, Estimate] = MappingProxyType({})
    basis: Basis = "none"
    kind: ActionKind | None = "code"  # None for a step that only gathers evidence.
    setting: SettingChange | None = None

    def of_kind(self, kind: ActionKind) -> Proposal:
        return self._replace(kind=kind)

    def by_setting(self, change: SettingChange) -> Proposal:
        """Its text becomes the reason for the change: "Set --threads 2 (now 8): the engine has 2 cores"."""
        return self._replace(text=f"{instruction(change)}: {self.text}", kind="setting", setting=change)


def instruction(change: SettingChange) -> str:
    if change.proposed is None:
        text = f"Remove {change.name}"
    elif not change.proposed:
        text = f"Add {change.name}"
    else:
        text = f"Set {change.name}{' ' if change.name.startswith('-') else '='}{change.proposed}"
        text += f" (now {change.current})" if change.current else ""
    if change.set_in:
        text += f" {'from' if change.proposed is None else 'in'} {change.set_in}"
    verb = "set" if " " in change.also or "=" in change.also else "add"
    return f"{text} and {verb} {change.also}" if change.also else text


class Rule:
    cause: Cause
    phases: tuple[Phase, ...]
    order: int = Order.WORK
    domains: tuple[Domain, ...] = ("none",)

    def claim(self, interval: PhaseInterval) -> float:
        """The share of the span's time that the evidence gives to the cause, up to `interval.left`."""
        raise NotImplementedError

    def domain(self, interval: PhaseInterval) -> Domain:
        return self.domains[0]

    def subject(self, interval: PhaseInterval) -> Hashable:
        """Claims with one subject are explained together."""
        return interval.model

    def names(self, claims: Claims) -> str:
        """What an alert calls the thing at fault."""
        interval = claims.main
        if interval.phase == "tool":
            return interval.tool.name
        if interval.phase in ("admission", "transport") or interval.span.kind == "dependency":
            return interval.server if interval.call or interval.span.kind != "marker" else ""
        return interval.call.model if interval.call else ""

    def explain(self, claims: Claims) -> Finding:
        raise NotImplementedError

    def propose(self, claims: Claims) -> Iterable[Proposal]:
        return ()


class Claim(NamedTuple):
    interval: PhaseInterval
    share: float
    left_before: float  # What was left of the span when its rule's turn came.

    @property
    def seconds(self) -> float:
        return self.interval.critical_s * self.share

    @property
    def step_s(self) -> float | None:
        """The decode step that its rule judged."""
        return self.interval.step_s and self.interval.step_s * self.left_before


class Claims(list[Claim]):
    """All that one rule claimed for one subject in one phase."""

    def __init__(self, claims: Iterable[Claim]) -> None:
        super().__init__(claims)
        each_s = [claim.seconds for claim in self]
        self.seconds = sum(each_s)  # On the critical path.
        self.largest = self[each_s.index(max(each_s))]
        self.main = self.largest.interval

    def removal(self, action: str, text: str, basis: Basis = "measured", fraction: float = 1) -> Proposal:
        """An action that takes away this time, or a fraction of it."""
        savings = {}
        for interval, share, _ in self:
            doubt = _DOUBT[basis]
            if basis == "modelled":
                doubt += (_DOUBT["baseline"] - doubt) * interval.trust_in_usual
            # What is in doubt is the smaller of the two: the time that goes, or the time that stays.
            low, high = (
                max(1 - (1 - share) * doubt, share / doubt),
                min(1 - (1 - share) / doubt, share * doubt),
            )
            savings[interval.index] = Estimate(share * fraction, low * fraction, high * fraction)
        by_baseline = basis == "modelled" and self.main.trust_in_usual > 0.5
        return Proposal(action, text, savings, "baseline" if by_baseline else basis)


# The factor by which a share may be wrong. A host's own speed drifts between a baseline and a call.
_DOUBT: Mapping[Basis, float] = {"measured": 1.15, "baseline": 1.4, "modelled": 2}
