"""A small HTTP server on a thread of its own, which stops at once and logs nothing."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from collections.abc import Iterable
from typing import Any, cast
from wsgiref.simple_server import WSGIRequestHandler

from prometheus_client.exposition import ThreadingWSGIServer

from meshtrace.export.wsgi import FOREIGN_HOST, WsgiApp, carries_token, is_foreign_host, is_loopback, respond

MOST_CONNECTIONS = 32
REQUEST_DEADLINE_S = 5.0


class _Handler(WSGIRequestHandler):
    timeout = 10  # For each read and write. A client that trickles its request meets the deadline.

    def parse_request(self) -> bool:
        is_whole = super().parse_request()
        cast(_Server, self.server).reading.pop(self.connection, None)
        return is_whole

    def log_message(self, *_: Any, **__: Any) -> None:
        return


class _Server(ThreadingWSGIServer):
    request_queue_size = 128

    def __init__(self, host: str, port: int) -> None:
        self.address_family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # When each connection opened whose request is still arriving, the oldest first.
        self.reading: dict[Any, float] = {}
        self._open: set[Any] = set()
        super().__init__((str(address[0]), port), _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        if len(self._open) >= MOST_CONNECTIONS:
            # A scrape sends its request at once, so the slowest client makes room for it.
            if (oldest := next(iter(self.reading.copy()), None)) is None:
                return False
            self._hang_up(oldest)
        self.reading[request] = time.monotonic()
        self._open.add(request)
        return True

    def shutdown_request(self, request: Any) -> None:
        self.reading.pop(request, None)
        self._open.discard(request)
        super().shutdown_request(request)

    def hang_up_on_the_slow(self) -> None:
        for request, began in self.reading.copy().items():
            if time.monotonic() - began > REQUEST_DEADLINE_S:
                self._hang_up(request)

    def _hang_up(self, request: Any) -> None:
        self.reading.pop(request, None)
        self._open.discard(request)
        with contextlib.suppress(OSError):
            request.shutdown(socket.SHUT_RDWR)

    def server_bind(self) -> None:
        """Without the reverse lookup of the base class, which can take seconds on a closed site."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()

    def handle_error(self, *_: Any) -> None:
        """A client that hangs up is nothing for the app's stderr."""


class HttpServer:
    def __init__(self, host: str, port: int, app: WsgiApp, token: str | None = None) -> None:
        """Raises OSError where the address cannot be had. A request with `token` may name any host."""
        self._host, self._app, self._token = host, app, token
        self._server = _Server(host, port)
        self._server.set_app(self._answer)
        self._server.timeout = 1.0
        self.port = self._server.server_port
        self._stopped = False
        threading.Thread(target=self._serve, name="meshtrace-listener", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True
        with contextlib.suppress(OSError):
            self._server.socket.shutdown(socket.SHUT_RDWR)  # Wakes the thread, and frees the port now.
        self._server.socket.close()

    def abandon(self) -> None:
        """In a forked child, where a shutdown would end the parent's listening too."""
        self._server.socket.close()

    def _answer(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        # Beyond loopback the metrics are public, but the pages under /meshtrace/ still trust a local caller.
        trusts_loopback = is_loopback(self._server.server_name) or (
            environ["PATH_INFO"].startswith("/meshtrace/") and is_loopback(environ["REMOTE_ADDR"])
        )
        if (
            trusts_loopback
            and is_foreign_host(environ.get("HTTP_HOST", ""), self._host)
            and not carries_token(environ.get("HTTP_AUTHORIZATION", ""), self._token)
        ):
            return respond(start_response, "403 Forbidden", FOREIGN_HOST)
        return self._app(environ, start_response)

    def _serve(self) -> None:
        while not self._stopped:
            # Closed, or the interpreter is ending.
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                self._server.handle_request()
                self._server.hang_up_on_the_slow()
