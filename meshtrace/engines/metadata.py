"""Reads an engine's metadata routes: with no proxy, no redirect and none of the app's credentials."""

from __future__ import annotations

import http.client
import json
import time
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from meshtrace.json_fields import Json, parse
from meshtrace.records.model import ModelFacts

_LARGEST_REPLY_BYTES = 16 * 2**20
_MOST_REMEMBERED = 64
_TIMEOUT_S = 2.0


def fetch(
    url: str,
    body: bytes | None = None,
    headers: Mapping[str, str] | None = None,
    timeout_s: float = _TIMEOUT_S,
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
    def __init__(
        self,
        endpoint: str,
        resolve: Callable[[str], Path] | None = None,
        command: tuple[str, ...] = (),
        api_key: str | None = None,
        environment: Mapping[str, str] | None = None,
        child_commands: Callable[[], list[tuple[str, ...]]] = list,
        router_command: tuple[str, ...] = (),
    ) -> None:
        self.endpoint = endpoint
        # These five are set only where the engine's process is seen. The first turns its paths into ours.
        self.resolve = resolve
        self.command = command  # It may hold secrets, so it is never recorded.
        self.router_command = router_command  # Of the engine's process that started this one for a model.
        self.environment = environment or {}  # Only the variables that the engine's file names.
        self.child_commands = child_commands
        self.refused = False  # Some route wanted an API key, or another one.
        self.headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._remembered: dict[Hashable, ModelFacts] = {}

    @property
    def may_sleep(self) -> bool:
        """llama-server can unload its model when idle. Asking for its metrics would load it again."""
        return any(word.startswith("--sleep-idle") for word in self.command)

    def page(self, path: str, timeout_s: float = _TIMEOUT_S) -> str:
        """Raises OSError, with a reason fit to show."""
        return self._fetch(path, None, timeout_s).decode(errors="replace")

    def text(self, path: str) -> str:
        try:
            return self.page(path)
        except OSError:
            return ""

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
            return parse(self._fetch(path, body, _TIMEOUT_S)) or {}
        except OSError:
            return {}

    def _fetch(self, path: str, body: bytes | None, timeout_s: float) -> bytes:
        url = self.endpoint + path
        if _loads_a_model(url):
            raise OSError("asking could load a model")
        status, data = fetch(url, body, {"Content-Type": "application/json", **self.headers}, timeout_s)
        if status in (401, 403):
            self.refused = True
        if status != 200:
            raise OSError(f"it answers with status {status}")
        return data


def _loads_a_model(url: str) -> bool:
    """llama-swap and llama-server's router start whichever model a URL names."""
    parts = urlsplit(url)
    query = parse_qs(parts.query)
    return "/upstream/" in parts.path or ("model" in query and query.get("autoload") != ["false"])
