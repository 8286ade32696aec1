"""What meshtrace's own HTTP routes share: who may ask, and how to answer."""

from __future__ import annotations

import contextlib
import hmac
import ipaddress
import socket
from collections.abc import Callable, Iterable, Mapping
from typing import Any

WsgiApp = Callable[[dict[str, Any], Any], Iterable[bytes]]

FOREIGN_HOST = b"On loopback, meshtrace refuses this Host header. Use localhost or an IP address.\n"
# Public DNS has no such names. A container reaches its host as host.docker.internal.
_RESERVED_SUFFIXES = (".localhost", ".internal")


def is_foreign_host(header: str, listening_name: str) -> bool:
    """Whether a web page could have pointed this name at loopback, which is called DNS rebinding."""
    header = header.strip().lower()
    name = header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0].rstrip(".")
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(name)
        return False
    own_names = ("", "localhost", listening_name.lower(), socket.gethostname().lower())
    return name not in own_names and not name.endswith(_RESERVED_SUFFIXES)


def carries_token(authorization: str, token: str | None) -> bool:
    return bool(token) and hmac.compare_digest(authorization.encode("latin-1"), f"Bearer {token}".encode())


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:").partition("%")[0]).is_loopback


def respond(start_response: Any, status: str, body: bytes, content_type: str = "text/plain") -> list[bytes]:
    start_response(status, [("Content-Type", content_type), ("Content-Length", str(len(body)))])
    return [body]


def call(app: WsgiApp, environ: Mapping[str, str]) -> tuple[str, list[tuple[str, str]], bytes]:
    """The status, the headers and the body of its answer."""
    began: list[Any] = []
    body = b"".join(app(dict(environ), lambda *arguments: began.extend(arguments)))
    return began[0], began[1], body
