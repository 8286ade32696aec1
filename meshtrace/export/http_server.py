"""A small HTTP server on a thread of its own, which stops at once and logs nothing."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler

import prometheus_client
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.registry import Collector

WsgiApp = Callable[[dict[str, Any], Any], Iterable[bytes]]


def metrics_app(collector: Collector) -> WsgiApp:
    registry = prometheus_client.CollectorRegistry()
    registry.register(collector)
    app: WsgiApp = prometheus_client.make_wsgi_app(registry)
    return app


class _Handler(WSGIRequestHandler):
    timeout = 10  # A client that says nothing must not keep a thread.

    def log_message(self, *_: Any, **__: Any) -> None:
        return


class _Server(ThreadingWSGIServer):
    def __init__(self, host: str, port: int) -> None:
        self.address_family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        super().__init__((str(address[0]), port), _Handler)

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
