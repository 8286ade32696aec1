"""The options, the progress bar and the error messages of the commands that read journals."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from meshtrace import settings, units
from meshtrace.cli import terminal
from meshtrace.errors import InputError
from meshtrace.records.objectives import Objective
from meshtrace.report import formats, times
from meshtrace.report.files import Skipped

T = TypeVar("T")


def typed(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Lets argparse show a quantity's own error message."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except units.QuantityError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def objectives(arguments: argparse.Namespace) -> dict[str, Objective]:
    return settings.read_objectives("--objectives", arguments.objectives)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--objectives",
        metavar="TEXT",
        help='in place of the journal\'s own, as in "chat: duration=10s, first_useful=2s"',
    )
    moment = typed(times.moment)
    parser.add_argument(
        "--since", type=moment, metavar="TIME", help=f"in UTC unless it names a zone: {times.EXAMPLES}"
    )
    parser.add_argument("--until", type=moment, metavar="TIME")
    parser.add_argument("--agent", metavar="NAME")
    parser.add_argument(
        "--field", metavar="NAME", help="the latency field of any other JSON Lines file; a.b if it is nested"
    )
    parser.add_argument(
        "--unit", choices=("s", "ms", "us", "ns"), help="the unit of that field, if its name has none"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")


def read(paths: Sequence[str], arguments: argparse.Namespace, consume: formats.Consumer) -> Skipped:
    errors = terminal.console(stderr=True)
    total = sum(os.path.getsize(path) for path in paths if os.path.isfile(path))
    columns = ("Reading", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task("", total=total or None)
        skipped = formats.read(
            paths, consume, arguments.field, arguments.unit, lambda more: progress.advance(task, more)
        )
    for one in skipped.listed:
        errors.print(
            terminal.text(f"Skipped {one['file']}, line {one['line']}: {one['reason']}", "yellow"),
            soft_wrap=True,
        )
    if more := skipped.count - len(skipped.listed):
        errors.print(f"Skipped {more:,} more lines", style="yellow")
    return skipped


def nothing_found(what: str, left_out: int) -> InputError:
    if left_out:
        return InputError(f"none of the {left_out:,} requests in {what} matches the filters")
    return InputError(f"{what} holds no request: no finished reply, and no span of a model call or a tool")


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def write(path: str, text: str, inputs: Sequence[str] = ()) -> None:
    if any(os.path.exists(path) and os.path.exists(one) and os.path.samefile(path, one) for one in inputs):
        raise InputError(f"{path} is also an input, and would be overwritten")
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
