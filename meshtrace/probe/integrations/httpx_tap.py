"""httpx and httpx2, at their transports: every SDK above them gets its own untouched objects."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import partial
from time import monotonic_ns
from typing import Any, ClassVar
from weakref import WeakSet

import wrapt

from meshtrace import faults, probe
from meshtrace.probe import propagation
from meshtrace.probe.http_calls import HttpCall
from meshtrace.probe.integrations import wire
from meshtrace.probe.integrations.patches import Args, Kwargs, Patches, argument
from meshtrace.records.wire import LegName

_LEGS: dict[str, LegName | None] = {
    **dict.fromkeys(("connection.connect_tcp.started", "socks.connect_tcp.started"), "connect"),
    **dict.fromkeys((f"{part}.start_tls.started" for part in ("connection", "proxy", "socks")), "tls"),
    **dict.fromkeys((f"{http}.send_request_headers.started" for http in ("http11", "http2")), "send"),
    **dict.fromkeys((f"{http}.receive_response_headers.started" for http in ("http11", "http2")), None),
}


def install(httpx: Any, patches: Patches) -> None:
    # The client checks a stream's class, and each of the two packages has its own.
    sync_stream = type("TappedStream", (_SyncStream, httpx.SyncByteStream), {})
    async_stream = type("TappedStream", (_AsyncStream, httpx.AsyncByteStream), {})

    @faults.guarded
    def start(request: Any) -> HttpCall | None:
        if not wire.may_trace(request.method):
            return None
        url, target = request.url, request.url.raw_path.decode("latin-1")
        body = b"".join(request.stream) if isinstance(request.stream, httpx.ByteStream) else None
        return wire.start_call(request.method, url.scheme, url.host, url.port, target, body)

    def send(wrapped: Any, transport: Any, args: Args, kwargs: Kwargs) -> Any:
        request = argument(args, kwargs, 0, "request")
        if (call := start(request)) is None:
            return wrapped(*args, **kwargs)
        with _HttpcoreTrace(call, transport, request, _HttpcoreTrace.note):
            response = wrapped(*args, **kwargs)
        _follow(call, response, sync_stream)
        return response

    async def send_async(wrapped: Any, transport: Any, args: Args, kwargs: Kwargs) -> Any:
        request = argument(args, kwargs, 0, "request")
        if (call := start(request)) is None:
            return await wrapped(*args, **kwargs)
        with _HttpcoreTrace(call, transport, request, _HttpcoreTrace.note_async):
            response = await wrapped(*args, **kwargs)
        _follow(call, response, async_stream)
        return response

    class OwnTransport(wrapt.ObjectProxy):  # type: ignore[type-arg]
        """A transport of the app's own, for the length of one request."""

        def handle_request(self, request: Any) -> Any:
            with _OwnSend(type(self.__wrapped__), partial(start, request), sync_stream) as sending:
                sending.response = self.__wrapped__.handle_request(request)
            return sending.response

        async def handle_async_request(self, request: Any) -> Any:
            with _OwnSend(type(self.__wrapped__), partial(start, request), async_stream) as sending:
                sending.response = await self.__wrapped__.handle_async_request(request)
            return sending.response

    def choose_transport(wrapped: Any, _: Any, args: Args, kwargs: Kwargs) -> Any:
        transport = wrapped(*args, **kwargs)
        if type(transport) in (httpx.HTTPTransport, httpx.AsyncHTTPTransport) or probe.active is None:
            return transport
        path = getattr(argument(args, kwargs, 0, "url"), "path", "")
        return OwnTransport(transport) if wire.is_model_route(path) else transport

    patches.wrap(httpx.Client, "_transport_for_url", choose_transport)
    patches.wrap(httpx.AsyncClient, "_transport_for_url", choose_transport)
    patches.wrap(httpx.HTTPTransport, "handle_request", send)
    patches.wrap(httpx.AsyncHTTPTransport, "handle_async_request", send_async)


class _HttpcoreTrace:
    """Hears httpcore's steps through its `trace` extension, which the request has only while it is sent."""

    def __init__(self, call: HttpCall, transport: Any, request: Any, hook: Callable[..., Any]) -> None:
        self._call = call
        self._request = request
        self._extensions = request.extensions
        self._apps_hook = self._extensions.get("trace")
        request.extensions = {**self._extensions, "trace": partial(hook, self)}
        self._added = wire.add_trace_headers(call, request.headers) or {}
        pool = getattr(transport, "_pool", None)
        if len(getattr(pool, "_requests", ())) >= getattr(pool, "_max_connections", sys.maxsize):
            call.begin("connection_pool")

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._request.extensions = self._extensions
        self._take_back_headers()
        if error is not None:
            self._call.close(error)

    @faults.guarded
    def _take_back_headers(self) -> None:
        """httpx copies a request's headers to its redirect. An instrumentation may have replaced ours."""
        headers = self._request.headers
        sent = next((value for name, value in headers.raw if name.lower() == b"traceparent"), b"")
        propagation.note_sent(self._call, sent.decode("latin-1"))
        for name, value in self._added.items():
            if headers.get(name) == value:
                del headers[name]

    def note(self, event: str, details: Any) -> Any:
        if event in _LEGS:
            self._call.begin(_LEGS[event])
            if _LEGS[event] is None and self._apps_hook is None:  # httpcore need not tell of the rest.
                self._request.extensions.pop("trace", None)
        return self._apps_hook and self._apps_hook(event, details)

    async def note_async(self, event: str, details: Any) -> None:
        if (apps_step := self.note(event, details)) is not None:
            await apps_step


@faults.guarded
def _follow(call: HttpCall, response: Any, stream_class: type) -> None:
    # Not `headers.get`, which first works out the encoding of all the headers.
    headers = {name.lower(): value for name, value in response.headers.raw}
    status, content_type = response.status_code, headers.get(b"content-type", b"").decode("latin-1")
    if hasattr(response, "_content"):  # The transport has read and decoded it, so its stream is never used.
        call.responded(status, content_type, "")
        call.received(response.content)
        call.close(body_ended=True)
    else:
        call.responded(status, content_type, headers.get(b"content-encoding", b"").decode("latin-1"))
        response.stream = stream_class(response.stream, call)


class _OwnSend:
    """Records a call only if its transport reaches no other tap, which knows the real URL and each retry."""

    _untapped: ClassVar[WeakSet[type]] = WeakSet()  # The transports that reached none the last time.

    def __init__(
        self, transport_class: type, start: Callable[[], HttpCall | None], stream_class: type
    ) -> None:
        self.response: Any = None
        self._transport_class = transport_class
        self._start = start
        self._stream_class = stream_class

    def __enter__(self) -> _OwnSend:
        self._start_ns = monotonic_ns()
        self._call = self._start() if self._transport_class in self._untapped else None
        self._tap = wire.OuterTap(has_the_call=self._call is not None)
        self._token = wire.outer_tap.set(self._tap)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._end(error)

    @faults.guarded
    def _end(self, error: BaseException | None) -> None:
        self._tap.has_the_call = False  # A task that the transport started keeps a copy of the context.
        with suppress(ValueError):  # An abandoned coroutine is closed in whatever context collects it.
            wire.outer_tap.reset(self._token)
        call = self._call
        if self._tap.reached_a_tap:
            self._untapped.discard(self._transport_class)
        else:
            self._untapped.add(self._transport_class)
            if call is None and (call := self._start()) is not None:
                wire.backdate(call, self._start_ns)
        if call is not None and error is None:
            _follow(call, self.response, self._stream_class)
        elif call is not None:
            call.close(error)


class _Stream:
    def __init__(self, stream: Any, call: HttpCall) -> None:
        self._stream = stream
        self._call = call

    def __del__(self) -> None:
        self._call.close()


class _SyncStream(_Stream):
    def __iter__(self) -> Iterator[bytes]:
        call, received = self._call, self._call.received
        try:
            call.asking()
            for chunk in self._stream:
                received(chunk)
                yield chunk
                call.asked_ns = monotonic_ns()  # As `asking` does, without a call for each chunk.
        except BaseException as error:
            call.close(error)
            raise
        call.close(body_ended=True)

    def close(self) -> None:
        self._call.close()
        self._stream.close()


class _AsyncStream(_Stream):
    """Not a generator, which the event loop would have to finalise in a task of its own."""

    def __aiter__(self) -> AsyncIterator[bytes]:
        self._next = self._stream.__aiter__().__anext__
        return self

    async def __anext__(self) -> bytes:
        call = self._call
        call.asking()
        try:
            chunk: bytes = await self._next()
        except StopAsyncIteration:
            call.close(body_ended=True)
            raise
        except BaseException as error:
            call.close(error)
            raise
        call.received(chunk)
        return chunk

    async def aclose(self) -> None:
        self._call.close()
        await self._stream.aclose()
