import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import meshtrace

ROOT = Path(__file__).parents[2]


class Traced:
    """Starts meshtrace with a journal, and reads it back."""

    def __init__(self, path, **arguments):
        self.path = path
        meshtrace.init(**{"service_name": "test", "journal": path, **arguments})

    def all(self):
        meshtrace.flush()
        return read_journal(self.path)

    def one(self):
        (entry,) = self.all()
        return entry


def read_journal(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def verdict(entry):
    return tuple(entry["diagnosis"][key] for key in ("phase", "domain", "cause"))


def calls(entry):
    return [span for span in entry["spans"] if "call" in span]


def tree(entry):
    """Each marker's name, with its parent's."""
    spans = entry["spans"]
    return [(span["name"], spans[span["parent"]]["name"]) for span in spans[1:] if span["kind"] != "stage"]


def run_python(source, *arguments, check=True, timeout=60, **env):
    """For what needs a process of its own: global providers, forks and exits."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)],
        env=os.environ | {name: str(value) for name, value in env.items()},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or done.returncode == 0, done.stderr
    return done
