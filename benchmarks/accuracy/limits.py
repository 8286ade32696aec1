"""Control groups of our own for an engine that we started, under cgroup v1 or v2. They need root."""

import contextlib
import os
import time
from pathlib import Path

import psutil

_MOUNT = Path("/sys/fs/cgroup")
_VERSION_2 = (_MOUNT / "cgroup.controllers").exists()


class NotAllowedError(Exception):
    pass


@contextlib.contextmanager
def _group(controller, control_file):
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = next((path for _, names, path in rows if _VERSION_2 or controller in names.split(",")), "/")
    home = (_MOUNT if _VERSION_2 else _MOUNT / controller) / own.lstrip("/")
    folder = (_MOUNT if _VERSION_2 else home) / f"meshtrace-{controller}-{os.getpid()}"
    try:
        folder.mkdir()
    except OSError as error:
        raise NotAllowedError(f"no control group can be made ({error.strerror})") from error
    try:
        if not (folder / control_file).exists():
            raise NotAllowedError(f"the {controller} controller is not available")
        yield folder
    finally:
        for _ in range(50):
            with contextlib.suppress(OSError):
                for pid in (folder / "cgroup.procs").read_text().split():
                    (home / "cgroup.procs").write_text(pid)
                folder.rmdir()
                break
            time.sleep(0.1)


@contextlib.contextmanager
def cpu(pid, cores):
    control = "cpu.max" if _VERSION_2 else "cpu.cfs_quota_us"
    with _group("cpu", control) as folder:
        (folder / control).write_text(str(round(cores * 100_000)))
        for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
            (folder / "cgroup.procs").write_text(str(process.pid))
        yield


class MemoryGroup:
    control = "memory.max" if _VERSION_2 else "memory.limit_in_bytes"

    def __init__(self, folder):
        self._folder = folder
        self.launcher = ("sh", "-c", f'echo $$ > {folder}/cgroup.procs && exec "$@"', "sh")

    def leave_room(self, file_bytes):
        """Allows what is allocated, and only so much of mapped files."""
        stat = dict(line.split() for line in (self._folder / "memory.stat").read_text().splitlines())
        (self._folder / self.control).write_text(str(int(stat["anon" if _VERSION_2 else "rss"]) + file_bytes))


@contextlib.contextmanager
def memory():
    with _group("memory", MemoryGroup.control) as folder:
        yield MemoryGroup(folder)


def evict(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
