"""meshtrace and five other tracers: the same client, the same canned engine, export to a local OTLP sink."""

import contextlib
import functools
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
_CPU_REQUESTS = 10
_LATENCY_REQUESTS = 40  # Enough that the work which a tracer puts off falls within the round.
_THINKING_S = 0.004


class _Engine(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        chunks = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["max_tokens"]
        common = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "canned"}
        token = common | {"choices": [{"index": 0, "delta": {"role": "assistant", "content": " word"}}]}
        last = common | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
        last["usage"] = {"prompt_tokens": 300, "completion_tokens": chunks, "total_tokens": 300 + chunks}
        last["timings"] = {"prompt_n": 300, "prompt_ms": 1, "predicted_n": chunks, "predicted_ms": 3}
        events = [f"data: {text}\n\n".encode() for text in (json.dumps(token), json.dumps(last), "[DONE]")]
        token_frame, *ending = (b"%x\r\n%s\r\n" % (len(event), event) for event in events)
        time.sleep(_THINKING_S)
        head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
        self.wfile.write(head + token_frame * chunks + b"".join(ending) + b"0\r\n\r\n")

    def log_message(self, *_):
        pass


def _environment(name):
    python = CACHE / "peers" / name / "bin" / "python"
    uv = [sys.executable, "-m", "uv", "--quiet"]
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


def _round(process):
    """Seconds for a request: in the caller; and of CPU, at few chunks and at many."""
    latency_s, _ = _measure(process, FEW, _LATENCY_REQUESTS)
    return latency_s, *(_measure(process, chunks, _CPU_REQUESTS)[1] for chunks in (FEW, MANY))


def _measure(process, chunks, requests):
    print(json.dumps([chunks, requests]), file=process.stdin, flush=True)
    for line in process.stdout:
        if line.startswith("round "):
            latency_s, foreground_s, background_s = json.loads(line[6:])
            return latency_s, foreground_s + background_s
    raise RuntimeError(f"{process.args[2]} has failed")


def _rounds(count):
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Engine))
        engine.handle_error = lambda *_: None
        Thread(target=engine.serve_forever, daemon=True).start()
        folder, processes, sinks = stack.enter_context(tempfile.TemporaryDirectory()), {}, {}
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
            _measure(processes[name], FEW, _CPU_REQUESTS)
            if name != "none" and len(sinks[name].spans()) < 6 * _CPU_REQUESTS:
                raise RuntimeError(f"{name} did not export a span for each request, call and tool")
        rounds, order = {name: [] for name in TRACERS}, random.Random(1)
        for _ in range(count):  # Interleaved, so that a drift of the machine falls on all alike.
            for name in order.sample(list(TRACERS), len(TRACERS)):
                rounds[name].append(_round(processes[name]))
        return rounds


def _quiet(rounds):
    """The lower quartile of each figure: a shared machine's noise only ever adds."""
    return [statistics.quantiles(column, n=4)[0] for column in zip(*rounds, strict=True)]


def _added(rounds, untraced):
    latency_s, few_s, many_s = map(operator.sub, _quiet(rounds), _quiet(untraced))
    return (many_s - few_s) / (3 * (MANY - FEW)) * 1e6, latency_s * 1e3, many_s * 1e3


def _intervals(rounds, untraced):
    """At 90%, by resampling the rounds."""
    draw = functools.partial(random.Random(1).choices, k=len(rounds))
    resampled = [_added(draw(rounds), draw(untraced)) for _ in range(1000)]
    return [statistics.quantiles(column, n=20)[::18] for column in zip(*resampled, strict=True)]


def compare(count):
    rounds = _rounds(count)
    untraced = rounds.pop("none")
    print(f"\nAdded to a request of 3 streamed calls and 2 tools, with 90% intervals, in {count} rounds\n")
    print("| Tracer | CPU for a chunk, µs | Caller's latency, ms | CPU at 200 chunks a call, ms |")
    print("|---|---|---|---|")
    added = {name: _added(own, untraced) for name, own in rounds.items()}
    for name, figures in added.items():
        spreads = zip(figures, _intervals(rounds[name], untraced), strict=True)
        cells = " | ".join(f"{figure:.1f} ({low:.1f} to {high:.1f})" for figure, (low, high) in spreads)
        print(f"| {TRACERS[name][0]} {_version(name)} | {cells} |")
    latency_s, _, many_s = _quiet(untraced)
    print(f"\nWith no tracing: {latency_s * 1e3:.1f} ms in the caller; {many_s * 1e3:.1f} ms of CPU.")

    ours = added.pop("meshtrace")
    best = [min(column) for column in zip(*added.values(), strict=True)]
    yield "Added for a streamed chunk, over the best peer's", ours[0] / best[0], 0.25
    yield "Added to the caller for a request, over the best peer's", ours[1] / best[1], 0.5
    yield "Total CPU for a request, over the best peer's", ours[2] / best[2], 1
