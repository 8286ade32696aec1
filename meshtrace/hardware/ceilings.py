"""Measures what DRAM, HBM and PCIe can give. It loads the machine, so only the command line calls it."""

from __future__ import annotations

import ctypes
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from meshtrace.hardware.host.cgroup import Cgroup
from meshtrace.hardware.source import read_text

_SMALLEST_BUFFER_BYTES = 2**30
_CACHE_MULTIPLE = 8
_DRAM_ROUNDS = 24  # On a shared host, a neighbour can take a third of the bandwidth for seconds on end.
_GPU_ROUNDS = 7
_ROUND_S = 0.25
_GPU_BUFFER_BYTES = 2**29


class NoRoomError(Exception):
    pass


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else psutil.cpu_count() or 1
    quota = Cgroup().cpu_limit()
    return min(cores, math.ceil(quota[0])) if quota else cores


def cache_bytes(root: Path = Path("/")) -> int | None:
    """All the last-level caches together."""
    by_level: dict[str, dict[str, int]] = {}
    for index in root.glob("sys/devices/system/cpu/cpu[0-9]*/cache/index*"):
        level, size, sharers = (
            (read_text(index / n) or "").strip() for n in ("level", "size", "shared_cpu_list")
        )
        if size[:-1].isdecimal():
            by_level.setdefault(level, {})[sharers] = int(size[:-1]) * (2**20 if size[-1] == "M" else 2**10)
    return sum(by_level[max(by_level)].values()) if by_level else None


def dram_bytes_per_s(cores: int) -> float:
    """The best of several rounds in which every core streams through memory of its own."""
    cached = cache_bytes() or 0
    limit = Cgroup().memory_limit()
    free_bytes = min(psutil.virtual_memory().available, limit[0] if limit else sys.maxsize)
    total_bytes = min(max(_SMALLEST_BUFFER_BYTES, _CACHE_MULTIPLE * cached), free_bytes // 2)
    if total_bytes < max(4 * cached, 2**27):
        raise NoRoomError(
            f"only {free_bytes / 1e6:.0f} MB of RAM are free: too little to get past the CPU's cache"
        )

    # memchr is vectorised, only reads, and runs without the GIL.
    memchr = (ctypes.cdll.msvcrt if sys.platform == "win32" else ctypes.CDLL(None)).memchr
    memchr.argtypes, memchr.restype = (ctypes.c_char_p, ctypes.c_int, ctypes.c_size_t), ctypes.c_void_p
    together = threading.Barrier(cores)

    def stream(_: int) -> list[tuple[float, float, int]]:
        try:
            # Written by its reader: untouched pages are all one page, and NUMA goes by first touch.
            buffer = b"\x01" * (total_bytes // cores)
            rounds = []
            for _ in range(_DRAM_ROUNDS):
                together.wait()
                started, read_bytes = time.perf_counter(), 0
                while time.perf_counter() - started < _ROUND_S:
                    memchr(buffer, 0, len(buffer))
                    read_bytes += len(buffer)
                rounds.append((started, time.perf_counter(), read_bytes))
            return rounds
        except BaseException:
            together.abort()
            raise

    with ThreadPoolExecutor(cores) as pool:
        rounds = zip(*pool.map(stream, range(cores)), strict=True)
    best: float = max(
        sum(size for _, _, size in threads) / (max(end for _, end, _ in threads) - min(t[0] for t in threads))
        for threads in rounds
    )
    return best


def gpu_bytes_per_s(torch: Any) -> Iterator[tuple[str, float, float]]:
    """Each GPU's UUID, its HBM rate (a copy reads and writes) and its rate from pinned host memory."""
    for index in range(torch.cuda.device_count()):
        with torch.cuda.device(index):
            size = min(_GPU_BUFFER_BYTES, torch.cuda.mem_get_info()[0] // 4)
            source = torch.ones(size, dtype=torch.uint8, device="cuda")
            target = torch.empty_like(source)
            pinned = torch.ones(size, dtype=torch.uint8).pin_memory()
            hbm = 2 * size * _copies_per_s(target.copy_, source, torch.cuda.synchronize)
            pcie = size * _copies_per_s(target.copy_, pinned, torch.cuda.synchronize)
            del source, target, pinned
            torch.cuda.empty_cache()
        yield f"GPU-{torch.cuda.get_device_properties(index).uuid}", hbm, pcie


def _copies_per_s(copy: Callable[[Any], object], source: Any, synchronize: Callable[[], None]) -> float:
    copies, best = 8, 0.0
    for _ in range(_GPU_ROUNDS):
        synchronize()
        started = time.perf_counter()
        for _ in range(copies):
            copy(source)
        synchronize()
        best = max(best, copies / (time.perf_counter() - started))
    return best
