"""One POST, read as cheaply as asyncio allows.

With hundreds of streams, a client library's time over each chunk would be what is measured.
This also means no proxy and no redirect.
"""

from __future__ import annotations

import asyncio
import functools
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from time import monotonic_ns
from urllib.parse import urlsplit

from meshtrace.probe.calls import WireCall
from meshtrace.probe.integrations import wire
from meshtrace.protocols.body import LARGEST_FRAME_BYTES, BodyError, RawMessage

_LARGEST_BODY_BYTES = 4 * LARGEST_FRAME_BYTES
_tls = functools.cache(ssl.create_default_context)


@dataclass(frozen=True)
class StreamedResponse:
    status: int
    body: bytes
    received_ns: int


async def post(url: str, headers: Mapping[str, str], body: bytes) -> StreamedResponse:
    """It is traced like any model call. Raises OSError."""
    parts, loop = urlsplit(url), asyncio.get_running_loop()
    host, secure = parts.hostname or "", parts.scheme == "https"
    fields = {
        "Host": parts.netloc.rpartition("@")[2],
        "Content-Length": len(body),
        "Connection": "close",
        **headers,
    }
    head = f"POST {parts.path} HTTP/1.1\r\n" + "".join(
        f"{name}: {value}\r\n" for name, value in fields.items()
    )
    call = wire.start_call("POST", parts.scheme, host, parts.port, parts.path, body)
    assert isinstance(call, WireCall)
    reader, transport = _Reader(call, loop.create_future()), None
    try:
        port = parts.port or (443 if secure else 80)
        transport, _ = await loop.create_connection(
            lambda: reader, host, port, ssl=_tls() if secure else None
        )
        transport.write(f"{head}\r\n".encode() + body)
        return await reader.response
    except BaseException as error:
        reader.response.cancel()
        call.close(error)
        raise
    finally:
        if transport:
            transport.abort()


class _Reader(asyncio.Protocol):
    def __init__(self, call: WireCall, response: asyncio.Future[StreamedResponse]) -> None:
        self.response = response
        self._call = call
        self._head, self._body = b"", bytearray()
        self._message: RawMessage | None = None

    def data_received(self, data: bytes) -> None:
        if self.response.done():
            return
        try:
            if self._message is None:
                data = self._head = self._head + data
                if b"\r\n\r\n" not in data and len(data) < 2**16:
                    return
                self._message = self._begin(data.partition(b"\r\n\r\n")[0])
            piece = self._message(data)
        except (BodyError, ValueError, IndexError):
            self.response.set_exception(ConnectionError("the reply is not HTTP"))
            return
        self._body += piece
        self._call.received(piece)
        if self._message.finished or len(self._body) > _LARGEST_BODY_BYTES:
            self._end()
        else:
            self._call.asking()

    def connection_lost(self, error: Exception | None) -> None:
        if self.response.done():
            return
        if error or self._message is None:
            self.response.set_exception(error or ConnectionError("the engine closed the connection"))
        else:
            self._end()

    def _begin(self, head: bytes) -> RawMessage:
        status_line, *lines = head.decode("latin-1").lower().split("\r\n")
        fields = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
        self._call.responded(int(status_line.split()[1]), fields.get("content-type", ""), "")
        length = int(fields["content-length"]) if "content-length" in fields else None
        return RawMessage("chunked" in fields.get("transfer-encoding", ""), length)

    def _end(self) -> None:
        self._call.close(body_ended=True)
        self.response.set_result(StreamedResponse(self._call.status or 0, bytes(self._body), monotonic_ns()))
