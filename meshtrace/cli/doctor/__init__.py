"""`meshtrace doctor`"""

from __future__ import annotations

import argparse
import json
import logging
from dataclasses import asdict

from rich.table import Table

from meshtrace import settings
from meshtrace.cli import terminal
from meshtrace.cli.doctor.check import Check
from meshtrace.cli.doctor.domains import domain_checks
from meshtrace.cli.doctor.endpoint import ENDPOINT, EndpointChecks, called_url
from meshtrace.cli.doctor.engines import engine_checks, monitor_checks
from meshtrace.cli.doctor.outputs import output_checks
from meshtrace.discovery import ports
from meshtrace.hardware import host_sources
from meshtrace.hardware.host.processes import ProcessSource
from meshtrace.hardware.sampler import Sampler

_STYLES = {"ok": "green", "note": "yellow", "slow": "red", "absent": "yellow", "broken": "bold red"}
_URGENCY = ("broken", "slow", "absent")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "url",
        nargs="?",
        metavar="URL",
        help="what the app calls; shows what slows that engine now, and what can be diagnosed there",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser.epilog = (
        "It reads the same environment as an app, and calls no model. The status is 1 if anything is broken."
    )


def run(arguments: argparse.Namespace) -> int:
    logging.disable(logging.CRITICAL)  # Each problem gets a row instead.
    configured = settings.resolve()
    if arguments.url is None:
        sections = _this_host(configured)
    else:
        sections = EndpointChecks(called_url(arguments.url), configured).sections()
    checks = [check for section in sections.values() for check in section]
    remedies = (check.remedy for state in _URGENCY for check in checks if check.state == state)
    step = next(filter(None, remedies), None) if arguments.url else None
    if arguments.json:
        rows = [
            {"section": title, **asdict(check)} for title, section in sections.items() for check in section
        ]
        print(json.dumps({"schema": 1, "checks": rows, "next_step": step}, indent=2))
    else:
        console = terminal.console()
        terminal.show(console, _table(sections))
        if arguments.url:
            closing = f"Next step: {step}" if step else "No step is needed."
            console.print(terminal.text(closing, "cyan"), soft_wrap=True)
    return int(any(check.state == "broken" for check in checks))


def _this_host(configured: settings.Settings) -> dict[str, list[Check]]:
    found = ports.main_ports(ports.engine_ports())
    processes = ProcessSource()
    for one in found:
        processes.watch(one.url, one.pid)
    sampler = Sampler([processes, *host_sources(memory_counters=True)], 1)
    sample = sampler.sample_twice()
    return {
        "Domains": list(domain_checks(sample, {health.source.name: health for health in sampler.health})),
        "Engines": [*engine_checks(found, sample, configured.engine_keys), *monitor_checks(configured)],
        "Outputs": list(output_checks(configured)),
    }


def _table(sections: dict[str, list[Check]]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for title, checks in sections.items():
        table.add_row(terminal.text(title, "bold"))
        for check in checks:
            state = terminal.text(check.state, _STYLES[check.state])
            table.add_row(terminal.text(f"  {check.subject}"), state, terminal.text(check.finding))
            if check.remedy and title != ENDPOINT:  # Those are steps, to be taken one at a time.
                table.add_row("", "", terminal.text(f"Fix: {check.remedy}", "cyan"))
    return table
