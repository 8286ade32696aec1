"""Sets `bench --replay` and `tune` against real clients on real engines. It needs an idle machine."""

import argparse
import itertools
import json
import os
import random
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import meshtrace
from benchmarks.advice import servers
from meshtrace.engines.launch import Launch
from meshtrace.report.percentiles import nearest_rank

CORES = len(os.sched_getaffinity(0))
ENGINES = ("llama-server", "ollama", "vllm")
MISCONFIGURED = [
    ("llama-server", {"--no-cache-prompt": ""}),
    ("llama-server", {"--threads": 1}),
    ("ollama", {"OLLAMA_KEEP_ALIVE": 0}),
    ("llama-server", {"--no-cache-prompt": "", "--ubatch-size": 2}),
    ("llama-server", {"--threads": 1, "--no-cache-prompt": ""}),
]
_RULES = "".join(f"Rule {number}: answer question {number} politely, and in full. " for number in range(12))
_USERS = 3
_LOOSER = 1.75  # The objective, against the recorded p95.
_numbers = itertools.count()


def real_clients(client, users, turns, think_s):
    """People who chat, with one system prompt. Gives each turn's latency."""
    run = next(_numbers)

    def chat(user):
        draw, latencies_s = random.Random(user), []
        history = [{"role": "system", "content": f"Desk {run}. {_RULES}"}]
        for _ in range(turns):
            time.sleep(draw.uniform(0, 2 * think_s))
            paid = " ".join(f"I paid {draw.randrange(999)} for food." for _ in range(draw.randint(1, 5)))
            history.append({"role": "user", "content": f"{paid} Write me a long guide to saving."})
            started = time.monotonic()
            with meshtrace.request("chat", session=f"{run}-{user}"):
                answer = client.chat(history, draw.randint(12, 28))
            latencies_s.append(time.monotonic() - started)
            history.append({"role": "assistant", "content": answer})
        return latencies_s

    with ThreadPoolExecutor(users) as pool:
        return sorted(itertools.chain(*pool.map(chat, range(users))))


def record(client, journal, *shape):
    client.chat([{"role": "user", "content": "Hi"}], 1)
    meshtrace.init(journal=journal, console=False)
    real_clients(client, *shape)
    meshtrace.shutdown()


def command(*words):
    done = subprocess.run(
        [sys.executable, "-m", "meshtrace", *map(str, words)], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def fidelity(engine, folder, turns):
    journal, shape = folder / f"{engine}.jsonl", (turns, 3.0 if engine == "vllm" else 1.5)
    with servers.started(engine, servers.healthy(engine)) as client:
        record(client, journal, _USERS, *shape)

        def replay(*flags):
            output = folder / f"replay-{next(_numbers)}"
            return command("bench", "--replay", journal, "--json", "--output", output, *flags)

        found = replay()
        recorded, (replayed,) = found["recorded"], found["runs"]
        figures = {name: [one["latency_s"][name] for one in (recorded, replayed)] for name in ("p50", "p95")}
        figures["cache hits"] = [one["cache_hit_share"] for one in (recorded, replayed)]
        for name, (real, made) in figures.items():
            error = (
                f"{real:.3f} recorded, {made:.3f} replayed, {made / real - 1:+.0%}"
                if real and made
                else "unknown"
            )
            print(f"{engine}, {name}: {error}", flush=True)

        slo_s = _LOOSER * recorded["latency_s"]["p95"]
        predicted = round(_USERS * (replay("--slo", f"{slo_s:.3f}s")["capacity"]["load"] or 0))

        def meets(users):
            return nearest_rank(real_clients(client, users, *shape), 95) <= slo_s

        reached = max(predicted, 1)
        if meets(reached):
            while meets(reached + 1):
                reached += 1
        else:
            reached = next((users for users in range(reached - 1, 0, -1) if meets(users)), 0)
        print(f"{engine}, users within {slo_s:.2f} s: {predicted} predicted, {reached} reached", flush=True)


def speed(engine, launch):
    """Of real clients, in requests for each second of latency."""
    with servers.started(engine, launch) as client:
        client.chat([{"role": "user", "content": "Hi"}], 1)
        return 1 / statistics.mean(real_clients(client, 1, 10, 0))


def tune(engine, launch, journal, folder):
    words = shlex.split(str(launch))
    return command("tune", journal, "--json", "--output", folder / f"tune-{next(_numbers)}", "--", *words)


def tuning(folder, repeats):
    journals = {engine: folder / f"short-{engine}.jsonl" for engine in ("llama-server", "ollama")}
    for engine, journal in journals.items():
        with servers.started(engine, servers.healthy(engine)) as client:
            record(client, journal, 1, 4, 0.05)
    for engine, wrong in MISCONFIGURED:
        launch = servers.healthy(engine)
        for name, value in wrong.items():
            launch = launch.with_setting(name, str(value))
        found = tune(engine, launch, journals[engine], folder)
        tuned = Launch.from_words(shlex.split(found["command"]))
        for name, value in found["request_options"].items():
            tuned = tuned.with_setting(name, value)
        before, after, best = (speed(engine, one) for one in (launch, tuned, servers.healthy(engine)))
        claimed = f"{found['gain']['share']:.0%}" if found["improved"] else "none"
        print(f"{engine} {wrong}: from {before / best:.0%} to {after / best:.0%} of the best; gain {claimed}")
        print(
            *(f"    {one['change']['name']}: {one['result']}" for one in found["trials"]),
            sep="\n",
            flush=True,
        )
    engines = itertools.islice(itertools.cycle(journals), repeats)
    claims = [tune(one, servers.healthy(one), journals[one], folder)["improved"] for one in engines]
    print(f"From a good configuration, it claimed a gain in {sum(claims)} of {repeats} runs")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=[*ENGINES, "tune"], help=f"of {', '.join(ENGINES)} and tune"
    )
    parser.add_argument("--turns", type=int, default=7, help="of each conversation")
    parser.add_argument("--repeats", type=int, default=20, help="of tune on a good configuration")
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := arguments.keep or Path(scratch)).mkdir(exist_ok=True)
        for part in arguments.parts:
            if part == "tune":
                tuning(folder, arguments.repeats)
            else:
                fidelity(part, folder, arguments.turns)


if __name__ == "__main__":
    main()
