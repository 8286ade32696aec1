"""A process's container limits, under cgroup v1 or v2."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import psutil

from meshtrace.hardware.source import AbsentError, Fields, Source, read_number, read_table, read_text

_DEEPEST_SHARED_ANCESTOR = 4  # Under Kubernetes: the kubelet's, all pods', a class of pods, and one pod.


class Cgroup:
    """A limit may sit on any ancestor, so the tightest one on the way up counts."""

    def __init__(self, pid: int | str = "self", root: Path = Path("/")) -> None:
        self._pid = pid
        self._mount = root / "sys/fs/cgroup"
        self._paths: dict[str, str] = {}
        for line in (read_text(root / f"proc/{pid}/cgroup") or "").splitlines():
            controllers, _, path = line.partition(":")[2].partition(":")
            self._paths.update(dict.fromkeys(controllers.split(","), path))

    def cpu_limit(self) -> tuple[float, Path] | None:
        """The quota in cores, and the group that sets it."""
        limits = []
        for folder in self._folders("cpu"):
            quota, _, period = (read_text(folder / "cpu.max") or "").strip().partition(" ")
            quota_us = int(quota) if quota.isdecimal() else read_number(folder / "cpu.cfs_quota_us")
            period_us = int(period) if period.isdecimal() else read_number(folder / "cpu.cfs_period_us")
            if quota_us and period_us:
                limits.append((quota_us / period_us, folder))
        return min(limits, default=None)

    def memory_limit(self) -> tuple[int, Path] | None:
        limits = []
        for folder in self._folders("memory"):
            if limit := _memory_limit_bytes(folder):
                limits.append((limit, folder))
        return min(limits, default=None)

    def _folders(self, controller: str) -> Iterator[Path]:
        version_1 = controller in self._paths
        path = self._paths.get(controller if version_1 else "")
        if path is None:
            return
        top = self._mount / controller if version_1 else self._mount
        parts = Path(path).parts[1:]
        if ".." in parts:
            if (found := _find(top, tuple(part for part in parts if part != ".."), str(self._pid))) is None:
                return
            parts = found.relative_to(top).parts
        for depth in range(len(parts), -1, -1):
            yield top.joinpath(*parts[:depth])


@lru_cache(maxsize=64)
def _find(top: Path, ending: tuple[str, ...], pid: str) -> Path | None:
    """From another cgroup namespace, only the end of a path is given. The host's tree must be mounted."""
    for depth in range(_DEEPEST_SHARED_ANCESTOR + 1):
        for ancestor in top.glob("/".join("*" * depth)) if depth else [top]:
            if pid in (read_text(ancestor.joinpath(*ending, "cgroup.procs")) or "").split():
                return ancestor.joinpath(*ending)
    return None


def _memory_limit_bytes(folder: Path) -> int | None:
    return read_number(folder / "memory.max") or read_number(folder / "memory.limit_in_bytes")


def throttled_s(folder: Path) -> float | None:
    stat = read_table(folder / "cpu.stat")
    if "throttled_usec" in stat:
        return stat["throttled_usec"] / 1e6
    return stat["throttled_time"] / 1e9 if "throttled_time" in stat else None


class ContainerSource(Source):
    """Replaces the host's RAM figures with the container's, where it has a lower limit."""

    name = "cgroup"

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._folder = root

    def open(self) -> None:
        limit = Cgroup(root=self._root).memory_limit()
        if limit is None or limit[0] >= psutil.virtual_memory().total:
            raise AbsentError("no memory limit is set")
        self._folder = limit[1]

    def read(self) -> Fields:
        folder = self._folder
        limit = _memory_limit_bytes(folder)
        charged = read_number(folder / "memory.current") or read_number(folder / "memory.usage_in_bytes")
        if not limit or not charged:
            return {}
        stat = read_table(folder / "memory.stat")
        reclaimable = stat.get("total_inactive_file", stat.get("inactive_file", 0))
        return {"ram_used_bytes": max(charged - reclaimable, 0), "ram_limit_bytes": limit}
