"""The journal's file: append-only, safe with several writers, and rotated by size."""

from __future__ import annotations

import contextlib
import json
import os
import stat
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from meshtrace import faults, gil, units
from meshtrace.export.shipper import Outbox
from meshtrace.export.sink import Sink, Wait
from meshtrace.records import journal, objectives
from meshtrace.records.objectives import Objective
from meshtrace.records.verdict import FinishedRequest

if sys.platform != "win32":
    import fcntl

ROTATE_BYTES = 256 * 2**20
KEPT_FILES = 4  # Beside the current one: journal.1 is the newest of them.
_LONGEST_PAUSE_S = 0.05
_FLAGS = os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)


class Journal(Sink):
    def __init__(
        self, path: Path, service: str, bundle: str | None, targets: Mapping[str, Objective]
    ) -> None:
        self._path = path
        self._service = service
        self._bundle = bundle
        self._objectives = targets
        self._descriptor: int | None = None
        self._outbox = Outbox("journal", self._append)

    def write(self, reports: Sequence[FinishedRequest]) -> None:
        self._outbox.add(list(map(self._line, reports)))

    def ask_to_flush(self) -> Wait:
        return self._outbox.shipper.ask_to_flush()

    def undelivered(self) -> str:
        waiting = units.plural(len(self._outbox), "line")
        return (
            f"{waiting} had not been written to {self._path}, which is locked or slow"
            if len(self._outbox)
            else ""
        )

    def close(self) -> None:
        self._outbox.shipper.stop()

    def _append(self, lines: list[bytes]) -> int:
        unwritten = b"".join(lines)
        try:
            descriptor = self._open_locked()
            if _ends_in_mid_line(descriptor):  # A writer was killed, or the disk was full.
                os.write(descriptor, b"\n")
            while unwritten:
                unwritten = unwritten[os.write(descriptor, unwritten) :]
        except OSError as error:
            faults.warn_once("journal", f"cannot write to {self._path}: {error.strerror}; will keep trying")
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
                if self._outbox.shipper.stopped.wait(pause_s):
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

    def _line(self, report: FinishedRequest) -> bytes:
        gil.give_way()
        objective = objectives.of_agent(self._objectives, report.assessment.timeline.root.name)
        entry = journal.Entry(
            report.assessment, self._service, self._bundle, f"{report.trace_id:032x}", objective
        )
        return json.dumps(journal.to_json(entry), separators=(",", ":")).encode() + b"\n"

    def _open_locked(self) -> int:
        while True:
            self.abandon()
            descriptor = self._descriptor = os.open(self._path, _FLAGS, 0o666)
            self._lock(descriptor)
            opened = os.fstat(descriptor)
            if not stat.S_ISREG(opened.st_mode):
                return descriptor
            with contextlib.suppress(FileNotFoundError):
                # Another writer may have rotated it while this one waited for the lock.
                if os.path.samestat(opened, self._path.stat()) and not self._rotated(opened.st_size):
                    return descriptor

    def _rotated(self, size_bytes: int) -> bool:
        if size_bytes < ROTATE_BYTES or self._path.is_symlink():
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
        return True


def _ends_in_mid_line(descriptor: int) -> bool:
    opened = os.fstat(descriptor)
    if not stat.S_ISREG(opened.st_mode) or not opened.st_size:
        return False
    os.lseek(descriptor, -1, os.SEEK_END)
    return os.read(descriptor, 1) != b"\n"
