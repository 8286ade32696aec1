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
from meshtrace.engines import gguf
from meshtrace.report import what_if
from tests.support import real_engines

_ROUNDS = 8
BASE = {"tool_s": 1.0, "lines": 16, "tokens": 96}


def answer(name, engine, tool_s, lines, tokens):
    with meshtrace.request(name):
        with meshtrace.tool("rates"):
            time.sleep(tool_s)
        engine.ask(statement(lines) + ESSAY, tokens)


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        real_engines.llama_server() as eight_bits,
        real_engines.llama_server(kind="Q4_K_M") as four_bits,
    ):
        engine, smaller = Served("llama-server", eight_bits), Served("llama-server", four_bits)
        size = gguf.read_facts(real_engines.gguf("Q4_K_M")).step_bytes
        variants = {
            "base": (engine, BASE),
            "tool rates twice as fast": (engine, BASE | {"tool_s": 0.5}),
            "half the output tokens": (engine, BASE | {"tokens": 48}),
            "half the prompt tokens": (engine, BASE | {"lines": 7}),  # The question and its template stay.
            f"weights of {size / 1e6:.0f}MB": (smaller, BASE),
        }
        engine.ask(), smaller.ask()
        meshtrace.init(journal=Path(folder, "journal"))
        order = random.Random(1)
        for _ in range(_ROUNDS):  # Interleaved, so that a drift of the machine falls on all alike.
            for name in order.sample(list(variants), len(variants)):
                answer(name, variants[name][0], **variants[name][1])
        meshtrace.shutdown()
        entries = [json.loads(line) for line in Path(folder, "journal").read_text().splitlines()]

    base = [entry for entry in entries if entry["name"] == "base"]
    print(f"Medians of {_ROUNDS}. Unchanged: {statistics.median(one['duration_s'] for one in base):.2f} s\n")
    print("| Change | Estimated, s | Measured, s | Error |\n|---|---|---|---|")
    for name in list(variants)[1:]:
        estimated = statistics.median(map(what_if.parse(name).duration_s, base))
        measured = statistics.median(entry["duration_s"] for entry in entries if entry["name"] == name)
        print(f"| {name} | {estimated:.2f} | {measured:.2f} | {estimated / measured - 1:+.1%} |")


if __name__ == "__main__":
    main()
