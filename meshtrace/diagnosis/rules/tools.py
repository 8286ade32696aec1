"""Time in the agent's tools."""

from __future__ import annotations

from collections import defaultdict

from meshtrace import units
from meshtrace.diagnosis import thresholds
from meshtrace.diagnosis.case import Case, Finding
from meshtrace.records.verdict import Evidence

_NOT_THE_MODEL = "A faster model or GPU will not shorten it"


def redundant_calls(case: Case) -> Finding | None:
    """Calls that began after the same call, with the same arguments, had given the same result."""
    repeats_s: dict[str, list[float]] = defaultdict(list)
    for span, owned_s in case.binding_spans():
        if span.repeated:
            repeats_s[span.name].append(owned_s)
    wasted_s = sum(map(sum, repeats_s.values()))
    if not repeats_s or wasted_s < thresholds.REPEATED_TOOL_SHARE * case.phase_s:
        return None

    name = max(repeats_s, key=lambda tool: sum(repeats_s[tool]))
    count = len(repeats_s[name])
    return Finding(
        "none",
        "redundant_calls",
        f"{name} was repeated {units.plural(count, 'time')} with the same arguments; "
        f"repeats took {units.seconds(wasted_s)}",
        [
            Evidence("repeated_calls", count, "{call}", "measured"),
            Evidence("repeated_time", wasted_s, "s", "measured"),
        ],
        [
            f"cache the result of {name} within a request: that saves {units.seconds(wasted_s)}",
            _NOT_THE_MODEL,
        ],
    )


def slow_tool(case: Case) -> Finding:
    times_s: dict[str, list[float]] = defaultdict(list)
    for span, owned_s in case.binding_spans():
        named = span
        while named.kind != "tool" and named.parent is not None:  # A sub-agent that a tool runs.
            named = case.spans[named.parent]
        times_s[named.name].append(owned_s)
    name = max(times_s, key=lambda tool: sum(times_s[tool]))
    spent_s, count = sum(times_s[name]), len(times_s[name])

    levers = [f"speed up or cache {name}: halving it saves {units.seconds(spent_s / 2)}"]
    if count > 1:
        saved = units.seconds(spent_s - max(times_s[name]))
        levers.append(f"Running its {count} calls at once, if they are independent, saves up to {saved}")
    return Finding(
        "none",
        "slow_tool",
        f"{name} took {units.seconds(spent_s)} in {units.plural(count, 'call')}",
        [
            Evidence("tool_time", spent_s, "s", "measured"),
            Evidence("tool_calls", count, "{call}", "measured"),
        ],
        [*levers, _NOT_THE_MODEL],
    )
