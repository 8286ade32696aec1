"""aiohttp. A body is followed where the app takes it out of the reader's buffer."""

from __future__ import annotations

import weakref
from typing import Any

from meshtrace import faults
from meshtrace.probe import propagation
from meshtrace.probe.http_calls import HttpCall
from meshtrace.probe.integrations import wire
from meshtrace.probe.integrations.notes import Notes
from meshtrace.probe.integrations.patches import Args, Kwargs, Patches, argument
from meshtrace.records.wire import LegName

_calls: Notes[HttpCall] = Notes()  # Of requests and responses.
_reading: dict[int, HttpCall] = {}  # By the id of a reader, which takes no weak reference.
_LEGS: dict[str, LegName | None] = {
    "send_connection_queued_start": "connection_pool",
    "send_connection_queued_end": None,
    "send_connection_create_start": "connect",
    "send_dns_resolvehost_start": "dns",
    "send_dns_resolvehost_end": "connect",
}


def install(aiohttp: Any, patches: Patches) -> None:
    patches.wrap(aiohttp.BaseConnector, "connect", _connect)
    patches.wrap(aiohttp.ClientRequest, "send", _send)
    patches.wrap(aiohttp.ClientRequest, "write_bytes", _write)
    patches.wrap(aiohttp.ClientResponse, "start", _start)
    patches.wrap(aiohttp.ClientResponse, "close", _leave)
    patches.wrap(aiohttp.ClientResponse, "release", _leave)
    patches.wrap(aiohttp.StreamReader, "_wait", _wait)
    patches.wrap(aiohttp.StreamReader, "_read_nowait_chunk", _take)


def _connect(wrapped: Any, _: Any, args: Args, kwargs: Kwargs) -> Any:
    call = _begin(argument(args, kwargs, 0, "req"))
    if call is None:
        return wrapped(*args, **kwargs)
    if isinstance(traces := kwargs.get("traces"), list):
        kwargs = kwargs | {"traces": [*traces, _ConnectorTrace(call)]}
    return _closing_on_error(call, wrapped(*args, **kwargs))


@faults.guarded
def _begin(request: Any) -> HttpCall | None:
    if not wire.may_trace(request.method):
        return None
    url, body = request.url, getattr(request.body, "_value", request.body)
    call = wire.start_call(request.method, url.scheme, url.host or "", url.port, url.raw_path_qs, body)
    if call is not None:
        call.resolved = True  # aiohttp says when it looks a name up.
        _calls.set(request, call)
    return call


class _ConnectorTrace:
    """Stands beside the app's own traces, and hears what the connector tells them. TLS has no event."""

    def __init__(self, call: HttpCall) -> None:
        self._call = call

    def __getattr__(self, event: str) -> Any:
        async def note(*_: Any, **__: Any) -> None:
            if event in _LEGS:
                self._call.begin(_LEGS[event])

        return note


async def _write(wrapped: Any, request: Any, args: Args, kwargs: Kwargs) -> Any:
    result = await wrapped(*args, **kwargs)
    if (call := _calls.get(request)) is not None:
        call.begin(None)
    return result


async def _closing_on_error(call: HttpCall, step: Any) -> Any:
    try:
        return await step
    except BaseException as error:
        call.close(error)
        raise


async def _send(wrapped: Any, request: Any, args: Args, kwargs: Kwargs) -> Any:
    call = _calls.get(request)
    if call is None:
        return await wrapped(*args, **kwargs)
    wire.add_trace_headers(call, request.headers)
    faults.guarded(propagation.note_sent)(call, request.headers.get(propagation.TRACEPARENT))
    call.begin("send")
    if not request.body:
        call.begin(None)
    response = await _closing_on_error(call, wrapped(*args, **kwargs))
    faults.guarded(_calls.set)(response, call)
    return response


async def _start(wrapped: Any, response: Any, args: Args, kwargs: Kwargs) -> Any:
    call = _calls.get(response)
    if call is None:
        return await wrapped(*args, **kwargs)
    decodes = getattr(getattr(response, "_session", None), "auto_decompress", True)
    result = await _closing_on_error(call, wrapped(*args, **kwargs))
    _follow(call, response, decodes)
    return result


@faults.guarded
def _follow(call: HttpCall, response: Any, decodes: bool) -> None:
    encoding = "" if decodes else response.headers.get("content-encoding", "")
    call.responded(response.status, response.headers.get("content-type", ""), encoding)
    if response.content.at_eof():  # Every empty body shares one reader.
        call.close(body_ended=True)
        return
    _reading[id(response.content)] = call
    weakref.finalize(response, _forget, id(response.content), call).atexit = False


def _forget(reader_id: int, call: HttpCall) -> None:
    if _reading.get(reader_id) is call:
        _reading.pop(reader_id, None)
    call.close()


def _leave(wrapped: Any, response: Any, args: Args, kwargs: Kwargs) -> Any:
    if (call := _calls.get(response)) is not None:
        _close(call, response.content)
    return wrapped(*args, **kwargs)


@faults.guarded
def _close(call: HttpCall, reader: Any) -> None:
    if reader is not None and reader.exception() and not call.end_ns:
        call.asking()
    call.close(reader and reader.exception(), body_ended=bool(reader and reader.at_eof()))


def _wait(wrapped: Any, reader: Any, args: Args, kwargs: Kwargs) -> Any:
    call = _reading.get(id(reader))
    return wrapped(*args, **kwargs) if call is None else _waiting(call, reader, wrapped(*args, **kwargs))


async def _waiting(call: HttpCall, reader: Any, wait: Any) -> None:
    if not call.asked_ns:
        call.asking()
    await _closing_on_error(call, wait)
    if reader.at_eof():
        call.close(body_ended=True)


def _take(wrapped: Any, reader: Any, args: Args, kwargs: Kwargs) -> Any:
    data = wrapped(*args, **kwargs)
    if (call := _reading.get(id(reader))) is not None:
        call.received(data)
        if reader.at_eof():
            call.close(body_ended=True)
    return data
