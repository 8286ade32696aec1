"""Reduces text to fingerprints of its pieces, each about a sentence long. They never leave the analyser."""

from __future__ import annotations

import re
import struct
from bisect import bisect_left

# Hashes of a piece without its numbers and with them, where its first number stands, and its length.
_PIECE = struct.Struct("<HHBB")
WIDTH = _PIECE.size

# Text is cut by content, so that it still matches after something before it has changed. A piece is six
# words, however long a number among them is, and then the rest of their sentence: under 256 characters.
_CUT = re.compile(
    r"(?:\S{1,20}\s?|\s{1,20}){1,6}"
    r"(?:[^.\n\u3002]{0,127}[.\n\u3002]|.{0,126}?(?:[,;\uff0c]|[a-e1] )|.{0,128})",
    re.DOTALL,
)
_DIGIT = re.compile(r"\d")
_DATE_WORDS = "[AP]M|Mon|Tue|Wed|Thu|Fri|Sat|Sun|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec"
_NUMBER = re.compile(rf"(?<![\w-])(?:[\w-]*\d[\w-]*|[a-f]{{4,}}\b|(?:{_DATE_WORDS})[a-z]*)", re.ASCII)


def cut(text: str) -> bytes:
    found = []
    for piece in _CUT.findall(text):
        digit = _DIGIT.search(piece)
        shape = _NUMBER.sub("0", piece) if digit else piece
        at = digit.start() if digit else 0
        found.append(_PIECE.pack(hash(shape) & 0xFFFF, hash(piece) & 0xFFFF, at, len(piece)))
    return b"".join(found)


def opaque(value: str) -> bytes:
    """One piece of no length, for what takes a place in a prompt and is no text."""
    return struct.pack("<IH", hash(value) & 0xFFFFFFFF, 0)


def split(pieces: bytes, run: int = 1) -> list[bytes]:
    """Each piece, with those after it up to a run of that many."""
    return [pieces[at : at + run * WIDTH] for at in range(0, len(pieces) - (run - 1) * WIDTH, WIDTH)]


def chars(pieces: bytes) -> int:
    return sum(pieces[WIDTH - 1 :: WIDTH])


def common_start(one: bytes, other: bytes) -> int:
    """In bytes."""
    ends = range(WIDTH, min(len(one), len(other)) + 1, WIDTH)
    return WIDTH * bisect_left(ends, True, key=lambda end: one[:end] != other[:end])


def alike(one: bytes, other: bytes) -> bool:
    """Whether their first pieces are the same but for numbers, ids and dates."""
    return bool(one) and one[:2] == other[:2]


def first_number(pieces: bytes) -> int:
    """Its place in the first piece."""
    return pieces[WIDTH - 2]
