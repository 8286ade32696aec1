"""Shares a reading that blocks among the processes of one user, so that a host takes it once."""

from __future__ import annotations

import contextlib
import os
import struct
import sys
import tempfile
import time
import zlib
from collections.abc import Callable

if sys.platform != "win32":
    import fcntl

Pair = tuple[float, float]

_RECORD = struct.Struct("qddd")  # The writer's process id, the monotonic clock, and the figures.
_FRESH_S = 0.25


def shared(name: str, read: Callable[[], Pair | None]) -> Pair | None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # With no file of its own to share, a process reads for itself.
            key = zlib.crc32(os.fsencode(os.environ.get("XDG_CACHE_HOME", "") + name))
            path = os.path.join(tempfile.gettempdir(), f"meshtrace-{os.getuid()}-{key:08x}.pcie")
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
            with open(descriptor, "r+b", buffering=0):
                if os.fstat(descriptor).st_uid == os.getuid():
                    return _through(descriptor, read)
    return read()


def _through(descriptor: int, read: Callable[[], Pair | None]) -> Pair | None:
    writer, at, *figures = _RECORD.unpack(os.pread(descriptor, _RECORD.size, 0).ljust(_RECORD.size, b"\0"))
    age_s = time.monotonic() - at
    if writer != os.getpid() and 0 <= age_s < _FRESH_S:
        return figures[0], figures[1]
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:  # Another process is reading it at this moment.
        return (figures[0], figures[1]) if 0 <= age_s < 2 * _FRESH_S else None
    try:
        if found := read():
            os.pwrite(descriptor, _RECORD.pack(os.getpid(), time.monotonic(), *found), 0)
        return found
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child that was forked meanwhile shares the lock.
