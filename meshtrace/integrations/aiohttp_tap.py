"""aiohttp. A body is followed where the app takes it out of the reader's buffer."""

from __future__ import annotations

import weakref
from typing import Any

from meshtrace import faults
from meshtrace.integrations import wire
from meshtrace.integrations.patches import Patches, argument
from meshtrace.tracing.calls import WireCall

_CALL = "_meshtrace_call"
_reading: dict[int, WireCall] = {}  # By the id of a reader, which has no room for an attribute.


def install(aiohttp: Any, patches: Patches) -> None:
    patches.wrap(aiohttp.BaseConnector, "connect", _connect)
    patches.wrap(aiohttp.ClientRequest, "send", _send)
    patches.wrap(aiohttp.ClientResponse, "start", _start)
    patches.wrap(aiohttp.ClientResponse, "close", _leave)
    patches.wrap(aiohttp.ClientResponse, "release", _leave)
    patches.wrap(aiohttp.StreamReader, "_wait", _wait)
    patches.wrap(aiohttp.StreamReader, "_read_nowait_chunk", _take)


def _connect(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = _begin(argument(args, kwargs, 0, "req"))
    return wrapped(*args, **kwargs) if call is None else _failing(call, wrapped(*args, **kwargs))


@faults.guarded
def _begin(request: Any) -> WireCall | None:
    if request.method != "POST":
        return None
    url, body = request.url, getattr(request.body, "_value", request.body)
    if not (wire.is_model_route(url.raw_path) or wire.asks_for_tokens(url.raw_path, body)):
        return None
    call = wire.start_call(url.scheme, url.host or "", url.port, url.raw_path)
    if call is not None:
        call.sent(body)
        setattr(request, _CALL, call)
    return call


async def _failing(call: WireCall, step: Any) -> Any:
    try:
        return await step
    except BaseException as error:
        call.close(error)
        raise


async def _send(wrapped: Any, request: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = getattr(request, _CALL, None)
    if call is None:
        return await wrapped(*args, **kwargs)
    response = await _failing(call, wrapped(*args, **kwargs))
    faults.guarded(setattr)(response, _CALL, call)
    return response


async def _start(wrapped: Any, response: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = getattr(response, _CALL, None)
    if call is None:
        return await wrapped(*args, **kwargs)
    decodes = getattr(getattr(response, "_session", None), "auto_decompress", True)
    result = await _failing(call, wrapped(*args, **kwargs))
    _follow(call, response, decodes)
    return result


@faults.guarded
def _follow(call: WireCall, response: Any, decodes: bool) -> None:
    encoding = "" if decodes else response.headers.get("content-encoding", "")
    call.responded(response.status, response.headers.get("content-type", ""), encoding)
    if response.content.at_eof():  # Every empty body shares one reader.
        call.close(body_ended=True)
        return
    _reading[id(response.content)] = call
    weakref.finalize(response, _forget, id(response.content), call).atexit = False


def _forget(reader_id: int, call: WireCall) -> None:
    if _reading.get(reader_id) is call:
        _reading.pop(reader_id, None)
    call.close()


def _leave(wrapped: Any, response: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (call := getattr(response, _CALL, None)) is not None:
        _close(call, response.content)
    return wrapped(*args, **kwargs)


@faults.guarded
def _close(call: WireCall, reader: Any) -> None:
    if reader is not None and reader.exception() and not call.end_ns:
        call.asking()
    call.close(reader and reader.exception(), body_ended=bool(reader and reader.at_eof()))


def _wait(wrapped: Any, reader: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = _reading.get(id(reader))
    return wrapped(*args, **kwargs) if call is None else _waiting(call, reader, wrapped(*args, **kwargs))


async def _waiting(call: WireCall, reader: Any, wait: Any) -> None:
    if not call.asked_ns:
        call.asking()
    await _failing(call, wait)
    if reader.at_eof():
        call.close(body_ended=True)


def _take(wrapped: Any, reader: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    data = wrapped(*args, **kwargs)
    if (call := _reading.get(id(reader))) is not None:
        call.received(data)
        if reader.at_eof():
            call.close(body_ended=True)
    return data
