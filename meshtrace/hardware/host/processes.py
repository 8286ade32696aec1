"""The engines' own processes: the CPU time that they got, and the time that they were denied."""

from __future__ import annotations

import functools
import glob
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from meshtrace.hardware.host import cgroup
from meshtrace.hardware.source import Fields, Source, read_table, read_text
from meshtrace.records.hardware import ProcessReading
from meshtrace.units import NS_PER_S

_SLOW_FIGURES_EVERY_S = 2.0
_NOTABLE_WAIT_S = 0.02  # Between two readings, over all threads.
_ACCELERATORS = ("kfd", "dxg", "accel", "nvhost", "neuron", "davinci", "mali", "kgsl")
_GPU_DEVICES = ("/dev/nvidia", "/dev/dri/", *(f"/dev/{name}" for name in _ACCELERATORS))
_GPU_NODES = ("/dev/nvidia[0-9]*", "/dev/dri/renderD*", *(f"/dev/{name}*" for name in _ACCELERATORS))


class ProcessSource(Source):
    name = "process"

    def __init__(self) -> None:
        self._watched: dict[str, _PortableReader] = {}

    def watch(self, key: str, pid: int, *, children: bool = True) -> None:
        if key not in self._watched or self._watched[key].pid != pid:
            watch = _LinuxReader(pid, children) if sys.platform == "linux" else _PortableReader(pid, children)
            self._watched = {**self._watched, key: watch}  # Replaced whole: the sampler may be reading it.

    def is_watched(self, key: str) -> bool:
        return key in self._watched

    def forget(self, key: str) -> None:
        self._watched = {other: watch for other, watch in self._watched.items() if other != key}

    def read(self) -> Fields:
        readings = {key: watch.read() for key, watch in self._watched.items()}
        return {"processes": {key: reading for key, reading in readings.items() if reading}}


def started_ns(pid: int) -> int | None:
    """On the monotonic clock. psutil's figure can be a second off, since it counts from the boot's date."""
    stat = (read_text(f"/proc/{pid}/stat") or "").rpartition(")")[2].split()
    return _birth_ns(stat) if stat else None


def name_of(pid: int) -> str:
    if sys.platform == "linux":  # psutil would complete a long name from the command line.
        return (read_text(f"/proc/{pid}/comm") or "").strip()
    try:
        return str(psutil.Process(pid).name())
    except psutil.Error:
        return ""


class _MonotonicSum:
    """A sum over threads or processes that does not fall when one of them ends."""

    def __init__(self) -> None:
        self._total = 0.0
        self._last: dict[int, float] = {}

    def update(self, values: dict[int, float]) -> float | None:
        self._total += sum(max(value - self._last.get(key, 0), 0) for key, value in values.items())
        self._last = values
        return self._total if values else None


class _PortableReader:
    """What psutil gives on every system."""

    def __init__(self, pid: int, children: bool) -> None:
        self.pid = pid
        self._children = children
        self._cpu = _MonotonicSum()

    def read(self) -> ProcessReading | None:
        try:
            top = psutil.Process(self.pid)
            family = [top, *top.children(recursive=True)] if self._children else [top]
            cpu_s = self._cpu.update({member.pid: sum(member.cpu_times()[:2]) for member in family})
        except psutil.Error:
            return None
        return ProcessReading(tuple(member.pid for member in family), cpu_s or 0.0)


class _LinuxReader(_PortableReader):
    def __init__(self, pid: int, children: bool) -> None:
        super().__init__(pid, children)
        self._waiting, self._faults, self._disk = _MonotonicSum(), _MonotonicSum(), _MonotonicSum()
        self._pids: tuple[int, ...] = ()
        self._refreshed_at = 0.0
        self._waited_s = 0.0
        self._quota: tuple[float, Path] | None = None
        self._accelerated: bool | None = None
        self._cores: set[int] = set()

    def read(self) -> ProcessReading | None:
        threads = self._threads()
        stats = {
            pid: text.rpartition(")")[2].split()
            for pid in threads
            if (text := read_text(f"/proc/{pid}/stat"))
        }
        if self.pid not in stats:
            return None

        waits_s = {}
        for pid, tids in threads.items():
            for tid in tids:
                if len(fields := (read_text(f"/proc/{pid}/task/{tid}/schedstat") or "").split()) >= 2:
                    waits_s[int(tid)] = int(fields[1]) / NS_PER_S
        waited_s = self._waiting.update(waits_s)
        if tuple(stats) != self._pids or time.monotonic() - self._refreshed_at > _SLOW_FIGURES_EVERY_S:
            self._refresh(tuple(stats))
        elif (waited_s or 0) - self._waited_s > _NOTABLE_WAIT_S:
            # A limit can be set on a running container. Until it is known, it looks like a rival process.
            self._quota = cgroup.Cgroup(self._pids[-1]).cpu_limit()
        self._waited_s = waited_s or 0
        disk = {pid: read_table(Path(f"/proc/{pid}/io")).get("read_bytes") for pid in stats}
        ticks_per_s = os.sysconf("SC_CLK_TCK")
        # proc(5) counts from 1 and has the pid and the name first: these are majflt, utime and stime.
        faults = self._faults.update({pid: int(stat[9]) for pid, stat in stats.items()})
        cpu_s = self._cpu.update(
            {pid: (int(stat[11]) + int(stat[12])) / ticks_per_s for pid, stat in stats.items()}
        )
        births_ns = [_birth_ns(stat) for pid, stat in stats.items() if pid != self.pid]
        disk_bytes = self._disk.update({pid: count for pid, count in disk.items() if count is not None})
        return ProcessReading(
            pids=self._pids,
            cpu_s=cpu_s or 0.0,
            run_queue_s=waited_s,
            major_faults=round(faults or 0),
            disk_read_bytes=None if disk_bytes is None else round(disk_bytes),
            throttled_s=cgroup.throttled_s(self._quota[1]) if self._quota else None,
            quota_cores=self._quota[0] if self._quota else None,
            usable_cores=len(self._cores) or None,
            physical_cores=len(set(map(_siblings, self._cores))) or None,
            newest_child_ns=max(births_ns, default=None),
            accelerated=self._accelerated,
        )

    def _threads(self) -> dict[int, list[str]]:
        """Ollama and vLLM do their work in child processes."""
        found: dict[int, list[str]] = {}
        pending = [self.pid]
        while pending:
            pid = pending.pop()
            try:
                found[pid] = os.listdir(f"/proc/{pid}/task")
            except OSError:
                continue
            if self._children:
                pending += [child for child in children_of(pid, found[pid]) if child not in found]
        return found

    def _refresh(self, pids: tuple[int, ...]) -> None:
        self._pids, self._refreshed_at = pids, time.monotonic()
        self._quota = cgroup.Cgroup(pids[-1]).cpu_limit()
        self._accelerated = _has_gpu_open(pids)
        self._cores = cores_of(pids[-1])


def cores_of(pid: int) -> set[int]:
    """Those of any of its threads, since an engine may pin each thread to one."""
    cores: set[int] = set()
    for task in glob.glob(f"/proc/{pid}/task/*"):
        with suppress(OSError):
            cores |= os.sched_getaffinity(int(os.path.basename(task)))
    return cores


@functools.cache
def _siblings(core: int) -> str:
    """The same for all logical cores of one physical core."""
    return read_text(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list") or str(core)


def children_of(pid: int, tids: list[str] | None = None) -> list[int]:
    if tids is None:
        tids = [os.path.basename(task) for task in glob.glob(f"/proc/{pid}/task/*")]
    lists = [read_text(f"/proc/{pid}/task/{tid}/children") for tid in tids]
    if any(text is not None for text in lists):
        return [int(child) for text in lists for child in (text or "").split()]
    try:  # A kernel without that file: scan every process.
        return [child.pid for child in psutil.Process(pid).children()]
    except psutil.Error:
        return []


def _has_gpu_open(pids: tuple[int, ...]) -> bool | None:
    # A monitor's container may lack the device nodes of the engine's, so the engine's own /dev is asked.
    root = f"/proc/{pids[0]}/root"
    if not any(glob.glob((root if os.access(root, os.R_OK) else "") + pattern) for pattern in _GPU_NODES):
        return False
    try:
        descriptors = [f"/proc/{pid}/fd/{name}" for pid in pids for name in os.listdir(f"/proc/{pid}/fd")]
    except OSError:  # Another user's process.
        return None
    for descriptor in descriptors:
        try:
            if os.readlink(descriptor).startswith(_GPU_DEVICES):
                return True
        except FileNotFoundError:
            continue
        except OSError:
            return None
    return False


def _birth_ns(stat: list[str]) -> int:
    """Rounded up to a clock tick, so that a process never seems older than the call that started it."""
    since_boot_ns = (int(stat[19]) + 1) * NS_PER_S // os.sysconf("SC_CLK_TCK")
    return time.monotonic_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME) + since_boot_ns
