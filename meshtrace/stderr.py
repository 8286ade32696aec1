"""Writes to stderr without its buffer's lock, which a blocked thread would hold through the exit."""

from __future__ import annotations

import contextlib
import os
import select
import sys

_ATOMIC_BYTES = 4096  # A pipe that is writable has room for this much.


def is_writable(timeout_s: float | None = 0) -> bool:
    """False for a pipe that nobody reads."""
    if sys.platform == "win32" or sys.stderr is not sys.__stderr__:
        return True
    try:
        return bool(select.select([], [2], [], timeout_s)[1])
    except (OSError, ValueError):  # It is closed, which a write will find out at once.
        return True


def write(text: str, timeout_s: float | None) -> None:
    stream = sys.stderr
    with contextlib.suppress(OSError, ValueError):  # A closed pipe or file.
        if stream is not None and (sys.platform == "win32" or stream is not sys.__stderr__):
            stream.write(text)
            stream.flush()
        elif stream is not None:
            data = text.encode(stream.encoding, "backslashreplace")
            while data and is_writable(timeout_s):
                data = data[os.write(2, data[:_ATOMIC_BYTES]) :]
