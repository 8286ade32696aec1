"""`meshtrace compare`"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

from rich.text import Text

from meshtrace import units
from meshtrace.cli import inputs, terminal
from meshtrace.cli.terminal import table, text
from meshtrace.errors import InputError
from meshtrace.records.journal import Line
from meshtrace.report import comparison
from meshtrace.report.requests import Agents
from meshtrace.report.selection import Selection

_STYLES = {"worse": "bold red", "better": "bold green"}
_CAPTION = (
    "* Statistically significant: all the intervals together have 95% confidence. "
    "Phases and causes are means of accepted requests."
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="A", help="a journal; with --journal, a bundle")
    parser.add_argument("after", metavar="B")
    parser.add_argument("--journal", nargs="+", metavar="FILE", help="where the bundles A and B are")
    parser.add_argument(
        "--max-regression",
        "--fail-over",
        type=inputs.typed(units.parse_share),
        metavar="PERCENT",
        help="exit with 1 if B is clearly slower by more than this, such as 10%%, "
        "accepts fewer requests, or meets an objective less often",
    )
    inputs.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    names = arguments.before, arguments.after
    result = comparison.compare(*_read(arguments, names), arguments.max_regression)
    if arguments.json:
        inputs.print_json(result)
        return int(result["failed"])

    console = terminal.console()
    for agent in result["agents"]:
        counts = f"  A: {names[0]}, n = {agent['attempts'][0]:,}; B: {names[1]}, n = {agent['attempts'][1]:,}"
        verdict = agent["verdict"]
        said = text(f"B is {verdict}" if verdict in _STYLES else verdict, _STYLES.get(verdict, "bold"))
        terminal.show(console, Text.assemble(text(f"{agent['name']}: ", "bold"), said, text(counts, "dim")))
        rows = table("", ">A", ">B", ">Change", ">", "Interval", caption=_CAPTION)
        for rate in (agent["acceptance"], *agent["objectives"]):
            rows.add_row(*_cells(rate, lambda share: f"{share:.1%}", relative=False))
        for title, key in (("", "latency_s"), ("By phase", "phases_s"), ("By cause", "causes_s")):
            if title and agent[key]:
                rows.add_row(title, style="bold")
            for row in agent[key]:
                name, *figures = _cells(row, units.seconds)
                name = f"  {name}" if title else name
                rows.add_row(text(name), *figures, style="" if row["moved"] else "dim")
        terminal.show(console, rows)
        for failure in agent["failures"]:
            console.print(f"Failed: {failure}", style="bold red")
        console.print()
    if result["on_one_side_only"]:
        console.print(text(f"On one side only: {', '.join(result['on_one_side_only'])}", "yellow"))
    return int(result["failed"])


def _read(arguments: argparse.Namespace, names: tuple[str, str]) -> tuple[Agents, Agents]:
    before, after = (
        Agents(
            Selection(arguments.since, arguments.until, arguments.agent, name if arguments.journal else None),
            inputs.objectives(arguments),
        )
        for name in names
    )
    bundles: set[str] = set()

    def consume(line: Line, stored: str | None) -> None:
        before.add(line, stored)
        after.add(line, stored)
        if line.header.bundle and len(bundles) < 20:
            bundles.add(line.header.bundle)

    if arguments.journal:
        inputs.read(arguments.journal, arguments, consume)
    for name, side in zip(names, (before, after), strict=True):
        if not arguments.journal:
            inputs.read([name], arguments, side.add)
        if not side and arguments.journal and name not in bundles:
            raise InputError(
                f"no request has the bundle {name!r}. There are: {', '.join(sorted(bundles)) or 'none'}"
            )
        if not side:
            raise inputs.nothing_found(name, side.left_out)
    return before, after


def _cells(row: dict[str, Any], show: Callable[[float], str], *, relative: bool = True) -> list[str]:
    def signed(value: float | None) -> str:
        return "unbounded" if value is None else f"{'-' if value < 0 else '+'}{show(abs(value))}"

    share = f"{row['change'] / row['before']:+.0%}" if relative and row["before"] else ""
    change = signed(row["change"]) + ("*" if row["moved"] else " ")
    return [
        row["name"],
        show(row["before"]),
        show(row["after"]),
        change,
        share,
        "too few requests"
        if row["low"] is row["high"] is None
        else f"{signed(row['low'])} to {signed(row['high'])}",
    ]
