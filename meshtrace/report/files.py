"""JSON values from a file, however it was saved: gzip, UTF-16, a byte-order mark, CRLF, or indented."""

from __future__ import annotations

import codecs
import contextlib
import gzip
import io
import itertools
import json
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TextIO

from meshtrace.errors import InputError

_LONGEST_LINE_CHARS = 2**27
_PROGRESS_EVERY_LINES = 2048
_MOST_LISTED = 10


@dataclass
class Skipped:
    count: int = 0
    listed: list[dict[str, Any]] = field(default_factory=list)

    def add(self, file: str, line: int, reason: str) -> None:
        self.count += 1
        if len(self.listed) < _MOST_LISTED:
            self.listed.append({"file": file, "line": line, "reason": reason})


def shown_name(path: str) -> str:
    return "standard input" if path == "-" else path


def values(
    path: str, skipped: Skipped, advance: Callable[[int], None]
) -> Iterator[tuple[int, Any, str | None]]:
    """Each value with its line's number and text. `advance` is told of the bytes that have been read."""
    name, number = shown_name(path), 0
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as raw:
            text, position = _decoded(raw), 0
            lines = enumerate(iter(lambda: text.readline(_LONGEST_LINE_CHARS), ""), 1)
            first = next(((number, line) for number, line in lines if line.strip()), None)
            if first is None:
                raise InputError(f"{name} is empty")
            if first[1].strip() in ("{", "[") or first[1].lstrip().startswith("["):
                yield from _documents(name, first[0], first[1] + text.read(_LONGEST_LINE_CHARS), skipped)
                return
            loads = json.loads
            for number, line in itertools.chain([first], lines):
                try:
                    yield number, loads(line), line
                except (ValueError, RecursionError):
                    yield from _salvaged(name, number, line, skipped)
                if number % _PROGRESS_EVERY_LINES == 0 and raw.seekable():
                    advance(raw.tell() - position)
                    position = raw.tell()
    except (EOFError, zlib.error, gzip.BadGzipFile):
        skipped.add(name, number + 1, "the compressed file is cut off or damaged from here")
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror or error}") from error


def _decoded(raw: Any) -> TextIO:
    stream = raw if hasattr(raw, "peek") else io.BufferedReader(raw)
    if stream.peek(2)[:2] == b"\x1f\x8b":
        stream = gzip.GzipFile(fileobj=stream)
    start = stream.peek(4)[:4]
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif len(start) == 4 and start.count(0) == 2:
        encoding = "utf-16-be" if start[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    return io.TextIOWrapper(stream, encoding, errors="replace")


def _salvaged(name: str, number: int, line: str, skipped: Skipped) -> Iterator[tuple[int, Any, None]]:
    """Joined files leave byte-order marks inside, and `curl >>` leaves replies with no line break between."""
    if line := line.strip("\ufeff\x00\x1a\x1e \t\r\n"):
        yield from _documents(name, number, line, skipped)


def _documents(name: str, number: int, text: str, skipped: Skipped) -> Iterator[tuple[int, Any, None]]:
    decoder, position = json.JSONDecoder(), 0
    while (position := _past_space(text, position)) < len(text):
        try:
            value, end = decoder.raw_decode(text, position)
            if not isinstance(value, dict | list) and text[end:].strip():
                raise ValueError
        except (ValueError, RecursionError) as error:
            failed_at = getattr(error, "pos", position)
            skipped.add(name, number + text.count("\n", 0, failed_at), "it is not whole JSON")
            if not (end := text.find("\n{", max(failed_at - 1, position + 1)) + 1):
                return
        else:
            yield from ((number, one, None) for one in (value if isinstance(value, list) else [value]))
        position = end


def _past_space(text: str, position: int) -> int:
    while position < len(text) and text[position] in " \t\r\n":
        position += 1
    return position
