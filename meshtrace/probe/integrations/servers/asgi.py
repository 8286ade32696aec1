"""ASGI: a request lasts until the last byte of its response."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from meshtrace import probe

if TYPE_CHECKING:
    from meshtrace.probe.integrations.servers.served import ServedRequest

App = Callable[[Any, Any, Any], Awaitable[None]]


class ASGIMiddleware:
    """Makes a request of each HTTP request to a route that calls a model, and of each WebSocket turn.

    Starlette, FastAPI, Django and anything under uvicorn get this from `init()`, without it.
    """

    def __init__(self, app: App) -> None:
        self.app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if probe.active is None or scope.get("type") not in ("http", "websocket"):
            return await self.app(scope, receive, send)
        if scope["type"] == "websocket":
            from meshtrace.probe.integrations.servers import websocket

            return await websocket.serve(self.app, scope, receive, send)
        from meshtrace.probe import context
        from meshtrace.probe.integrations.servers import served as serving

        before = context.get_current()
        outer = serving.current()  # It may be another's: a route can call an app in its own process.
        around = outer if outer and outer.scope and outer.scope.matches(scope) else None
        served = around or serving.begin(scope.get("method", ""), _headers(scope))
        if served is None:
            return await self.app(scope, receive, send)
        served.join()
        channel = _Channel(served, scope, receive, send)
        served.request.learn_name = channel.name
        if around:  # The scope that the router fills in may be a copy of the outer one.
            try:
                return await self.app(scope, receive, channel.send_within)
            finally:
                channel.name()
                context.attach(before)

        served.scope = serving.ScopeIdentity(scope)
        serving.serving.set(served)
        try:
            await self.app(scope, channel.receive, channel.send)
        except BaseException as error:
            channel.finish(error)
            raise
        else:
            channel.finish(None)
        finally:
            serving.serving.set(outer)
            context.attach(before)


class _Channel:
    def __init__(self, served: ServedRequest, scope: Any, receive: Any, send: Any) -> None:
        self._served = served
        self._scope = scope
        self._receive = receive
        self._send = send

    async def receive(self) -> Any:
        message = await self._receive()
        if message.get("type") == "http.disconnect" and not self._served.request.end_ns:
            self._served.request.outcome = "cancelled"
        return message

    async def send(self, message: Any) -> None:
        kind, more = message.get("type"), message.get("more_body")
        if kind == "http.response.start":
            self._served.status = message.get("status", 0)
        elif more:
            self._served.saw_body(message.get("body"))
        elif kind == "http.response.body":
            # Just before it is sent: the client may act on it at once. Background tasks come later.
            self.finish(None)
        await self._send(message)

    async def send_within(self, message: Any) -> None:
        self.name()
        await self._send(message)

    def name(self) -> None:
        from meshtrace.probe.integrations.servers.served import asgi_route

        self._served.route(asgi_route(self._scope))

    def finish(self, error: BaseException | None) -> None:
        if not self._served.request.end_ns:
            self.name()
            self._served.finish(error)


def _headers(scope: Any) -> dict[str, str]:
    try:
        return {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in scope["headers"]}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}
