"""Where `top` gets its requests: the end of a journal, or the address of an app or a proxy."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import BinaryIO

from meshtrace import json_fields
from meshtrace.engines.metadata import fetch
from meshtrace.export import live
from meshtrace.json_fields import Json
from meshtrace.records.activity import OpenRequest
from meshtrace.records.codec import DecodeError, decode
from meshtrace.records.journal import Line

KEPT_REQUESTS = 100
_TAIL_BYTES = 2**20  # Whatever is further back is already off the screen.
_LONGEST_LINE_BYTES = 16 * 2**20
_OVERLAP_NS = 3 * 10**9  # Other workers' requests come a little late.


@dataclass
class Update:
    finished: list[Line] = field(default_factory=list)
    open: list[OpenRequest] | None = None  # None where the source cannot say.
    in_flight: int = 0


class JournalTail:
    def __init__(self, path: str) -> None:
        self._path = path
        self._file: BinaryIO | None = None

    def read(self) -> Update:
        """Raises OSError. A rotated file is read to its end before the new one."""
        texts, was_open = self._new_lines(), self._file is not None
        try:
            named = os.stat(self._path)
        except FileNotFoundError:
            if self._file is None:
                raise
        else:
            if self._file is None or not os.path.samestat(named, os.fstat(self._file.fileno())):
                self.close()
                self._file = open(self._path, "rb")  # noqa: SIM115
                texts += self._new_lines()
        lines = _lines(filter(None, (json_fields.parse(text) for text in texts[-KEPT_REQUESTS:])))
        if not (lines or was_open) and any(text.strip() for text in texts):
            raise OSError("its last lines are not a journal's. A compressed journal must be unpacked first")
        return Update(lines)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _new_lines(self) -> list[bytes]:
        if (file := self._file) is None:
            return []
        size, position = os.fstat(file.fileno()).st_size, file.tell()
        position = 0 if size < position else position  # It was truncated.
        for most_bytes in (_TAIL_BYTES, _LONGEST_LINE_BYTES):
            start = file.seek(max(position, size - most_bytes))
            *whole, partial = file.read(size - start).split(b"\n")
            if json_fields.parse(partial):  # No torn line is valid JSON.
                whole, partial = [*whole, partial], b""
            file.seek(size - len(partial))
            if (whole := whole[start > position :]) or start == position:
                break
        return whole


class LivePage:
    def __init__(self, url: str, token: str | None) -> None:
        self._url = url.removesuffix("/metrics") + live.ROUTE
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._after_ns = 0
        self._seen: set[int | None] = set()

    def read(self) -> Update:
        """Raises OSError."""
        status, data = fetch(f"{self._url}?after={self._after_ns}", headers=self._headers)
        if status == 401:
            raise OSError("it needs its token: set MESHTRACE_MONITOR_TOKEN")
        sent = json_fields.parse(data) or {}
        if sent.get("schema") != live.SCHEMA or "now_ns" not in sent:
            raise OSError("it is neither `meshtrace proxy` nor the Prometheus port of an app of this release")
        finished = {json_fields.count(one, "at_ns"): one for one in json_fields.children(sent, "finished")}
        new = sorted(finished.keys() - self._seen, key=lambda at_ns: at_ns or 0)
        self._seen = set(finished)
        self._after_ns = max((json_fields.count(sent, "now_ns") or 0) - _OVERLAP_NS, 0)
        try:
            still_open = decode(list[OpenRequest], sent.get("open"), "open")
        except DecodeError as error:
            raise OSError(f"its answer is damaged: {error}") from error
        lines = _lines(json_fields.child(finished[at_ns], "line") for at_ns in new)
        still_open.sort(key=lambda one: -one.age_s)
        return Update(lines, still_open, json_fields.count(sent, "in_flight") or 0)


def _lines(stored: Iterable[Json]) -> list[Line]:
    lines = []
    for one in stored:
        with contextlib.suppress(DecodeError):
            lines.append(Line(one))
    return lines
