"""The one way from what a client was given to an address that may be recorded."""

from __future__ import annotations

import re
from functools import lru_cache
from ipaddress import IPv6Address
from typing import NamedTuple
from urllib.parse import urlsplit

_DEFAULT_PORTS = {"https": 443, "wss": 443}
_HOST = re.compile(r"[^\x00-\x20\x7f\ud800-\udfff/\\?#\[\]]{1,253}")
_MALFORMED = "malformed.invalid"  # No name under .invalid is ever resolved.


class Address(NamedTuple):
    """It has no credentials, path or query, and `urlsplit` takes its origin."""

    host: str
    server: str  # The host and the port.
    origin: str


@lru_cache(maxsize=256)
def address(scheme: str, host: str, port: int | str | None) -> Address:
    """Some clients, urllib for one, leave a URL's user and password in its host."""
    scheme = scheme if scheme in ("http", "https", "ws", "wss") else "http"
    credentials, _, host = host.rpartition("@")
    host = host.removeprefix("[").removesuffix("]")
    server = f"{f'[{host}]' if ':' in host else host}:{port or _DEFAULT_PORTS.get(scheme, 80)}"
    # After one of these characters, an "@" may be part of a path or a query.
    if not (_HOST.fullmatch(host) and _can_be_split(server)) or re.search("[/?#]", credentials):
        return address(scheme, _MALFORMED, None)
    return Address(host, server, f"{scheme}://{server}")


def split_url(url: str) -> tuple[str, str, int | None, str]:
    """The scheme, the host and the port, as `address` takes them, and the path."""
    try:
        parts = urlsplit(url)
        return parts.scheme, parts.hostname or "", parts.port, parts.path
    except ValueError:
        return "", "", None, ""


def _can_be_split(server: str) -> bool:
    try:
        parts = urlsplit(f"//{server}")
        if server.startswith("["):  # Older Pythons take anything between brackets.
            IPv6Address(parts.hostname)
        return parts.port is not None
    except ValueError:
        return False
