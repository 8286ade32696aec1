"""The app's own work."""

from __future__ import annotations

from collections.abc import Iterator

from meshtrace import units
from meshtrace.diagnosis.rule import Cause, Claims, Finding, Proposal, Rule
from meshtrace.diagnosis.stretch import Stretch
from meshtrace.performance.shares import clamp
from meshtrace.records.verdict import Evidence
from meshtrace.units import NS_PER_S


class AppCode(Rule):
    cause = Cause(
        "app_code",
        "the app's own code is running",
        "The CPU time of the app's process inside that marker. Time in which it only waited is `unknown`.",
        "Profile that code.",
        "#15aabf",
        "real engines",
    )
    phases = ("prompt_prep", "assembly", "other")

    def claim(self, stretch: Stretch) -> float:
        span = stretch.span
        if span.cpu_ns is None or not stretch.critical_s or span.call:
            return 0
        return 0 if stretch.timeline.dropped_spans else clamp(span.cpu_ns / NS_PER_S / stretch.critical_s)

    def subject(self, stretch: Stretch) -> str:
        return stretch.span.name

    def explain(self, claims: Claims) -> Finding:
        name, spent = claims.main.span.name, units.seconds(claims.seconds)
        where = f"code in {name} that no marker covers" if claims.main.phase == "other" else name
        return Finding(f"{where} ran for {spent}", [Evidence("span_time", claims.seconds, "s", "measured")])

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        name = claims.main.span.name
        text = f"Profile {name}"
        if claims.main.phase == "other":
            text += ", or mark its parts with tool, prompt_prep or assembly"
        yield Proposal(f"profile:{name}", text)


RULES = (AppCode(),)
