"""What a source of readings is."""

from __future__ import annotations

from pathlib import Path
from typing import Any

Fields = dict[str, Any]  # Some fields of a `Sample`.


class AbsentError(Exception):
    """This machine has no such source, which is normal. The message says why, for `meshtrace doctor`."""


class DownError(Exception):
    """The source exists, but gives nothing now."""


class Source:
    name: str

    def open(self) -> None:
        """Called on the sampler's thread before the first read, and again to retry after a DownError."""

    def read(self) -> Fields:
        raise NotImplementedError

    def close(self) -> None:
        """Called on the sampler's thread when it stops."""


def read_text(path: Path | str) -> str | None:
    """A small file of /proc or /sys, which may be missing, forbidden, or gone with its process."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall().decode(errors="replace")
    except OSError:
        return None


def read_number(path: Path) -> int | None:
    text = (read_text(path) or "").strip()
    return int(text) if text.isdecimal() else None


def read_table(path: Path) -> dict[str, int]:
    """A file of `name value` or `name: value` lines."""
    rows = (line.split() for line in (read_text(path) or "").splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) >= 2 and row[1].isdecimal()}
