"""The few routes that the proxy answers itself. Every other one, /metrics too, is the engine's."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from meshtrace import faults
from meshtrace.discovery import proxy_claims, snapshot
from meshtrace.export import live
from meshtrace.export.wsgi import FOREIGN_HOST, WsgiApp, call, carries_token, is_foreign_host
from meshtrace.server.proxy.exchange import OwnReply, OwnRoute
from meshtrace.server.proxy.grouping import Groups
from meshtrace.server.proxy.request_reader import Head
from meshtrace.settings import PROXY_METRICS

_HEALTH, _DRAINED = "/meshtrace/healthz", "/meshtrace/drained"
_NEEDS_A_TOKEN = b"Set MESHTRACE_MONITOR_TOKEN for the proxy, and send it as a bearer token.\n"


class OwnRoutes:
    def __init__(
        self,
        groups: Groups,
        drained: Callable[[], Awaitable[None]],
        monitor: WsgiApp,
        pages: WsgiApp,
        token: str | None,
        loopback_name: str | None,
    ) -> None:
        """`loopback_name` is what the proxy listens on, or None where that is beyond loopback."""
        self._groups, self._drained = groups, drained
        self._apps = {snapshot.ROUTE: monitor, PROXY_METRICS: pages, live.ROUTE: pages}
        self._token, self._loopback_name = token, loopback_name

    def __call__(self, head: Head) -> OwnRoute | None:
        path, _, query = head.target.decode("latin-1").partition("?")
        if path not in self._apps and path not in (proxy_claims.ROUTE, _HEALTH, _DRAINED):
            return None

        async def answer(body: bytes) -> OwnReply:
            if path == proxy_claims.ROUTE:  # A claim needs the call's own bytes, and gives nothing away.
                self._groups.claim(body.decode("latin-1").split())
                return 200, "text/plain", proxy_claims.ANSWER
            if path == _DRAINED:
                await self._drained()
            if path in (_HEALTH, _DRAINED):  # The kubelet has no token. Neither changes anything.
                return 200, "text/plain", b"ok\n"
            if not carries_token(head.named.get("authorization", ""), self._token):
                if self._loopback_name and is_foreign_host(head.named.get("host", ""), self._loopback_name):
                    return 403, "text/plain", FOREIGN_HOST
                if self._token or not self._loopback_name:
                    return 401, "text/plain", _NEEDS_A_TOKEN
            environ = {
                "HTTP_ACCEPT": head.named.get("accept", ""),
                "HTTP_AUTHORIZATION": head.named.get("authorization", ""),
                "PATH_INFO": path,
                "QUERY_STRING": query,
                "REQUEST_METHOD": "GET",
                "REMOTE_ADDR": "::1",  # The caller has been let in already.
            }
            found = await asyncio.to_thread(_ask, self._apps[path], environ)
            return found or (500, "text/plain", b"meshtrace has a bug; see the proxy's stderr.\n")

        return answer


@faults.guarded
def _ask(app: WsgiApp, environ: dict[str, Any]) -> OwnReply:
    status, headers, body = call(app, environ)
    return int(status[:3]), dict(headers).get("Content-Type", "text/plain"), body
