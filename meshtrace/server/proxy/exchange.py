"""One request and its reply, on an upstream connection of their own. A reply's bytes go on as they came."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import json
import os
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, cast

import httptools

from meshtrace.server.proxy.observer import CallObserver
from meshtrace.server.proxy.request_reader import LONGEST_HEAD_BYTES, BadRequestError, Head

READ_BYTES = 64 * 2**10  # A connection whose upstream is not reading holds about two of these.
_CONNECT_S = 10
START_OF_ANY_REPLY = b"HTTP/1."
_FIRST_PROBE_WAIT_S = 0.01  # It doubles with each byte, so the last wait ends after 1.3 s.

OwnReply = tuple[int, str, bytes]  # Its status, content type and body.
OwnRoute = Callable[[bytes], Awaitable[OwnReply]]


class Downstream(Protocol):
    """The client's connection."""

    can_write: bool

    def write(self, data: bytes) -> None: ...
    def write_a_byte_ahead(self) -> None: ...
    def reply(self, answer: OwnReply, *, keep_alive: bool, with_body: bool) -> None: ...
    def reset(self) -> None: ...
    def advance(self) -> None: ...


class TooManyConnectionsError(Exception):
    pass


@dataclass
class Upstream:
    host: str
    port: int
    tls: ssl.SSLContext | None = None
    host_header: bytes | None = None  # In place of the client's.
    most_connections: int = 2**16
    connections: set[RelayedRequest] = field(default_factory=set)


class RelayedRequest(asyncio.Protocol):
    def __init__(
        self,
        client: Downstream,
        head: Head,
        upstream: Upstream,
        own: OwnRoute | None,
        observer: CallObserver | None,
    ) -> None:
        self.keep_alive = head.keep_alive
        self.is_over = self.is_tunnel = False
        self._client, self._head, self._upstream, self._observer = client, head, upstream, observer
        self._unsent = bytearray(b"" if own else _without_http_2(head).encode(upstream.host_header))
        self._is_own = own is not None
        self._transport: asyncio.Transport | None = None
        self._parser: Any = httptools.HttpResponseParser(self)
        self._headers: dict[bytes, bytes] = {}
        self._failure: BaseException | None = None  # Why the proxy answers in the upstream's place.
        self._request_ended = asyncio.Event()
        self._has_answered = self._is_whole = self._ends_at_close = False
        self._upstream_is_full = self._client_sent_eof = self._eof_is_forwarded = False
        self._task = asyncio.get_running_loop().create_task(self._answer(own) if own else self._connect())

    # From the client

    @property
    def is_full(self) -> bool:
        return self._upstream_is_full or (len(self._unsent) >= READ_BYTES and not self._is_own)

    def send(self, data: bytes, content: bytes = b"") -> None:
        """`content` is the same part of the body, without its framing."""
        if self._observer and content:
            self._observer.request_data(content)
        if self.is_over or self._failure:  # The rest is read and dropped, so that the client sees the reply.
            return
        if self._transport is None:
            self._unsent += content if self._is_own else data
            if self._is_own and len(self._unsent) > LONGEST_HEAD_BYTES:
                raise BadRequestError(413, "the body is too long for one of the proxy's own routes")
        elif data and not (self._eof_is_forwarded or self._transport.is_closing()):
            self._transport.write(data)

    def end_request(self) -> None:
        self._request_ended.set()
        if self._observer:
            self._observer.request_ended()

    def send_eof(self) -> None:
        """The client has left, or has only closed its sending side. TCP shows both alike."""
        if self.is_tunnel:
            self._client_sent_eof = True
            self._forward_eof()
        if self._client_sent_eof or self.is_over:
            return
        self._client_sent_eof, self.keep_alive = True, False
        if self._failure or self._is_own:
            self._request_ended.set()
        elif self._request_ended.is_set() and not self._has_answered:
            self._probe_the_client(0)
        elif self._upstream.tls:  # It has no half-close.
            self.cancel()
        else:
            self._stop_observing(None)
            self._forward_eof()

    def _probe_the_client(self, index: int) -> None:
        """Sends the reply's first bytes early, one at a time. If the client has left, a write fails.

        Forwarding the EOF is not enough: Ollama may then neither answer nor close, or answer with a 500.
        """
        if self.is_over or self._failure:
            return
        if index == len(START_OF_ANY_REPLY):
            self._forward_eof()
            return
        if not self._has_answered:
            self._client.write_a_byte_ahead()
        asyncio.get_running_loop().call_later(
            _FIRST_PROBE_WAIT_S * 2**index, self._probe_the_client, index + 1
        )

    def _forward_eof(self) -> None:
        self._eof_is_forwarded = True
        if self._transport is not None and not self._transport.is_closing() and not self._upstream.tls:
            with contextlib.suppress(OSError):  # The upstream has reset it, which a read will show.
                self._transport.write_eof()

    def cancel(self) -> None:
        """Closing the connection is what makes an engine stop."""
        self.keep_alive = False
        self._end(self._failure)

    def refuse(self, error: BadRequestError) -> None:
        if not (self._has_answered or self.is_over):
            self._client.reply(error_reply(error.status, str(error)), keep_alive=False, with_body=True)
        self._end(error)

    def pace_reading(self) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self._transport.resume_reading() if self._client.can_write else self._transport.pause_reading()
            if self._observer:
                self._observer.reading(self._client.can_write)

    # The upstream connection

    async def _connect(self) -> None:
        upstream, loop = self._upstream, asyncio.get_running_loop()
        if len(upstream.connections) >= upstream.most_connections:
            self._fail(TooManyConnectionsError())
            return
        upstream.connections.add(self)
        try:
            opening = loop.create_connection(lambda: self, upstream.host, upstream.port, ssl=upstream.tls)
            await asyncio.wait_for(opening, _CONNECT_S)
        except (OSError, asyncio.TimeoutError) as error:
            has_no_descriptor = getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE)
            self._fail(TooManyConnectionsError() if has_no_descriptor else error)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self.is_over or self._failure:
            self._transport.abort()
            return
        unsent, self._unsent = self._unsent, bytearray()
        self._transport.write(unsent)
        if self._eof_is_forwarded:
            self._forward_eof()
        self._client.advance()

    def data_received(self, data: bytes) -> None:
        if self.is_over:
            return
        self._client.write(data)
        if self._parser is None:
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._parser, self._has_answered = None, True  # It is passed on until one side closes.
        if self.is_tunnel:
            self._parser = None
            self._client.advance()
        elif self._is_whole:
            self._end(None)
            self._client.advance()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.is_over or self._failure:
            return
        error = exc or ConnectionResetError("it closed the connection")
        if not self._has_answered:
            self._fail(error)
            return
        self._is_whole, self.keep_alive = self._ends_at_close and exc is None, False
        self._end(None if self._is_whole else error)
        if exc and self._ends_at_close and self._request_ended.is_set():
            self._client.reset()  # An ordinary close would say that the reply is whole.
        self._client.advance()

    def pause_writing(self) -> None:
        self._upstream_is_full = True  # The client is in `advance`, which ends by looking at this.

    def resume_writing(self) -> None:
        self._upstream_is_full = False
        asyncio.get_running_loop().call_soon(self._client.advance)

    # The reply's parser

    def on_message_begin(self) -> None:
        self._has_answered = True

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        status, headers, self._headers = self._parser.get_status_code(), self._headers, {}
        if self._is_whole or self.is_tunnel:
            return
        if status == 101 or (self._head.method == "CONNECT" and 200 <= status < 300):
            self.is_tunnel = self._ends_at_close = True
        elif status < 200:
            self._has_answered = False  # "100 Continue" is no answer yet.
            return
        else:
            self.keep_alive &= self._parser.should_keep_alive()
            self._is_whole = self._head.method == "HEAD"
            self._ends_at_close = b"content-length" not in headers and b"transfer-encoding" not in headers
        if self._observer:
            self._observer.responded(status, headers)

    def on_body(self, data: bytes) -> None:
        if self._observer and not self._is_whole:
            self._observer.response_data(data)

    def on_message_complete(self) -> None:
        self._is_whole |= self._parser.get_status_code() >= 200

    # The proxy's own replies

    def _fail(self, error: BaseException) -> None:
        if self.is_over or self._failure:
            return
        self._failure = error
        self._let_go_of_the_upstream()
        if isinstance(error, TooManyConnectionsError):
            self.keep_alive = False
            answer = error_reply(503, "it has too many open connections. Raise its limit of open files.")
        else:
            upstream = self._upstream
            answer = error_reply(502, f"no answer from {upstream.host}:{upstream.port}: {_reason(error)}")

        async def failure(_: bytes) -> OwnReply:
            return answer

        no_more_comes = self._client_sent_eof or "expect" in self._head.named
        if no_more_comes and not self._request_ended.is_set():
            self.keep_alive = False
            self._request_ended.set()
        self._task = asyncio.get_running_loop().create_task(self._answer(failure))
        self._client.advance()

    async def _answer(self, route: OwnRoute) -> None:
        await self._request_ended.wait()  # Many clients read nothing before they have sent it all.
        answer = await route(bytes(self._unsent))
        self._client.reply(answer, keep_alive=self.keep_alive, with_body=self._head.method != "HEAD")
        self._end(self._failure)
        self._client.advance()

    # The end

    def _end(self, error: BaseException | None) -> None:
        if not self.is_over:
            self.is_over, self._parser = True, None
            self._task.cancel()
            self._let_go_of_the_upstream()
            self._stop_observing(error)

    def _let_go_of_the_upstream(self) -> None:
        self._upstream.connections.discard(self)
        self._unsent, self._upstream_is_full = bytearray(), False
        if self._transport is not None:
            self._transport.abort()

    def _stop_observing(self, error: BaseException | None) -> None:
        observer, self._observer = self._observer, None
        if observer:
            observer.ended(error, whole=self._is_whole)


def error_reply(status: int, reason: str) -> OwnReply:
    """In the shape that the SDKs show to their users."""
    said = {"error": {"type": "proxy_error", "message": f"meshtrace proxy: {reason}"}}
    return status, "application/json", json.dumps(said).encode() + b"\n"


def _without_http_2(head: Head) -> Head:
    """Java's client offers it on every call, and a connection that switched could not be traced."""
    if head.named.get("upgrade") != "h2c":
        return head
    dropped = (b"upgrade", b"connection", b"http2-settings")
    return replace(head, fields=[one for one in head.fields if one[0].lower() not in dropped])


def _reason(error: BaseException) -> str:
    number = None if isinstance(error, ssl.SSLError) else getattr(error, "errno", None)
    return os.strerror(number) if number and number > 0 else str(error) or "it timed out"
