"""What `meshtrace bench` adds to a latency of 1 s, with 256 streams at once from a canned engine."""

import asyncio
import json
import subprocess
import sys
import tempfile
import time

_STREAMS, _TOKENS = 256, 20
_TOKEN = b'data: {"choices":[{"delta":{"content":"word "}}]}\n\n'
_LAST = b'data: {"choices":[{"delta":{},"finish_reason":"length"}]}\n\ndata: [DONE]\n\n'
served_s = []


async def serve(reader, writer):
    started = time.monotonic()
    head = await reader.readuntil(b"\r\n\r\n")
    if head.startswith(b"GET"):
        writer.write(b'HTTP/1.0 200 OK\r\n\r\n{"data": [{"id": "canned"}]}')
    else:
        await reader.readexactly(int(head.lower().partition(b"content-length:")[2].split()[0]))
        writer.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
        for token in range(1, _TOKENS + 1):
            await asyncio.sleep(started + token / _TOKENS - time.monotonic())
            writer.write(_TOKEN + (_LAST if token == _TOKENS else b""))
        served_s.append(time.monotonic() - started)
    writer.close()


async def main():
    server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=1024)
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "meshtrace",
            "bench",
            "--json",
            "--output",
            folder,
            "--requests",
            "2560",
        ]
        command += [
            "--url",
            f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}",
            "--concurrency",
            str(_STREAMS),
        ]
        command += ["--input-tokens", "512", "--output-tokens", str(_TOKENS)]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, check=True)
    (cell,) = json.loads(done.stdout)["cells"]
    served_s.sort()
    print(f"{cell['attempted']} requests, {cell['errors']} errors; warnings: {cell['warnings'] or 'none'}")
    for percent in (50, 95, 99):
        seen_s, own_s = cell["latency_s"][f"p{percent}"], served_s[len(served_s) * percent // 100]
        print(f"p{percent}: {seen_s:.4f} s against {own_s:.4f} s: {seen_s / own_s - 1:+.2%} (target 2%)")


asyncio.run(main())
