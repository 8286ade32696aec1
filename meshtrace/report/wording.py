"""The words that the terminal and the page share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from meshtrace import units
from meshtrace.diagnosis.actions import FIXES, describe_gain
from meshtrace.diagnosis.causes import CAUSES
from meshtrace.diagnosis.warnings import WARNINGS
from meshtrace.json_fields import Json
from meshtrace.records.journal import unix_time
from meshtrace.records.verdict import Diagnosis
from meshtrace.report.percentiles import fewest_for
from meshtrace.report.sub_agents import OUTSIDE

DOMAINS = {"hbm": "HBM", "pcie": "PCIe", "dram": "DRAM", "network": "Network"}
_PLACES = DOMAINS | {"network": "the network", "nvlink": "NVLink"}
LATENCIES = {
    "all_attempts": "All attempts",
    "accepted": "Accepted",
    "first_useful": "First useful content",
    "cold": "Cold (the model had to load)",
    "warm": "Warm",
}
OBJECTIVES = {"duration": "duration", "first_useful": "first useful content"}
NOT_EXPLAINED = "not explained"
SMALL_SAMPLE = (
    "* The sample is too small (p95 needs 20 requests, p99 needs 100), so this is the slowest request."
)
ABOUT_LEVERS = (
    "The cheapest kind of change comes first. Savings are means over all the requests. "
    "Each assumes that one change alone, so they do not add up. "
    "To combine actions, give their [ids] to --what-if."
)
ABOUT_REJECTIONS = (
    "A rejected answer failed its task's check, which tests what it says and not its speed. "
    "Raise --output-tokens, give your own checks with --tasks, or lower --min-accepted."
)
ABOUT_ENGINES = (
    "Shares are of the engine's time in these journals. The cost is the time that other agents' requests "
    "lost to an agent's calls, in the queue or in the same batch."
)
ABOUT_SESSIONS = "--session ID shows one conversation, turn by turn."
ABOUT_TURNS = "A pause is the time since the previous turn ended, and is not latency."
MISS_REASONS = {
    "digits": "digits or an id changed",
    "order": "the order changed",
    "dropped": "earlier turns were dropped",
    "edited": "earlier text was edited",
    "reasoning": "the chat template left out earlier reasoning",
    "truncated": "the engine cut the prompt",
    "evicted": "the engine had not kept the prompt",
    "moved": "the conversation moved to another replica",
    "unknown": "the reason is not known",
}
_LEAST_SHARE = 0.005  # Of all the time. A smaller part is not worth a line.
_MOST_CAUSES = 3
_MOST_REASONS = 8


def verdict(found: Json) -> str:
    named = "cause unknown" if found["cause"] == "unknown" else found["cause"]
    return f"{found['phase']}{_place(found)}: {named}"


def cause(found: Json) -> str:
    return f"{found['cause']}{_place(found)}"


def _place(found: Json) -> str:
    domain = _PLACES.get(found["domain"])
    return f" in {domain}" if domain else ""


def meaning(found: Json) -> str:
    """Nothing for a cause of a later release."""
    return CAUSES[found["cause"]].meaning if found["cause"] in CAUSES else ""


def meaning_in(agent: Json, found: Json) -> str:
    """With what the agent's verdicts of that cause were about."""
    named = [one for one in agent["subjects"] if one["cause"] == found["cause"]][:_MOST_CAUSES]
    counted = (one["subject"] + f" in {one['requests']:,}" * (len(named) > 1) for one in named)
    return meaning(found) + f" ({', '.join(counted)})" * bool(named)


def colour(cause: str) -> str:
    return CAUSES.get(cause, CAUSES["unknown"]).colour


def warning(name: str) -> str:
    return WARNINGS[name].text if name in WARNINGS else name


def tokens(agent: Json) -> str:
    """Nothing where no engine counted any."""
    found = agent["tokens"]
    if not found or not found["counted_calls"]:
        return ""
    cached = (
        f" ({percent(found['cached'] / found['input'])} cached)"
        if found["cached"] and found["input"] and not agent["cache"]
        else ""
    )
    calls = units.plural(found["counted_calls"], "model call")
    uncounted = found["calls"] - found["counted_calls"]
    rest = f" The engine gave no counts for {uncounted:,} more." if uncounted else ""
    return f"Tokens: {found['input']:,} in{cached} and {found['output']:,} out, in {calls}.{rest}"


def cache(found: Json) -> str:
    """As in "12% hit, 80% miss, 8% new"."""
    counts = {kind: found[f"{kind}_tokens"] for kind in ("hit", "miss", "new")}
    return ", ".join(f"{percent(count / sum(counts.values()))} {kind}" for kind, count in counts.items())


def miss_reason(name: str) -> str:
    return MISS_REASONS.get(name, name)


def cache_sentences(agent: Json) -> str:
    if not (found := agent["cache"]):
        return ""
    reasons, missed = list(found["miss_reasons"].items())[:_MOST_CAUSES], found["miss_tokens"]
    why = "; ".join(
        miss_reason(name) + f" ({percent(count / missed)})" * (len(reasons) > 1) for name, count in reasons
    )
    again = f" {missed:,} tokens were evaluated again: {why}." if missed else ""
    return f"Prompt cache: {cache(found)}.{again}"


def actions(agent: Json) -> list[Json]:
    """With an estimate or without, in their order."""
    return sorted((*agent["levers"], *agent["actions_without_estimate"]), key=lambda one: one["rank"])


def if_past(action: Json, agent: Json) -> str:
    """A journal may go on after the fix was made. This is said once it has for half as long again."""
    first, last, end = map(unix_time, (agent["from"], action["last_needed_at"], agent["to"]))
    if action["kind"] not in FIXES or not end - last > max((last - first) / 2, 60):
        return ""
    return f" No request has needed it since {action['last_needed_at'][:16].replace('T', ' ')} UTC."


def health(agent: Json) -> str:
    counted = f"{agent['healthy_requests']:,} of {units.plural(agent['attempts'], 'request')}"
    if not agent["nothing_to_fix"]:
        return f"There is nothing to fix in {counted}." if agent["healthy_requests"] else ""
    options = " Going faster would cost quality or money." if actions(agent) else ""
    return f"Nothing to fix: in {counted}, the time went to the engine's ordinary work.{options}"


def sub_agent(row: Json) -> str:
    return f"{row['name']} (service {row['service']})" if row["service"] else str(row["name"])


def sub_agent_verdict(row: Json) -> str:
    if not (found := row["verdict"]):
        return ""
    if found["cause"] == OUTSIDE:
        return f"{percent(found['share'])} outside that service: the network, or its server's queue"
    return f"{percent(found['share'])} {verdict(found)}" + f" ({found['subject']})" * bool(found["subject"])


def shared_engines(engines: list[Json]) -> list[Json]:
    """An engine with one agent has no shares to show."""
    return [
        one
        for one in engines
        if len(one["agents"]) > 1 and (one["engine_s"] or any(use["delayed_s"] for use in one["agents"]))
    ]


def delayed(use: Json) -> str:
    names = list(use["delayed_s"])
    return ", ".join(names[:_MOST_CAUSES]) + f" and {len(names) - _MOST_CAUSES} more" * (
        len(names) > _MOST_CAUSES
    )


def replica_findings(found: Json) -> list[str]:
    notes, moves, busiest = [], found["moves"], found["replicas"][0]
    if found["uneven"]:
        notes.append(
            f"The load is uneven: {busiest['engine']} has {percent(busiest['share'])} of it. "
            "Check how the load balancer chooses a replica, and whether this one is slower."
        )
    if moves["moved_calls"]:
        notes.append(
            f"{units.plural(moves['conversations'], 'conversation')} changed replica, "
            f"in {moves['moved_calls']:,} of {moves['moved_calls'] + moves['stayed_calls']:,} later calls."
        )
    if moves["lost_calls"]:
        lost = (
            f"After a move, {units.plural(moves['lost_calls'], 'call')} lost the prompt cache, "
            f"and {moves['lost_tokens']:,} tokens were evaluated again. "
        )
        if 2 * moves["stayed_and_lost_calls"] > moves["stayed_calls"]:
            notes.append(f"{lost}Most calls that stayed lost it too, so routing alone will not fix that.")
        else:
            notes.append(f"{lost}Send each conversation to one replica, by a hash of its id.")
    return notes


def clock(stamp: str | None) -> str:
    return stamp[11:19] if stamp else ""


def turn_columns(turns: list[Json]) -> dict[str, list[str]]:
    """By heading, which starts with > for figures. A column that says nothing is left out."""

    def each(key: str, show: Callable[[Any], str]) -> list[str]:
        return ["" if turn[key] is None else show(turn[key]) for turn in turns]

    def if_they_differ(cells: list[str]) -> list[str]:
        return cells if len(set(cells) - {""}) > 1 else []

    columns = {
        ">Turn": each("turn", str),
        ">UTC": each("started_at", clock),
        "Agent": if_they_differ(each("agent", str)),
        ">Pause": each("pause_s", units.seconds),
        ">Latency": each("duration_s", units.seconds),
        ">Prompt": [] if all(turn["cache"] for turn in turns) else each("prompt_tokens", "{:,}".format),
        **{
            f">{kind.title()}": each("cache", f"{{0[{kind}_tokens]:,}}".format)
            for kind in ("hit", "miss", "new")
        },
        "Engine": if_they_differ(each("engines", ", ".join)),
        "Bound by": list(map(bound_and_ended, turns)),
    }
    return {heading: cells for heading, cells in columns.items() if any(cells)}


def turn_misses(turns: list[Json]) -> list[str]:
    """One line for each reason, with the detail of its largest miss."""
    by_reason: dict[str, list[Json]] = {}
    for one in turns:
        if one["cache"] and one["cache"]["reason"]:
            by_reason.setdefault(one["cache"]["reason"], []).append(one)
    lines = []
    for reason, alike in by_reason.items():
        worst = max(alike, key=lambda one: one["cache"]["miss_tokens"])
        detail = f" In turn {worst['turn']}, {worst['cache']['detail']}." if worst["cache"]["detail"] else ""
        lines.append(
            f"The cache missed in {units.plural(len(alike), 'turn')}: {miss_reason(reason)}.{detail}"
        )
    return lines


def bound_and_ended(request: Json) -> str:
    return bound_by(request) + ("" if request["outcome"] == "accepted" else f" [{request['outcome']}]")


def objectives(agent: Json) -> list[str]:
    return [
        f"Objective: {objective(one)}. {one['met']:,} of {one['of']:,} requests met it ({one['share']:.1%})."
        for one in agent["objectives"]
    ]


def objective(found: Json) -> str:
    return f"{OBJECTIVES[found['objective']]} within {units.seconds(found['limit_s'])}"


def turn(row: Json) -> str:
    first, last = row["first_turn"], row["last_turn"]
    return str(first) if first == last else f"{first} to {last}"


def prompt_size(row: Json) -> str:
    return "not known" if row["p50_prompt_tokens"] is None else f"{row['p50_prompt_tokens']:,}"


def traced(agent: Json) -> list[Json]:
    return [one for one in agent["slowest"] if one["trace_id"]]


def parts_of(agent: Json, phase: str) -> list[Json]:
    return [part for part in agent["breakdown"] if part["phase"] == phase and part["share"] >= _LEAST_SHARE]


def main_causes(cell: Json) -> list[tuple[str, float | None]]:
    """Of a bench cell, each with its share of the time. Older results have only the verdict."""
    shares: dict[str, float] = {}
    for part in cell["breakdown"]:
        shares[part["cause"]] = shares.get(part["cause"], 0) + part["share"]
    largest = sorted(shares.items(), key=lambda item: -item[1])[:_MOST_CAUSES]
    if not largest:
        return [(cell["verdict"]["cause"], None)] if cell["verdict"] else []
    return [(name, share) for name, share in largest if share >= 0.05]


def first_request(first: Json) -> str:
    """Of a bench run."""
    what = "A cold load and a first request" if first["cold"] else "The first request"
    return f"{what} took {units.seconds(first['latency_s'])}. The model was loaded for all the cells."


def rejections(cells: list[Json]) -> list[tuple[str, int]]:
    """The most common reasons, over all the cells of a bench run."""
    return sum((Counter(cell["rejections"]) for cell in cells), Counter[str]()).most_common(_MOST_REASONS)


def gaps(agent: Json) -> list[str]:
    """What the data does not show."""
    untimed, attempts = agent["attempts_without_latency"], agent["attempts"]
    notes = [f"No latency was recorded for {untimed:,} of the failed attempts."] if untimed else []
    unexplained = agent["unexplained"]
    if unexplained["requests"]:
        notes.append(_unexplained(unexplained, attempts))
    if not (agent["phases"] or unexplained["requests"]):
        notes.append("This data has latencies only, so it has no phases and no verdict.")
    elif without := attempts - untimed - unexplained["requests"] - agent["requests_with_breakdown"]:
        notes.append(
            f"{without:,} of {attempts:,} requests have no breakdown. "
            "An earlier release named a cause only for the longest phase, and a plain latency has none."
        )
    return notes


def _unexplained(found: Json, attempts: int) -> str:
    note = (
        f"{found['requests']:,} of {attempts:,} requests have no explanation, because the analyser had "
        "fallen behind. The counts, latencies and objectives include them."
    )
    if found["represented"]:
        note += f" The causes of {found['represented']:,} are estimated from explained requests like them."
    if found["represented"] < found["requests"]:
        note += f" {percent(found['share'])} of the time is given no cause."
    return note


def bound_by(request: Json) -> str:
    """Of one listed request."""
    if not request["verdict"]:
        return NOT_EXPLAINED if request["unexplained"] else ""
    return verdict(request["verdict"]) + f" ({request['subject']})" * bool(request["subject"])


def advice(diagnosis: Diagnosis) -> list[tuple[str, str]]:
    """Each action with its gain. A line of the first release has only the texts."""
    with_gains = [(action.text, describe_gain(action)) for action in diagnosis.actions]
    return with_gains or [(lever, "") for lever in diagnosis.levers]


def lever_saving(lever: Json) -> str:
    return _with_range(lever["saves_each_s"], lever["low_each_s"], lever["high_each_s"])


def percentile(figures: Json, percent: int) -> str:
    return units.seconds(figures[f"p{percent}"]) + _small_sample_mark(figures, percent)


def _small_sample_mark(figures: Json, percent: int) -> str:
    return "*" if figures["n"] < fewest_for(percent) else " "


def predicted(trial: Json, percent: int) -> str:
    figures = (trial[key][f"p{percent}"] for key in ("latency_s", "low_latency_s", "high_latency_s"))
    return _with_range(*figures) + _small_sample_mark(trial["latency_s"], percent)


def _with_range(*figures_s: float) -> str:
    expected, low, high = (f"{'-' * (one < 0)}{units.seconds(abs(one))}" for one in figures_s)
    return expected if low == high else f"{expected} ({low} to {high})"


def outcomes(agent: Json) -> str:
    return ", ".join(
        f"{one['count']:,} {name} ({percent(one['share'])})" for name, one in agent["outcomes"].items()
    )


def period(agent: Json) -> str:
    if not agent["from"]:
        return ""
    start, end = (agent[key][:16].replace("T", " ") for key in ("from", "to"))
    return f"{start} UTC" if start == end else f"{start} to {end[11:] if start[:10] == end[:10] else end} UTC"


def percent(share: float) -> str:
    """Never 0% for something, or 100% for less than all."""
    if 0 < share < 0.001 or 0.999 < share < 0.99999:
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{share:.1%}" if 0 < share < 0.01 or 0.99 < share < 0.99999 else f"{share:.0%}"


def small_samples(agent: Json) -> str:
    """One note for all the rows of the latency table that need one."""
    return SMALL_SAMPLE if any(one and "note" in one for one in agent["latency_s"].values()) else ""


def figure(value: float, unit: str) -> str:
    """A piece of evidence, in the unit that the journal gives for it."""
    known = {"By/s": units.rate, "By": units.size, "s": units.seconds, "1": percent}
    if unit in known:
        return known[unit](value)
    plural = "" if units.number(value) == "1" else "s"
    return f"{units.number(value)} {unit.replace('{', '').replace('}', plural)}"
