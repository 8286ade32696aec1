"""JSON values from a file, one at a time: from JSON Lines, from an array, or from indented documents."""

from __future__ import annotations

import codecs
import contextlib
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from meshtrace.errors import InputError

LARGEST_VALUE_CHARS = 128_000_000
_BLOCK_CHARS = 2**16
_MOST_LISTED = 10
# Joined files leave byte-order marks inside, and a crash leaves zeros.
_BETWEEN_VALUES = re.compile("[\\s,\ufeff\x00\x1a]*")
_AFTER_A_SCALAR = {False: re.compile(r"[ \t]*[\r\n]"), True: re.compile(r"\s*[,\]]")}


@dataclass
class Skipped:
    count: int = 0
    unknown_outcomes: int = 0  # Those of them that may have been failures.
    listed: list[dict[str, Any]] = field(default_factory=list)

    def add(self, file: str, line: int, reason: str) -> None:
        self.count += 1
        if len(self.listed) < _MOST_LISTED:
            self.listed.append({"file": file, "line": line, "reason": reason})


def shown_name(path: str) -> str:
    return "standard input" if path == "-" else path


def values(path: str, skipped: Skipped, advance: Callable[[int], None]) -> Iterator[tuple[int, Any, str]]:
    """Each value with its line's number and its text. `advance` is told of the bytes that have been read."""
    name = shown_name(path)
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as raw:
            yield from _Scanner(name, _text_of(name, raw, advance), skipped)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror or error}") from error
    except MemoryError:
        raise InputError(f"{name} has a JSON value that does not fit in memory") from None


def _text_of(name: str, raw: Any, advance: Callable[[int], None]) -> Iterator[str]:
    stream = raw if hasattr(raw, "peek") else io.BufferedReader(raw)
    if stream.peek(2)[:2] == b"\x1f\x8b":
        stream = gzip.GzipFile(fileobj=stream)
    blocks, position, blank = iter(lambda: stream.read1(_BLOCK_CHARS), b""), 0, True
    for text in codecs.iterdecode(blocks, json.detect_encoding(stream.peek(4)[:4]), "replace"):
        blank = blank and text.isspace()
        if raw.seekable():
            advance(raw.tell() - position)
            position = raw.tell()
        yield text
    if blank:
        raise InputError(f"{name} is empty")


class _Scanner:
    """Holds a block of the file, or one value if that is larger. An array's items count as values."""

    def __init__(self, name: str, pieces: Iterator[str], skipped: Skipped) -> None:
        self._name, self._pieces, self._skipped = name, pieces, skipped
        self._text, self._at, self._line, self._indent = "", 0, 1, 0
        self._ended = False

    def __iter__(self) -> Iterator[tuple[int, Any, str]]:
        decode, array_line = json.JSONDecoder().raw_decode, 0
        while self._find_a_value():
            text, start = self._text, self._at
            if text[start] == ("]" if array_line else "["):
                self._at, array_line = start + 1, 0 if array_line else self._line
                continue
            try:
                value, end = decode(text, start)
                if type(value) is not dict and not _AFTER_A_SCALAR[bool(array_line)].match(text, end):
                    raise json.JSONDecodeError("more follows", text, end)
            except (ValueError, RecursionError) as error:
                # No token spans two lines, so a fault on the block's last line may be just the block's end.
                if text.find("\n", getattr(error, "pos", start), -1) < 0 and self._read_more():
                    continue
                array_line = 0 if array_line == self._line else array_line
                self._skip_the_value()
            else:
                yield self._line, value, text[start:end]
                self._move_to(end)

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _find_a_value(self) -> bool:
        while True:
            gap = _BETWEEN_VALUES.match(self._text, self._at)
            assert gap
            _, new_line, indent = gap[0].rpartition("\n")
            self._indent = len(indent) + (0 if new_line else self._indent)
            self._move_to(gap.end())
            if self._at < len(self._text) or not self._read_more():
                return self._at < len(self._text)

    def _skip_the_value(self) -> None:
        """The next one starts on a line that is indented no deeper."""
        self._skipped.add(self._name, self._line, "it is not complete JSON")
        next_value = re.compile(rf"\n[ \t]{{0,{min(self._indent, 8)}}}[^\s}}\]]|\n *\](?=\s*\Z)")
        while not (found := next_value.search(self._text, self._at)):
            self._move_to(max(len(self._text) - 16, self._at))
            if not self._read_more():
                self._move_to(len(self._text))
                return
        self._move_to(found.start())

    def _read_more(self) -> bool:
        """At least doubles what is held, so that the tries at a large value take linear time together."""
        if self._ended:
            return False
        held = [self._text[self._at :]]
        if len(held[0]) >= LARGEST_VALUE_CHARS:
            raise InputError(
                f"{self._name}, line {self._line}: one JSON value is over the limit of "
                f"{LARGEST_VALUE_CHARS:,} characters. Export it in smaller parts"
            )
        wanted = min(max(len(held[0]), _BLOCK_CHARS), LARGEST_VALUE_CHARS - len(held[0]))
        try:
            while wanted > 0:
                held.append(next(self._pieces))
                wanted -= len(held[-1])
        except StopIteration:
            self._ended = True
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self._ended = True
            line = self._line + sum(piece.count("\n") for piece in held)
            self._skipped.add(self._name, line, "the compressed file is cut off or damaged from here")
        self._text, self._at = "".join(held) + "\n" * self._ended, 0
        return True
