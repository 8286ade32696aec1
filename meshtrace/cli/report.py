"""`meshtrace report`"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from meshtrace import units
from meshtrace.cli import inputs, terminal
from meshtrace.cli.terminal import table, text
from meshtrace.cli.waterfall import PHASE_STYLES, waterfall
from meshtrace.records.codec import DecodeError
from meshtrace.records.journal import Line
from meshtrace.report import percentiles, phrases, summary, what_if, wording
from meshtrace.report.requests import Agents
from meshtrace.report.selection import Selection

_BAR_COLUMNS = 30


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
        "--what-if", action="append", default=[], metavar="CHANGE", help=phrases.EXAMPLES.replace("%", "%%")
    )
    parser.add_argument("--html", metavar="FILE", help="also write one page that needs no network")


def run(arguments: argparse.Namespace) -> int:
    agents = Agents(
        Selection(arguments.since, arguments.until, arguments.agent, arguments.bundle, arguments.trace_id),
        inputs.objectives(arguments),
    )
    trials = [what_if.WhatIf(change) for change in arguments.what_if]

    def consume(line: Line, stored: str | None) -> None:
        if agents.add(line, stored):
            for trial in trials:
                trial.notice(line)

    skipped = inputs.read(arguments.files, arguments, consume)
    if not agents:
        raise inputs.nothing_found(", ".join(arguments.files), agents.left_out)
    for requests in agents.values():
        requests.finish()
    for trial in trials:
        trial.resolve_names(agents)
    summaries: list[dict[str, Any]] = [
        summary.summarise(requests) | {"what_if": [trial.result(requests) for trial in trials]}
        for requests in sorted(agents.values(), key=lambda one: -sum(one.durations_s))
    ]
    report = {"schema": summary.SCHEMA, "agents": summaries, "skipped": asdict(skipped)}
    if arguments.html:
        from meshtrace.report.page import report_page

        inputs.write(arguments.html, report_page(report, agents), arguments.files)
    if arguments.json:
        inputs.print_json(report)
        return 0

    console = terminal.console()
    for agent in summaries:
        for part in _parts(agent):
            terminal.show(console, part)
            console.print()
        if arguments.trace_id and (line := agents[agent["name"]].slowest):
            try:
                terminal.show(console, waterfall(line.entry().assessment, console.width))
            except DecodeError as error:
                console.print(text(f"This request cannot be drawn: {error}", "yellow"))
    if arguments.html:
        console.print(text(f"Wrote {arguments.html}", "dim"), soft_wrap=True)
    return 0


def _parts(agent: dict[str, Any]) -> Iterator[RenderableType]:
    attempts = f"  {units.plural(agent['attempts'], 'attempt')}: {wording.outcomes(agent)}  "
    yield Text.assemble(text(agent["name"], "bold"), attempts, (wording.period(agent), "dim"))

    if agent["typical"]:
        verdicts = table("", "Bound by", ">Requests")
        for title, key in (("Typical request", "typical"), ("Slowest 5%", "slowest_5_percent")):
            if found := agent[key]:
                said = Text.assemble(
                    text(wording.verdict(found), "bold"), (f"  {wording.meaning(found)}", "dim")
                )
                verdicts.add_row(title, said, f"{found['requests']:,} of {found['of']:,}")
        yield verdicts
    if agent["objectives"]:
        yield Text("\n").join(map(text, wording.objectives(agent)))
    if agent["phases"]:
        yield _breakdown(agent)
    for note in wording.gaps(agent):
        yield text(note, "dim")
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
    if tokens := wording.tokens(agent):
        yield text(tokens)
    if wording.traced(agent):
        yield _slowest(wording.traced(agent))
    if agent["domains"]:
        yield _domains(agent["domains"])
    for name, count in agent["warnings"].items():
        yield text(f"Warning: in {units.plural(count, 'request')}, {wording.warning(name)}", "yellow")
    if agent["what_if"] and agent["latency_s"]["all_attempts"]:
        yield _what_if(agent)


def _breakdown(agent: dict[str, Any]) -> RenderableType:
    rows = table("Phase and cause", ">Mean", ">Share", "")

    def add(name: Text, one: dict[str, Any], colour: str, block: str) -> None:
        bar = Text(block * round(one["share"] * _BAR_COLUMNS), colour)
        rows.add_row(name, units.seconds(one["mean_s"]), wording.percent(one["share"]), bar)

    for phase in agent["phases"]:
        add(text(phase["phase"], "bold"), phase, PHASE_STYLES.get(phase["phase"], "dim"), "█")
        for part in wording.parts_of(agent, phase["phase"]):
            add(text(f"  {wording.cause(part)}"), part, wording.colour(part["cause"]), "━")
    return rows


def _levers(agent: dict[str, Any]) -> RenderableType:
    caption = wording.ABOUT_LEVERS if agent["levers"] else ""
    rows = table("What to change", ">Requests", ">Mean saving", ">Share", caption=caption)
    for one in agent["levers"]:
        saving = wording.lever_saving(one), wording.percent(one["share"])
        rows.add_row(_with_id(one["lever"], one["id"]), f"{one['requests']:,}", *saving)
    for one in agent["actions_without_estimate"]:
        rows.add_row(text(one["text"], "cyan"), f"{one['requests']:,}", text("no estimate", "dim"))
    return rows


def _with_id(action: str, name: str) -> Text:
    return Text.assemble(text(action, "cyan"), text(f" [{name}]" if name and name != action else "", "dim"))


def _percentiles(figures: dict[str, Any], percents: tuple[int, ...]) -> list[str]:
    return [
        units.seconds(figures[f"p{percent}"])
        + ("*" if figures["n"] < percentiles.fewest_for(percent) else " ")
        for percent in percents
    ]


def _turns(turns: list[dict[str, Any]]) -> RenderableType:
    rows = table("Turn of a conversation", ">Requests", ">p50", ">Prompt tokens, p50")
    for one in turns:
        rows.add_row(
            wording.turn(one), f"{one['requests']:,}", units.seconds(one["p50_s"]), wording.prompt_size(one)
        )
    return rows


def _slowest(requests: list[dict[str, Any]]) -> RenderableType:
    rows = table("Slowest requests, by trace id", ">Latency", "Bound by")
    rows.columns[0].no_wrap = True  # An id is copied whole.
    for one in requests:
        said = wording.verdict(one["verdict"]) if one["verdict"] else ""
        ending = "" if one["outcome"] == "accepted" else f" [{one['outcome']}]"
        rows.add_row(text(one["trace_id"][:32]), units.seconds(one["duration_s"]), text(said + ending))
    return rows


def _domains(domains: list[dict[str, Any]]) -> RenderableType:
    rows = table("Domain", "Mean", "Ceiling", ">Share")
    for one in domains:
        known = one["share"] is not None
        rows.add_row(
            text(f"{wording.DOMAINS[one['domain']]} {one['device'][:12]}"),
            text(f"{units.rate(one['mean_bytes_per_s'])} ({one['source']})"),
            text(
                f"{units.rate(one['ceiling_bytes_per_s'])} ({one['ceiling_source']})"
                if known
                else "not known"
            ),
            wording.percent(one["share"]) if known else "",
        )
    return rows


def _what_if(agent: dict[str, Any]) -> RenderableType:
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
