"""Reads an engine's metadata routes: with no proxy, no redirect and none of the app's credentials."""

from __future__ import annotations

import http.client
import json
import time
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from urllib.parse import urlsplit

from meshtrace.json_fields import Json, parse
from meshtrace.records.model import ModelFacts

_LARGEST_REPLY_BYTES = 16 * 2**20
_MOST_REMEMBERED = 64


def fetch(
    url: str, body: bytes | None = None, headers: Mapping[str, str] | None = None, timeout_s: float = 2.0
) -> tuple[int, bytes]:
    """The status and the body. Raises OSError."""
    parts = urlsplit(url)
    connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    deadline = time.monotonic() + timeout_s
    try:
        connection = connect(parts.hostname or "", parts.port, timeout=timeout_s)
    except (http.client.HTTPException, ValueError) as error:
        raise OSError("the URL is not valid") from error
    try:
        target = f"{parts.path}?{parts.query}" if parts.query else parts.path
        connection.request("GET" if body is None else "POST", target, body, dict(headers or {}))
        response = connection.getresponse()
        data = bytearray()
        while chunk := response.read1(2**16):
            data += chunk
            if len(data) > _LARGEST_REPLY_BYTES or time.monotonic() > deadline:
                raise OSError("the reply is too large or too slow")
        return response.status, bytes(data)
    except (http.client.HTTPException, ValueError) as error:
        raise OSError(f"the reply is not HTTP ({type(error).__name__})") from error
    finally:
        connection.close()


class Metadata:
    def __init__(self, endpoint: str, resolve: Callable[[str], Path] | None = None) -> None:
        self.endpoint = endpoint
        # Turns the engine's paths into ours. Set only where it runs on this host.
        self.resolve = resolve
        self._remembered: dict[Hashable, ModelFacts] = {}

    def get(self, path: str) -> Json:
        return self._ask(path, None)

    def post(self, path: str, body: Json) -> Json:
        return self._ask(path, json.dumps(body).encode())

    def local_path(self, path: str) -> Path | None:
        if self.resolve is None or not path:
            return None
        try:
            return found if (found := self.resolve(path)).exists() else None
        except (OSError, ValueError):
            return None

    def remember(self, key: Hashable, read: Callable[[], ModelFacts | None]) -> ModelFacts | None:
        if key not in self._remembered:
            try:
                facts = read()
            except (OSError, ValueError):  # An unreadable or damaged file costs only the facts.
                facts = None
            if facts is None:
                return None
            if len(self._remembered) >= _MOST_REMEMBERED:
                self._remembered.clear()
            self._remembered[key] = facts
        return self._remembered[key]

    def _ask(self, path: str, body: bytes | None) -> Json:
        try:
            status, data = fetch(self.endpoint + path, body, {"Content-Type": "application/json"})
        except OSError:
            return {}
        return (status == 200 and parse(data)) or {}
