"""The words that the terminal and the page share."""

from __future__ import annotations

from collections import Counter
from typing import Any

from meshtrace import units
from meshtrace.diagnosis.actions import describe_gain
from meshtrace.diagnosis.causes import CAUSES
from meshtrace.diagnosis.warnings import WARNINGS
from meshtrace.records.verdict import Diagnosis
from meshtrace.report.percentiles import fewest_for

DOMAINS = {"hbm": "HBM", "pcie": "PCIe", "dram": "DRAM", "network": "Network"}
LATENCIES = {
    "all_attempts": "All attempts",
    "accepted": "Accepted",
    "first_useful": "First useful content",
    "cold": "Cold (the model had to load)",
    "warm": "Warm",
}
OBJECTIVES = {"duration": "duration", "first_useful": "first useful content"}
ABOUT_LEVERS = (
    "Savings are means over all the requests. Each assumes that one change alone, so they do not add up. "
    "To combine actions, give their [ids] to --what-if."
)
ABOUT_REJECTIONS = (
    "A rejected answer failed its task's check, which tests what it says and not its speed. "
    "Raise --output-tokens, give your own checks with --tasks, or lower --min-accepted."
)
_LEAST_SHARE = 0.005  # Of all the time. A smaller part is not worth a line.
_MOST_CAUSES = 3
_MOST_REASONS = 8


def verdict(found: dict[str, Any]) -> str:
    named = "cause unknown" if found["cause"] == "unknown" else found["cause"]
    return f"{found['phase']}{_place(found)}: {named}"


def cause(found: dict[str, Any]) -> str:
    return f"{found['cause']}{_place(found)}"


def _place(found: dict[str, Any]) -> str:
    domain = DOMAINS.get(found["domain"])
    return f" in {domain.replace('Network', 'the network')}" if domain else ""


def meaning(found: dict[str, Any]) -> str:
    """Nothing for a cause of a later release."""
    return CAUSES[found["cause"]].meaning if found["cause"] in CAUSES else ""


def colour(cause: str) -> str:
    return CAUSES.get(cause, CAUSES["unknown"]).colour


def warning(name: str) -> str:
    return WARNINGS[name].text if name in WARNINGS else name


def tokens(agent: dict[str, Any]) -> str:
    """Nothing where no engine counted any."""
    found = agent["tokens"]
    if not found or not found["counted_calls"]:
        return ""
    cached = (
        f" ({percent(found['cached'] / found['input'])} cached)" if found["cached"] and found["input"] else ""
    )
    calls = units.plural(found["counted_calls"], "model call")
    uncounted = found["calls"] - found["counted_calls"]
    rest = f" The engine gave no counts for {uncounted:,} more." if uncounted else ""
    return f"Tokens: {found['input']:,} in{cached} and {found['output']:,} out, in {calls}.{rest}"


def objectives(agent: dict[str, Any]) -> list[str]:
    return [
        f"Objective: {OBJECTIVES[one['objective']]} within {units.seconds(one['limit_s'])}. "
        f"{one['met']:,} of {one['of']:,} requests met it ({one['share']:.1%})."
        for one in agent["objectives"]
    ]


def turn(row: dict[str, Any]) -> str:
    first, last = row["first_turn"], row["last_turn"]
    return str(first) if first == last else f"{first} to {last}"


def prompt_size(row: dict[str, Any]) -> str:
    return "not known" if row["p50_prompt_tokens"] is None else f"{row['p50_prompt_tokens']:,}"


def traced(agent: dict[str, Any]) -> list[dict[str, Any]]:
    return [one for one in agent["slowest"] if one["trace_id"]]


def parts_of(agent: dict[str, Any], phase: str) -> list[dict[str, Any]]:
    return [part for part in agent["breakdown"] if part["phase"] == phase and part["share"] >= _LEAST_SHARE]


def main_causes(cell: dict[str, Any]) -> list[tuple[str, float | None]]:
    """Of a bench cell, each with its share of the time. Older results have only the verdict."""
    shares: dict[str, float] = {}
    for part in cell["breakdown"]:
        shares[part["cause"]] = shares.get(part["cause"], 0) + part["share"]
    largest = sorted(shares.items(), key=lambda item: -item[1])[:_MOST_CAUSES]
    if not largest:
        return [(cell["verdict"]["cause"], None)] if cell["verdict"] else []
    return [(name, share) for name, share in largest if share >= 0.05]


def rejections(cells: list[dict[str, Any]]) -> list[tuple[str, int]]:
    """The most common reasons, over all the cells of a bench run."""
    return sum((Counter(cell["rejections"]) for cell in cells), Counter[str]()).most_common(_MOST_REASONS)


def gaps(agent: dict[str, Any]) -> list[str]:
    """What the data does not show."""
    untimed, attempts = agent["attempts_without_latency"], agent["attempts"]
    notes = [f"No latency was recorded for {untimed:,} of the failed attempts."] if untimed else []
    if not agent["phases"]:
        notes.append("This data has latencies only, so it has no phases and no verdict.")
    elif without := attempts - untimed - agent["requests_with_breakdown"]:
        notes.append(
            f"{without:,} of {attempts:,} requests were recorded by an earlier release, "
            "which named a cause only for the longest phase."
        )
    return notes


def advice(diagnosis: Diagnosis) -> list[tuple[str, str]]:
    """Each action with its gain. A line of the first release has only the texts."""
    with_gains = [(action.text, describe_gain(action)) for action in diagnosis.actions]
    return with_gains or [(lever, "") for lever in diagnosis.levers]


def lever_saving(lever: dict[str, Any]) -> str:
    return _with_range(lever["saves_each_s"], lever["low_each_s"], lever["high_each_s"])


def predicted(trial: dict[str, Any], percent: int) -> str:
    figures = (trial[key][f"p{percent}"] for key in ("latency_s", "low_latency_s", "high_latency_s"))
    return _with_range(*figures) + ("*" if trial["latency_s"]["n"] < fewest_for(percent) else " ")


def _with_range(*figures_s: float) -> str:
    expected, low, high = (f"{'-' * (one < 0)}{units.seconds(abs(one))}" for one in figures_s)
    return expected if low == high else f"{expected} ({low} to {high})"


def outcomes(agent: dict[str, Any]) -> str:
    return ", ".join(
        f"{one['count']:,} {name} ({percent(one['share'])})" for name, one in agent["outcomes"].items()
    )


def period(agent: dict[str, Any]) -> str:
    if not agent["from"]:
        return ""
    start, end = (agent[key][:16].replace("T", " ") for key in ("from", "to"))
    return f"{start} UTC" if start == end else f"{start} to {end[11:] if start[:10] == end[:10] else end} UTC"


def percent(share: float) -> str:
    """Never 0% for something, or 100% for less than all."""
    if 0 < share < 0.001 or 0.999 < share < 0.99999:
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{share:.1%}" if 0 < share < 0.01 or 0.99 < share < 0.99999 else f"{share:.0%}"


def small_samples(agent: dict[str, Any]) -> str:
    """One note for all the rows of the latency table that need one."""
    thin = sorted({one["n"] for one in agent["latency_s"].values() if one and "note" in one})
    if not thin:
        return ""
    return "* The sample is too small (p95 needs 20 requests, p99 needs 100), so this is the slowest request."


def figure(value: float, unit: str) -> str:
    """A piece of evidence, in the unit that the journal gives for it."""
    known = {"By/s": units.rate, "By": units.size, "s": units.seconds, "1": percent}
    if unit in known:
        return known[unit](value)
    plural = "" if units.number(value) == "1" else "s"
    return f"{units.number(value)} {unit.replace('{', '').replace('}', plural)}"
