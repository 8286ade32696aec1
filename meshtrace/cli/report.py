"""`meshtrace report`"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from dataclasses import asdict

from rich.console import Group, RenderableType
from rich.text import Text

from meshtrace import units
from meshtrace.cli import inputs, terminal
from meshtrace.cli.terminal import table, text
from meshtrace.cli.waterfall import PHASE_STYLES, waterfall
from meshtrace.errors import InputError
from meshtrace.json_fields import Json
from meshtrace.records.codec import DecodeError
from meshtrace.report import percentiles, phrases, wording
from meshtrace.report.report import Report
from meshtrace.report.selection import Selection

_BAR_COLUMNS = 30
_MOST_ROWS = 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="a journal, exported traces, saved Ollama replies, JSON Lines, or - for standard input",
    )
    inputs.add_options(parser)
    parser.add_argument("--bundle", metavar="NAME")
    parser.add_argument("--trace-id", metavar="ID", help="or its first digits; also draws that request")
    parser.add_argument(
        "--session", metavar="ID", help="one conversation, turn by turn; the report lists ids"
    )
    parser.add_argument(
        "--what-if", action="append", default=[], metavar="CHANGE", help=phrases.EXAMPLES.replace("%", "%%")
    )
    parser.add_argument("--html", metavar="FILE", help="also write one page that needs no network")


def run(arguments: argparse.Namespace) -> int:
    selection = Selection(
        arguments.since,
        arguments.until,
        arguments.agent,
        arguments.bundle,
        arguments.trace_id,
        arguments.session,
    )
    reading = Report(selection, inputs.objectives(arguments), arguments.what_if)
    skipped, agents = inputs.read(arguments.files, arguments, reading.add), reading.agents
    is_only_filter = selection == Selection(session=arguments.session)
    if not agents and arguments.session is not None and is_only_filter and agents.left_out:
        raise _no_such_session(arguments.session, reading.sessions.longest())
    if not agents:
        raise inputs.nothing_found(", ".join(arguments.files), agents.left_out)
    report: Json = reading.finish() | {"skipped": asdict(skipped)}
    if arguments.html:
        from meshtrace.report.page import report_page

        inputs.write(arguments.html, report_page(report, agents), arguments.files)
    if arguments.json:
        inputs.print_json(report)
        return 0

    console = terminal.console()
    if report["session"]:
        terminal.show_paragraphs(console, _conversation(report["session"]))
    for agent in report["agents"]:
        terminal.show_paragraphs(console, _parts(agent))
        if arguments.trace_id and (line := agents[agent["name"]].slowest):
            try:
                terminal.show(console, waterfall(line.entry().assessment, console.width))
            except DecodeError as error:
                console.print(text(f"This request cannot be drawn: {error}", "yellow"))
    terminal.show_paragraphs(console, _across_agents(report))
    if arguments.html:
        console.print(text(f"Wrote {arguments.html}", "dim"), soft_wrap=True)
    return 0


def _parts(agent: Json) -> Iterator[RenderableType]:
    attempts = f"  {units.plural(agent['attempts'], 'attempt')}: {wording.outcomes(agent)}  "
    yield Text.assemble(text(agent["name"], "bold"), attempts, (wording.period(agent), "dim"))

    if agent["typical"] or agent["slowest_5_percent"]:
        verdicts = table("", "Bound by", ">Requests")
        for title, key in (("Typical request", "typical"), ("Slowest 5%", "slowest_5_percent")):
            if found := agent[key]:
                said = Text.assemble(
                    text(wording.verdict(found), "bold"), text(f"  {wording.meaning_in(agent, found)}", "dim")
                )
                verdicts.add_row(title, said, f"{found['requests']:,} of {found['of']:,}")
        yield verdicts
    if agent["objectives"]:
        yield Text("\n").join(map(text, wording.objectives(agent)))
    if agent["phases"]:
        yield _breakdown(agent)
    if agent["sub_agents"]:
        yield _sub_agents(agent["sub_agents"])
    for note in wording.gaps(agent):
        yield text(note, "yellow" if agent["unexplained"]["requests"] else "dim")
    if health := wording.health(agent):
        yield text(health, "bold green" if agent["nothing_to_fix"] else "")
    if agent["levers"] or agent["actions_without_estimate"]:
        yield _levers(agent)
    if agent["will_not_help"]:
        yield text(f"{agent['will_not_help']}.")

    latency = table("Latency", ">n", ">p50", ">p95", ">p99", caption=wording.small_samples(agent))
    for key, figures in agent["latency_s"].items():
        if figures:
            latency.add_row(
                wording.LATENCIES[key], f"{figures['n']:,}", *_percentiles(figures, percentiles.PERCENTS)
            )
    if latency.rows:
        yield latency
    if len(agent["turns"]) > 1:
        yield _turns(agent["turns"])
    if tokens := list(filter(None, (wording.tokens(agent), wording.cache_sentences(agent)))):
        yield Text("\n").join(map(text, tokens))
    if wording.traced(agent):
        yield _slowest(wording.traced(agent))
    if agent["domains"]:
        yield _domains(agent["domains"])
    for name, count in agent["warnings"].items():
        yield text(f"Warning: in {units.plural(count, 'request')}, {wording.warning(name)}", "yellow")
    if agent["what_if"] and agent["latency_s"]["all_attempts"]:
        yield _what_if(agent)


def _breakdown(agent: Json) -> RenderableType:
    rows = table("Phase and cause", ">Mean", ">Share", "")

    def add(name: Text, one: Json, colour: str, block: str) -> None:
        bar = Text(block * round(one["share"] * _BAR_COLUMNS), colour)
        rows.add_row(name, units.seconds(one["mean_s"]), wording.percent(one["share"]), bar)

    for phase in agent["phases"]:
        add(text(phase["phase"], "bold"), phase, PHASE_STYLES.get(phase["phase"], "dim"), "█")
        for part in wording.parts_of(agent, phase["phase"]):
            add(text(f"  {wording.cause(part)}"), part, wording.colour(part["cause"]), "━")
    if agent["unexplained"]["share"]:
        add(text(wording.NOT_EXPLAINED, "bold"), agent["unexplained"], "dim", "░")
    return rows


def _levers(agent: Json) -> RenderableType:
    caption = wording.ABOUT_LEVERS if agent["levers"] else ""
    title = "What would be faster" if agent["nothing_to_fix"] else "What to change"
    actions = wording.actions(agent)
    kinds = any(one["kind"] for one in actions)
    rows = table(title, *["Kind"] * kinds, ">Requests", ">Mean saving", ">Share", caption=caption)
    for one in actions:
        estimated = "share" in one
        saving = (wording.lever_saving(one), wording.percent(one["share"])) if estimated else ("no estimate",)
        action = _with_id(one["text"], one["id"] if estimated else "").append(
            wording.if_past(one, agent), "yellow"
        )
        rows.add_row(action, *[text(one["kind"] or "")] * kinds, f"{one['requests']:,}", *saving)
    return rows


def _sub_agents(sub_agents: list[Json]) -> RenderableType:
    said = any(one["verdict"] for one in sub_agents)
    rows = table("Sub-agent", ">Calls", ">Share of the time", *["Its own verdict"] * said)
    for one in sub_agents:
        figures = f"{one['calls']:,}", wording.percent(one["share"])
        rows.add_row(text(wording.sub_agent(one)), *figures, *[text(wording.sub_agent_verdict(one))] * said)
    return rows


def _conversation(session: Json) -> Iterator[RenderableType]:
    turns = session["turns"]
    day = (turns[0]["started_at"] or "")[:10]
    yield Text.assemble(
        text(f"Conversation {session['id']}", "bold"), f"  {units.plural(len(turns), 'turn')}  {day}"
    )
    columns = wording.turn_columns(turns)
    rows = table(*columns, caption=wording.ABOUT_TURNS)
    for cells in zip(*columns.values(), strict=True):
        rows.add_row(*map(text, cells))
    yield rows
    if misses := wording.turn_misses(turns):
        yield Group(*map(text, misses))


def _across_agents(report: Json) -> Iterator[RenderableType]:
    if engines := wording.shared_engines(report["engines"]):
        rows = table(
            "Engine and agent",
            ">Calls",
            ">Share",
            ">Cost to others",
            "Who lost it",
            caption=wording.ABOUT_ENGINES,
        )
        for engine in engines[:_MOST_ROWS]:
            rows.add_row(text(engine["engine"], "bold"))
            for one in engine["agents"][:_MOST_ROWS]:
                rows.add_row(
                    text(f"  {one['name']}"),
                    f"{one['calls']:,}" if one["calls"] else "",
                    "not known" if one["share"] is None else wording.percent(one["share"]),
                    units.seconds(one["cost_others_s"]) if one["delayed_s"] else "",
                    text(wording.delayed(one)),
                )
            if more := len(engine["agents"][_MOST_ROWS:]):
                rows.add_row(text(f"  and {more:,} more", "dim"))
        yield rows
    for found in report["replicas"]:
        rows = table("", ">Calls", ">Mean in flight", ">Share of the load")
        rows.columns[0].header = text(f"Replicas of {found['model']}")
        for one in found["replicas"][:_MOST_ROWS]:
            figures = f"{one['calls']:,}", units.number(one["in_flight"]), wording.percent(one["share"])
            rows.add_row(text(one["engine"]), *figures)
        yield Group(rows, *(text(note, "yellow") for note in wording.replica_findings(found)))
    if report["sessions"]:
        rows = table(
            "Conversations that took longest", "Agent", ">Turns", ">In all", caption=wording.ABOUT_SESSIONS
        )
        for one in report["sessions"]:
            rows.add_row(
                text(one["id"]), text(one["agent"]), f"{one['turns']:,}", units.seconds(one["total_s"])
            )
        yield rows


def _no_such_session(name: str, longest: list[Json]) -> InputError:
    if not longest:
        return InputError(
            "--session: none of these requests belongs to a conversation. "
            "Name one with `meshtrace.request(session=...)`, or see the manual's page on the proxy"
        )
    ids = ", ".join(repr(one["id"]) for one in longest)
    return InputError(
        f"--session: no request has the id {name!r}. The conversations that took longest are {ids}"
    )


def _with_id(action: str, name: str) -> Text:
    return Text.assemble(text(action, "cyan"), text(f" [{name}]" if name and name != action else "", "dim"))


def _percentiles(figures: Json, percents: tuple[int, ...]) -> list[str]:
    return [wording.percentile(figures, percent) for percent in percents]


def _turns(turns: list[Json]) -> RenderableType:
    rows = table("Turn of a conversation", ">Requests", ">p50", ">Prompt tokens, p50")
    for one in turns:
        rows.add_row(
            wording.turn(one), f"{one['requests']:,}", units.seconds(one["p50_s"]), wording.prompt_size(one)
        )
    return rows


def _slowest(requests: list[Json]) -> RenderableType:
    rows = table("Slowest requests, by trace id", ">UTC", ">Latency", "Bound by")
    rows.columns[0].no_wrap = True  # An id is copied whole.
    for one in requests:
        figures = wording.clock(one["started_at"]), units.seconds(one["duration_s"])
        rows.add_row(text(one["trace_id"][:32]), *figures, text(wording.bound_and_ended(one)))
    return rows


def _domains(domains: list[Json]) -> RenderableType:
    rows = table("Domain", "Mean", "Ceiling", ">Share")
    for one in domains:
        ceiling, share = "not known", ""
        if one["share"] is not None:
            ceiling = f"{units.rate(one['ceiling_bytes_per_s'])} ({one['ceiling_source']})"
            share = wording.percent(one["share"])
        name = f"{wording.DOMAINS[one['domain']]} {one['device'][:12]}"
        mean = f"{units.rate(one['mean_bytes_per_s'])} ({one['source']})"
        rows.add_row(text(name), text(mean), text(ceiling), share)
    return rows


def _what_if(agent: Json) -> RenderableType:
    left_out = dict.fromkeys(line for one in agent["what_if"] for line in one["leaves_out"])
    rows = table(
        "What if", ">p50", ">p95", ">Requests changed", caption=f"These are estimates. {' '.join(left_out)}"
    )
    rows.add_row("As measured", *_percentiles(agent["latency_s"]["all_attempts"], (50, 95)))
    for one in agent["what_if"]:
        rows.add_row(
            _with_id(one["change"], ", ".join(one["actions"])),
            *(wording.predicted(one, percent) for percent in (50, 95)),
            f"{one['requests_changed']:,}",
        )
    return rows
