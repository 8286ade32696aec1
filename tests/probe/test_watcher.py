"""Most of these take real time, since the watcher reads real threads. None depends on how much."""

import asyncio
import sys
import threading
import time

import aiohttp
import httpx
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import meshtrace
from meshtrace.probe import stacks
from tests.support.canned_engine import MESSAGES, Answer, recorded
from tests.support.traced import Traced, verdict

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
def test_one_long_call_that_keeps_the_gil_is_a_block(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHTRACE_ANALYSIS", "process")  # No other thread then waits for the GIL.
    traced = Traced(tmp_path / "journal")
    for _ in range(3):  # With every core taken, the watcher may get none before the loop goes on.
        asyncio.run(beside_a_block(short_tool, block=total))
        entries = traced.all()[-2:]
        diagnosis = named(entries, "victim")["diagnosis"]
        if diagnosis["cause"] == "event_loop_blocked":
            break
    assert diagnosis["cause"] == "event_loop_blocked"
    assert diagnosis["detail"].startswith("total (")
    assert not part(named(entries, "culprit"), "event_loop_blocked")["seconds"]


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
