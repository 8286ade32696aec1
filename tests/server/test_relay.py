"""The proxy's HTTP, between two plain sockets."""

import asyncio
import contextlib
import gzip
import itertools
import json
import socket
import struct
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshtrace.server.proxy.exchange import Upstream
from meshtrace.server.proxy.observer import Observers
from meshtrace.server.proxy.relay import Relay
from tests.support.canned_engine import recorded
from tests.support.scrapes import until

BODY = b'{"model": "smol", "tools": []}'
ASK = b"POST /api/chat?x=%%20 HTTP/1.1\r\nhOsT: a\r\nAuthorization: Bearer k\r\nContent-Length: %d\r\n\r\n%s"
ASK %= len(BODY), BODY
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


class Ends:
    def __init__(self, listener, port, relay):
        self.listener, self.port, self.relay = listener, port, relay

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
def ends(request):
    loop = __import__(request.param).new_event_loop()
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_server(("127.0.0.1", 0)) as front:
        listener.settimeout(20)
        relay = Relay(Upstream(*listener.getsockname()), lambda _: None, lambda _: None)
        accepting = loop.create_task(relay.accept(front))
        (thread := threading.Thread(target=loop.run_until_complete, args=[asyncio.wait([accepting])])).start()
        try:
            yield Ends(listener, front.getsockname()[1], relay)
            until(lambda: not relay.clients and not relay.upstream.connections)
        finally:
            loop.call_soon_threadsafe(accepting.cancel)
            thread.join()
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


def test_a_client_that_leaves_cancels_the_call(ends):
    with ends.client(ASK) as client, ends.engine() as engine:
        read(engine, len(ASK))
        client.close()
        until(lambda: not ends.relay.clients)  # Although the engine neither answers nor closes.
        assert read(engine) == b""


def test_a_client_that_half_closes_gets_its_reply(ends):
    with ends.client(ASK) as client, ends.engine() as engine:
        client.shutdown(socket.SHUT_WR)
        received, interim = read(client, 1), b"HTTP/1.1 100 Continue\r\n\r\n"
        engine.sendall(interim)
        assert read(engine) == ASK
        engine.sendall(OK)
        assert received + read(client) == interim + OK


def test_a_reset_does_not_pass_for_the_end_of_a_reply_that_has_no_length(ends):
    with ends.client(ASK) as client:
        with ends.engine() as engine:
            read(engine, len(ASK))
            engine.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            read(client, 19)
            engine.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        with pytest.raises(ConnectionResetError):
            client.recv(1)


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
        assert read(engine, len(opening)) == opening
        engine.sendall(b"HTTP/1.1 101 OK\r\n\r\n\x82")
        client.sendall(b"\x83")
        assert (read(client, 20)[-1:], read(engine, 2)) == (b"\x82", b"\x81\x83")
    with (
        ends.client(ASK.replace(b"hOsT", b"Connection: Upgrade\r\nUpgrade: h2c\r\nhOsT")),
        ends.engine() as engine,
    ):
        assert read(engine, len(ASK)) == ASK


@pytest.mark.parametrize(
    ("dies", "reason"), [("before", "Connection refused"), ("during", "closed the connection")]
)
def test_a_dead_upstream_gives_502_with_the_reason(ends, dies, reason):
    if dies == "before":
        ends.listener.close()
    with ends.client(ASK.replace(b"hOsT", b"Connection: close\r\nhOsT")) as client:
        if dies == "during":
            with ends.engine() as engine:
                read(engine, len(ASK) + 19)
        head, _, body = read(client).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 502 ") and reason in json.loads(body)["error"]["message"]


@pytest.mark.parametrize(
    ("asked", "status"),
    [
        (b"\x16\x03\x01 hello", 400),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
        (b"GET / HTTP/1.1\nHost: a\n\n", 400),
        (b"POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n", 400),
        (b"POST / HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
        (b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n-1\r\n", 400),
        pytest.param(b"GET / HTTP/1.1\r\nX: " + b"a" * 2**18, 431, id="long"),
    ],
)
def test_what_is_not_http_is_refused(ends, asked, status):
    with ends.client(asked) as client:
        assert read(client).startswith(b"HTTP/1.1 %d" % status)


def test_a_huge_pipelined_head_is_not_buffered_and_is_refused_in_its_turn(ends):
    with ends.client(ASK + b"GET / HTTP/1.1\r\nX: ") as client, ends.engine() as engine:
        client.settimeout(1)
        with pytest.raises(TimeoutError):
            for _ in range(200):
                client.sendall(b"a" * 2**20)
        client.settimeout(20)
        engine.sendall(OK)
        assert read(client).startswith(OK + b"HTTP/1.1 431 ")


def test_idle_connections_make_room_for_a_new_client(ends):
    ends.relay.most_clients = 1
    with ends.client() as idle:
        until(lambda: ends.relay.clients)
        with ends.client(ASK), ends.engine() as engine:
            assert (read(engine, len(ASK)), read(idle)) == (ASK, b"")


def test_traffic_goes_on_when_the_analysis_fails(ends, monkeypatch):
    monkeypatch.setattr("meshtrace.faults.strict", False)
    ends.relay.observe = Observers(groups=None, host="", origin="").for_request
    with ends.client(ASK) as client, ends.engine() as engine:
        assert read(engine, len(ASK)) == ASK
        engine.sendall(OK)
        assert read(client, len(OK)) == OK
