"""Measures what DRAM, HBM and PCIe can give. It loads the machine, so only the command line calls it."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import math
import mmap
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from meshtrace.hardware.host.cgroup import Cgroup, ContainerSource
from meshtrace.hardware.source import AbsentError, read_text

_SMALLEST_BUFFER_BYTES = 2**30
_CACHE_MULTIPLE = 8
_DRAM_ROUNDS = 24  # On a shared host, a neighbour can take a third of the bandwidth for seconds on end.
_GPU_ROUNDS = 7
_ROUND_S = 0.25
_BUDGET_S = 300
_GPU_BUFFER_BYTES = 2**29
_PIECE_BYTES = 2**25
_ROUGH_ROUNDS = 6
# A virtual machine's host backs each page at its first use, so filling the buffer can take seconds.
_ROUGH_BUDGET_S = 10
_LEAST_RUNNING_SHARE = 0.6


class MeasurementError(Exception):
    pass


class _Round(NamedTuple):
    bytes_per_s: float
    running_share: float  # Of the round, in which the threads had a core.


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
    rounds = _stream(cores, min(_ample_bytes(), free_bytes() // 2), _DRAM_ROUNDS, _BUDGET_S)
    return max(one.bytes_per_s for one in rounds)


def rough_dram_bytes_per_s(cores: int) -> float:
    """The same in fewer rounds. Shorter rounds, or less memory, would measure the cache as well.

    It gives up sooner than give a low figure, which reads as saturation.
    """
    modest_bytes = max(min(_ample_bytes(), free_bytes() // 8), _bytes_past_the_cache())
    rounds = _stream(cores, min(modest_bytes, free_bytes() // 2), _ROUGH_ROUNDS, _ROUGH_BUDGET_S)
    # A hypervisor may withhold the cores for part of every round. The rate while they ran is what counts.
    calm = [one for one in rounds if one.running_share >= _LEAST_RUNNING_SHARE]
    if not calm:
        raise MeasurementError("other work took the cores")
    return max(one.bytes_per_s / min(one.running_share, 1) for one in calm)


def _ample_bytes() -> int:
    return max(_SMALLEST_BUFFER_BYTES, _CACHE_MULTIPLE * (cache_bytes() or 0))


def free_bytes() -> int:
    available: int = psutil.virtual_memory().available
    container = ContainerSource()
    with contextlib.suppress(AbsentError):
        container.open()
        if held := container.read():
            available = min(available, held["ram_limit_bytes"] - held["ram_used_bytes"])
    return available


def _bytes_past_the_cache() -> int:
    return max(4 * (cache_bytes() or 0), 2**27)


def _stream(cores: int, total_bytes: int, rounds: int, budget_s: float) -> list[_Round]:
    if total_bytes < _bytes_past_the_cache():
        raise MeasurementError(
            f"only {free_bytes() / 1e6:.0f} MB of RAM are free: too little to get past the CPU's cache"
        )
    # memchr is vectorised, only reads, and runs without the GIL.
    memchr = (ctypes.cdll.msvcrt if sys.platform == "win32" else ctypes.CDLL(None)).memchr
    memchr.argtypes, memchr.restype = (ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t), ctypes.c_void_p
    deadline, size = time.perf_counter() + budget_s, total_bytes // cores

    def stop_at_the_deadline() -> None:
        if time.perf_counter() > deadline:
            raise TimeoutError

    together = threading.Barrier(cores, stop_at_the_deadline, timeout=budget_s)

    def read(index: int) -> list[tuple[float, float, float, int]]:
        done = []
        try:
            _take_a_core(index, cores)
            buffer = _anonymous_memory(size)
            address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
            pieces = [(address + at, min(_PIECE_BYTES, size - at)) for at in range(0, size, _PIECE_BYTES)]
            # Written by its reader: untouched pages are all one page, and NUMA goes by first touch.
            for start, length in pieces:
                stop_at_the_deadline()
                ctypes.memset(start, 1, length)
            in_turn = itertools.cycle(pieces)
            for _ in range(rounds):
                together.wait()
                started, started_cpu, read_bytes = time.perf_counter(), time.thread_time(), 0
                while time.perf_counter() - started < _ROUND_S:
                    start, length = next(in_turn)
                    memchr(start, 0, length)
                    read_bytes += length
                done.append((started, time.perf_counter(), time.thread_time() - started_cpu, read_bytes))
        except (TimeoutError, threading.BrokenBarrierError):
            together.abort()
        except BaseException:
            together.abort()
            raise
        return done

    try:
        with ThreadPoolExecutor(cores) as pool:
            by_thread = list(pool.map(read, range(cores)))
    except (OSError, MemoryError, RuntimeError) as error:  # A limit on address space, or on threads.
        raise MeasurementError("the system refused the memory or the threads") from error
    found = []
    for threads in zip(*by_thread, strict=False):
        starts, ends, cpu_s, sizes = zip(*threads, strict=True)
        took_s = max(ends) - min(starts)
        found.append(_Round(sum(sizes) / took_s, sum(cpu_s) / (cores * took_s)))
    if not found:
        raise MeasurementError("memory was too slow to fill; the machine may be swapping")
    return found


def _take_a_core(index: int, cores: int) -> None:
    """For this thread alone. Linux can leave new threads on one core for longer than a round lasts."""
    if sys.platform == "linux":
        allowed = sorted(os.sched_getaffinity(0))
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, allowed[index::cores])


def _anonymous_memory(size: int) -> mmap.mmap:
    if sys.platform != "linux":
        return mmap.mmap(-1, size)
    buffer = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # Huge pages are several times faster to fault in.
        buffer.madvise(mmap.MADV_HUGEPAGE)
    return buffer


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
