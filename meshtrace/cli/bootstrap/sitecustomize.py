"""Python imports this at start-up, because `meshtrace run` put its folder first on PYTHONPATH."""

import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    # The program itself keeps the command's process id. Its children may be any other Python.
    is_the_program = os.environ.get("MESHTRACE_RUN_PID") == str(os.getpid())
    try:
        from meshtrace.runtime.lifecycle import start_unasked

        start_unasked(at_once=is_the_program)
    except Exception as error:
        if is_the_program:
            print(f"meshtrace run: {sys.executable} goes on untraced: {error}", file=sys.stderr)


def _run_the_one_we_hide() -> None:
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


_start()
_run_the_one_we_hide()
