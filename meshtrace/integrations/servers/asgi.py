"""ASGI: a request lasts until the last byte of its response."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from meshtrace import tracing

if TYPE_CHECKING:
    from meshtrace.integrations.servers.served import Served

App = Callable[[Any, Any, Any], Awaitable[None]]


class ASGIMiddleware:
    """Makes a request of each HTTP request to a route that calls a model, and of each WebSocket turn.

    Starlette, FastAPI, Django and anything under uvicorn get this from `init()`, without it.
    """

    def __init__(self, app: App) -> None:
        self.app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if tracing.active is None or scope.get("type") not in ("http", "websocket"):
            return await self.app(scope, receive, send)
        if scope["type"] == "websocket":
            from meshtrace.integrations.servers import websocket

            return await websocket.serve(self.app, scope, receive, send)
        from meshtrace.integrations.servers import served as serving
        from meshtrace.tracing import context

        before = context.get_current()
        around: Served | None = scope.get("meshtrace.served")
        served = around or serving.begin(scope.get("method", ""), _headers(scope))
        if served is None:
            return await self.app(scope, receive, send)
        served.join()
        exchange = _Exchange(served, scope, receive, send)
        if around:  # The scope that the router fills in may be a copy of the outer one.
            served.request.learn_name = exchange.name
            try:
                return await self.app(scope, receive, exchange.send_within)
            finally:
                exchange.name()
                context.attach(before)

        scope["meshtrace.served"] = served
        served.request.learn_name = exchange.name
        serving.serving.set(served)
        try:
            await self.app(scope, exchange.receive, exchange.send)
        except BaseException as error:
            exchange.finish(error)
            raise
        else:
            exchange.finish(None)
        finally:
            scope.pop("meshtrace.served", None)
            serving.serving.set(None)
            context.attach(before)


class _Exchange:
    def __init__(self, served: Served, scope: Any, receive: Any, send: Any) -> None:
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
        from meshtrace.integrations.servers.served import asgi_route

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
