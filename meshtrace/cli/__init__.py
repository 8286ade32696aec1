"""The command line. A new command is one file and one line here."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from meshtrace.errors import InputError
from meshtrace.export.console import printable
from meshtrace.settings import SettingError
from meshtrace.version import __version__

# Each module has `configure(parser)` and `run(arguments)`, and is imported only when it is chosen.
COMMANDS = {
    "demo": "run a small agent under four loads, then fix a fault and measure the gain",
    "run": "trace a Python program without changing it",
    "proxy": "run a reverse proxy in front of an engine, and trace clients in any language",
    "top": "watch what binds the requests of a journal, a proxy or an app",
    "report": "say what binds the requests of a journal, and what to fix first",
    "compare": "compare two journals or two bundles",
    "doctor": "show what can be measured here or at an engine's URL, and how to get the rest",
    "calibrate": "measure this machine's bandwidth ceilings",
    "plan": "budget a model's memory and speed on paper",
    "bench": "load an engine or an agent, and find the most that it can serve",
    "tune": "start an engine, replay a journal, and try the settings that the verdicts propose",
    "monitor": "serve this host's readings to apps on other hosts, and to Prometheus",
    "stack": "write the files of a Collector, Prometheus and Grafana, with dashboards and alerts",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="meshtrace", description="Which phase and which bandwidth domain bound each LLM request."
    )
    parser.add_argument("--version", action="version", version=f"meshtrace {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in argv[:1]:
            module = importlib.import_module(f"{__name__}.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv or ["--help"])
    try:
        status: int = arguments.run(arguments)
    except (InputError, SettingError) as error:
        lines = str(error).removeprefix("meshtrace: ").split("\n")
        print(f"meshtrace {argv[0]}:", "\n".join(map(printable, lines)), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As with `| head`. Python would otherwise complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
