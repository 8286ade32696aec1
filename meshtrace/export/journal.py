"""The journal's file: append-only, safe with several writers, and rotated by size."""

from __future__ import annotations

import contextlib
import os
import socket
import stat
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path

from meshtrace import faults, units
from meshtrace.export.shipper import Shipper
from meshtrace.export.sink import FlushWait, Sink
from meshtrace.records import codec, journal, objectives
from meshtrace.records.objectives import Objective
from meshtrace.records.verdict import FinishedRequest
from meshtrace.settings import PRIVATE_MODE, STREAMS

if sys.platform != "win32":
    import fcntl

ROTATE_BYTES = 256 * 2**20
KEPT_FILES = 4  # Beside the current one: journal.1 is the newest of them.
_MOST_WAITING_BYTES = 8 * 2**20
_LONGEST_PAUSE_S = 0.05
_FLAGS = os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)


class Journal(Sink):
    def __init__(
        self, path: Path, service: str, bundle: str | None, targets: Mapping[str, Objective]
    ) -> None:
        self._path = path
        self._service = service
        self._bundle = bundle
        self._host = socket.gethostname()  # Replicas' sidecars all call their engines at the same address.
        self._objectives = targets
        self._descriptor: int | None = None
        self._waiting: deque[bytes] = deque()  # A line keeps its place while it is being written.
        self._added_bytes = self._gone_bytes = 0  # One thread writes each.
        self._shipper = Shipper("journal", self._ship)

    def write(self, reports: Sequence[FinishedRequest]) -> None:
        lines = list(filter(None, map(self._line, reports)))
        if self._added_bytes - self._gone_bytes > _MOST_WAITING_BYTES:
            faults.drop("journal", len(lines))
        else:
            self._added_bytes += sum(map(len, lines))
            self._waiting += lines
        self._shipper.hurry()

    def ask_to_flush(self) -> FlushWait:
        return self._shipper.ask_to_flush()

    def undelivered(self) -> str:
        if not (count := len(self._waiting)):
            return ""
        return f"{units.plural(count, 'line')} had not been written to {self._path}, which is locked or slow"

    def close(self) -> None:
        self._shipper.stop()

    def _ship(self) -> bool:
        lines = list(self._waiting.copy())
        try:
            lost = self._append(lines) if lines else 0
        finally:
            self._gone_bytes += sum(len(self._waiting.popleft()) for _ in lines)
        if lost:
            faults.drop("journal", lost)
        return not lost

    def _append(self, lines: list[bytes]) -> int:
        """Gives the number of lines that were lost."""
        unwritten = b"".join(lines)
        try:
            stream = STREAMS.get(str(self._path))
            descriptor = stream or self._open_locked()
            if not stream and _ends_in_mid_line(descriptor):  # A writer was killed, or the disk was full.
                os.write(descriptor, b"\n")
            while unwritten:
                try:
                    unwritten = unwritten[os.write(descriptor, unwritten) :]
                except BlockingIOError:  # A pipe whose reader is slow.
                    if self._shipper.stopped.wait(_LONGEST_PAUSE_S):
                        raise
        except OSError as error:
            if not self._shipper.stopped.is_set():
                faults.warn_once(
                    "journal", f"cannot write to {self._path}: {error.strerror}; will keep trying"
                )
        finally:
            self.abandon()
        return unwritten.count(b"\n")

    def _lock(self, descriptor: int) -> None:
        """By polling: under gevent, a call that blocks would stop the whole app."""
        pause_s = 0.001
        while sys.platform != "win32":
            try:
                return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if self._shipper.stopped.wait(pause_s):
                    raise
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            except OSError:  # Some network file systems have no locks.
                break
        return None

    def abandon(self) -> None:
        """Also frees the lock. The file is opened for each batch, so another program may move it at will."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(descriptor)

    @faults.guarded
    def _line(self, report: FinishedRequest) -> bytes:
        objective = objectives.of_agent(self._objectives, report.timeline.root.name)
        line = journal.line_of(report, self._service, self._bundle, objective)
        return codec.dumps(line | {"host": self._host}) + b"\n"

    def _open_locked(self) -> int:
        while True:
            self.abandon()
            descriptor = self._descriptor = os.open(self._path, _FLAGS, PRIVATE_MODE)
            self._lock(descriptor)
            opened = os.fstat(descriptor)
            if not stat.S_ISREG(opened.st_mode):
                return descriptor
            with contextlib.suppress(FileNotFoundError):
                # Another writer may have rotated it while this one waited for the lock.
                if os.path.samestat(opened, self._path.stat()) and not self._rotated(opened):
                    return descriptor

    def _rotated(self, full: os.stat_result) -> bool:
        if full.st_size < ROTATE_BYTES or self._path.is_symlink():
            return False
        try:
            for number in range(KEPT_FILES - 1, 0, -1):
                with contextlib.suppress(FileNotFoundError):
                    os.replace(f"{self._path}.{number}", f"{self._path}.{number + 1}")
            os.replace(self._path, f"{self._path}.1")
        except OSError as error:
            faults.warn_once(
                "rotation", f"cannot rotate {self._path}: {error.strerror}; it will keep growing"
            )
            return False
        with contextlib.suppress(OSError):
            _create_like(self._path, full)
        return True


def _create_like(path: Path, earlier: os.stat_result) -> None:
    """Whoever was let in to read the journal, such as a log shipper, can read on after a rotation."""
    if sys.platform != "win32":
        descriptor = os.open(path, _FLAGS | os.O_NOFOLLOW, PRIVATE_MODE)
        try:
            os.fchown(descriptor, -1, earlier.st_gid)
            os.fchmod(descriptor, stat.S_IMODE(earlier.st_mode))
        finally:
            os.close(descriptor)


def _ends_in_mid_line(descriptor: int) -> bool:
    opened = os.fstat(descriptor)
    if not stat.S_ISREG(opened.st_mode) or not opened.st_size:
        return False
    os.lseek(descriptor, -1, os.SEEK_END)
    return os.read(descriptor, 1) != b"\n"
