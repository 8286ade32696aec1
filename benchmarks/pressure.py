"""What a busy app, and a long agent loop, pay for tracing: each beside the same run untraced."""

import argparse
import contextlib
import http.client
import itertools
import json
import multiprocessing
import os
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

import meshtrace
from tests.support.analysers import own_analyser
from tests.support.canned_engine import recorded
from tests.support.otlp_sink import OtlpSink
from tests.support.real_engines import free_port
from tests.support.scrapes import scrape
from tests.support.traced import ROOT

LOADS = ((1000, 1), (200, 100))  # Requests a second, and the kilobytes of each.
RELEASE = "6ceba5b"  # The last that analysed inside the app.
_SPAWN = multiprocessing.get_context("spawn")


def instant_engine(listener):
    reply = recorded("ollama-chat.json", total_duration=3000, prompt_eval_duration=1000, eval_duration=1000)
    reply = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (
        len(reply),
        reply,
    )

    def serve(connection):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with connection, connection.makefile("rb") as reader:
            length = 0
            for line in reader:
                if line.lower().startswith(b"content-length"):
                    length = int(line.split()[1])
                elif line == b"\r\n":
                    reader.read(length)
                    connection.sendall(reply)
                    length = 0

    while True:
        threading.Thread(target=serve, args=listener.accept()[:1], daemon=True).start()


def ask(connection, messages):
    connection.request("POST", "/api/chat", json.dumps({"model": "smol", "messages": messages}).encode())
    connection.getresponse().read()


def text(number, kilobytes):
    return f"Paid {number:07} for an item. " * (kilobytes * 1000 // 26)


def paced(port, rate, kilobytes, duration_s, stop=None):
    """A late request delays the next, as in one worker of a server. Gives each one's seconds."""
    connection, took_s, began = http.client.HTTPConnection("127.0.0.1", port), [], time.monotonic()
    while (now := time.monotonic()) < began + duration_s and not (stop and stop.is_set()):
        due = began + len(took_s) / rate
        time.sleep(max(due - now, 0))
        with meshtrace.request("answer"):
            ask(connection, [{"role": "user", "content": text(len(took_s), kilobytes)}])
        took_s.append(time.monotonic() - max(due, now))  # With the wait to wake up.
    return took_s


def pin(process, cores):
    for thread in process.threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


def under_load(port, rate, kilobytes, duration_s, apart):
    """`apart`: the analyser's core, where it is kept from that of the app and the engine."""
    if apart and "MESHTRACE_JOURNAL" in os.environ:
        pin(own_analyser(), apart)
    took_s = paced(port, rate, kilobytes, duration_s)
    meshtrace.flush(60)
    page, journal = scrape(), Path(os.environ.get("MESHTRACE_JOURNAL", os.devnull))
    counts = [
        page.value(f"{name}_duration_seconds_count")
        for name in ("meshtrace_request", "gen_ai_client_operation")
    ]
    is_exact = {*counts, journal.read_bytes().count(b"\n")} == {len(took_s)}
    explained = page.value("meshtrace_bottleneck_requests_total")
    return statistics.quantiles(took_s, n=100)[98], len(took_s), is_exact, explained


def long_loop(port, calls):
    stop, beside_s = threading.Event(), []
    other = threading.Thread(target=lambda: beside_s.extend(paced(port, 20, 1, 600, stop)))
    other.start()
    connection, messages = http.client.HTTPConnection("127.0.0.1", port), []
    with meshtrace.request("agent"):
        for turn in range(calls):
            messages.append({"role": "user", "content": text(turn, 2)})
            ask(connection, messages)
            time.sleep(0.02)
    meshtrace.flush(60)
    stop.set()
    other.join()
    analyser_mb = own_analyser().memory_info().rss / 1e6 if "MESHTRACE_JOURNAL" in os.environ else 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000, analyser_mb, statistics.median(beside_s)


def _subject(env, work, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        if env:
            os.environ.update(env, MESHTRACE_JOURNAL=f"{folder}/journal")
            meshtrace.init()
        result = work(*arguments)
        meshtrace.shutdown()
        return result


def in_a_process(*arguments):
    with _SPAWN.Pool(1) as pool:
        return pool.apply(_subject, arguments)


def most_verdicts_per_s(package, folder, first_rate):
    """The offered rate grows by a quarter until fewer than 99% of the requests get a verdict."""
    rate, best = first_rate, 0
    while True:
        arguments = (Path(folder, f"journal-{rate}"), free_port(), rate, 10)
        command = [sys.executable, Path(__file__).with_name("verdict_rate.py"), *map(str, arguments)]
        env = os.environ | {"PYTHONPATH": str(package), "XDG_CACHE_HOME": folder}
        per_s, share = json.loads(subprocess.check_output(command, env=env, stderr=subprocess.DEVNULL))
        best, rate = max(best, per_s), rate * 5 // 4
        if share < 0.99:
            return best


def verdict_rates():
    with tempfile.TemporaryDirectory() as earlier, tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "meshtrace"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        then, now = most_verdicts_per_s(earlier, earlier, 48), most_verdicts_per_s(ROOT, folder, 200)
    print(f"\nVerdicts a second for calls of 300 chunks: {now:.0f}, and {then:.0f} in 0.1.0. ", end="")
    print(f"That is {now / then:.1f} times as many; the target is 10.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    duration_s, listener = parser.parse_args().seconds, socket.create_server(("127.0.0.1", 0))
    (engine := _SPAWN.Process(target=instant_engine, args=(listener,), daemon=True)).start()
    cores = sorted(os.sched_getaffinity(0))
    port = listener.getsockname()[1]
    with OtlpSink() as sink:
        print(
            "| Load | p99 untraced, ms | p99 traced, ms | Limit, ms | Throughput | Counts | With a verdict |"
        )
        print("|---|---|---|---|---|---|---|")
        for apart, (rate, kilobytes) in itertools.product((cores[-1:], None), LOADS):
            for process in (psutil.Process(), psutil.Process(engine.pid)):  # The app inherits this.
                pin(process, cores[:-1] if apart else cores)
            (plain_s, plain, _, _), (traced_s, made, is_exact, explained) = (
                in_a_process(env, under_load, port, rate, kilobytes, duration_s, apart)
                for env in (None, sink.env)
            )
            times = " | ".join(f"{one_s * 1e3:.2f}" for one_s in (plain_s, traced_s, 1.5 * plain_s + 0.001))
            shares = f"{made / plain:.1%} | {'exact' if is_exact else 'WRONG'} | {explained / made:.0%}"
            load = f"{rate:,}/s of {kilobytes} kB{', cores apart' if apart else ''}"
            print(f"| {load} | {times} | {shares} |", flush=True)
        print("\n| One request, 2 kB longer each call | App's peak, MB | Analyser, MB | Others' p50, ms |")
        print("|---|---|---|---|")
        for env, calls in ((sink.env, 50), (sink.env, 500), (None, 500)):
            peak_mb, analyser_mb, beside_s = in_a_process(env, long_loop, port, calls)
            print(
                f"| {calls} calls{'' if env else ', untraced'} | {peak_mb:.0f} | {analyser_mb:.0f} | "
                f"{beside_s * 1e3:.2f} |",
                flush=True,
            )
    verdict_rates()


if __name__ == "__main__":
    main()
