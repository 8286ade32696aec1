"""meshtrace and five other tracers: the same client, the same canned engine, export to a local OTLP sink."""

import contextlib
import importlib.metadata
import json
import operator
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from typing import NamedTuple

import psutil

from tests.support.analysers import analysers
from tests.support.otlp_sink import OtlpSink
from tests.support.real_engines import CACHE
from tests.support.traced import ROOT

TRACERS = {
    "none": ("No tracing", []),
    "meshtrace": ("meshtrace", ["--editable", str(ROOT)]),
    "official": (
        "OpenTelemetry OpenAI",
        ["opentelemetry-instrumentation-openai-v2==2.4b0", "opentelemetry-util-genai<1"],
    ),
    "openinference": ("OpenInference", ["openinference-instrumentation-openai==0.1.81"]),
    "openllmetry": ("OpenLLMetry", ["opentelemetry-instrumentation-openai==0.62.4"]),
    "openlit": ("OpenLIT", ["openlit==1.45.0"]),
    "logfire": ("Logfire", ["logfire==6.2.0"]),
}
FEW, MANY = 2, 200
# How long the engine takes over a call. In the first, the app leaves a tracer's threads little idle time.
INSTANT_S, QUICK_S = 0.004, 0.025
_TURN_S = 1.5


class Cost(NamedTuple):
    """Seconds for a request."""

    app_cpu_s: float
    cpu_s: float  # Of all processes.
    caller_cpu_s: float
    caller_wait_s: float


class _Engine(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        chunks, engine_s = asked["max_tokens"], asked["temperature"]
        common = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "canned"}
        token = common | {"choices": [{"index": 0, "delta": {"role": "assistant", "content": " word"}}]}
        last = common | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
        last["usage"] = {"prompt_tokens": 300, "completion_tokens": chunks, "total_tokens": 300 + chunks}
        last["timings"] = {"prompt_n": 300, "prompt_ms": 1, "predicted_n": chunks, "predicted_ms": 3}
        events = [f"data: {text}\n\n".encode() for text in (json.dumps(token), json.dumps(last), "[DONE]")]
        token_frame, *ending = (b"%x\r\n%s\r\n" % (len(event), event) for event in events)
        self.server.calls += 1
        time.sleep(engine_s)
        head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
        self.wfile.write(head + token_frame * chunks + b"".join(ending) + b"0\r\n\r\n")

    def log_message(self, *_):
        pass


def _environment(name):
    python = CACHE / "peers" / name / "bin" / "python"
    uv = [sys.executable, "-m", "uv", "--quiet", "--cache-dir", CACHE / "uv"]
    if not python.exists():
        subprocess.run([*uv, "venv", "--python", sys.executable, python.parents[1]], check=True)
    client = f"openai=={importlib.metadata.version('openai')}"
    # Without a floor, the resolver may prefer the newest SDK beside a years-old instrumentation package.
    common = [
        "openai",
        "httpx",
        "opentelemetry-instrumentation>=0.55b0",
        "opentelemetry-sdk",
        "opentelemetry-exporter-otlp-proto-http",
    ]
    with tempfile.NamedTemporaryFile("w") as same_client:  # Whatever a peer would prefer.
        print(client, file=same_client, flush=True)
        install = ["pip", "install", "--python", python, "--override", same_client.name]
        subprocess.run([*uv, *install, *common, *TRACERS[name][1]], check=True)
    return python


def _version(name):
    package = "meshtrace" if name == "meshtrace" else TRACERS[name][1][0].partition("==")[0]
    folder = next((CACHE / "peers" / name).glob("lib/*/site-packages"))
    return next(importlib.metadata.distributions(name=package, path=[str(folder)])).version


def _turn(processes, chunks, engine_s=INSTANT_S):
    """Several processes share one core, so that each change in the machine's speed falls on all alike."""
    cores = sorted(os.sched_getaffinity(0))
    for process in processes:
        for thread in psutil.Process(process.pid).threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores if len(processes) == 1 else cores[:1])
    for process in processes:
        print(json.dumps([chunks, engine_s, _TURN_S]), file=process.stdin, flush=True)
    return [_cost(process) for process in processes]


def _cost(process):
    for line in process.stdout:
        if line.startswith("round "):
            return Cost(*json.loads(line[6:]))
    raise RuntimeError(f"{process.args[2]} has failed")


def _round(process, untraced, untraced_waits_s):
    """What a tracer adds: latency with each engine, CPU in the app and in all processes, and memory."""
    few, many = (Cost(*map(operator.sub, *_turn([process, untraced], chunks))) for chunks in (FEW, MANY))
    latencies_ms = [
        (few.caller_cpu_s + own_s - base_s) * 1e3
        for own_s, base_s in zip(_waits_s(process), untraced_waits_s, strict=True)
    ]
    own_mb, base_mb = (psutil.Process(one.pid).memory_info().rss / 1e6 for one in (process, untraced))
    cpu_ms = [one_s * 1e3 for cost in (few, many) for one_s in (cost.app_cpu_s, cost.cpu_s)]
    return *latencies_ms, *cpu_ms, own_mb - base_mb


def _waits_s(process):
    """Alone on the machine: the caller's time off the CPU, for the engine and for the GIL."""
    return [_turn([process], FEW, engine_s)[0].caller_wait_s for engine_s in (INSTANT_S, QUICK_S)]


def _rounds(count):
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Engine))
        engine.handle_error = lambda *_: None
        Thread(target=engine.serve_forever, daemon=True).start()
        folder, processes, sinks = stack.enter_context(tempfile.TemporaryDirectory()), {}, {}
        os.environ["XDG_CACHE_HOME"] = folder
        for name in TRACERS:
            sinks[name] = stack.enter_context(OtlpSink())
            command = [
                _environment(name),
                Path(__file__).with_name("subject.py"),
                name,
                f"http://127.0.0.1:{engine.server_port}",
            ]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            processes[name] = stack.enter_context(
                subprocess.Popen(command, env=os.environ | sinks[name].env, cwd=folder, **pipes)
            )
            engine.calls = 0
            _turn([processes[name]], FEW)
            if name != "none" and len(sinks[name].spans()) < 6 * (engine.calls // 3):
                raise RuntimeError(f"{name} did not export a span for each request, call and tool")
        untraced = processes.pop("none")
        rounds, order = {name: [] for name in processes}, random.Random(1)
        for _ in range(count):
            untraced_waits_s = _waits_s(untraced)
            for name in order.sample(list(processes), len(processes)):
                rounds[name].append(_round(processes[name], untraced, untraced_waits_s))
        (analyser,) = analysers()
        print(f"The analyser has {analyser.memory_info().rss / 1e6:.0f} MB, once for all workers.")
        return rounds


def compare(count):
    rounds = _rounds(count)
    print(f"\nAdded to a request of 3 streamed calls and 2 tools: median (quartiles) of {count} rounds\n")
    latencies = " | ".join(f"Latency with {one_s * 1e3:g} ms calls, ms" for one_s in (INSTANT_S, QUICK_S))
    cpu = " | ".join(f"CPU in {where}, {n} chunks, ms" for n in (FEW, MANY) for where in ("the app", "all"))
    print(f"| Tracer | {latencies} | {cpu} | Memory in the app, MB |")
    print("|---" * 8 + "|")
    medians = {}
    for name, added in rounds.items():
        quartiles = [statistics.quantiles(column, n=4) for column in zip(*added, strict=True)]
        medians[name] = [middle for _, middle, _ in quartiles]
        cells = " | ".join(f"{middle:.2f} ({low:.2f} to {high:.2f})" for low, middle, high in quartiles)
        print(f"| {TRACERS[name][0]} {_version(name)} | {cells} |")

    ours = medians.pop("meshtrace")
    best = map(min, zip(*medians.values(), strict=True))
    instant, quick, app_few, all_few, app_many, all_many, memory = map(operator.truediv, ours, best)
    yield f"CPU in the app's process at {MANY} chunks a call, over the best peer's", app_many, 0.5
    yield f"CPU in all processes at {MANY} chunks a call, over the best peer's", all_many, 1.2
    yield f"CPU in the app's process at {FEW} chunks a call, over the best peer's", app_few, 0.5
    yield f"CPU in all processes at {FEW} chunks a call, over the best peer's", all_few, 1.2
    yield f"Added to the caller with {INSTANT_S * 1e3:g} ms calls, over the best peer's", instant, 0.5
    yield f"Added to the caller with {QUICK_S * 1e3:g} ms calls, over the best peer's", quick, 0.5
    yield "Memory added to a worker, over the best peer's", memory, 1
