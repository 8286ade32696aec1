"""`meshtrace proxy`, in a process of its own."""

import contextlib
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support import real_engines
from tests.support.scrapes import Page, until
from tests.support.traced import ROOT, read_journal


@dataclass
class Proxy(real_engines.Server):
    journal: Path = None

    def entries(self, count, **having):
        def found():
            text = self.journal.read_text()
            entries = read_journal(self.journal) if text.endswith("\n") else []
            matching = [entry for entry in entries if entry.items() >= having.items()]
            return len(matching) >= count and matching

        return until(found, 30)

    def counted(self, name="meshtrace_requests_total", **labels):
        return Page(real_engines.http(f"{self.url}/meshtrace/metrics").decode()).value(name, **labels) or 0


@contextlib.contextmanager
def proxy(upstream, journal, *options, under=(), **env):
    """`under` is a command that runs it, such as one that sets a limit."""
    port = real_engines.free_port()
    command = [
        *under,
        sys.executable,
        "-m",
        "meshtrace",
        "proxy",
        upstream,
        "--port",
        port,
        "--journal",
        journal,
        *options,
    ]
    url = f"http://127.0.0.1:{port}"
    with real_engines.serving(command, f"{url}/meshtrace/claims", env, cwd=ROOT) as process:
        yield Proxy(url, process, journal=journal)
