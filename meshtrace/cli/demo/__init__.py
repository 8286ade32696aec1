"""`meshtrace demo`"""

from __future__ import annotations

import argparse
import contextlib
import itertools
from collections.abc import Iterator

from meshtrace import settings, units
from meshtrace.cli import first_ceiling, terminal
from meshtrace.cli.demo import models, own_engine
from meshtrace.cli.demo.agent import Advisor
from meshtrace.cli.waterfall import waterfall
from meshtrace.errors import InputError
from meshtrace.probe import lifecycle
from meshtrace.records.verdict import Assessment, FinishedRequest

NEEDS_AN_ENGINE = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--engine",
        metavar="URL",
        help="default: an engine on this host, else the demo starts llama.cpp",
    )
    parser.add_argument(
        "--model",
        help=f"a running engine's model, or a GGUF file; default: the smallest, or {own_engine.HUB_MODEL}",
    )
    parser.add_argument("--repeat", action="store_true", help="repeat until interrupted, to fill a dashboard")
    parser.add_argument("--journal", metavar="FILE", help="also append the requests to this journal")
    parser.add_argument(
        "--check",
        action="store_true",
        help=f"only look for a model; the status is {NEEDS_AN_ENGINE} if meshtrace[demo] must be installed",
    )
    first_ceiling.configure(parser)


def run(arguments: argparse.Namespace) -> int:
    if settings.is_disabled():
        raise InputError("MESHTRACE_DISABLED is set, so there would be nothing to show")
    console = terminal.console()
    resolved = settings.resolve(journal=arguments.journal)  # It fails before the model loads.
    model = models.served(arguments.engine, arguments.model, console)
    if arguments.check:
        return 0 if model or own_engine.is_installed() else NEEDS_AN_ENGINE
    first_ceiling.take(arguments)
    with contextlib.ExitStack() as stack:
        if not model:
            url = stack.enter_context(own_engine.started(arguments.model, console))
            model = models.at(url, None, console)
        with console.status("Warming up"):
            advisor = Advisor(model)
        lifecycle.init(resolved.service_name or "meshtrace-demo", journal=resolved.journal, console=False)
        stack.callback(lifecycle.shutdown)
        finished: list[FinishedRequest] = []
        lifecycle.subscribe(finished.append)
        before = after = None  # The last two loads are the fault and its fix.
        for title, load in (itertools.cycle if arguments.repeat else iter)(advisor.loads()):
            console.rule(terminal.text(title, "bold"), align="left", style="dim")
            with console.status("Running"):
                load()
                lifecycle.flush()
            before, after = after, finished[-1].assessment if finished else None
            finished.clear()
            if after:
                terminal.show(console, waterfall(after, console.width))
    if before and after:
        for line in _gain(before, after):
            console.print(terminal.text(line, "bold"))
    return 0


def _gain(before: Assessment, after: Assessment) -> Iterator[str]:
    before_s, after_s = before.timeline.root.duration_s, after.timeline.root.duration_s
    yield f"Measured: {units.seconds(before_s)} before the fix, and {units.seconds(after_s)} after it."
    for action in before.diagnosis.actions:
        if action.id == "stable_prefix" and action.saves_s and after_s < before_s:
            saved, expected = units.seconds(before_s - after_s), units.seconds(action.saves_s)
            yield f"It saved {saved}, where the verdict expected {expected}."
