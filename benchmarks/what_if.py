"""What-if against the real thing: each change is estimated from a journal, and then really made."""

import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import meshtrace
from benchmarks.accuracy.plants import statement
from benchmarks.accuracy.subjects import ESSAY, Served
from meshtrace.models import gguf
from meshtrace.records.journal import Line
from meshtrace.report.requests import Agents
from meshtrace.report.what_if import WhatIf
from tests.support import real_engines

_LINES = (5, 9, 11, 13, 15, 17, 21)  # Of the prompt, for each request. Real prompts vary too.


def answer(name, engine, lines, tool_s=1.0, tokens=64):
    with meshtrace.request(name):
        with meshtrace.tool("rates"):
            time.sleep(tool_s)
        engine.ask(statement(lines) + ESSAY, tokens)


def measure(journal):
    with real_engines.llama_server() as eight_bits, real_engines.llama_server(kind="Q4_K_M") as four_bits:
        engine, smaller = Served("llama-server", eight_bits), Served("llama-server", four_bits)
        size = gguf.read_facts(real_engines.gguf("Q4_K_M")).step_bytes
        variants = {
            "unchanged": lambda name, lines: answer(name, engine, lines),
            "tool rates twice as fast": lambda name, lines: answer(name, engine, lines, tool_s=0.5),
            "half the output tokens": lambda name, lines: answer(name, engine, lines, tokens=32),
            # The question and its template stay, and are as long as three lines.
            "half the prompt tokens": lambda name, lines: answer(name, engine, (lines - 3) // 2),
            f"weights of {size / 1e6:.0f}MB": lambda name, lines: answer(name, smaller, lines),
        }
        engine.ask(), smaller.ask()
        meshtrace.init(journal=journal)
        work = [(name, lines) for name in variants for lines in _LINES]
        random.Random(1).shuffle(work)  # So that a drift of the machine falls on all alike.
        for name, lines in work:
            variants[name](name, lines)
        meshtrace.shutdown()
    entries = [json.loads(line) for line in journal.read_text().splitlines()]
    return {name: [entry for entry in entries if entry["name"] == name] for name in variants}


def main():
    with tempfile.TemporaryDirectory() as folder:
        runs = measure(Path(folder, "journal"))
    medians_s = {name: statistics.median(entry["duration_s"] for entry in run) for name, run in runs.items()}
    unchanged, agents = runs.pop("unchanged"), Agents()
    for entry in unchanged:
        agents.add(Line(entry))
    print(f"p50 of {len(unchanged)} requests. Unchanged: {medians_s['unchanged']:.2f} s\n")
    print("| Change | Estimated, s | Measured, s | Error |\n|---|---|---|---|")
    for name in runs:
        result, measured = WhatIf(name).result(agents["unchanged"]), medians_s[name]
        estimated, low, high = (result[f"{bound}latency_s"]["p50"] for bound in ("", "low_", "high_"))
        figures = (
            f"{estimated:.2f} ({low:.2f} to {high:.2f}) | {measured:.2f} | {estimated / measured - 1:+.1%}"
        )
        print(f"| {name} | {figures} |")


if __name__ == "__main__":
    main()
