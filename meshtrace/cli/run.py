"""`meshtrace run`"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from meshtrace import settings
from meshtrace.cli import first_ceiling
from meshtrace.errors import InputError
from meshtrace.export.console import printable
from meshtrace.probe.integrations import INTEGRATIONS, first_signs

_OPTIONS = {
    "--service-name": ("OTEL_SERVICE_NAME", "NAME"),
    "--journal": ("MESHTRACE_JOURNAL", "FILE"),
    "--prometheus-port": ("MESHTRACE_PROMETHEUS_PORT", "PORT"),
    "--bundle": ("MESHTRACE_BUNDLE", "NAME"),
}
_PYTHON = re.compile(r"python|pypy|\.py\b", re.IGNORECASE)
# Programs whose job is to start another.
_LAUNCHER = re.compile(
    r"(ba|da|z)?sh|uvx?|poetry|pipenv|pdm|hatch|pixi|conda|(micro)?mamba|make|just|env|nice|nohup|timeout"
    r"|taskset|numactl|tini|dumb-init|uwsgi"
)
_NOT_PYTHON = (
    "meshtrace run: {} is not a Python program, so its own model calls will not be traced. "
    "For a client in another language, use `meshtrace proxy`."
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- PROGRAM [ARGUMENT ...]"
    for option, (variable, kind) in _OPTIONS.items():
        parser.add_argument(option, dest=variable, metavar=kind, help=f"sets {variable}")
    parser.add_argument(
        "--console", dest="MESHTRACE_CONSOLE", action="store_const", const="1", help="print each verdict"
    )
    first_ceiling.configure(parser)
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, help="python, uvicorn, gunicorn, or any Python program"
    )


def _may_run_python(program: str, command: list[str]) -> bool:
    names = [Path(program).stem]
    with contextlib.suppress(OSError), open(program, errors="replace") as file:
        if (first := file.readline(256)).startswith("#!"):
            names = [Path(word).name for word in first[2:].split() if not word.endswith("/env")]
    is_wrapped = sys.platform == "win32"  # Each of its console scripts is a binary.
    return is_wrapped or any(map(_LAUNCHER.fullmatch, names)) or any(map(_PYTHON.search, [*names, *command]))


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        raise InputError("name a program, as in `meshtrace run -- python app.py`")
    given = {name: value for name, value in vars(arguments).items() if name.isupper() and value is not None}
    env = os.environ | given
    if not settings.is_disabled(env):
        # A wrong setting fails here, not inside the program.
        if journal := settings.resolve(INTEGRATIONS, env).journal:
            env["MESHTRACE_JOURNAL"] = str(journal)
        if program := shutil.which(command[0]):
            if not _may_run_python(program, command):
                print(_NOT_PYTHON.format(printable(command[0])), file=sys.stderr)
            first_ceiling.take(arguments)
        bootstrap = str(Path(__file__).with_name("bootstrap"))
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (bootstrap, env.get("PYTHONPATH"))))
        env["MESHTRACE_RUN_PID"] = str(os.getpid())
        env["MESHTRACE_RUN_AFTER"] = " ".join(first_signs())
    try:
        if sys.platform == "win32":  # It has no exec. The console sends Ctrl-C to the child itself.
            signal.signal(signal.SIGINT, lambda *_: None)
            return subprocess.call(command, env=env)
        # Python itself ignores these, and the program would inherit that.
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored, signal.SIG_DFL)
        os.execvpe(command[0], command, env)
    except OSError as error:
        problem = f"cannot run {command[0]}: {error.strerror}"
        if command[0].endswith(".py"):
            problem += f"; for a script, use `meshtrace run -- python {command[0]}`"
        print(f"meshtrace run: {printable(problem)}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126  # As a shell does.
