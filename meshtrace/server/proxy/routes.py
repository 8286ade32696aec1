"""The few routes that the proxy answers itself. Every other one, /metrics too, is the engine's."""

from __future__ import annotations

import asyncio
import hmac
from collections.abc import Awaitable, Callable
from typing import Any

from meshtrace import faults
from meshtrace.discovery import proxy_claims, snapshot
from meshtrace.export import live
from meshtrace.export.http_server import WsgiApp
from meshtrace.server.proxy.grouping import Groups
from meshtrace.server.proxy.relay import Head, OwnReply

METRICS = "/meshtrace/metrics"
_NEEDS_A_TOKEN = b"Set MESHTRACE_MONITOR_TOKEN for the proxy, and send it as a bearer token.\n"


class OwnRoutes:
    def __init__(
        self, groups: Groups, monitor: WsgiApp, pages: WsgiApp, token: str | None, is_open: bool
    ) -> None:
        """`is_open`: it listens beyond loopback."""
        self._groups = groups
        self._apps = {snapshot.ROUTE: monitor, METRICS: pages, live.ROUTE: pages}
        self._token, self._is_open = token, is_open

    def __call__(self, head: Head) -> Callable[[bytes], Awaitable[OwnReply]] | None:
        path, _, query = head.target.decode("latin-1").partition("?")
        if path not in self._apps and path != proxy_claims.ROUTE:
            return None

        async def answer(body: bytes) -> OwnReply:
            if path == proxy_claims.ROUTE:  # A claim needs the call's own bytes, and gives nothing away.
                self._groups.claim(body.decode("latin-1").split())
                return 200, "text/plain", proxy_claims.ANSWER
            offered = head.named.get("authorization", "").encode("latin-1")
            has_token = self._token and hmac.compare_digest(offered, f"Bearer {self._token}".encode())
            if not has_token and (self._token or self._is_open):
                return 401, "text/plain", _NEEDS_A_TOKEN
            environ = {
                f"HTTP_{name.upper()}": head.named.get(name, "") for name in ("accept", "authorization")
            }
            environ |= {
                "PATH_INFO": path,
                "QUERY_STRING": query,
                "REQUEST_METHOD": "GET",
                "REMOTE_ADDR": "::1",
            }
            found = await asyncio.to_thread(_ask, self._apps[path], environ)
            return found or (500, "text/plain", b"meshtrace has a bug; see the proxy's stderr.\n")

        return answer


@faults.guarded
def _ask(app: WsgiApp, environ: dict[str, Any]) -> OwnReply:
    began: list[Any] = []
    body = b"".join(app(environ, lambda *arguments: began.extend(arguments)))
    return int(began[0][:3]), dict(began[1]).get("Content-Type", "text/plain"), body
