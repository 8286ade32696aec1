"""`meshtrace compare`"""

from __future__ import annotations

import argparse
import math
import os
from collections.abc import Callable
from dataclasses import replace

from rich.text import Text

from meshtrace import units
from meshtrace.cli import inputs, terminal
from meshtrace.cli.terminal import table, text
from meshtrace.errors import InputError
from meshtrace.json_fields import Json
from meshtrace.records.journal import Line, unix_time
from meshtrace.report import comparison, formats, times
from meshtrace.report.formats import Consumer
from meshtrace.report.requests import Agents
from meshtrace.report.selection import Selection

_STYLES = {"worse": "bold red", "better": "bold green"}
_SECTIONS: tuple[tuple[str, str, Callable[[float], str]], ...] = (
    ("", "latency_s", units.seconds),
    ("By phase", "phases_s", units.seconds),
    ("By cause", "causes_s", units.seconds),
    ("Prompt tokens a request", "cache_tokens", "{:,.0f}".format),
)
_CAPTION = (
    "* Statistically significant: all the intervals together have 95% confidence. "
    "Phases and causes are means of accepted requests."
)


def configure(parser: argparse.ArgumentParser) -> None:
    # With nargs="?", older Pythons would refuse an option between the two.
    parser.add_argument("before", metavar="A", help="a journal; with --journal, a bundle").required = False
    parser.add_argument("after", metavar="B", help="the same; not needed with --split").required = False
    parser.add_argument("--journal", nargs="+", metavar="FILE", help="where the bundles A and B are")
    parser.add_argument(
        "--split",
        metavar="TIME",
        help="compare the requests that began before this time with the rest, in one journal or in all of "
        f"--journal; in UTC unless it names a zone: {times.EXAMPLES}",
    )
    parser.add_argument(
        "--max-regression",
        type=inputs.typed(units.parse_share),
        metavar="PERCENT",
        help="exit with 1 if B is clearly slower by more than this, such as 10%%, "
        "accepts fewer requests, or meets an objective less often",
    )
    inputs.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    names, split_at = (arguments.before, arguments.after), None
    if arguments.split is not None:
        names, (split_at, *sides) = ("before", "after"), _read_split(arguments)
    elif None in names:
        raise InputError("give two journals, two bundles and --journal, or one journal and --split TIME")
    else:
        sides = list(_read(arguments, names))
    result: Json = comparison.compare(sides[0], sides[1], arguments.max_regression) | {
        "split": times.stamp(split_at)
    }
    if arguments.json:
        inputs.print_json(result)
        return int(result["failed"])

    console = terminal.console()
    if split_at:
        console.print(f"Split at {times.in_both_zones(split_at)}.\n")
    for agent in result["agents"]:
        counts = f"  A: {names[0]}, n = {agent['attempts'][0]:,}; B: {names[1]}, n = {agent['attempts'][1]:,}"
        verdict = agent["verdict"]
        said = text(f"B is {verdict}" if verdict in _STYLES else verdict, _STYLES.get(verdict, "bold"))
        terminal.show(console, Text.assemble(text(f"{agent['name']}: ", "bold"), said, text(counts, "dim")))
        rows = table("", ">A", ">B", ">Change", ">", "Interval", caption=_CAPTION)
        for rate in (agent["acceptance"], *agent["objectives"]):
            rows.add_row(*_cells(rate, lambda share: f"{share:.1%}", relative=False))
        for title, key, show in _SECTIONS:
            if title and agent[key]:
                rows.add_row(title, style="bold")
            for row in agent[key]:
                name, *figures = _cells(row, show)
                name = f"  {name}" if title else name
                rows.add_row(text(name), *figures, style="" if row["moved"] else "dim")
        terminal.show(console, rows)
        if any(agent["unexplained"]):
            terminal.show(console, text(_unexplained(agent), "yellow"))
        for failure in agent["failures"]:
            console.print(f"Failed: {failure}", style="bold red")
        console.print()
    if result["on_one_side_only"]:
        console.print(text(f"On one side only: {', '.join(result['on_one_side_only'])}", "yellow"))
    return int(result["failed"])


def _unexplained(agent: Json) -> str:
    before, after = agent["unexplained"]
    return (
        f"{before:,} requests of A and {after:,} of B have no explanation, "
        "because the analyser had fallen behind. The rates and latencies include them. "
    ) + (
        "Their phases and causes are estimated from explained requests like them."
        if agent["phases_s"]
        else "Too few are explained to compare phases and causes."
    )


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
        _read_whole(arguments.journal, arguments, consume)
    for name, side in zip(names, (before, after), strict=True):
        if not arguments.journal:
            _read_whole([name], arguments, side.add)
        if not side and arguments.journal and name not in bundles:
            raise InputError(
                f"no request has the bundle {name!r}. There are: {', '.join(sorted(bundles)) or 'none'}"
            )
        if not side:
            raise inputs.nothing_found(name, side.left_out)
    return before, after


def _read_split(arguments: argparse.Namespace) -> tuple[float, Agents, Agents]:
    paths = [*filter(None, (arguments.before, arguments.after)), *(arguments.journal or ())]
    if not paths:
        raise InputError("--split needs a journal, as in `meshtrace compare requests.jsonl --split 14:05`")
    period = _Period(Selection(arguments.since, arguments.until, arguments.agent))
    try:
        at = times.moment(arguments.split)
    except units.QuantityError as error:
        raise InputError(f"--split: {error}") from None
    if times.lacks_a_date(arguments.split):  # The day is the journal's, so it is read twice.
        if any(path == "-" or (os.path.exists(path) and not os.path.isfile(path)) for path in paths):
            raise InputError("--split needs a date too when it reads a pipe, as in '2026-12-25 14:05'")
        formats.read(paths, period.add, arguments.field, arguments.unit)
        at = times.moment(arguments.split, period.last if period.last > 0 else None)
    before, after = (
        Agents(replace(period.selection, **bound), inputs.objectives(arguments))  # type: ignore[arg-type]
        for bound in ({"until": min(at, arguments.until or at)}, {"since": max(at, arguments.since or at)})
    )

    def consume(line: Line, stored: str | None) -> None:
        for tally in (period, before, after):
            tally.add(line, stored)

    _read_whole(paths, arguments, consume)
    if not (before or after):
        raise InputError(f"no request in {', '.join(paths)} has a start time and matches the filters")
    if not (before and after):
        raise InputError(
            f"--split {arguments.split} is taken as {times.in_both_zones(at)}, but the requests began from "
            f"{times.in_both_zones(period.first)} to {times.in_both_zones(period.last)}. "
            "A time with no zone is in UTC; for this machine's, write it as in '14:05 local'"
        )
    return at, before, after


class _Period:
    """When the first and the last of the selected requests began."""

    def __init__(self, selection: Selection) -> None:
        self.selection, self.first, self.last = selection, math.inf, -math.inf

    def add(self, line: Line, _: str | None) -> None:
        if self.selection.admits(line.header):
            at = unix_time(line.header.started_at)
            self.first, self.last = min(self.first, at), max(self.last, at)  # A NaN changes neither.


def _read_whole(paths: list[str], arguments: argparse.Namespace, consume: Consumer) -> None:
    if count := inputs.read(paths, arguments, consume).unknown_outcomes:
        raise InputError(
            f"the outcome of {units.plural(count, 'request')} in {', '.join(paths)} is not understood, and "
            "leaving them out could hide failures. "
            "Rewrite it as accepted, rejected, error, timeout or cancelled"
        )


def _cells(row: Json, show: Callable[[float], str], *, relative: bool = True) -> list[str]:
    def signed(value: float | None) -> str:
        return "unbounded" if value is None else f"{'-' if value < 0 else '+'}{show(abs(value))}"

    share = f"{row['change'] / row['before']:+.0%}" if relative and row["before"] else ""
    change = signed(row["change"]) + ("*" if row["moved"] else " ")
    is_unbounded = row["low"] is None and row["high"] is None
    interval = "too few requests" if is_unbounded else f"{signed(row['low'])} to {signed(row['high'])}"
    return [row["name"], show(row["before"]), show(row["after"]), change, share, interval]
