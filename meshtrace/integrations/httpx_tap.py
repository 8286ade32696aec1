"""httpx and httpx2, at their transports: every SDK above them gets its own untouched objects."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from time import monotonic_ns
from typing import Any

from meshtrace import faults
from meshtrace.integrations import wire
from meshtrace.integrations.patches import Patches, argument
from meshtrace.tracing.calls import WireCall


def install(httpx: Any, patches: Patches) -> None:
    # The client checks a stream's class, and each of the two packages has its own.
    sync_stream = type("TappedStream", (_SyncStream, httpx.SyncByteStream), {})
    async_stream = type("TappedStream", (_AsyncStream, httpx.AsyncByteStream), {})

    @faults.guarded
    def start(request: Any) -> WireCall | None:
        url = request.url
        if request.method != "POST" or not wire.is_model_route(
            "POST", path := url.raw_path.decode("latin-1")
        ):
            return None
        call = wire.start_call(url.scheme, url.host, url.port, path)
        if call is not None and isinstance(request.stream, httpx.ByteStream):
            call.sent(b"".join(request.stream))
        return call

    def send(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = start(argument(args, kwargs, 0, "request"))
        if call is None:
            return wrapped(*args, **kwargs)
        try:
            response = wrapped(*args, **kwargs)
        except BaseException as error:
            call.close(error)
            raise
        _follow(call, response, sync_stream)
        return response

    async def send_async(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = start(argument(args, kwargs, 0, "request"))
        if call is None:
            return await wrapped(*args, **kwargs)
        try:
            response = await wrapped(*args, **kwargs)
        except BaseException as error:
            call.close(error)
            raise
        _follow(call, response, async_stream)
        return response

    patches.wrap(httpx.HTTPTransport, "handle_request", send)
    patches.wrap(httpx.AsyncHTTPTransport, "handle_async_request", send_async)


@faults.guarded
def _follow(call: WireCall, response: Any, stream_class: type) -> None:
    headers = response.headers
    call.responded(response.status_code, headers.get("content-type", ""), headers.get("content-encoding", ""))
    response.stream = stream_class(response.stream, call)


class _Stream:
    def __init__(self, stream: Any, call: WireCall) -> None:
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
