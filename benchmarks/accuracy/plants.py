"""Bottlenecks whose cause is known because we put it there.

Each plant is a generator of the work for one request. It is given `planted=False` for its control:
the same request with only that cause removed.
"""

import contextlib
import itertools
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import meshtrace
from benchmarks.accuracy import limits, registry
from benchmarks.accuracy.subjects import ESSAY, Served
from tests.support import real_engines

SERVED = ("ollama", "llama-server")
ALL = (*SERVED, "transformers")
# Whether memory or arithmetic binds a healthy decode depends on the host, and cannot be planted.
HEALTHY = ("decode", ("saturated", "compute"))
_random = random.Random(1)


@dataclass(frozen=True)
class Plant:
    kind: str
    engines: tuple[str, ...]
    phase: str
    causes: tuple[str, ...]
    works: Callable


PLANTS: list[Plant] = []


def plant(kind, engines, phase, *causes):
    return lambda works: PLANTS.append(Plant(kind, engines, phase, causes, works))


def statement(lines):
    return "".join(
        f"Paid {_random.randrange(99_999)} for item {_random.randrange(999)}.\n" for _ in range(lines)
    )


@plant("long prompt", ALL, "prefill", "compute")
def _(engine, planted):
    while True:
        yield lambda: engine.ask((statement(24) if planted else "") + ESSAY)


@plant("long answer", ALL, "decode", *HEALTHY[1])
def _(engine, planted):
    while True:
        yield lambda: engine.ask(tokens=engine.short_tokens * (4 if planted else 1))


@plant("shifting prefix", SERVED, "prefill", "prefix_cache_miss")
def _(engine, planted):
    manual = statement(24)
    for turn in itertools.count():
        stamp = f"{_random.randrange(10**6)} is the ticket of turn {turn}.\n"
        yield lambda stamp=stamp: engine.ask(stamp + manual + ESSAY if planted else manual + ESSAY)


@plant("queue", SERVED, "engine_queue", "overload")
def _(engine, planted):
    while True:
        with _others(3 if planted else 0, engine.ask):
            yield engine.ask


@plant("admission", ("ollama", "transformers"), "admission", "overload")
def _(engine, planted):
    slot = threading.Semaphore(1)
    ask = meshtrace.admit(slot)(engine.ask)
    while True:
        with _others(3 if planted else 0, ask):
            yield ask


@plant("cold load", ("ollama",), "model_load", "cold_load")
def _(engine, planted):
    while True:
        if planted:
            _unload(engine)
        yield engine.ask


@plant("reload", ("ollama",), "model_load", "reload")
def _(engine, planted):
    for context in itertools.cycle((2048, 3072) if planted else (2048,)):
        yield lambda context=context: engine.ask(num_ctx=context)


@plant("slow tool", ALL, "tool", "slow_tool")
def _(engine, planted):
    while True:
        yield lambda: (_look_up("rate", 1.5 if planted else 0.01), engine.ask())


@plant("repeated tool", ("llama-server",), "tool", "redundant_calls")
def _(engine, planted):
    while True:
        yield lambda: ([_look_up("rate", 0.15) for _ in range(8 if planted else 1)], engine.ask())


@plant("slow app code", ("ollama",), "prompt_prep", "app_code")
def _(engine, planted):
    @meshtrace.prompt_prep
    def rank():
        deadline = time.monotonic() + (1.2 if planted else 0)
        while time.monotonic() < deadline:
            sorted(statement(100))

    while True:
        yield lambda: (rank(), engine.ask())


@plant("CPU hog", ALL, "decode", "cpu_contention")
def _(engine, planted):
    hogs = [
        subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count() * planted)
    ]
    try:
        while True:
            yield engine.ask
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


@plant("throttled download", ("ollama",), "model_load", "download")
def _(_engine, planted):
    with (
        tempfile.TemporaryDirectory() as models,
        real_engines.ollama(models=models) as server,
        registry.throttled(real_engines.ollama_models(), bytes_per_s=80e6) as address,
    ):
        server.model = f"{address}/library/{real_engines.MODEL}"
        engine = Served("ollama", server)

        def pull():
            engine.post("/api/pull", insecure=True)

        pull()
        while True:
            if planted:
                _unload(engine)
                engine.delete()
            yield lambda: (planted and pull(), engine.ask())


@plant("CPU quota", SERVED, "decode", "cpu_quota")
def _(engine, planted):
    with limits.cpu(engine.server.process.pid, cores=0.5) if planted else contextlib.nullcontext():
        while True:
            yield engine.ask


@plant("paging", ("llama-server",), "decode", "paging")
def _(_engine, planted):
    # A copy, so that its pages are read by this engine, and are charged to its limit.
    with tempfile.TemporaryDirectory(dir=real_engines.CACHE) as folder, limits.memory() as group:
        weights = Path(shutil.copy(real_engines.gguf("Q8_0"), folder))
        limits.evict(weights)
        with real_engines.llama_server(
            "--no-repack", "--cache-ram", "0", file=weights, launcher=group.launcher
        ) as server:
            engine = Served("llama-server", server)
            engine.ask()
            if planted:
                group.leave_room(weights.stat().st_size // 2)
            while True:
                yield lambda: engine.ask(tokens=12)


@meshtrace.tool("look_up")
def _look_up(key, latency_s):
    time.sleep(latency_s)
    return key


def _unload(engine):
    engine.post("/api/chat", messages=[], keep_alive=0)
    while engine.loaded():
        time.sleep(0.05)


@contextlib.contextmanager
def _others(count, ask):
    """Callers who get there first."""
    threads = [threading.Thread(target=meshtrace.request("ahead")(ask)) for _ in range(count)]
    for thread in threads:
        thread.start()
        time.sleep(0.04)
    try:
        yield
    finally:
        for thread in threads:
            thread.join()
