"""A small HTTP server on a thread of its own, which stops at once and logs nothing."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, cast
from wsgiref.simple_server import WSGIRequestHandler

import prometheus_client
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.registry import Collector

WsgiApp = Callable[[dict[str, Any], Any], Iterable[bytes]]
MOST_CONNECTIONS = 32
REQUEST_DEADLINE_S = 5.0


def metrics_app(collector: Collector) -> WsgiApp:
    registry = prometheus_client.CollectorRegistry()
    registry.register(collector)
    app: WsgiApp = prometheus_client.make_wsgi_app(registry)
    return app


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
        self.reading: dict[
            Any, float
        ] = {}  # The connections whose request has not all come, the oldest first.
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
    def __init__(self, host: str, port: int, app: WsgiApp) -> None:
        """Raises OSError where the address cannot be had."""
        self._server = _Server(host, port)
        self._server.set_app(app)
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

    def _serve(self) -> None:
        while not self._stopped:
            # Closed, or the interpreter is ending.
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                self._server.handle_request()
                self._server.hang_up_on_the_slow()
