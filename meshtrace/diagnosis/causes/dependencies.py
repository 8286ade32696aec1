"""Calls to other services, outside any tool."""

from __future__ import annotations

from collections.abc import Iterator

from meshtrace import units
from meshtrace.diagnosis.causes.tools import at_once
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rule import Alert, Cause, Claims, Finding, Order, Proposal, Rule
from meshtrace.records.timeline import APP_PHASES, EMBEDDINGS
from meshtrace.records.verdict import Evidence


class SlowDependency(Rule):
    cause = Cause(
        "slow_dependency",
        "a call to another service, or to an embedding model, is slow",
        "The time of that service's calls on the critical path: HTTP calls, and the database and RPC spans "
        "of other instrumentations. Inside a tool it is the tool's time.",
        "Speed up or cache that service, or make independent calls in parallel.",
        "#5c940d",
        "real engines",
        Alert("SlowDependency", "The trace names the service by its host and port.", only_when_slow=True),
    )
    phases = APP_PHASES
    order = Order.AVOIDABLE

    def claim(self, interval: PhaseInterval) -> float:
        return interval.span.kind == "dependency" or _embeds(interval)

    def subject(self, interval: PhaseInterval) -> str:
        call = interval.span.call
        return f"{call.model} embeddings at {interval.server}" if call else interval.server

    def explain(self, claims: Claims) -> Finding:
        calls = sum(bool(claim.seconds) for claim in claims)
        spent = units.seconds(claims.seconds)
        detail = f"{self.subject(claims.main)} took {spent} in {units.plural(calls, 'call')}"
        if at_once(claims, lambda interval: interval.span):
            detail += ", one after another"
        if errors := dict.fromkeys(filter(None, (claim.interval.span.error_type for claim in claims))):
            detail += f", and failed ({', '.join(errors)})"
        return Finding(
            detail,
            [
                Evidence("dependency_time", claims.seconds, "s", "measured"),
                Evidence("dependency_calls", calls, "{call}", "measured"),
            ],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        name, server = self.subject(claims.main), claims.main.server
        yield claims.removal(f"faster_dependency:{server}", f"Make {name} twice as fast", fraction=0.5)
        if not (savings := at_once(claims, lambda interval: interval.span)):
            return
        if _embeds(claims.main):  # The engine has the same arithmetic to do either way.
            yield Proposal(f"batch_embeddings:{server}", f"Send the texts for {name} in one call")
        else:
            text = f"Make the calls to {name} in parallel, if they are independent"
            yield Proposal(f"parallel_dependency:{server}", text, savings, "modelled")


def _embeds(interval: PhaseInterval) -> bool:
    return interval.span.call is not None and interval.span.call.operation == EMBEDDINGS


RULES = (SlowDependency(),)
