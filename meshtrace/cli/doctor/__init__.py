"""`meshtrace doctor`"""

from __future__ import annotations

import argparse
import logging

from rich.table import Table

from meshtrace import settings
from meshtrace.cli import terminal
from meshtrace.cli.doctor.check import Check
from meshtrace.cli.doctor.domains import domain_checks
from meshtrace.cli.doctor.endpoint import Examination, called_url
from meshtrace.cli.doctor.engines import engine_checks, monitor_checks
from meshtrace.cli.doctor.outputs import output_checks
from meshtrace.discovery import ports
from meshtrace.hardware import host_sources
from meshtrace.hardware.host.processes import ProcessSource
from meshtrace.hardware.sampler import Sampler

_STYLES = {"ok": "green", "absent": "yellow", "broken": "bold red"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "url",
        nargs="?",
        metavar="URL",
        help="what the app calls; shows what can be diagnosed there, and the next step",
    )
    parser.epilog = (
        "It reads the same environment as an app, and calls no model. The status is 1 if anything is broken."
    )


def run(arguments: argparse.Namespace) -> int:
    logging.disable(logging.CRITICAL)  # Each problem gets a row instead.
    configured, console = settings.resolve(), terminal.console()
    if arguments.url is None:
        sections = _this_host(configured)
        terminal.show(console, _table(sections, remedies=True))
    else:
        url = called_url(arguments.url)
        sections = {"Endpoint": Examination(url, configured).checks()}
        terminal.show(console, _table(sections, remedies=False))
        step = next((check.remedy for check in sections["Endpoint"] if check.remedy), None)
        closing = f"Next step: {step}" if step else "No step is needed."
        console.print(terminal.text(closing, "cyan"), soft_wrap=True)
    return int(any(check.state == "broken" for checks in sections.values() for check in checks))


def _this_host(configured: settings.Settings) -> dict[str, list[Check]]:
    found = ports.main_ports(ports.engine_ports())
    processes = ProcessSource()
    for one in found:
        processes.watch(one.url, one.pid)
    sampler = Sampler([processes, *host_sources()], 1)
    sample = sampler.sample_twice()
    return {
        "Domains": list(domain_checks(sample, {health.source.name: health for health in sampler.health})),
        "Engines": [*engine_checks(found, sample, configured.engine_keys), *monitor_checks(configured)],
        "Outputs": list(output_checks(configured)),
    }


def _table(sections: dict[str, list[Check]], *, remedies: bool) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for title, checks in sections.items():
        table.add_row(terminal.text(title, "bold"))
        for check in checks:
            state = terminal.text(check.state, _STYLES[check.state])
            table.add_row(terminal.text(f"  {check.subject}"), state, terminal.text(check.finding))
            if check.remedy and remedies:
                table.add_row("", "", terminal.text(f"Fix: {check.remedy}", "cyan"))
    return table
