"""The worker processes of one service on one host. They share a private folder, and one of them leads.

Locks decide who leads and who is alive, because the kernel frees a lock however its holder dies.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import stat
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from meshtrace import faults

if sys.platform != "win32":
    import fcntl

_MEMBERS, _LEADER = "members", "leader"
_LEADER_S_HEAD_START_S = 3.0  # It still has the port.


class Siblings:
    def __init__(self, key: str, master: str = "") -> None:
        """`master` names a process that outlives its workers. What they publish is kept for its next ones."""
        self._master = master and f"master-{_digest([master])}"
        self._id = uuid.uuid4().hex
        self._locks: dict[str, int] = {}
        self._folder: Path | None = None
        self._key = key
        self._program = [os.getcwd() if os.path.exists(".") else "", *map(str, getattr(sys, "argv", ()))]
        self._may_lead_at = 0.0
        self.generation = 0  # Grows when the folder is made anew, and all must be published again.
        self._try_to_join()

    def tend(self, *, keeps_the_ended: bool) -> None:
        """About once a second. Where the ended workers' counts are kept, whoever reads them removes them."""
        if self._folder is None:
            return
        if not self._path(f"{self._id}.alive").exists():  # A cleaner of temporary files has been here.
            led = _LEADER in self._locks
            self.abandon()
            self._try_to_join()
            self.generation += 1
            self._may_lead_at = 0 if led else time.monotonic() + _LEADER_S_HEAD_START_S
        if not self.leads():
            return
        for other, program, ended in self.read("program"):
            if ended and not keeps_the_ended:
                self.forget(other)
            elif keeps_the_ended and not ended and program not in (None, _digest(self._program)):
                faults.warn_once(
                    "siblings",
                    "another program on this host has the same service name and Prometheus port, so the two "
                    "programs' metrics are added together. If they are two apps, give each its own port.",
                )

    def has_ended_members(self) -> bool:
        return any(ended for _, _, ended in self.read("program"))

    def _try_to_join(self) -> None:
        if sys.platform != "win32":
            try:
                self._join(self._key)
            except OSError:  # With no writable temporary folder, each process stands alone.
                self.abandon()
            self.publish("program", _digest(self._program))

    @property
    def alone(self) -> bool:
        return not (self._master or self._others())

    def leads(self) -> bool:
        if self._folder is None or _LEADER in self._locks:
            return True
        if time.monotonic() >= self._may_lead_at and self._hold(_LEADER):
            return True
        return not self._folder.is_dir()  # A cleaner of temporary files has removed it.

    def publish(self, topic: str, value: Any) -> None:
        if folder := self._folder:
            with contextlib.suppress(OSError):
                draft = folder / f"{self._id}.{topic}-draft"
                draft.write_text(json.dumps(value), encoding="utf-8")
                draft.replace(folder / f"{self._id}.{topic}")

    def read(self, topic: str) -> Iterator[tuple[str, Any, bool]]:
        """Each other process's id, what it last published, and whether it has ended."""
        for other in self._others():
            ended = self._hold(f"{other}.alive", create=False)
            self._release(f"{other}.alive")
            try:
                yield other, json.loads((self._path(f"{other}.{topic}")).read_bytes()), ended
            except (OSError, ValueError):
                yield other, None, ended

    def forget(self, other: str) -> None:
        for path in self._folder.glob(f"{other}.*") if self._folder else ():
            path.unlink(missing_ok=True)

    def leave(self) -> None:
        folder = self._folder
        self._release(_MEMBERS)
        if folder and not self._master and self._hold(_MEMBERS, create=False):  # The last one out.
            with contextlib.suppress(OSError):
                self._clear(keep=())
                folder.rmdir()
        self.abandon()

    def abandon(self) -> None:
        self._folder = None
        for name in tuple(self._locks):
            self._release(name)

    def _join(self, key: str) -> None:
        folder = Path(tempfile.gettempdir(), f"meshtrace-{os.getuid()}-{_digest([key])}")
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
            return  # Somebody else could write there.
        self._folder = folder
        if self._hold(_MEMBERS):  # The first one in: what is there was left by an earlier run.
            if not (self._master and (folder / self._master).exists()):
                self._clear(keep=(_MEMBERS,))
            if self._master:
                (folder / self._master).touch()
        else:
            self._locks[_MEMBERS] = os.open(folder / _MEMBERS, os.O_RDWR)
        fcntl.flock(self._locks[_MEMBERS], fcntl.LOCK_SH)
        # Locked before it gets its name, so that nobody takes this process for dead.
        self._hold(f"{self._id}.joining")
        self._path(f"{self._id}.joining").rename(self._path(f"{self._id}.alive"))

    def _others(self) -> list[str]:
        try:
            names = os.listdir(self._folder) if self._folder else []
        except OSError:
            return []
        return [name[:-6] for name in names if name.endswith(".alive") and not name.startswith(self._id)]

    def _path(self, name: str) -> Path:
        if self._folder is None:
            raise FileNotFoundError(name)
        return self._folder / name

    def _hold(self, name: str, *, create: bool = True) -> bool:
        try:
            descriptor = os.open(self._path(name), os.O_RDWR | (os.O_CREAT if create else 0), 0o600)
        except OSError:
            return False
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(descriptor)
            return False
        self._locks[name] = descriptor
        return True

    def _release(self, name: str) -> None:
        if (descriptor := self._locks.pop(name, None)) is not None:
            os.close(descriptor)

    def _clear(self, keep: tuple[str, ...]) -> None:
        for path in self._folder.iterdir() if self._folder else ():
            if path.name not in keep:
                path.unlink(missing_ok=True)


def master_of_run() -> str:
    """The program that `meshtrace run` started, where that is another process."""
    pid = os.environ.get("MESHTRACE_RUN_PID", "")
    with contextlib.suppress(psutil.Error):
        if pid.isdecimal() and int(pid) != os.getpid():
            return f"{pid} {psutil.Process(int(pid)).create_time()}"
    return ""


def _digest(texts: list[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode(errors="replace")).hexdigest()[:16]
