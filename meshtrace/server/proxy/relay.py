"""Passes HTTP between a client and the upstream. A reply's bytes go on as they came."""

from __future__ import annotations

import asyncio
import json
import os
import ssl
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, Protocol, cast

import httptools

_LONGEST_HEAD_BYTES = 128 * 2**10
_IDLE_S = 120  # For a connection with no request on it, or with half of one's head.
_CONNECT_S = 10


@dataclass
class Head:
    method: str
    target: bytes
    version: str
    fields: list[tuple[bytes, bytes]]
    named: dict[str, str] = field(init=False)  # By their names in lower case.

    def __post_init__(self) -> None:
        self.named = {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in self.fields}

    def encode(self, host: bytes | None = None) -> bytes:
        lines = [b"%s %s HTTP/%s" % (self.method.encode(), self.target, self.version.encode())]
        lines += [
            b"%s: %s" % (name, host if host and name.lower() == b"host" else text)
            for name, text in self.fields
        ]
        return b"\r\n".join((*lines, b"", b""))


class Observer(Protocol):
    """None of these may raise."""

    def request_data(self, data: bytes) -> None: ...
    def request_ended(self) -> None: ...
    def responded(self, status: int, headers: dict[bytes, bytes]) -> None: ...
    def response_data(self, data: bytes) -> None: ...
    def reading(self, resumed: bool) -> None: ...
    def ended(self, error: BaseException | None, *, whole: bool) -> None: ...


@dataclass
class Upstream:
    host: str
    port: int
    tls: ssl.SSLContext | None = None
    host_header: bytes | None = None  # In place of the client's.


OwnReply = tuple[int, str, bytes]


@dataclass
class Relay:
    upstream: Upstream
    observe: Callable[[Head], Observer | None]
    own_route: Callable[[Head], Callable[[bytes], Awaitable[OwnReply]] | None]
    clients: set[Client] = field(default_factory=set)
    draining: bool = False

    def drain(self) -> None:
        self.draining = True
        for client in tuple(self.clients):
            client.close_if_idle()


class Client(asyncio.Protocol):
    """One client's connection. Its requests go upstream one at a time, each on a connection of its own."""

    transport: asyncio.Transport

    def __init__(self, relay: Relay) -> None:
        self.relay = relay
        self.can_write = True
        self._parser: Any = httptools.HttpRequestParser(self)
        self._exchanges: deque[_Exchange] = deque()
        self._incoming: _Exchange | None = None  # The one whose request is being read.
        self._tunnel: _Exchange | None = None
        self._upgrade: Head | None = None
        self._target = b""
        self._fields: list[tuple[bytes, bytes]] = []
        self._head_bytes = 0
        self._idle: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.relay.clients.add(self)
        self._wait_for_a_request()

    def data_received(self, data: bytes) -> None:
        if self._tunnel:
            self._tunnel.send(data)
            return
        try:
            self._parser.feed_data(data)
            self._head_bytes += 0 if self._incoming or self._exchanges else len(data)
            if self._head_bytes > _LONGEST_HEAD_BYTES:
                self._refuse(431, "the request's head is too long")
        except httptools.HttpParserUpgrade as upgrade:
            self._switch(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            self._refuse(400, f"the request is not valid HTTP/1.1: {error}")

    def connection_lost(self, exc: Exception | None) -> None:
        self.relay.clients.discard(self)
        if self._idle:
            self._idle.cancel()
        while self._exchanges:
            self._exchanges.pop().cancel()
        self._parser = self._incoming = self._tunnel = None  # They refer back to this.

    def pause_writing(self) -> None:
        self._set_writable(False)

    def resume_writing(self) -> None:
        self._set_writable(True)

    def close_if_idle(self) -> None:
        if not self._exchanges:
            self.transport.close()

    def pace_reading(self) -> None:
        is_full = len(self._exchanges) > 1 or any(one.is_full for one in self._exchanges)
        if not self.transport.is_closing():
            self.transport.pause_reading() if is_full else self.transport.resume_reading()

    def reply(self, status: int, content_type: str, body: bytes, keep_alive: bool) -> None:
        head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Type: {content_type}\r\n"
        head += (
            f"Content-Length: {len(body)}\r\nConnection: {'keep-alive' if keep_alive else 'close'}\r\n\r\n"
        )
        if not self.transport.is_closing():
            self.transport.write(head.encode() + body)

    def finished(self, keep_alive: bool) -> None:
        """The oldest exchange has."""
        self._exchanges.popleft()
        if not keep_alive or self.relay.draining:
            self.transport.close()
            return
        self.pace_reading()
        if self._exchanges:
            self._exchanges[0].start()
        else:
            self._wait_for_a_request()

    # The parser's calls

    def on_message_begin(self) -> None:
        self._target, self._fields = b"", []

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name, value))

    def on_headers_complete(self) -> None:
        parser, fields, self._fields = self._parser, self._fields, []
        head = Head(parser.get_method().decode(), self._target, parser.get_http_version(), fields)
        if parser.should_upgrade():
            self._upgrade = head
        else:
            self._incoming = self._begin(head, parser.should_keep_alive())

    def on_body(self, data: bytes) -> None:
        if self._incoming:
            self._incoming.add_body(data)

    def on_message_complete(self) -> None:
        if self._incoming:
            self._incoming.end_body(trailers=self._fields)
        self._incoming = None

    def _begin(self, head: Head, keep_alive: bool, *, tunnel: bool = False) -> _Exchange:
        self._head_bytes = 0
        if self._idle:
            self._idle.cancel()
        self._exchanges.append(exchange := _Exchange(self, head, keep_alive, tunnel))
        if len(self._exchanges) == 1:
            exchange.start()
        else:
            self.pace_reading()
        return exchange

    def _switch(self, rest: bytes) -> None:
        head, self._upgrade = self._upgrade, None
        assert head
        if (
            head.named.get("upgrade") == "h2c"
        ):  # Java's client offers it on every call, and no engine takes it.
            dropped = (b"upgrade", b"connection", b"http2-settings")
            head.fields = [one for one in head.fields if one[0].lower() not in dropped]
            self._parser = httptools.HttpRequestParser(self)
            self.data_received(head.encode() + rest)
        else:
            self._tunnel = self._begin(head, False, tunnel=True)
            self._tunnel.send(rest)

    def _refuse(self, status: int, reason: str) -> None:
        if not any(one.has_answered for one in self._exchanges):
            self.reply(status, *_error(reason), keep_alive=False)
        self.transport.close()

    def _set_writable(self, can_write: bool) -> None:
        self.can_write = can_write
        if self._exchanges:
            self._exchanges[0].pace_reading()

    def _wait_for_a_request(self) -> None:
        self._idle = asyncio.get_running_loop().call_later(_IDLE_S, self.transport.close)


class _Exchange(asyncio.Protocol):
    """One request and its reply, and the protocol of the upstream connection that carries them."""

    def __init__(self, client: Client, head: Head, keep_alive: bool, tunnel: bool) -> None:
        relay = client.relay
        self.has_answered = False
        self._client, self._head, self._keep_alive = client, head, keep_alive
        self._own = None if tunnel else relay.own_route(head)
        self._observer = None if tunnel or self._own else relay.observe(head)
        self._is_chunked = "chunked" in head.named.get("transfer-encoding", "").lower() and not self._own
        self._unsent = bytearray(b"" if self._own else head.encode(relay.upstream.host_header))
        self._parser: Any = None if tunnel else httptools.HttpResponseParser(self)
        self._upstream: asyncio.Transport | None = None
        self._task: asyncio.Task[None] | None = None
        self._headers: dict[bytes, bytes] = {}
        self._is_sent = asyncio.Event()
        self._is_whole = self._is_over = self._upstream_is_full = self._ends_at_close = False

    @property
    def is_full(self) -> bool:
        return self._upstream_is_full or len(self._unsent) > _LONGEST_HEAD_BYTES

    def start(self) -> None:
        self._task = asyncio.get_running_loop().create_task(self._answer() if self._own else self._connect())

    def cancel(self) -> None:
        """The client has left. Closing the connection is what makes an engine stop."""
        self._end(None, tell_the_client=False)

    def send(self, data: bytes) -> None:
        if self._is_over:  # It was answered early. The rest is read and dropped, so the client sees that.
            return
        if self._upstream is None:
            self._unsent += data
            if self._own and self.is_full:
                self._client.transport.close()
            elif self.is_full:
                self._client.pace_reading()
        elif not self._upstream.is_closing():
            self._upstream.write(data)

    def add_body(self, data: bytes) -> None:
        self.send(b"%x\r\n%s\r\n" % (len(data), data) if self._is_chunked else data)
        if self._observer:
            self._observer.request_data(data)

    def end_body(self, trailers: list[tuple[bytes, bytes]]) -> None:
        if self._is_chunked:
            self.send(b"0\r\n%s\r\n" % b"".join(b"%s: %s\r\n" % one for one in trailers))
        self._is_sent.set()
        if self._observer and self._task:
            self._observer.request_ended()

    def pace_reading(self) -> None:
        if self._upstream is not None and not self._upstream.is_closing():
            self._upstream.resume_reading() if self._client.can_write else self._upstream.pause_reading()
            if self._observer:
                self._observer.reading(self._client.can_write)

    async def _answer(self) -> None:
        assert self._own
        await self._is_sent.wait()
        self._client.reply(*await self._own(bytes(self._unsent)), self._keep_alive)
        self._task, self._is_whole, self.has_answered = None, True, True
        self._end(None)

    async def _connect(self) -> None:
        upstream, loop = self._client.relay.upstream, asyncio.get_running_loop()
        if self._observer and self._is_sent.is_set():  # It was read whole while it waited for its turn.
            self._observer.request_ended()
        try:
            opening = loop.create_connection(lambda: self, upstream.host, upstream.port, ssl=upstream.tls)
            await asyncio.wait_for(opening, _CONNECT_S)
        except (OSError, asyncio.TimeoutError) as error:
            self._task = None
            self._end(error)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._upstream = cast(asyncio.Transport, transport)
        if self._is_over:
            self._upstream.abort()
            return
        unsent, self._unsent = self._unsent, bytearray()
        self._upstream.write(unsent)
        self._client.pace_reading()
        if not self._client.can_write:
            self.pace_reading()

    def data_received(self, data: bytes) -> None:
        if self._is_over or self._client.transport.is_closing():
            return
        was_answering, self.has_answered = self.has_answered, True
        self._client.transport.write(data)
        if self._parser is not None:
            try:
                self._parser.feed_data(data)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade):
                self._parser = None  # It is passed on until one side closes.
            if self._is_whole:
                self._end(None)
            elif (
                self._parser is not None
                and not was_answering
                and self._parser.get_status_code() in range(100, 200)
            ):
                self.has_answered = False  # "100 Continue" is no answer yet.

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_whole |= self._ends_at_close and exc is None
        self._keep_alive = False
        self._end(None if self._is_whole else exc or ConnectionResetError("it closed the connection"))

    def pause_writing(self) -> None:
        self._upstream_is_full = True
        self._client.pace_reading()

    def resume_writing(self) -> None:
        self._upstream_is_full = False
        self._client.pace_reading()

    # The parser's calls

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        status, headers, self._headers = self._parser.get_status_code(), self._headers, {}
        if status >= 200:
            self._keep_alive &= self._parser.should_keep_alive()
            self._is_whole = self._head.method == "HEAD"
            self._ends_at_close = b"content-length" not in headers and b"transfer-encoding" not in headers
            if self._observer:
                self._observer.responded(status, headers)

    def on_body(self, data: bytes) -> None:
        if self._observer:
            self._observer.response_data(data)

    def on_message_complete(self) -> None:
        self._is_whole |= self._parser.get_status_code() >= 200

    def _end(self, error: BaseException | None, *, tell_the_client: bool = True) -> None:
        if self._is_over:
            return
        self._is_over, self._parser = True, None
        if self._upstream is not None:
            self._upstream.abort()
        elif self._task is not None:
            self._task.cancel()
        if self._observer:
            self._observer.ended(error, whole=self._is_whole)
        if tell_the_client and not self._client.transport.is_closing():
            if error is not None and not self.has_answered:
                upstream = self._client.relay.upstream
                reason = f"no answer from {upstream.host}:{upstream.port}: {_reason(error)}"
                self._keep_alive = self._keep_alive and self._head.method != "HEAD"
                self._client.reply(502, *_error(reason), self._keep_alive)
                self._is_whole = True
            self._client.finished(self._keep_alive and self._is_whole)


def _reason(error: BaseException) -> str:
    number = None if isinstance(error, ssl.SSLError) else getattr(error, "errno", None)
    return os.strerror(number) if number and number > 0 else str(error) or "it timed out"


def _error(reason: str) -> tuple[str, bytes]:
    """In the shape that the SDKs show to their users."""
    said = {"error": {"type": "proxy_error", "message": f"meshtrace proxy: {reason}"}}
    return "application/json", json.dumps(said).encode() + b"\n"
