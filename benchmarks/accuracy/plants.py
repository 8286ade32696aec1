"""Bottlenecks whose cause is known because we put it there.

Each plant is a generator of the work for one request. It asks its `Setup` which actions have not been taken
yet, so the same code gives the planted request, its control, and the request after an action.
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
from dataclasses import dataclass, field
from pathlib import Path

import meshtrace
from benchmarks.accuracy import limits, registry, rivals
from benchmarks.accuracy.subjects import ESSAY, Served
from meshtrace.diagnosis.readings.observe import ENGINE_PHASES
from tests.support import real_engines

IN_TURN = ("ollama", "llama-server")
BATCHING = ("llama-server-4", "vllm")
LONE = (*IN_TURN, "transformers", "vllm")
# Whether memory or arithmetic binds a healthy decode depends on the host, and cannot be planted.
HEALTHY = (("decode", "saturated"), ("decode", "compute"))
RIVALS_CAUSES = ("overload", "batching", "prefill_interference")
CONVERSATIONS = 12
_FEW_TOKENS = 6  # For a plant outside decode, whose own phase must be the longest.
_random = random.Random()


@dataclass
class Setup:
    size: float = 1
    control: bool = False  # Every planted cause is removed.
    taken: str | None = None  # The id of an action.
    offered: set[str] = field(default_factory=set)  # The actions that the plant knows how to take.

    def lacks(self, action):
        self.offered.add(action)
        return not self.control and self.taken != action

    def halved_by(self, action, amount):
        self.offered.add(action)
        return amount * self.size / (2 if self.taken == action else 1)

    def rivals(self, count):
        """How many are left. On a CPU the limit is one call, and one more replica halves the callers."""
        left = {"move_agent": 0, "separate_prompts": 0, "limit_agent": 1, "more_replicas": (count - 1) // 2}
        self.offered |= left.keys()
        return 0 if self.control else left.get(self.taken, count)

    def tokens(self, engine, times=1):
        return max(round(engine.short_tokens * times * self.size), 6)

    def lines(self, count):
        return round(self.halved_by("shorter_context", count))


@dataclass(frozen=True)
class Plant:
    kind: str
    engines: tuple[str, ...]
    verdicts: tuple[tuple[str, str], ...]  # The phase and the cause. With two, either counts.
    works: Callable
    mixture: bool = False  # Both causes must also be in the breakdown.
    small_too: bool = True  # It is planted again at a third of its size.
    healthy_control: bool = True  # Without the cause, the request is a plain short answer.
    app_side: bool = False
    own_server: bool = False  # It starts one, which takes long.
    names: str = ""  # What the verdict's detail or its warnings must name.

    @property
    def is_the_engine_s(self):
        return all(phase in ENGINE_PHASES for phase, _ in self.verdicts)

    @property
    def has_rivals(self):
        return self.is_the_engine_s and any(cause in RIVALS_CAUSES for _, cause in self.verdicts)


PLANTS: list[Plant] = []


def plant(kind, engines, *verdicts, **options):
    return lambda works: PLANTS.append(Plant(kind, engines, verdicts, works, **options))


def statement(lines):
    return "".join(
        f"Paid {_random.randrange(99_999)} for item {_random.randrange(999)}.\n" for _ in range(lines)
    )


@plant("long prompt", LONE, ("prefill", "compute"), healthy_control=False)
def _(engine, setup):
    lines = 0 if setup.control else setup.lines(engine.long_lines)
    while True:
        yield lambda: engine.ask(statement(lines) + ESSAY, _FEW_TOKENS)


@plant("long answer", LONE, *HEALTHY)
def _(engine, setup):
    tokens = round(setup.halved_by("shorter_answer", engine.short_tokens * (1 if setup.control else 4)))
    ask = engine.ending_after(max(tokens, 6))
    while True:
        yield ask


@plant("many turns", ("llama-server",), *HEALTHY)
def _(engine, setup):
    turns = 1 if setup.control else 3 + setup.lacks("fewer_turns")
    while True:
        yield lambda: [engine.ask(tokens=setup.tokens(engine)) for _ in range(turns)]


@plant("shifting prefix", (*IN_TURN, "vllm"), ("prefill", "prefix_cache_miss"), healthy_control=False)
def _(engine, setup):
    yield from _stamped(engine, setup)


@plant("pushed out", ("ollama",), ("prefill", "prefix_cache_miss"), small_too=False, healthy_control=False)
def _(engine, setup):
    """Conversations take turns at an engine that keeps the cache of one."""
    histories = [
        [statement(engine.long_lines // 2), "Noted."] for _ in range(1 if setup.control else CONVERSATIONS)
    ]
    for history in histories:
        engine.ask(tokens=1, history=history)
    for history in itertools.cycle(histories):
        history += [ESSAY, "1. Start."]
        yield lambda history=history: engine.ask(tokens=_FEW_TOKENS, history=history)


@plant("cached prefix", ("vllm",), ("prefill", "compute"), small_too=False, healthy_control=False)
def _(engine, setup):
    """Most of the prompt is a hit, and the rest of its last block is no miss."""
    manual, lines = statement(50), 0 if setup.control else setup.lines(16)
    while True:
        yield lambda: engine.ask(manual + statement(lines) + ESSAY, 2)


@plant("queue", IN_TURN, ("engine_queue", "overload"))
def _(engine, setup):
    def ask():
        engine.ask(tokens=setup.tokens(engine))

    while True:
        with others(setup.rivals(3), ask):
            yield ask


@plant("admission", ("ollama", "transformers"), ("admission", "overload"))
def _(engine, setup):
    ask = meshtrace.admit(threading.Semaphore(1))(lambda: engine.ask(tokens=setup.tokens(engine)))
    while True:
        with others(3 * setup.lacks("more_capacity"), ask):
            yield ask


@plant("prompts mid-answer", BATCHING, ("decode", "prefill_interference"))
def _(engine, setup):
    def long_prompt():
        time.sleep(0.2)
        engine.ask(statement(round(engine.long_lines * 1.5 * setup.size)) + ESSAY, 1)

    while True:
        with others(setup.rivals(2), long_prompt, head_start_s=0):
            yield lambda: engine.ask(tokens=setup.tokens(engine, 2) + 16)


@plant(
    "behind a prompt",
    ("vllm",),
    ("engine_queue", "prefill_interference"),
    ("prefill", "prefill_interference"),
)
def _(engine, setup):
    def long_prompt():
        engine.ask(statement(round(engine.long_lines * 2 * setup.size)) + ESSAY, 1)

    while True:
        with others(setup.rivals(1), long_prompt, head_start_s=0.15):
            yield lambda: engine.ask(tokens=6)


@plant("batch", BATCHING, ("decode", "batching"))
def _(engine, setup):
    tokens = setup.tokens(engine, 2)
    while True:
        callers = setup.rivals(engine.crowd)
        with others(callers, lambda: engine.ask(tokens=tokens + engine.crowd + 32), engine.prefill_s):
            yield lambda: engine.ask(tokens=tokens)


@plant(
    "preemption",
    ("vllm",),
    ("decode", "kv_preemption"),
    own_server=True,
    small_too=False,
    healthy_control=False,
)
def _(engine, setup):
    """Each sequence outgrows its first block. The last to arrive is evicted until the others have ended."""
    few_blocks = real_engines.vllm("--num-gpu-blocks-override", "6", "--max-model-len", "512")
    with few_blocks if setup.lacks("more_kv_memory") else contextlib.nullcontext(engine.server) as server:
        served = Served("vllm", server)
        served.ask()
        while True:
            with others(2, lambda: served.ask(statement(3) + ESSAY, 110), head_start_s=0.25):
                yield lambda: served.ask(statement(4) + ESSAY, 36, stream=True)


@plant("weight format", ("llama-server",), *HEALTHY, own_server=True, small_too=False)
def _(engine, setup):
    """Both formats have run on this host, and the slower one is in use."""
    with real_engines.llama_server(kind="F16") as server:
        both = [engine, Served("llama-server", server)]
        for one in both * 3:
            one.ask()
        chosen = sorted(both, key=lambda one: _timed(one.ask))[setup.lacks("other_format")]
        while True:
            yield lambda: chosen.ask(tokens=setup.tokens(engine, 2))


@plant("cold load", ("ollama",), ("model_load", "cold_load"), small_too=False)
def _(engine, setup):
    while True:
        if setup.lacks("keep_loaded"):
            _unload(engine)
        yield lambda: engine.ask(tokens=setup.tokens(engine, 0.5))


@plant("reload", ("ollama",), ("model_load", "reload"), small_too=False)
def _(engine, setup):
    for context in itertools.cycle((2048, 3072) if setup.lacks("same_load_options") else (2048,)):
        yield lambda context=context: engine.ask(tokens=setup.tokens(engine, 0.5), num_ctx=context)


@plant("slow tool", (*IN_TURN, "transformers"), ("tool", "slow_tool"))
def _(engine, setup):
    while True:
        yield lambda: (_slow_tool(setup, 2.4), engine.ask(tokens=setup.tokens(engine)))


@plant("tool, tiny call", ("llama-server",), ("tool", "slow_tool"), small_too=False)
def _(engine, setup):
    """No engine is faster than none, so leaving the call out tests "a faster model will not help"."""
    calls = setup.lacks("faster_engine") or setup.control
    while True:
        yield lambda: (_slow_tool(setup, 2.5), calls and engine.ask(tokens=6))


@plant("repeated tool", ("llama-server",), ("tool", "redundant_calls"))
def _(engine, setup):
    calls = 8 if setup.lacks("cache_tool") else 1
    while True:
        yield lambda: (
            [_look_up("rate", 0.15 * setup.size) for _ in range(calls)],
            engine.ask(tokens=setup.tokens(engine)),
        )


@plant("slow app code", ("ollama",), ("prompt_prep", "app_code"), names="plants.py:")
def _(engine, setup):
    @meshtrace.prompt_prep
    def rank():
        deadline = time.monotonic() + (0 if setup.control else 1.2 * setup.size)
        while time.monotonic() < deadline:
            sorted(statement(100))

    while True:
        yield lambda: (rank(), engine.ask(tokens=setup.tokens(engine)))


@plant("CPU hog", (*IN_TURN, "transformers"), ("decode", "cpu_contention"))
def _(engine, setup):
    with _hogs(max(round(os.cpu_count() * setup.size), 1) * setup.lacks("free_cores")):
        while True:
            yield lambda: engine.ask(tokens=setup.tokens(engine))


@plant("throttled download", ("ollama",), ("model_load", "download"), own_server=True, small_too=False)
def _(_engine, setup):
    with (
        tempfile.TemporaryDirectory() as models,
        real_engines.ollama(models=models) as server,
        registry.throttled(real_engines.ollama_models(), bytes_per_s=80e6) as address,
    ):
        server.model = f"{address}/library/{real_engines.MODEL}"
        engine, remote = Served("ollama", server), setup.lacks("local_model")

        def pull():
            engine.post("/api/pull", insecure=True)

        pull()
        while True:
            if not setup.control:
                _unload(engine)
            if remote:
                engine.delete()
            yield lambda: (remote and pull(), engine.ask())


@plant("CPU quota", IN_TURN, ("decode", "cpu_quota"))
def _(engine, setup):
    limited = setup.lacks("raise_cpu_limit")
    with limits.cpu(engine.server.process.pid, cores=0.5) if limited else contextlib.nullcontext():
        while True:
            yield lambda: engine.ask(tokens=setup.tokens(engine))


@plant("paging", ("llama-server",), ("decode", "paging"), own_server=True, small_too=False)
def _(_engine, setup):
    # A copy, so that its pages are read by this engine, and are charged to its limit.
    with tempfile.TemporaryDirectory(dir=real_engines.CACHE) as folder, limits.memory() as group:
        weights = Path(shutil.copy(real_engines.gguf("Q8_0"), folder))
        limits.evict(weights)
        with real_engines.llama_server(
            "--no-repack", "--cache-ram", "0", file=weights, launcher=group.launcher
        ) as server:
            engine = Served("llama-server", server)
            engine.ask()
            if setup.lacks("more_ram"):
                group.leave_room(weights.stat().st_size // 2)
            while True:
                yield lambda: engine.ask(tokens=12)


_MIXTURE = {"mixture": True, "small_too": False}


@plant("miss and hog", IN_TURN, ("prefill", "prefix_cache_miss"), ("decode", "cpu_contention"), **_MIXTURE)
def _(engine, setup):
    with _hogs(setup.lacks("free_cores"), duty=0.4):
        yield from _stamped(engine, setup, setup.tokens(engine))


@plant("tool and prompt", IN_TURN, ("tool", "slow_tool"), ("prefill", "compute"), **_MIXTURE)
def _(engine, setup):
    lines = 0 if setup.control else setup.lines(engine.long_lines)
    while True:
        yield lambda: (_slow_tool(setup, 0.8), engine.ask(statement(lines) + ESSAY))


@plant("load and repeats", ("ollama",), ("model_load", "cold_load"), ("tool", "redundant_calls"), **_MIXTURE)
def _(engine, setup):
    calls = 5 if setup.lacks("cache_tool") else 1
    while True:
        if setup.lacks("keep_loaded"):
            _unload(engine)
        yield lambda: ([_look_up("rate", 0.15) for _ in range(calls)], engine.ask())


@plant(
    "batch and prompts",
    ("llama-server-4",),
    ("decode", "batching"),
    ("decode", "prefill_interference"),
    **_MIXTURE,
)
def _(engine, setup):
    def long_prompt():
        time.sleep(0.3)
        engine.ask(statement(engine.long_lines) + ESSAY, 1)

    while True:
        with (
            others(setup.rivals(2), lambda: engine.ask(tokens=80)),
            others(setup.rivals(1), long_prompt, head_start_s=0),
        ):
            yield lambda: engine.ask(tokens=64)


def _stamped(engine, setup, tokens=None):
    manual, first = statement(setup.lines(engine.long_lines)), setup.lacks("stable_prefix")
    for turn in itertools.count():
        stamp = f"{_random.randrange(10**6)} is the ticket of turn {turn}.\n"
        prompt = stamp + manual if first else manual + stamp
        yield lambda prompt=prompt: engine.ask(prompt + ESSAY, tokens or _FEW_TOKENS)


@meshtrace.tool("look_up")
def _look_up(key, latency_s):
    time.sleep(latency_s)
    return key


def _slow_tool(setup, latency_s):
    _look_up("rate", 0.01 if setup.control else setup.halved_by("faster_tool", latency_s))


def _timed(work):
    started = time.monotonic()
    work()
    return time.monotonic() - started


def _unload(engine):
    engine.post("/api/chat", messages=[], keep_alive=0)
    while engine.loaded():
        time.sleep(0.05)


_HOG = """
import sys, time
duty = float(sys.argv[1])
while True:
    until = time.monotonic() + 0.05 * duty
    while time.monotonic() < until:
        pass
    time.sleep(0.05 * (1 - duty))
"""


@contextlib.contextmanager
def _hogs(count, duty=1):
    hogs = [subprocess.Popen([sys.executable, "-c", _HOG, str(duty)]) for _ in range(count)]
    try:
        yield
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


@contextlib.contextmanager
def others(count, ask, head_start_s=0.04):
    """Other callers, each in a request of its own."""

    def as_a_rival():
        rivals.is_a_rival.set(True)
        with contextlib.nullcontext() if rivals.RivalProcess.current else meshtrace.request(rivals.AGENT):
            ask()

    threads = [threading.Thread(target=as_a_rival) for _ in range(count)]
    for thread in threads:
        thread.start()
        time.sleep(head_start_s)
    try:
        yield
    finally:
        for thread in threads:
            thread.join()
