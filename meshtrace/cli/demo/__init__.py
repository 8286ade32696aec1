"""`meshtrace demo`"""

from __future__ import annotations

import argparse
import itertools

from meshtrace import settings
from meshtrace.cli import first_ceiling, terminal
from meshtrace.cli.demo import models
from meshtrace.cli.demo.agent import Advisor
from meshtrace.cli.errors import CommandError
from meshtrace.cli.waterfall import waterfall
from meshtrace.records.verdict import FinishedRequest
from meshtrace.runtime import lifecycle

NEEDS_TORCH = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--engine",
        metavar="URL",
        help="an engine's URL, or 'transformers'; default: an engine on this host, else transformers",
    )
    parser.add_argument("--model", help=f"default: the engine's smallest, or {models.DEFAULT_MODEL}")
    parser.add_argument("--repeat", action="store_true", help="repeat until interrupted, to fill a dashboard")
    parser.add_argument("--journal", metavar="FILE", help="also append the requests to this journal")
    parser.add_argument(
        "--check",
        action="store_true",
        help=f"only look for a model; the status is {NEEDS_TORCH} if torch must be installed",
    )
    first_ceiling.configure(parser)


def run(arguments: argparse.Namespace) -> int:
    if settings.is_disabled():
        raise CommandError("MESHTRACE_DISABLED is set, so there would be nothing to show")
    console = terminal.console()
    journal = settings.resolve(journal=arguments.journal).journal  # A bad path fails before the model loads.
    model = models.served(arguments.engine, arguments.model, console)
    if arguments.check:
        return 0 if model or models.has_torch() else NEEDS_TORCH
    first_ceiling.take(arguments)
    model = model or models.in_process(arguments.model or models.DEFAULT_MODEL, console)
    with console.status("Warming up"):
        advisor = Advisor(model)
    lifecycle.init(settings.resolve().service_name or "meshtrace-demo", journal=journal, console=False)
    try:
        finished: list[FinishedRequest] = []
        lifecycle.subscribe(finished.extend)
        for title, load in (itertools.cycle if arguments.repeat else iter)(advisor.loads()):
            console.rule(terminal.text(title, "bold"), align="left", style="dim")
            with console.status("Running"):
                load()
                lifecycle.flush()
            while finished:
                assessment = finished.pop(0).assessment
                terminal.show(console, waterfall(assessment, console.width, advice=not finished))
    finally:
        lifecycle.shutdown()
    return 0
