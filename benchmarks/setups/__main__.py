"""Crosses engines, clients, ways to the engine and loads, and prints how often the verdict is right.

It needs an idle machine, root, iproute2, socat and nginx. Each row of the table is one new process under
`meshtrace run`, with an empty cache folder, so nothing that one client teaches it helps another.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path

import psutil

from benchmarks.setups.loads import LOADS, Loads
from benchmarks.setups.servers import ENGINES, WAYS
from tests.support.other_host import other_host
from tests.support.real_engines import MODEL
from tests.support.traced import calls, read_journal

CLIENTS = ("openai-streamed", "openai-whole", "anthropic", "native")
LEAST_RIGHT, MOST_WRONG, MOST_SPLIT_ERROR = 0.9, 0.01, 0.15
# The engine's figure comes from a second call, so each error also holds the machine's drift between the two.
FEWEST_SPLITS_TO_JUDGE = 20


@dataclass(frozen=True)
class Cell:
    engine: str
    way: str
    client: str
    load: str
    grade: str  # "right", "unknown", "wrong", "disturbed" by a hypervisor, or "rough" for its ceiling.
    said: str
    detail: str
    split: str
    split_error: float | None  # Of the main phase, where it was estimated.


def grade(diagnosis, right):
    if diagnosis["phase"] == right.phase and diagnosis["cause"] in right.causes:
        return "right"
    if diagnosis["cause"] == "cpu_contention" and "the hypervisor withheld" in diagnosis["detail"]:
        return "disturbed"
    if diagnosis["phase"] == right.phase and "the rough DRAM ceiling cannot tell" in diagnosis["detail"]:
        return "rough"
    admits_it = diagnosis["cause"] == "unknown" and diagnosis["phase"] in (right.phase, "model_unsplit")
    return "unknown" if admits_it else "wrong"


def split_error(entry, step, kind, url):
    """Against the engine's own figure for the same call, made again on a route that has timings."""
    if calls(entry)[0]["call"]["split"] != "estimated" or step.right.phase not in ("prefill", "decode"):
        return None
    prompt, tokens = step.call
    own_s = getattr(kind.time_a_call(url, f"Again {prompt}", tokens), step.right.phase)
    return abs(entry["phases_s"].get(step.right.phase, 0) - own_s) / own_s


def wait_until_idle():
    """An engine's threads spin for a while after a call, and a ceiling is taken only on an idle machine."""
    for _ in range(20):
        if psutil.cpu_percent(0.1) < 15:
            return


def run_app(way, plan, folder):
    journal = folder / "journal.jsonl"
    env = {name: value for name, value in os.environ.items() if not name.startswith(("MESHTRACE_", "OTEL_"))}
    env |= way.env | {"XDG_CACHE_HOME": str(folder / "cache"), "NO_PROXY": "*", "no_proxy": "*"}
    command = [*way.launcher, sys.executable, "-m", "meshtrace", "run", "--journal", journal, "--"]
    wait_until_idle()
    app = [sys.executable, Path(__file__).with_name("app.py")]
    done = subprocess.run([*command, *app], input=json.dumps(plan), env=env, capture_output=True, text=True)
    if done.returncode or "no DRAM ceiling" in done.stderr:
        print(done.stderr[-2000:], file=sys.stderr, end="")
    done.check_returncode()
    return read_journal(journal)


def measure(engine, there, arguments, folder):
    kind = ENGINES[engine]
    with kind.start(there) as server:
        loads = Loads(kind, server.url)
        for way_name in arguments.way:
            wait_until_idle()
            (home := folder / f"{engine}-{way_name}").mkdir()
            with WAYS[way_name](server, there, home) as way:
                for client in arguments.client:
                    planned = (LOADS[name](loads) for _ in range(arguments.repeat) for name in arguments.load)
                    steps = list(filter(None, planned))
                    plan = {
                        "client": kind.native_client if client == "native" else client,
                        "url": way.url,
                        "engine_url": server.url,
                        "model": MODEL,
                        "steps": [asdict(step) for step in (*loads.earlier(), *steps)],
                    }
                    entries = [one for one in run_app(way, plan, home / client) if one["name"] in LOADS]
                    for step, entry in zip(steps, entries, strict=True):
                        found = entry["diagnosis"]
                        yield Cell(
                            engine,
                            way_name,
                            client,
                            step.name,
                            grade(found, step.right),
                            f"{found['phase']}, {found['cause']}",
                            found["detail"],
                            calls(entry)[0]["call"]["split"],
                            split_error(entry, step, kind, server.url),
                        )


def print_table(cells, loads):
    print(f"\n{'engine':14}{'way':9}{'client':17}", *(f"{load:13}" for load in loads))
    for (engine, way, client), row in groupby(cells, lambda cell: (cell.engine, cell.way, cell.client)):
        grades = Counter((cell.load, cell.grade) for cell in row)
        shown = (
            [name for name in ("wrong", "unknown", "right", "rough", "disturbed") if grades[load, name]]
            for load in loads
        )
        print(f"{engine:14}{way:9}{client:17}", *(f"{worst[0] if worst else '-':13}" for worst in shown))


def print_scores(cells):
    """Returns whether they meet the targets."""
    grades = Counter(cell.grade for cell in cells)
    scored = len(cells) - grades["disturbed"] - grades["rough"]
    right, unknown, wrong = (grades[name] / max(scored, 1) for name in ("right", "unknown", "wrong"))
    print(f"\n{scored} requests: {right:.1%} right, {unknown:.1%} unknown, {wrong:.1%} wrong")
    print(f"Left out, because a hypervisor withheld the cores: {grades['disturbed']}")
    print(f"Left out, because a rough ceiling cannot tell compute from saturated: {grades['rough']}")
    errors = [cell.split_error for cell in cells if cell.split_error is not None]
    if errors:
        print(
            f"{len(errors)} estimated splits: {statistics.median(errors):.1%} from the engine's own figure "
            f"at the median, {max(errors):.1%} at the most"
        )
    verdicts_are_right = right >= LEAST_RIGHT and wrong < MOST_WRONG
    if len(errors) < FEWEST_SPLITS_TO_JUDGE:
        print(f"The splits are not judged: that takes {FEWEST_SPLITS_TO_JUDGE} estimates.")
        return verdicts_are_right
    return verdicts_are_right and statistics.median(errors) <= MOST_SPLIT_ERROR


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.setups", description=__doc__)
    for name, choices in {"engine": ENGINES, "way": WAYS, "client": CLIENTS, "load": LOADS}.items():
        parser.add_argument(
            f"--{name}", nargs="+", choices=choices, default=list(choices), help="default: all"
        )
    parser.add_argument("--repeat", type=int, default=1, help="requests for each cell; it shows the worst")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="a new folder for the journals and cells.json"
    )
    arguments = parser.parse_args()

    cells = []
    with tempfile.TemporaryDirectory() as scratch, other_host() as there:
        folder = (arguments.keep or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=not arguments.keep)
        for engine in arguments.engine:
            for cell in measure(engine, there, arguments, folder):
                cells.append(cell)
                if cell.grade != "right":
                    where = f"{cell.engine}, {cell.way}, {cell.client}, {cell.load}"
                    print(f"{cell.grade} ({where}): {cell.said}: {cell.detail}", file=sys.stderr, flush=True)
                (folder / "cells.json").write_text(json.dumps([asdict(one) for one in cells], indent=1))
    if not cells:
        parser.error("none of these engines can have that load")
    print_table(cells, arguments.load)
    return 0 if print_scores(cells) else 1


if __name__ == "__main__":
    sys.exit(main())
