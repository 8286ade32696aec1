"""Whatever a client and an engine do, the proxy between them shows to neither, and counts each model call."""

import contextlib
import hashlib
import itertools
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.proxied import proxy
from tests.support.scrapes import until

KEEP_THE_CONNECTION = ("length", "chunks", "continue", "early")
END_THE_CONNECTION = ("until close", "early and close", "cut off", "reset", "switch")


class Request(NamedTuple):
    method: bytes = b"POST"
    target: bytes = b"/api/chat"
    offer: bytes | None = None
    padding: int = 0
    is_chunked: bool = False
    reply: str = "length"

    def encode(self):
        fields = [b"Host: localhost", b"User-Agent: curl", b"X-Reply: " + self.reply.encode()]
        fields += [b"Connection: Upgrade", b"Upgrade: " + self.offer] if self.offer else []
        fields += [b"Expect: 100-continue"] * (self.reply == "continue")
        body = b'{"model": "smol", "padding": "%s"}' % (b"x" * self.padding) * (self.method == b"POST")
        if body and self.is_chunked:
            fields.append(b"Transfer-Encoding: chunked")
            body = b"5;a=b\r\n%s\r\n%X\r\n%s\r\n0\r\nX-Sum: 1\r\n\r\n" % (body[:5], len(body) - 5, body[5:])
        elif body:
            fields.append(b"Content-Length: %d" % len(body))
        return b"\r\n".join((b"%s %s HTTP/1.1" % (self.method, self.target), *fields, b"", body))


class Engine(BaseHTTPRequestHandler):
    """Each reply holds a hash of all the bytes of its request, and ends in a line of its own."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_expect_100(self):
        self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        return True

    def answer(self):
        how, write = self.headers.get("X-Reply", "length"), self.wfile.write
        self.server.model_calls += self.command == "POST" and self.path.startswith("/api/chat")
        self.close_connection = how in END_THE_CONNECTION
        if how.startswith("early"):
            closing = b"Connection: close\r\n" * self.close_connection
            write(b"HTTP/1.1 413 Too Large\r\n%sContent-Length: 0\r\nX: END\r\n\r\n" % closing)
        seen = self.raw_requestline + repr(self.headers.items()).encode() + self.body()
        head = b"HTTP/1.1 200 OK\r\nX-Seen: %s\r\n" % hashlib.sha256(seen).hexdigest().encode()
        if how.startswith("early"):
            return
        if how == "switch":
            write(b"HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: echo\r\nX: END\r\n\r\n")
            write(hashlib.sha256(seen + self.rfile.read()).digest())
        elif self.close_connection:
            write(head + b"Content-Length: 99\r\n" * (how != "until close") + b"\r\nEND\r\n")
            if how == "reset":
                self.server.may_reset.wait(20)
                reset(self.connection)
                self.rfile.close()
        elif self.command == "HEAD":
            write(head + b"Content-Length: 99\r\nX: END\r\n\r\n")
        elif how == "chunks":
            write(head + b"Transfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n")
            write(b"0\r\nX: END\r\n\r\n")
        else:
            write(head + b"Content-Length: 5\r\n\r\nEND\r\n")

    do_GET = do_HEAD = do_POST = answer

    def body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        lines = []
        while (line := self.rfile.readline()) not in (b"\r\n", b""):
            lines.append(line)
        return b"".join(lines)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    model_calls = 0
    may_reset = threading.Event()

    def shutdown_request(self, request):
        """As a good server does, it reads what is left, so that its last reply is not lost to a reset."""
        with request, contextlib.suppress(OSError):
            request.shutdown(socket.SHUT_WR)
            while request.recv(2**16):
                pass

    def handle_error(self, *_):
        """Clients hang up on purpose."""


def reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def converse(port, requests, is_pipelined, ending, cuts):
    """All that the client receives."""
    received, last = b"", requests[-1]

    def read_until(replies):
        nonlocal received
        with contextlib.suppress(ConnectionResetError):
            while received.count(b"END\r\n") < replies and (data := client.recv(2**16)):
                received += data

    Server.may_reset.clear()
    with socket.create_connection(("127.0.0.1", port), timeout=20) as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for number, request in enumerate(requests):
            read_until(0 if is_pipelined else number)
            data = request.encode()
            if number == len(requests) - 1:
                data += b"\x81 not HTTP" * (last.reply == "switch")
                if ending == "half-close in the body" and last.method == b"POST":
                    data = data.rpartition(b'"}')[0]
            bounds = sorted({0, len(data), *(cut % len(data) for cut in cuts)})
            for start, end in itertools.pairwise(bounds):
                client.sendall(data[start:end])
        if ending.startswith("half-close"):
            client.shutdown(socket.SHUT_WR)
        read_until(len(requests))
        Server.may_reset.set()
        if ending == "reset":
            reset(client)
            return received.rpartition(b"END\r\n")[0]
        with contextlib.suppress(OSError):
            client.shutdown(socket.SHUT_WR)
        read_until(len(requests) + 1)
    return received


def requests_with(replies):
    return st.builds(
        Request,
        st.sampled_from([b"POST", b"POST", b"GET", b"HEAD"]),
        st.sampled_from([b"/api/chat", "/api/chat?q=café".encode(), b"/other?a=%20|{}"]),
        st.sampled_from([None, None, b"TLS/1.2", b"websocket"]),
        st.sampled_from([0, 3000, 300_000]),
        st.booleans(),
        st.sampled_from(replies),
    ).filter(lambda one: one.method != b"HEAD" or one.reply in KEEP_THE_CONNECTION)


@pytest.mark.parametrize("loop", ["uvloop", "asyncio"])
def test_the_client_and_the_engine_see_what_they_see_without_the_proxy(tmp_path, loop):
    if loop == "asyncio":
        (tmp_path / "uvloop.py").write_text("raise ImportError")
    engine, proxied_calls = Server(("127.0.0.1", 0), Engine), []
    threading.Thread(target=engine.serve_forever, args=(0.01,), daemon=True).start()

    @settings(max_examples=200)
    @given(
        earlier=st.lists(requests_with(KEEP_THE_CONNECTION), max_size=3),
        last=requests_with(KEEP_THE_CONNECTION + END_THE_CONNECTION),
        is_pipelined=st.booleans(),
        ending=st.sampled_from(["close", "half-close", "half-close in the body", "reset"]),
        cuts=st.lists(st.integers(0, 400), max_size=3),
    )
    @example(
        earlier=[Request(b"GET", offer=b"TLS/1.2")],
        last=Request(),
        is_pipelined=False,
        ending="close",
        cuts=[],
    )
    def compare(earlier, last, **behaviour):
        direct = converse(engine.server_port, [*earlier, last], **behaviour)
        calls_before = engine.model_calls
        assert converse(before.port, [*earlier, last], **behaviour) == direct
        proxied_calls.append(engine.model_calls - calls_before)

    with (
        engine,
        proxy(f"http://127.0.0.1:{engine.server_port}", tmp_path / "j", PYTHONPATH=str(tmp_path)) as before,
    ):
        try:
            compare()
            until(lambda: before.counted() >= sum(proxied_calls), 60)
            assert before.counted() == sum(proxied_calls) > 100
            assert not before.counted("meshtrace_dropped_total", reason="internal_error")
        finally:
            engine.shutdown()
