"""The proxy's HTTP, between two plain sockets."""

import asyncio
import contextlib
import gzip
import itertools
import json
import socket
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshtrace import tracing
from meshtrace.server.proxy.grouping import Groups
from meshtrace.server.proxy.observer import CallObserver
from meshtrace.server.proxy.relay import Client, Relay, Upstream
from tests.support.canned_engine import recorded
from tests.support.scrapes import until

BODY = b'{"model": "smol", "tools": []}'
ASK = b"POST /api/chat?x=%%20 HTTP/1.1\r\nhOsT: a\r\nAuthorization: Bearer k\r\nContent-Length: %d\r\n\r\n%s"
ASK %= len(BODY), BODY
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


class Ends:
    def __init__(self, listener, port):
        self.listener, self.port = listener, port

    def client(self, data=b""):
        made = socket.create_connection(("127.0.0.1", self.port), timeout=20)
        made.sendall(data)
        return made

    def engine(self):
        made = self.listener.accept()[0]
        made.settimeout(20)
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return made


@pytest.fixture(params=["uvloop", "asyncio"])
def ends(request, traced):
    loop = __import__(request.param).new_event_loop()
    groups = Groups(tracing.active, 0, 0)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(20)
        port = listener.getsockname()[1]
        relay = Relay(
            Upstream("127.0.0.1", port),
            lambda head: CallObserver(groups, head, "", "http://127.0.0.1:1"),
            lambda _: None,
        )
        server = loop.run_until_complete(loop.create_server(lambda: Client(relay), "127.0.0.1", 0))
        (thread := threading.Thread(target=loop.run_forever)).start()
        yield Ends(listener, server.sockets[0].getsockname()[1])
        until(lambda: not relay.clients)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()
        loop.run_until_complete(asyncio.sleep(0))
        loop.close()


def read(connection, count=None):
    """So many bytes, or all until it closes."""
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while (count is None or len(data) < count) and (
            more := connection.recv(count - len(data) if count else 2**16)
        ):
            data += more
    return data


def cut(data, places):
    bounds = sorted({0, len(data), *(place % (len(data) + 1) for place in places)})
    return [data[start:end] for start, end in itertools.pairwise(bounds)]


PLACES = st.lists(st.integers(0, 5000), max_size=6)


@st.composite
def replies(draw):
    body = draw(
        st.sampled_from([recorded("ollama-chat.stream"), recorded("llama-v1-chat.stream")])
        | st.binary(max_size=300)
    )
    head = b"HTTP/1.1 %d Any\r\nX-Odd:  spaced \r\nConnection: close\r\n" % draw(
        st.sampled_from([200, 404, 500])
    )
    if draw(st.booleans()):
        head, body = (
            head + b"Content-Encoding: gzip\r\n",
            gzip.compress(body) if draw(st.booleans()) else body,
        )
    chunks = b"".join(b"%x;x=1\r\n%s\r\n" % (len(one), one) for one in cut(body, draw(PLACES)))
    reply = draw(
        st.sampled_from(
            [
                head + b"Content-Length: %d\r\n\r\n%s" % (len(body), body),
                head + b"Transfer-Encoding: chunked\r\n\r\n%s0\r\nX-Trailer: 1\r\n\r\n" % chunks,
                head + b"\r\n" + body,
                b"not HTTP " + body,
            ]
        )
    )
    return reply[: draw(st.none() | st.integers(1, len(reply)))]


@settings(max_examples=120)
@given(reply=replies(), reply_places=PLACES, request_places=PLACES)
def test_the_client_gets_the_same_bytes_for_any_chunking_encoding_and_early_close(
    ends, reply, reply_places, request_places
):
    with ends.client() as client:
        for piece in cut(ASK, request_places):
            client.sendall(piece)
        with ends.engine() as engine:
            assert read(engine, len(ASK)) == ASK
            for piece in cut(reply, reply_places):
                engine.sendall(piece)
                assert read(client, len(piece)) == piece  # At once, before the next is sent.
        assert read(client) == b""


def test_a_client_that_leaves_cancels_the_call(ends, traced):
    with ends.client(ASK) as client, ends.engine() as engine:
        read(engine, len(ASK))
        client.close()
        assert read(engine) == b""
    assert [entry["outcome"] for entry in until(traced.all)] == ["cancelled"]


def test_a_slow_reader_holds_the_engine_up_and_fills_no_buffer(ends):
    with ends.client(ASK) as client, ends.engine() as engine:
        engine.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        engine.settimeout(1)
        sent = 0
        with pytest.raises(TimeoutError):
            while sent < 256 * 2**20:
                sent += engine.send(b"\n" * 2**16)
        engine.shutdown(socket.SHUT_WR)
        assert len(read(client, sent + 19)) == sent + 19


def test_requests_on_one_connection_keep_their_order_and_a_head_has_no_body(ends):
    head, chunked = (
        b"HEAD / HTTP/1.1\r\nHost: a\r\n\r\n",
        b"PUT /b HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n",
    )
    with ends.client(head + chunked + ASK) as client:
        for asked, reply in ((head, OK[:-2]), (chunked, b"HTTP/1.1 100 Continue\r\n\r\n" + OK), (ASK, OK)):
            with ends.engine() as engine:
                assert read(engine, len(asked)) == asked
                engine.sendall(reply)
                assert read(client, len(reply)) == reply


def test_a_websocket_passes_through_and_an_offer_of_http_2_is_left_out(ends):
    opening = b"GET /realtime HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
    with ends.client(opening + b"\x81") as client, ends.engine() as engine:
        assert read(engine, len(opening) + 1) == opening + b"\x81"
        engine.sendall(b"HTTP/1.1 101 OK\r\n\r\n\x82")
        client.sendall(b"\x83")
        assert (read(client, 20)[-1:], read(engine, 1)) == (b"\x82", b"\x83")
    with (
        ends.client(ASK.replace(b"hOsT", b"Connection: Upgrade\r\nUpgrade: h2c\r\nhOsT")),
        ends.engine() as engine,
    ):
        assert read(engine, len(ASK)) == ASK


@pytest.mark.parametrize(
    ("dies", "reason"), [("before", "Connection refused"), ("during", "closed the connection")]
)
def test_a_dead_upstream_gives_502_with_the_reason(ends, traced, dies, reason):
    if dies == "before":
        ends.listener.close()
    with ends.client(ASK.replace(b"hOsT", b"Connection: close\r\nhOsT")) as client:
        if dies == "during":
            with ends.engine() as engine:
                read(engine, len(ASK) + 19)
        head, _, body = read(client).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 502 ") and reason in json.loads(body)["error"]["message"]
    assert until(traced.all)[0]["diagnosis"]["warnings"] == ["model_calls_failed"]


@pytest.mark.parametrize(
    ("asked", "status"), [(b"\x16\x03\x01 hello", 400), (b"GET / HTTP/1.1\r\nX: " + b"a" * 2**18, 431)]
)
def test_what_is_not_http_is_refused(ends, asked, status):
    with ends.client() as client:
        with contextlib.suppress(OSError):
            client.sendall(asked)
        assert read(client, 12) in (b"HTTP/1.1 %d" % status, b"" if status == 431 else None)


def test_traffic_goes_on_when_the_analysis_fails(ends, monkeypatch):
    monkeypatch.setattr("meshtrace.faults.strict", False)
    monkeypatch.setattr(Groups, "join", None)
    with ends.client(ASK) as client, ends.engine() as engine:
        assert read(engine, len(ASK)) == ASK
        engine.sendall(OK)
        assert read(client, len(OK)) == OK
