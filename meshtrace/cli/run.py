"""`meshtrace run`"""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from meshtrace import settings
from meshtrace.cli import first_ceiling
from meshtrace.cli.errors import CommandError

_OPTIONS = {
    "--service-name": ("OTEL_SERVICE_NAME", "NAME"),
    "--journal": ("MESHTRACE_JOURNAL", "FILE"),
    "--prometheus-port": ("MESHTRACE_PROMETHEUS_PORT", "PORT"),
    "--bundle": ("MESHTRACE_BUNDLE", "NAME"),
}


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


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        raise CommandError("name a program, as in `meshtrace run -- python app.py`")
    given = {name: value for name, value in vars(arguments).items() if name.isupper() and value is not None}
    env = os.environ | given
    if not settings.is_disabled(env):
        if journal := settings.resolve(
            env=env
        ).journal:  # A wrong setting fails here, not inside the program.
            env["MESHTRACE_JOURNAL"] = str(journal)
        if shutil.which(command[0]):
            first_ceiling.take(arguments)
        bootstrap = str(Path(__file__).with_name("bootstrap"))
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (bootstrap, env.get("PYTHONPATH"))))
        env["MESHTRACE_RUN_PID"] = str(os.getpid())
    try:
        if sys.platform == "win32":  # It has no exec. The console sends Ctrl-C to the child itself.
            signal.signal(signal.SIGINT, lambda *_: None)
            return subprocess.call(command, env=env)
        # Python itself ignores these, and the program would inherit that.
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored, signal.SIG_DFL)
        os.execvpe(command[0], command, env)
    except OSError as error:
        hint = (
            f"; for a script, use `meshtrace run -- python {command[0]}`"
            if command[0].endswith(".py")
            else ""
        )
        status = 127 if isinstance(error, FileNotFoundError) else 126
        raise CommandError(f"cannot run {command[0]}: {error.strerror}{hint}", status) from error
