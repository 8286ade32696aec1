"""What `meshtrace proxy` adds, beside a direct connection, nginx and LiteLLM; and what `top` costs."""

import argparse
import asyncio
import contextlib
import http.client
import json
import multiprocessing
import os
import secrets
import socket
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import uvloop

from tests.support import real_engines
from tests.support.analysers import analysers
from tests.support.proxied import proxy
from tests.support.terminal import Terminal

STREAMS, TOKENS_PER_S = 500, 50
_KEY = f"sk-{secrets.token_hex(32)}"  # LiteLLM does not start without one.
_HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {_KEY}"}
_NGINX = """daemon off; master_process off; pid {folder}/pid; error_log /dev/null;
events {{ worker_connections 4096; }}
http {{ access_log off; server {{ listen 127.0.0.1:{port} backlog=1024;
    location / {{ proxy_pass {upstream}; proxy_http_version 1.1; proxy_buffering off; }} }} }}"""


def _chunk(**choice):
    frame = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "smol", "choices": [choice]}
    event = f"data: {json.dumps(frame)}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(event), event)


_TOKEN = _chunk(index=0, delta={"role": "assistant", "content": " word"})
_END = _chunk(index=0, delta={}, finish_reason="stop") + b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n"
_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def _body(tokens):
    messages = [{"role": "user", "content": "Project INR 25 lakh for five years at 6%. " * 20}]
    return json.dumps({"model": "smol", "messages": messages, "stream": True, "max_tokens": tokens}).encode()


def engine(listener):
    """The first token at once, and the others at a steady pace."""
    streams = {}

    class Stream(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport, self.asked = transport, b""

        def data_received(self, data):
            self.asked += data
            if not self.asked.startswith(b"POST"):
                self.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
                self.transport.close()
            elif self.asked.endswith(b"}") and b"max_tokens" in self.asked:
                streams[self] = json.loads(self.asked.partition(b"\r\n\r\n")[2])["max_tokens"]
                self.asked = b""
                self.transport.write(_HEAD + _TOKEN)

    async def serve():
        await asyncio.get_running_loop().create_server(Stream, sock=listener, backlog=1024)
        due = time.monotonic()
        while True:
            due += 1 / TOKENS_PER_S
            await asyncio.sleep(due - time.monotonic())
            for stream, left in list(streams.items()):
                if left > 1 and not stream.transport.is_closing():
                    streams[stream] -= 1
                    stream.transport.write(_TOKEN)
                elif streams.pop(stream) and not stream.transport.is_closing():
                    stream.transport.write(_END)

    uvloop.run(serve())


def first_token_s(connection):
    began = time.perf_counter()
    connection.request("POST", "/v1/chat/completions", _body(1), _HEADERS)
    reply = connection.getresponse()
    assert reply.status == 200 and b" word" in reply.readline()
    took_s = time.perf_counter() - began
    reply.read()
    return took_s


async def many_streams(port, process, duration_s):
    """Tokens delivered over those due, the share of a core, and the memory at each third of the time."""
    tokens, body = [0], _body(10 * TOKENS_PER_S)
    headers = _HEADERS | {"Host": "127.0.0.1", "Content-Length": len(body)}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    asked = f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n".encode() + body

    class Reader(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport
            transport.write(asked)

        def data_received(self, data):
            tokens[0] += data.count(b" word")
            if data.endswith(b"0\r\n\r\n"):
                self.transport.write(asked)

    opened = []
    for _ in range(STREAMS):
        opened.append((await asyncio.get_running_loop().create_connection(Reader, "127.0.0.1", port))[0])
        await asyncio.sleep(10 / STREAMS)
    processes = [process, *analysers()] if "meshtrace" in process.cmdline() else [process]

    def used_s():
        return sum(sum(one.cpu_times()[:2]) for one in processes)

    tokens[0], began, cpu_s, sizes = 0, time.monotonic(), used_s(), []
    for _ in range(3):
        await asyncio.sleep(duration_s / 3)
        sizes.append(f"{sum(one.memory_info().rss for one in processes) / 1e6:.0f}")
    took_s = time.monotonic() - began
    figures = tokens[0] / (took_s * STREAMS * TOKENS_PER_S), (used_s() - cpu_s) / took_s
    for transport in opened:
        transport.abort()
    return *figures, ", ".join(sizes)


@contextlib.contextmanager
def _other_proxy(command_for, path):
    port = real_engines.free_port()
    url = f"http://127.0.0.1:{port}"
    env = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MASTER_KEY": _KEY, "OPENAI_API_KEY": "none"}
    with real_engines.serving(command_for(port), url + path, env, 300) as process:
        yield real_engines.Server(url, process)


def _pin(pid, cores):
    for thread in psutil.Process(pid).threads():
        os.sched_setaffinity(thread.id, cores)


def compare(folder, duration_s):
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    (
        canned := multiprocessing.get_context("spawn").Process(target=engine, args=(listener,), daemon=True)
    ).start()
    upstream = f"http://127.0.0.1:{listener.getsockname()[1]}"

    def nginx(port):
        (folder / "nginx.conf").write_text(_NGINX.format(folder=folder, port=port, upstream=upstream))
        return ["nginx", "-c", folder / "nginx.conf"]

    def litellm(port):
        program = real_engines.python_program("litellm-proxy", "litellm", "litellm[proxy]")
        options = f"--model openai/smol --alias smol --api_base {upstream}/v1 --host 127.0.0.1 --port {port}"
        return [program, *options.split(), "--telemetry", "False"]

    with contextlib.ExitStack() as stack:
        ways = {
            "Direct": real_engines.Server(upstream, canned),
            "nginx": stack.enter_context(_other_proxy(nginx, "/")),
            "meshtrace proxy": stack.enter_context(proxy(upstream, folder / "journal")),
            "LiteLLM": stack.enter_context(_other_proxy(litellm, "/health/liveliness")),
        }
        connections = {name: http.client.HTTPConnection("127.0.0.1", way.port) for name, way in ways.items()}
        turns = [[first_token_s(connection) for connection in connections.values()] for _ in range(220)][20:]
        first_ms = {
            name: statistics.median(times) * 1e3
            for name, times in zip(ways, zip(*turns, strict=True), strict=True)
        }

        print("| Way | First token, ms | Added, ms | Tokens delivered | Of a core | Memory, MB |")
        print("|---|---|---|---|---|---|")
        own_core, *others = sorted(os.sched_getaffinity(0))
        for pid in (os.getpid(), canned.pid):
            _pin(pid, others)
        for name, way in ways.items():
            if name != "Direct":
                _pin(way.process.pid, [own_core])
            delivered, core, sizes = uvloop.run(
                many_streams(way.port, psutil.Process(way.process.pid), duration_s)
            )
            cost = "| " if name == "Direct" else f"{core:.0%} | {sizes}"
            added_ms = first_ms[name] - first_ms["Direct"]
            print(
                f"| {name} | {first_ms[name]:.2f} | {added_ms:.2f} | {delivered:.1%} | {cost} |", flush=True
            )
        _pin(os.getpid(), [own_core, *others])


def top(folder, duration_s):
    lines = (folder / "journal").read_bytes().splitlines(keepends=True)[:1000]
    with (folder / "large").open("wb") as large:
        while large.tell() < 256 * 2**20:
            large.writelines(lines)
        large.flush()
        began = time.monotonic()
        with Terminal("top", large.name, columns=160, lines=48) as shown:
            shown.shows("Bound by")
            opened_s, process = time.monotonic() - began, psutil.Process(shown.process.pid)
            cpu_s, began = sum(process.cpu_times()[:2]), time.monotonic()
            while time.monotonic() - began < duration_s:
                large.writelines(lines[:10])
                large.flush()
                shown.text()
                time.sleep(1)
            core = (sum(process.cpu_times()[:2]) - cpu_s) / (time.monotonic() - began)
    print(
        f"\ntop, on 256 MiB that grow by 10 requests a second: open in {opened_s:.2f} s, {core:.1%} of a core"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="for each way's streams, and for top")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        compare(Path(name), arguments.seconds)
        top(Path(name), arguments.seconds)
