"""Time in the agent's tools."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from meshtrace import units
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rule import Alert, Cause, Claim, Claims, Finding, Order, Proposal, Rule
from meshtrace.performance.estimate import Estimate
from meshtrace.records.timeline import Span
from meshtrace.records.verdict import Evidence


class _ToolRule(Rule):
    phases = ("tool",)

    def subject(self, interval: PhaseInterval) -> str:
        return interval.tool.name


def _calls(claims: Claims) -> int:
    return len({id(claim.interval.tool) for claim in claims})


class RedundantCalls(_ToolRule):
    cause = Cause(
        "redundant_calls",
        "a tool is called again with the same arguments",
        "An earlier call of the tool in this request had the same arguments and gave the same result, so a "
        "poll is no repeat. Only hashes are kept, of small plain values, dataclasses and Pydantic models.",
        "Cache the tool's result within a request.",
        "#74b816",
        "real engines",
        Alert(
            "RedundantCalls", "The trace names the tool. A loop often follows a change of prompt or model."
        ),
    )
    order = Order.AVOIDABLE

    def claim(self, interval: PhaseInterval) -> float:
        return interval.tool.repeated

    def explain(self, claims: Claims) -> Finding:
        return Finding(
            f"{claims.main.tool.name} was repeated {units.plural(_calls(claims), 'time')} with the same "
            f"arguments, which took {units.seconds(claims.seconds)}",
            [
                Evidence("repeated_calls", _calls(claims), "{call}", "measured"),
                Evidence("repeated_time", claims.seconds, "s", "measured"),
            ],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        name = claims.main.tool.name
        yield claims.removal(f"cache_tool:{name}", f"Cache the result of {name} within a request")


class SlowTool(_ToolRule):
    cause = Cause(
        "slow_tool",
        "a tool is slow",
        "The tool's own time on the critical path, without the model calls inside it. With no marker, it is "
        "the time between a reply that asks for the tool and the call that carries its result.",
        "Speed up or cache that tool, or run its calls in parallel.",
        "#2f9e44",
        "real engines",
        Alert(
            "SlowTool", "The Tools panel of What is slow names it, as does the trace.", only_when_slow=True
        ),
    )

    def claim(self, interval: PhaseInterval) -> float:
        return interval.left

    def explain(self, claims: Claims) -> Finding:
        spent = units.seconds(claims.seconds) + f" in {_calls(claims)} calls" * (_calls(claims) > 1)
        return Finding(
            f"{claims.main.tool.name} took {spent}{_mostly_waiting_for(claims)}",
            [
                Evidence("tool_time", claims.seconds, "s", "measured"),
                Evidence("tool_calls", _calls(claims), "{call}", "measured"),
            ],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        name = claims.main.tool.name
        yield claims.removal(f"faster_tool:{name}", f"Make {name} twice as fast", fraction=0.5)
        if savings := at_once(claims, lambda interval: interval.tool):
            text = f"Run the calls of {name} in parallel, if they are independent"
            yield Proposal(f"parallel_tool:{name}", text, savings, "modelled")


def _mostly_waiting_for(claims: Claims) -> str:
    services: Counter[str] = Counter()
    for claim in claims:
        if claim.interval.span.kind == "dependency":
            services[claim.interval.server] += claim.seconds  # type: ignore[assignment]
    found = [name for name, spent_s in services.most_common(1) if 2 * spent_s > claims.seconds]
    return f", mostly waiting for {found[0]}" if found else ""


def at_once(claims: Claims, call_of: Callable[[PhaseInterval], Span]) -> dict[int, Estimate]:
    """What would go if each turn's calls ran beside its longest.

    A call that follows a model call was asked for by it, and so cannot run beside an earlier one.
    """
    replies_ns = sorted(span.end_ns for span in claims.main.timeline.spans if span.generates)
    turns: dict[int, dict[int, list[Claim]]] = defaultdict(lambda: defaultdict(list))
    for claim in claims:
        call = call_of(claim.interval)
        turns[bisect_left(replies_ns, call.start_ns + 1)][id(call)].append(claim)
    savings: dict[int, Estimate] = {}
    for turn in turns.values():
        calls = sorted(turn.values(), key=lambda parts: call_of(parts[0].interval).duration_s)
        for parts in calls[:-1]:
            # One that ran beside another has little of its time on the critical path.
            if 2 * sum(part.seconds for part in parts) > call_of(parts[0].interval).duration_s:
                savings |= {
                    part.interval.index: Estimate(*(part.share * one for one in (1, 0.5, 1)))
                    for part in parts
                }
    return savings


RULES = (RedundantCalls(), SlowTool())
