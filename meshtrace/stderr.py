"""Writes to stderr without waiting, and without its buffer's lock, which a blocked thread may hold."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys

_ATOMIC_BYTES = 4096  # A pipe that is writable has room for this much.


def is_writable() -> bool:
    """False for a pipe that nobody reads."""
    if sys.platform == "win32" or sys.stderr is not sys.__stderr__:
        return True
    try:
        return bool(select.select([], [2], [], 0)[1])
    except (OSError, ValueError):  # It is closed, which a write will find out at once.
        return True


def write(text: str) -> str:
    """Gives the rest, for which a full pipe had no room."""
    stream = sys.stderr
    with contextlib.suppress(Exception):  # It is closed, or is the app's own object, which may lack `flush`.
        if stream is not None and (sys.platform == "win32" or stream is not sys.__stderr__):
            stream.write(text)
            stream.flush()
        elif stream is not None and os.get_inheritable(2):  # If not, it is a file that the app opened.
            while text and is_writable():
                piece = text[: _ATOMIC_BYTES if text.isascii() else _ATOMIC_BYTES // 10]
                _write_without_sigpipe(piece.encode(stream.encoding, "backslashreplace"))
                text = text[len(piece) :]
            return text
    return ""


def _write_without_sigpipe(data: bytes) -> None:
    """A command-line tool may have made that signal fatal again."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    try:
        os.write(2, data)
    except BrokenPipeError:
        if signal.SIGPIPE in signal.sigpending():
            signal.sigwait([signal.SIGPIPE])
        raise
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
