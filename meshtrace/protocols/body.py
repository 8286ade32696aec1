"""Undoes HTTP's framing and compression on our own copy of a reply, however it was split."""

from __future__ import annotations

import importlib
import zlib
from collections.abc import Callable

Decoder = Callable[[bytes], bytes]

LARGEST_FRAME_BYTES = 16 * 2**20  # A 128,000-token answer is under 1 MB.
_LONGEST_LINE_BYTES = 2**16
_SLICE_BYTES = 64  # Bounds what one call expands, in the decompressors that take no limit.


class BodyError(ValueError):
    """We cannot follow this reply any further. The app may well be able to."""


class TooLargeError(BodyError):
    pass


class RawMessage:
    """Takes the bytes of a whole HTTP/1.1 response, and gives its body."""

    def __init__(self, chunked: bool, length: int | None = None) -> None:
        self.finished = length == 0  # The whole body has come.
        self._length_left = length
        self._chunked = chunked
        self._pending = b""
        self._in_head = True
        self._interim = False
        self._chunk_left = 0

    def __call__(self, data: bytes) -> bytes:
        data, self._pending = self._pending + data, b""
        body, position = [], 0
        while position < len(data) and not self.finished:
            if not self._in_head and not self._chunked:
                if self._length_left is not None:
                    self._length_left -= len(data) - position
                    self.finished = self._length_left <= 0
                return data[position:]
            if self._chunk_left:
                body.append(data[position : position + self._chunk_left])
                position += len(body[-1])
                self._chunk_left -= len(body[-1])
                continue
            line_end = data.find(b"\n", position)
            if line_end < 0:
                self._pending = data[position:]
                if len(self._pending) > _LONGEST_LINE_BYTES:
                    raise BodyError
                break
            self._take_line(data[position:line_end].strip())
            position = line_end + 1
        return b"".join(body)

    def _take_line(self, line: bytes) -> None:
        if self._in_head:
            if line.startswith(b"HTTP/"):
                self._interim = line[9:12] == b"100"
            self._in_head = bool(line) or self._interim
        elif line:
            try:
                self._chunk_left = int(line.partition(b";")[0], 16)
            except ValueError:
                raise BodyError from None
            if self._chunk_left < 0:
                raise BodyError
            self.finished = self._chunk_left == 0


def decompressor(content_encoding: str) -> Decoder | None:
    encoding = content_encoding.strip().lower()
    if encoding in ("", "identity"):
        return None
    if encoding in ("gzip", "x-gzip", "deflate"):
        return _Inflate()
    # A client asks for these only where one of their modules is installed.
    for module, factory, method in _OPTIONAL.get(encoding, ()):
        try:
            stream = getattr(importlib.import_module(module), factory)()
        except ImportError:
            continue
        stream = stream.decompressobj() if module == "zstandard" else stream
        return _sliced(getattr(stream, method))
    raise BodyError


_OPTIONAL = {
    "br": (("brotli", "Decompressor", "process"), ("brotlicffi", "Decompressor", "process")),
    "zstd": (
        ("compression.zstd", "ZstdDecompressor", "decompress"),
        ("backports.zstd", "ZstdDecompressor", "decompress"),
        ("zstandard", "ZstdDecompressor", "decompress"),
    ),
}


def _sliced(expand: Decoder) -> Decoder:
    def decode(data: bytes) -> bytes:
        expanded = bytearray()
        for start in range(0, len(data), _SLICE_BYTES):
            try:
                expanded += expand(data[start : start + _SLICE_BYTES])
            except Exception as error:  # Each of these modules has an error class of its own.
                raise BodyError from error
            if len(expanded) > LARGEST_FRAME_BYTES:
                raise TooLargeError
        return bytes(expanded)

    return decode


class _Inflate:
    def __init__(self) -> None:
        self._head = b""
        self._stream: zlib._Decompress | None = None

    def __call__(self, data: bytes) -> bytes:
        if self._stream is None:
            data = self._head = self._head + data
            if len(data) < 2:
                return b""
            # "deflate" is sent both with zlib's header and bare.
            wrapped = data[:2] == b"\x1f\x8b" or (
                data[0] & 0x0F == 8 and int.from_bytes(data[:2], "big") % 31 == 0
            )
            self._stream = zlib.decompressobj(zlib.MAX_WBITS | 32 if wrapped else -zlib.MAX_WBITS)
        if self._stream.eof:
            return b""
        try:
            expanded = self._stream.decompress(data, LARGEST_FRAME_BYTES)
        except zlib.error as error:
            raise BodyError from error
        if self._stream.unconsumed_tail:
            raise TooLargeError
        return expanded
