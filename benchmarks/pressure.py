"""What a busy app, and a long agent loop, pay for tracing: each beside the same run untraced."""

import argparse
import http.client
import json
import multiprocessing
import os
import resource
import socket
import statistics
import tempfile
import threading
import time

import meshtrace
from meshtrace import faults
from tests.support.canned_engine import recorded
from tests.support.otlp_sink import OtlpSink
from tests.support.scrapes import scrape

LOADS = ((1000, 1), (200, 100))  # Requests a second, and the kilobytes of each.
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


def under_load(port, rate, kilobytes, duration_s):
    took_s = paced(port, rate, kilobytes, duration_s)
    meshtrace.flush(60)
    counted = scrape().value("meshtrace_request_duration_seconds_count")
    shed = sum(faults.dropped().get(reason, 0) for reason in ("verdict", "queue_full"))
    return statistics.quantiles(took_s, n=100)[98], len(took_s), counted, shed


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
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000, statistics.median(beside_s)


def _subject(env, work, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        if env:
            os.environ.update(env)
            meshtrace.init(journal=f"{folder}/journal")
        result = work(*arguments)
        meshtrace.shutdown()
        return result


def in_a_process(*arguments):
    with _SPAWN.Pool(1) as pool:
        return pool.apply(_subject, arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    duration_s, listener = parser.parse_args().seconds, socket.create_server(("127.0.0.1", 0))
    _SPAWN.Process(target=instant_engine, args=(listener,), daemon=True).start()
    port = listener.getsockname()[1]
    with OtlpSink() as sink:
        print(
            "| Load | p99 untraced, ms | p99 traced, ms | Limit, ms | Throughput | Counted | With a verdict |"
        )
        print("|---|---|---|---|---|---|---|")
        for rate, kilobytes in LOADS:
            (plain_s, plain, _, _), (traced_s, made, counted, shed) = (
                in_a_process(env, under_load, port, rate, kilobytes, duration_s) for env in (None, sink.env)
            )
            times = " | ".join(f"{one_s * 1e3:.2f}" for one_s in (plain_s, traced_s, 2 * plain_s + 0.002))
            shares = f"{made / plain:.1%} | {counted / made:.1%} | {1 - shed / made:.0%}"
            print(f"| {rate:,}/s of {kilobytes} kB | {times} | {shares} |", flush=True)
        print("\n| One request, 2 kB longer each call | Peak memory, MB | Others' p50, ms |")
        print("|---|---|---|")
        for env, calls in ((sink.env, 50), (sink.env, 500), (None, 500)):
            peak_mb, beside_s = in_a_process(env, long_loop, port, calls)
            print(
                f"| {calls} calls{'' if env else ', untraced'} | {peak_mb:.0f} | {beside_s * 1e3:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
