"""Most of these take real time, since the watcher reads real threads. None depends on how much."""

import asyncio
import gc
import sys
import threading
import time
from unittest.mock import Mock

import aiohttp
import httpx
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import meshtrace
from meshtrace.runtime import stacks
from meshtrace.runtime.ticks import SHORTEST_BLOCK_NS, TICK_NS, Tick
from meshtrace.runtime.watcher import Watcher
from meshtrace.tracing import loops
from tests.support.canned_engine import MESSAGES, Answer, recorded
from tests.support.traced import verdict

linux = pytest.mark.skipif(sys.platform != "linux", reason="a thread's CPU time is read only on Linux")


def rank(cpu_s=0.6):
    until = time.thread_time() + cpu_s
    while time.thread_time() < until:
        sorted(range(2000), reverse=True)


def parse_report(seconds=1.5):
    time.sleep(seconds)


def part(entry, cause):
    parts = entry["diagnosis"]["breakdown"]
    return next((one for one in parts if one["cause"] == cause), {"seconds": 0, "detail": ""})


def named(entries, name):
    (entry,) = (one for one in entries if one["name"] == name)
    return entry


def test_slow_code_is_named_with_its_file_and_line(traced):
    with meshtrace.request():
        rank()
    detail = part(traced.one(), "app_code")["detail"]
    first = rank.__code__.co_firstlineno
    assert any(f"test_watcher.py:{line})" in detail for line in (first + 2, first + 3))
    assert detail.startswith("rank (") and "(/" not in detail


@pytest.mark.parametrize("path", ["/in_a_thread", "/on_the_loop", "/in_a_task"])
def test_a_route_s_slow_code_is_named_wherever_it_runs(traced, path):
    app = FastAPI()

    def work():
        rank()
        with meshtrace.model_call("tiny"):
            pass

    async def on_the_loop():
        work()

    async def in_a_task():
        await asyncio.gather(on_the_loop())

    for route, handler in (("/in_a_thread", work), ("/on_the_loop", on_the_loop), ("/in_a_task", in_a_task)):
        app.get(route)(handler)
    TestClient(app).get(path)
    entry = traced.one()
    assert part(entry, "app_code")["detail"].startswith("rank (")
    assert not part(entry, "event_loop_blocked")["seconds"]


@linux
def test_a_sleeping_request_is_not_charged_with_another_thread_s_work(traced):
    other = threading.Thread(target=rank, args=(1,))
    other.start()
    with meshtrace.request():
        parse_report()
    other.join()
    entry = traced.one()
    assert verdict(entry)[2] == "unknown" and entry["diagnosis"]["detail"].startswith("parse_report (")


@linux
def test_waiting_for_the_gil_is_told_from_working(traced):
    others = [threading.Thread(target=rank, args=(0.5,)) for _ in range(3)]
    for thread in others:
        thread.start()
    with meshtrace.request():
        rank(0.4)
    for thread in others:
        thread.join()
    assert "waiting for the GIL" in part(traced.one(), "app_code")["detail"]


def test_garbage_collection_is_told_from_working(traced):
    heap = [[] for _ in range(3_000_000)]
    with meshtrace.request():
        until = time.thread_time() + 1
        while time.thread_time() < until:
            gc.collect()
    del heap
    assert "garbage collection" in part(traced.one(), "app_code")["detail"]


def test_a_request_that_is_not_slow_in_its_own_code_takes_no_stack_sample(engine, traced, monkeypatch):
    sampled = []
    monkeypatch.setattr(stacks, "function_on", sampled.append)
    engine.answers = [Answer(recorded("ollama-chat.json"), wait_s=0.6)]
    with httpx.Client(verify=False) as client, meshtrace.request():
        client.post(f"{engine.url}/api/chat", json={"model": "smol"})
        with meshtrace.tool():
            time.sleep(0.4)
    assert sampled == []


async def beside_a_block(work, after_s=0.02, block=parse_report):
    async def blocker():
        await asyncio.sleep(after_s)
        block()

    await asyncio.gather(meshtrace.request("victim")(work)(), meshtrace.request("culprit")(blocker)())


@pytest.mark.parametrize("library", ["httpx", "aiohttp"])
@pytest.mark.parametrize("reply", ["llama-v1-chat.json", "llama-v1-chat.stream", "ollama-v1-chat.stream"])
def test_a_block_during_a_call_is_not_the_engine_s_time(engine, traced, library, reply):
    engine.answers = [Answer(recorded(reply), wait_s=0.1)]
    url, body = f"{engine.url}/v1/chat/completions", {"model": "smol", "messages": MESSAGES}

    async def main():
        async with httpx.AsyncClient(verify=False) as client, aiohttp.ClientSession() as session:

            async def call():
                if library == "httpx":
                    await client.post(url, json=body)
                else:
                    await (await session.post(url, json=body)).read()

            await client.get(f"{engine.url}/props")
            await beside_a_block(call)

    asyncio.run(main())
    entry = named(traced.all(), "victim")
    assert verdict(entry)[2] == "event_loop_blocked"
    assert entry["diagnosis"]["detail"].startswith("parse_report (")


def test_a_block_during_a_short_tool_is_not_a_slow_tool_and_the_culprit_is_no_victim(traced):
    asyncio.run(beside_a_block(short_tool))
    entries = traced.all()
    assert verdict(named(entries, "victim")) == ("tool", "none", "event_loop_blocked")
    assert not part(named(entries, "culprit"), "event_loop_blocked")["seconds"]


@meshtrace.tool
async def short_tool():
    await asyncio.sleep(0.05)


def test_a_block_that_a_request_did_not_wait_for_costs_it_nothing(traced):
    @meshtrace.tool
    async def long_tool():
        await asyncio.sleep(1.5)

    asyncio.run(beside_a_block(long_tool, block=lambda: parse_report(0.4)))
    assert not part(named(traced.all(), "victim"), "event_loop_blocked")["seconds"]


def total():
    return sum(range(80_000_000))


@linux
def test_one_long_call_that_keeps_the_gil_is_a_block_that_no_thread_would_cure(traced):
    asyncio.run(beside_a_block(short_tool, block=total))
    entries = traced.all()
    diagnosis = named(entries, "victim")["diagnosis"]
    assert diagnosis["cause"] == "event_loop_blocked"
    assert diagnosis["detail"].startswith(("total (", "code that kept the GIL"))  # By who gets the GIL next.
    assert "in another process" in diagnosis["actions"][0]["text"]
    assert not part(named(entries, "culprit"), "event_loop_blocked")["seconds"]


@linux
def test_a_block_with_a_full_collection_in_it_is_not_laid_on_the_function_alone(traced):
    heap = [[] for _ in range(3_000_000)]

    def collect():
        list(map(gc.collect, [2] * 6))  # No bytecode runs between these, so the GIL is not let go.

    asyncio.run(beside_a_block(short_tool, block=collect))
    del heap
    diagnosis = named(traced.all(), "victim")["diagnosis"]
    assert "or a garbage collection" in diagnosis["detail"]
    assert diagnosis["actions"][0]["text"].startswith("Call gc.freeze()")


class ScriptedLoop:
    """A loop that one task has and never gives back, under a watcher whose ticks are made up."""

    def __init__(self, monkeypatch):
        self.loop, self.at_ns = Mock(), 0
        self.log = loops.LoopLog(self.loop)
        self.watcher = Watcher(Mock(open_requests=1))
        monkeypatch.setattr(loops, "by_thread", {threading.get_ident(): self.log})
        monkeypatch.setattr(asyncio, "current_task", lambda loop: self)
        monkeypatch.setattr(stacks, "span_of", lambda task: None)
        monkeypatch.setattr(stacks, "cpu_ns", lambda native_id: None)

    def tick(self, late_ms=0, collected=False):
        late_ns = late_ms * 1_000_000
        length_ns, is_kept = TICK_NS + late_ns, late_ns >= SHORTEST_BLOCK_NS
        self.at_ns += length_ns
        self.watcher._look(
            Tick(self.at_ns, length_ns, late_ns, length_ns, late_ns * collected, is_kept, is_kept)
        )

    def holders(self):
        return [(holder.start_ns // 1_000_000, holder.gil_kept_by) for holder in self.log.blocks[0].holders]


def test_a_hold_in_the_middle_of_a_block_is_not_laid_on_the_function_before_it(monkeypatch):
    scripted = ScriptedLoop(monkeypatch)
    for late_ms in (0, 0, 0, 1000):
        scripted.tick(late_ms)
    assert scripted.holders() == [(50, None), (200, "call")]


@pytest.mark.parametrize("rest_ms", [1, 400])
@pytest.mark.parametrize("goes_on", [True, False])
def test_a_collection_that_lets_go_of_the_gil_before_its_end_is_still_named(monkeypatch, rest_ms, goes_on):
    scripted = ScriptedLoop(monkeypatch)
    scripted.tick(500)
    scripted.loop.is_running.return_value = goes_on
    scripted.tick(rest_ms, collected=True)
    assert scripted.holders()[0] == (50, "call_or_collection")


def test_a_collection_after_a_block_has_no_part_in_it(monkeypatch):
    scripted = ScriptedLoop(monkeypatch)
    scripted.tick(500)
    scripted.log.beat.answered_ns = scripted.at_ns + 1
    scripted.at_ns += 10 * TICK_NS
    scripted.tick(400, collected=True)
    assert scripted.holders() == [(50, "call")]


@linux
def test_a_task_that_kept_the_gil_and_moved_on_unseen_is_a_block_without_a_name(traced, monkeypatch):
    monkeypatch.setattr(asyncio, "current_task", _hidden_from_other_threads(asyncio.current_task))
    asyncio.run(beside_a_block(short_tool, block=total))
    diagnosis = named(traced.all(), "victim")["diagnosis"]
    assert diagnosis["cause"] == "event_loop_blocked"
    assert diagnosis["detail"].startswith("code that kept the GIL")


def _hidden_from_other_threads(current_task):
    return lambda loop=None: (
        current_task(loop) if threading.current_thread() is threading.main_thread() else None
    )


@linux
def test_a_tool_whose_own_thread_keeps_the_gil_is_a_slow_tool(traced):
    @meshtrace.request()
    @meshtrace.tool
    async def add_up():
        await asyncio.to_thread(total)

    asyncio.run(add_up())
    entry = traced.one()
    assert verdict(entry)[2] == "slow_tool" and not part(entry, "event_loop_blocked")["seconds"]


def test_a_busy_loop_whose_tasks_yield_is_not_blocked(traced):
    @meshtrace.request("victim")
    @meshtrace.tool
    async def spin():
        until = time.thread_time() + 0.6
        while time.thread_time() < until:
            await asyncio.sleep(0)

    asyncio.run(spin())
    assert not part(traced.one(), "event_loop_blocked")["seconds"]


def test_a_loop_that_is_not_running_is_not_blocked(traced):
    loop = asyncio.new_event_loop()
    with meshtrace.request():
        loop.run_until_complete(short_tool())
        parse_report(0.5)
        loop.run_until_complete(short_tool())
    loop.close()
    assert not part(traced.one(), "event_loop_blocked")["seconds"]
