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
from meshtrace.export.console import WARNING_TEXTS
from meshtrace.report import Entry, percentiles, summary, what_if, wording
from meshtrace.report.requests import Agents
from meshtrace.report.selection import Selection

_BAR_COLUMNS = 30


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="a journal, OTLP JSON, saved Ollama replies, JSON Lines, or -",
    )
    inputs.add_options(parser)
    parser.add_argument("--bundle", metavar="NAME")
    parser.add_argument("--trace-id", metavar="ID", help="or its start; also draws that request")
    parser.add_argument(
        "--what-if", action="append", default=[], metavar="CHANGE", help=what_if.EXAMPLES.replace("%", "%%")
    )
    parser.add_argument("--html", metavar="FILE", help="also write one page that needs no network")


def run(arguments: argparse.Namespace) -> int:
    agents = Agents(
        Selection(arguments.since, arguments.until, arguments.agent, arguments.bundle, arguments.trace_id)
    )
    trials = [what_if.WhatIf(change) for change in arguments.what_if]

    def consume(entry: Entry, line: str | None) -> None:
        if (requests := agents.add(entry, line)) is not None:
            for trial in trials:
                trial.add(requests.name, entry)

    skipped = inputs.read(arguments.files, arguments, consume)
    if not agents:
        raise inputs.nothing_found(", ".join(arguments.files), agents.left_out)
    for trial in trials:
        trial.check()
    summaries: list[dict[str, Any]] = [
        summary.summarise(requests) | {"what_if": [trial.result(requests.name) for trial in trials]}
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
        if arguments.trace_id:
            terminal.show(console, waterfall(agents[agent["name"]].slowest, console.width))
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
    if agent["levers"]:
        levers = table("What to change", "If", ">Saves each", ">Share")
        for lever in agent["levers"]:
            advice = text(lever["lever"], "cyan")
            advice.append(f"\n  {lever['will_not_help']}" if lever["will_not_help"] else "", "dim")
            levers.add_row(
                advice,
                lever["assuming"],
                units.seconds(lever["saves_each_s"]),
                wording.percent(lever["share"]),
            )
        yield levers

    latency = table("Latency", ">n", ">p50", ">p95", ">p99", caption=wording.small_samples(agent))
    for key, figures in agent["latency_s"].items():
        if figures:
            latency.add_row(
                wording.LATENCIES[key], f"{figures['n']:,}", *_percentiles(figures, percentiles.PERCENTS)
            )
    yield latency

    if agent["phases"]:
        phases = table("Phase", ">Mean", ">Share", "")
        for one in agent["phases"]:
            bar = Text("█" * round(one["share"] * _BAR_COLUMNS), PHASE_STYLES.get(one["phase"], "dim"))
            phases.add_row(one["phase"], units.seconds(one["mean_s"]), wording.percent(one["share"]), bar)
        yield phases
    else:
        yield text("This data has latencies only, so it has no phases and no verdict.", "dim")
    if agent["domains"]:
        yield _domains(agent["domains"])
    for name, count in agent["warnings"].items():
        yield text(f"Warning: in {units.plural(count, 'request')}, {WARNING_TEXTS.get(name, name)}", "yellow")
    if agent["what_if"]:
        yield _what_if(agent)


def _percentiles(figures: dict[str, Any], percents: tuple[int, ...]) -> list[str]:
    return [
        units.seconds(figures[f"p{percent}"])
        + ("*" if figures["n"] < percentiles.fewest_for(percent) else " ")
        for percent in percents
    ]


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
            text(one["change"], "cyan"),
            *_percentiles(one["latency_s"], (50, 95)),
            f"{one['requests_changed']:,}",
        )
    return rows
