"""Bottlenecks on the app's side, beside an engine that is idle or healthy."""

import asyncio
import contextlib
import functools
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import httpx
import mcp
from anyio.from_thread import start_blocking_portal

import meshtrace
from benchmarks.accuracy.plants import others, plant
from benchmarks.accuracy.subjects import ESSAY, Served
from tests.support import gateway, real_engines
from tests.support.pooled_clients import FAILURES, LIBRARIES

ROUTE = "/v1/chat/completions"
LLAMA = ("llama-server",)
_MCP_SERVER = """
import time
from mcp.server import MCPServer
server = MCPServer("rates", log_level="ERROR")
@server.tool()
def look_up(seconds: float) -> str:
    time.sleep(seconds)
    return "6%"
server.run()
"""


def question(engine, **fields):
    messages = [{"role": "user", "content": ESSAY}]
    return {"model": engine.model, "messages": messages, "max_tokens": 12, "temperature": 0, **fields}


def for_each(libraries, kind, verdict, **options):
    def register(works):
        for library in libraries:
            mark = plant(f"{kind}, {library}", LLAMA, verdict, app_side=True, small_too=False, **options)
            mark(functools.partial(works, library))

    return register


@for_each(LIBRARIES, "slow way", ("transport", "slow_link"))
def _(library, engine, setup):
    with gateway.in_a_process(engine.server.url) as url, LIBRARIES[library]() as post:
        gateway.set_faults(url, delay_s=0.75 * setup.lacks("shorter_path"))
        while True:
            yield lambda: post(url + ROUTE, question(engine))


@for_each(LIBRARIES, "lost SYN", ("transport", "slow_link"))
def _(library, engine, setup):
    """As when a name's first address does not answer."""
    with gateway.in_a_process(engine.server.url) as url, LIBRARIES[library]() as post:
        while True:
            gateway.set_faults(url, jam=setup.lacks("faster_connect"))
            yield lambda: post(url + ROUTE, question(engine))


@for_each(LIBRARIES, "full pool", ("admission", "connection_pool"))
def _(library, engine, setup):
    connections = 1 if setup.lacks("larger_pool") else 2
    with gateway.in_a_process(engine.server.url) as url, LIBRARIES[library](connections) as post:
        while True:
            with others(1, lambda: post(f"{url}/wait/1", {})):
                yield lambda: post(url + ROUTE, question(engine))


@for_each(LIBRARIES, "two 429s", ("admission", "retries"), names="429")
def _(library, engine, setup):
    with gateway.in_a_process(engine.server.url) as url, LIBRARIES[library]() as post:
        while True:
            gateway.set_faults(url, refusals=2 * setup.lacks("no_retries"))
            yield lambda: post(url + ROUTE, question(engine))


@for_each(LIBRARIES, "dead engine", ("admission", "retries"), names="model_calls_failed")
def _(library, engine, setup):
    url = engine.server.url if setup.control else f"http://127.0.0.1:{real_engines.free_port()}"

    def apologise():
        with contextlib.suppress(*FAILURES):
            post(url + ROUTE, question(engine))

    with LIBRARIES[library]() as post:
        while True:
            yield apologise


@for_each(LIBRARIES, "vector store", ("other", "slow_dependency"), names="127.0.0.1:")
def _(library, engine, setup):
    with gateway.in_a_process(engine.server.url) as url, LIBRARIES[library]() as post:
        seconds = 0 if setup.control else setup.halved_by("faster_dependency", 1.5)
        while True:
            yield lambda: (
                post(f"{url}/wait/{seconds}", {}),
                post(engine.server.url + ROUTE, question(engine)),
            )


@for_each(["httpx"], "calls in turn", ("other", "slow_dependency"), names="one after another")
def _(library, engine, setup):
    threads = 1 if setup.lacks("parallel_dependency") else 4
    with gateway.in_a_process(engine.server.url) as url, LIBRARIES[library]() as post:

        def work():
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(post, [f"{url}/wait/{0 if setup.control else 0.3}"] * 4, [{}] * 4))
            post(engine.server.url + ROUTE, question(engine))

        while True:
            yield work


def parse_report():
    time.sleep(1.5)


def _beside_a_block(loop, setup, work):
    """The block is another task's, which belongs to no request."""

    async def block():
        await asyncio.sleep(0.02)
        if setup.lacks("unblock_loop"):
            parse_report()

    while True:
        other = loop.create_task(block())
        yield lambda: loop.run_until_complete(work())
        loop.run_until_complete(other)


@for_each(["httpx", "aiohttp"], "block in a call", ("other", "event_loop_blocked"), names="parse_report")
def _(library, engine, setup):
    async def start():
        if library == "httpx":
            return httpx.AsyncClient(trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))
        return aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True))

    async def call():
        response = await client.post(engine.server.url + ROUTE, json=question(engine, stream=True))
        await (response.aread() if library == "httpx" else response.read())

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        client = loop.run_until_complete(start())
        try:
            yield from _beside_a_block(loop, setup, call)
        finally:
            loop.run_until_complete(client.aclose() if library == "httpx" else client.close())


@for_each(["asyncio"], "block in a tool", ("tool", "event_loop_blocked"), names="parse_report")
def _(_library, engine, setup):
    async def work():
        async with meshtrace.tool("look_up"):
            await asyncio.sleep(0.05)
        await asyncio.to_thread(engine.ask, tokens=12)

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        yield from _beside_a_block(loop, setup, work)


@for_each(LIBRARIES, "tool loop", ("tool", "slow_tool"), names="look_up", healthy_control=False)
def _(library, _engine, setup):
    parameters = {"type": "object", "properties": {"key": {"enum": ["rate"]}}, "required": ["key"]}
    tools = [{"type": "function", "function": {"name": "look_up", "parameters": parameters}}]
    seconds = 0 if setup.control else setup.halved_by("faster_tool", 4)
    with real_engines.llama_server_with_tools() as server, LIBRARIES[library]() as post:
        body = question(Served("llama-server", server), tools=tools)

        def loop():
            reply = post(server.url + ROUTE, body | {"tool_choice": "required", "max_tokens": 60})
            asked = reply["choices"][0]["message"]
            time.sleep(seconds)
            result = {"role": "tool", "tool_call_id": asked["tool_calls"][0]["id"], "content": "6%"}
            post(
                server.url + ROUTE,
                body | {"messages": [*body["messages"], asked, result], "tool_choice": "none"},
            )

        while True:
            yield loop


@for_each(["mcp"], "call_tool", ("tool", "slow_tool"), names="look_up")
def _(_library, engine, setup):
    seconds = 0 if setup.control else setup.halved_by("faster_tool", 1.5)
    server = mcp.StdioServerParameters(command=sys.executable, args=["-c", _MCP_SERVER])
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(mcp.Client(server)) as client,
        contextlib.suppress(GeneratorExit),  # The client's task group would take it for a failure.
    ):
        while True:
            yield lambda: (
                portal.call(client.call_tool, "look_up", {"seconds": seconds}),
                engine.ask(tokens=12),
            )
