"""The clients' connections. Each one's requests are read and answered one at a time."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import cast

from meshtrace.server.proxy.exchange import (
    READ_BYTES,
    START_OF_ANY_REPLY,
    OwnReply,
    OwnRoute,
    RelayedRequest,
    Upstream,
    error_reply,
)
from meshtrace.server.proxy.observer import CallObserver
from meshtrace.server.proxy.request_reader import LONGEST_HEAD_BYTES, BadRequestError, Head, RequestReader

_IDLE_S = 120  # For a connection with no request on it, or with half of one's head.
_LINGER_S = 2
_ACCEPT_RETRY_S = 0.05
_SIGNAL_WAIT_S = 15  # The sidecar's manifest delays the proxy's SIGTERM by 5 s.
_SHORTEST_IDLE_S = 1  # A newer connection is about to send its request.


@dataclass
class Relay:
    upstream: Upstream
    observe: Callable[[Head], CallObserver | None]
    own_route: Callable[[Head], OwnRoute | None]
    most_clients: int = 2**16
    clients: set[Client] = field(default_factory=set)
    draining: bool = False
    read_buffer: memoryview = field(default_factory=lambda: memoryview(bytearray(READ_BYTES)))

    async def accept(self, listener: socket.socket) -> None:
        """Not the loop's own server, which resets new clients when it has no descriptor. These wait."""
        loop = asyncio.get_running_loop()
        opening: set[asyncio.Task[object]] = set()
        listener.setblocking(False)
        while True:
            with contextlib.suppress(OSError):
                if len(self.clients) + len(opening) < self.most_clients:
                    try:
                        connection, _ = listener.accept()  # A burst is taken in one turn of the loop.
                    except BlockingIOError:
                        connection, _ = await loop.sock_accept(listener)
                    opening.add(task := loop.create_task(self._open(connection)))
                    task.add_done_callback(opening.discard)
                    continue
                self._close_idle_clients(_SHORTEST_IDLE_S)
            await asyncio.sleep(_ACCEPT_RETRY_S)

    async def _open(self, connection: socket.socket) -> None:
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(lambda: Client(self), connection)
        except OSError:  # The client has reset it already.
            connection.close()

    def drain(self) -> None:
        self.draining = True
        self._close_idle_clients(0)

    async def wait_until_drained(self) -> None:
        """Gives up if no signal comes: Kubernetes also stops an engine alone, to restart it."""
        deadline = time.monotonic() + _SIGNAL_WAIT_S
        while self.upstream.connections if self.draining else time.monotonic() < deadline:
            await asyncio.sleep(0.05)

    def _close_idle_clients(self, idle_s: float) -> None:
        for client in tuple(self.clients):
            if client.idle_since is not None and time.monotonic() - client.idle_since >= idle_s:
                client.transport.close()


class Client(asyncio.BufferedProtocol):
    transport: asyncio.Transport

    def __init__(self, relay: Relay) -> None:
        self.can_write = True
        self.idle_since: float | None = None
        self._relay = relay
        self._reader = RequestReader()
        self._exchange: RelayedRequest | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._written_ahead_bytes = 0
        self._sent_eof = self._is_closing = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._relay.clients.add(self)
        self._wait_for_a_request()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._relay.read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        if not self._is_closing:
            self._reader.unread += self._relay.read_buffer[:nbytes]
            self.advance()

    def eof_received(self) -> bool:
        self._sent_eof = True
        self.advance()
        return not self._is_closing

    def connection_lost(self, exc: Exception | None) -> None:
        self._relay.clients.discard(self)
        self._is_closing = True
        if self._timer:
            self._timer.cancel()
        if self._exchange:
            self._exchange.cancel()
        self._exchange = None

    def pause_writing(self) -> None:
        self._set_writable(False)

    def resume_writing(self) -> None:
        self._set_writable(True)
        asyncio.get_running_loop().call_soon(self.advance)

    # For its exchange

    def write(self, data: bytes) -> None:
        sent_bytes = min(self._written_ahead_bytes, len(data))
        self._written_ahead_bytes -= sent_bytes
        if not self.transport.is_closing():
            self.transport.write(data[sent_bytes:])

    def write_a_byte_ahead(self) -> None:
        """Only between replies. `write` leaves it out when the next reply comes."""
        byte = START_OF_ANY_REPLY[self._written_ahead_bytes :][:1]
        self._written_ahead_bytes += 1
        if not self.transport.is_closing():
            self.transport.write(byte)

    def reply(self, answer: OwnReply, *, keep_alive: bool, with_body: bool) -> None:
        status, content_type, body = answer
        head = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Type: {content_type}\r\n"
            f"Content-Length: {len(body)}\r\nConnection: {'keep-alive' if keep_alive else 'close'}\r\n\r\n"
        )
        self.write(head.encode() + body * with_body)

    def reset(self) -> None:
        with contextlib.suppress(OSError, AttributeError):  # It is closed already.
            no_linger = struct.pack("ii", 1, 0)
            self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
        self.transport.abort()

    def advance(self) -> None:
        """Does all that can be done with the bytes that have arrived."""
        try:
            while not (self._is_closing or self.transport.is_closing()) and self._step():
                pass
        except BadRequestError as error:
            self._refuse(error)
        if not (self._sent_eof or self.transport.is_closing()):
            is_full = len(self._reader.unread) >= LONGEST_HEAD_BYTES or (
                self._exchange and self._exchange.is_full
            )
            self.transport.pause_reading() if is_full else self.transport.resume_reading()

    def _step(self) -> bool:
        """Gives whether another step may be possible."""
        reader, exchange = self._reader, self._exchange
        if exchange is None:
            return self.can_write and self._begin()
        if exchange.is_over:
            return self._finish(exchange)
        if reader.in_body:
            exchange.send(*reader.read_body())
            if not reader.in_body:
                exchange.end_request()
        if exchange.is_tunnel and not reader.in_body:
            exchange.send(reader.read_rest())
        if self._sent_eof and (reader.in_body or not reader.has_another_request):
            exchange.send_eof()
        return exchange.is_over

    def _begin(self) -> bool:
        relay = self._relay
        if (head := self._reader.read_head()) is None:
            if self._sent_eof:
                self._close()
            return False
        if self._timer:
            self._timer.cancel()
        own, self.idle_since = relay.own_route(head), None
        self._exchange = RelayedRequest(self, head, relay.upstream, own, None if own else relay.observe(head))
        if not self._reader.in_body:
            self._exchange.end_request()
        return True

    def _finish(self, exchange: RelayedRequest) -> bool:
        if not exchange.keep_alive or self._relay.draining:
            self._close()
            return False
        self._wait_for_a_request()
        self._reader.read_body()  # What is left of a request that was answered early.
        if not self._reader.in_body:
            self._exchange = None
        elif self._sent_eof:
            self._close()
        return self._exchange is None

    def _refuse(self, error: BadRequestError) -> None:
        if self._exchange:
            self._exchange.refuse(error)
        else:
            self.reply(error_reply(error.status, str(error)), keep_alive=False, with_body=True)
            if error.head and (observer := self._relay.observe(error.head)):
                observer.ended(error, whole=False)
        self._close()

    def _close(self) -> None:
        """Closing a socket that has unread bytes resets it, and the client could lose the reply."""
        self._is_closing, self._reader, self._exchange = True, RequestReader(), None
        self.idle_since = time.monotonic()
        with contextlib.suppress(OSError):
            if not self._sent_eof:
                self.transport.write_eof()
                self._close_after(_LINGER_S)
                return
        self.transport.close()

    def _set_writable(self, can_write: bool) -> None:
        self.can_write = can_write
        if self._exchange:
            self._exchange.pace_reading()

    def _wait_for_a_request(self) -> None:
        self.idle_since = time.monotonic()
        self._close_after(_IDLE_S)

    def _close_after(self, wait_s: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(wait_s, self.transport.close)
