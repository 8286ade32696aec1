"""The GPU of Apple silicon, from `ioreg`. It says how busy the GPU is, but not for which process."""

from __future__ import annotations

import platform
import re
import subprocess
import time

from meshtrace.hardware.gpu.parts import peak_bytes_per_s
from meshtrace.hardware.gpu.vendor import GpuSource
from meshtrace.hardware.source import AbsentError, DownError, Fields
from meshtrace.records.hardware import GpuReading

COMMAND = ("/usr/sbin/ioreg", "-r", "-d", "1", "-w", "0", "-c", "IOAccelerator")
_SHORTEST_INTERVAL_S = 0.5  # Each reading starts a process.
_TIMEOUT_S = 2.0


class AppleSource(GpuSource):
    name = "ioreg"
    remedy = f"check that `{' '.join(COMMAND)}` works"

    def __init__(self) -> None:
        self._gpus: tuple[GpuReading, ...] = ()
        self._read_at = 0.0

    def open(self) -> None:
        if platform.system() != "Darwin":
            raise AbsentError("this is not a Mac")

    def read(self) -> Fields:
        if not self._gpus or time.monotonic() - self._read_at >= _SHORTEST_INTERVAL_S:
            self._gpus, self._read_at = (_reading(_registry()),), time.monotonic()
        return {"gpus": self._gpus}


SOURCE = AppleSource


def _registry() -> str:
    try:  # Python forks to close descriptors, which is not safe in a threaded process on macOS.
        done = subprocess.run(COMMAND, capture_output=True, check=True, timeout=_TIMEOUT_S, close_fds=False)
    except (OSError, subprocess.SubprocessError) as error:
        raise DownError(f"ioreg fails: {error}") from error
    return done.stdout.decode(errors="replace")


def _reading(registry: str) -> GpuReading:
    def number(key: str) -> int | None:
        found = re.search(rf'"{key}" ?= ?(\d{{1,18}})\b', registry)
        return int(found[1]) if found else None

    model = re.search(r'"model" = "(Apple [\w ]{1,40})"', registry)
    if not model:
        raise AbsentError("this Mac has no Apple GPU")
    name, percent = model[1], number("Device Utilization %")
    return GpuReading(
        uuid="Apple-0",
        name=name,
        memory_used_bytes=number("In use system memory"),
        busy=None if percent is None else min(percent / 100, 1),
        # A Max with fewer cores has fewer memory channels too.
        peak_bytes_per_s=peak_bytes_per_s(name)
        or peak_bytes_per_s(f"{name} {number('gpu-core-count')}-core"),
        unified=True,
    )
