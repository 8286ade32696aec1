"""Cuts a client's bytes into HTTP/1.x requests, and parses no further than it is asked to.

httptools checks the header fields. It cannot stop after one request, refuses a target in UTF-8, and skips
the body of a request that offers an upgrade, so the request line and the body's framing are read here.
"""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass, field, replace
from typing import Literal

import httptools

LONGEST_HEAD_BYTES = 128 * 2**10
_METHOD = re.compile(rb"[A-Za-z_-]{1,32}(?: |\Z)")
_REQUEST_LINE = re.compile(rb"([A-Za-z_-]+) ([^\x00-\x20\x7f]+) HTTP/(1\.[01])\r\n")
# In a base URL, for a client that cannot set a header. The upstream never sees it.
_PREFIX = re.compile(rb"/meshtrace/agent/([^/?]+)(?:/session/([^/?]+))?/*(.*)")
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_EMPTY_LINES = re.compile(rb"[\r\n]*")
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,16})[ \t]*(?:;[^\r\n]*)?\r\n")
_TRAILER = re.compile(rb"[^\x00-\x20:]+:[^\r\n]*\r\n")


@dataclass
class Head:
    method: str
    target: bytes
    version: str
    fields: list[tuple[bytes, bytes]] = field(default_factory=list)
    keep_alive: bool = False
    agent: bytes = b""  # These two are from the prefix of its path.
    session: bytes = b""
    named: dict[str, str] = field(init=False)  # By their names in lower case.

    def __post_init__(self) -> None:
        self.named = {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in self.fields}

    def encode(self, host: bytes | None = None) -> bytes:
        lines = [b"%s %s HTTP/%s" % (self.method.encode(), self.target, self.version.encode())]
        lines += [
            b"%s: %s" % (name, host if host and name.lower() == b"host" else text)
            for name, text in self.fields
        ]
        return b"\r\n".join((*lines, b"", b""))


class BadRequestError(Exception):
    def __init__(self, status: int, reason: str, head: Head | None = None) -> None:
        """`head` has only the request line of a head that was refused."""
        super().__init__(reason)
        self.status, self.head = status, head


class RequestReader:
    """Call `read_head` until it gives one, then `read_body` while `in_body`, and so on."""

    def __init__(self) -> None:
        self.unread = bytearray()
        self._searched_bytes = 0
        self._content_bytes_left = 0  # Of the body, or of its present chunk.
        self._next_line: Literal["size", "end of chunk", "trailer"] | None = None

    @property
    def in_body(self) -> bool:
        return bool(self._content_bytes_left or self._next_line)

    @property
    def has_another_request(self) -> bool:
        return not _EMPTY_LINES.fullmatch(self.unread)

    def read_head(self) -> Head | None:
        if self.unread.startswith((b"\r", b"\n")):
            self.unread = self.unread.lstrip(b"\r\n")
        if self.unread and not _METHOD.match(self.unread):
            raise BadRequestError(400, "the request is not plain HTTP/1.1")
        end = _END_OF_HEAD.search(self.unread, max(self._searched_bytes - 2, 0), LONGEST_HEAD_BYTES)
        self._searched_bytes = 0 if end else len(self.unread)
        if not end and len(self.unread) < LONGEST_HEAD_BYTES:
            return None
        data = self._take(end.end() if end else LONGEST_HEAD_BYTES)
        line = _REQUEST_LINE.match(data)
        head = Head(line[1].decode(), line[2], line[3].decode()) if line else None
        if head and (prefixed := _PREFIX.fullmatch(head.target)):
            head.agent, head.session, head.target = prefixed[1], prefixed[2] or b"", b"/" + prefixed[3]
        if not end:
            raise BadRequestError(431, f"the request's head is over {LONGEST_HEAD_BYTES // 2**10} KiB", head)
        if not (line and head):
            raise BadRequestError(400, "the request line is not valid HTTP/1.1")
        head = _with_fields(head, data[line.end() :])
        if (codings := head.named.get("transfer-encoding")) is None:
            self._content_bytes_left = int(head.named.get("content-length", "").strip().lstrip("0") or 0)
        elif codings.rpartition(",")[2].strip().lower() == "chunked":
            self._next_line = "size"
        else:
            raise BadRequestError(400, "the request's Transfer-Encoding does not end in chunked", head)
        return head

    def read_body(self) -> tuple[bytes, bytes]:
        """What has arrived of it: as it was sent, and without the framing of its chunks."""
        sent, content = [], []
        while self.unread and self.in_body:
            if self._content_bytes_left:
                content.append(piece := self._take(self._content_bytes_left))
                self._content_bytes_left -= len(piece)
            elif piece := self._take(self.unread.find(b"\n", 0, LONGEST_HEAD_BYTES) + 1):
                self._follow_chunks(piece)
            elif len(self.unread) >= LONGEST_HEAD_BYTES:
                raise BadRequestError(400, "a line of the request's chunked body is too long")
            else:
                break
            sent.append(piece)
        return b"".join(sent), b"".join(content)

    def read_rest(self) -> bytes:
        return self._take(len(self.unread))

    def _follow_chunks(self, line: bytes) -> None:
        if self._next_line == "size" and (size := _CHUNK_SIZE.fullmatch(line)):
            self._content_bytes_left = int(size[1], 16)
            self._next_line = "end of chunk" if self._content_bytes_left else "trailer"
        elif self._next_line != "size" and line == b"\r\n":
            self._next_line = "size" if self._next_line == "end of chunk" else None
        elif not (self._next_line == "trailer" and _TRAILER.fullmatch(line)):
            raise BadRequestError(400, "the request's chunked body is not valid")

    def _take(self, count: int) -> bytes:
        taken = bytes(self.unread[:count])
        del self.unread[:count]
        return taken


class _Fields(list[tuple[bytes, bytes]]):
    def on_header(self, name: bytes, value: bytes) -> None:
        self.append((name, value))


def _with_fields(head: Head, data: bytes) -> Head:
    parser = httptools.HttpRequestParser(fields := _Fields())
    try:
        with contextlib.suppress(httptools.HttpParserUpgrade):
            parser.feed_data(b"POST / HTTP/%s\r\n%s" % (head.version.encode(), data))
    except httptools.HttpParserError as error:
        raise BadRequestError(400, f"the request is not valid HTTP/1.1: {error}", head) from None
    values = (value for name, value in fields if name.lower() == b"connection")
    options = {option.strip() for option in b",".join(values).lower().split(b",")}
    keep_alive = b"close" not in options and (head.version == "1.1" or b"keep-alive" in options)
    return replace(head, fields=fields, keep_alive=keep_alive)
