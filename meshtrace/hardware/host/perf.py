"""DRAM traffic from the memory controllers' own counters, through perf_event_open."""

from __future__ import annotations

import ctypes
import os
import platform
import struct
from collections.abc import Iterator
from pathlib import Path

from meshtrace.hardware.source import AbsentError, DownError, Fields, Source, read_number, read_text

_SYSCALLS = {"x86_64": 298, "aarch64": 241}
_CLOSE_ON_EXEC = 8
_READ_TIMES = 3  # Time enabled and time running, to correct for multiplexing.
_ATTRIBUTE_BYTES = 64  # The first version of perf_event_attr, which every kernel takes.
_CAS_BYTES = 64
# Intel's servers, then its desktops. A controller may offer several spellings of the same count.
_INTEL_EVENTS = (
    ("cas_count_read", "cas_count_write"),
    ("data_read", "data_write"),
    ("data_reads", "data_writes"),
)
_AMD_ALL_CAS = "event=0x0a"  # Zen 4 and later name no events in sysfs.


class MemoryControllerSource(Source):
    name = "perf"

    def __init__(self, root: Path = Path("/")) -> None:
        self._devices = root / "sys/bus/event_source/devices"
        self._counters: list[int] = []

    def open(self) -> None:
        self.close()
        events = list(self._events())
        if not events or platform.machine() not in _SYSCALLS:
            raise AbsentError("no memory-controller counters (they need bare metal)")
        try:
            for unit, terms in events:
                for cpu in _expand(read_text(unit / "cpumask") or "0"):  # One CPU for each socket.
                    self._counters.append(
                        _open_counter(read_number(unit / "type") or 0, _config(unit, terms), cpu)
                    )
        except (OSError, ValueError) as error:
            self.close()
            raise AbsentError(
                f"memory-controller counters are refused ({error}): grant CAP_PERFMON, "
                "or set kernel.perf_event_paranoid to 0"
            ) from error

    def read(self) -> Fields:
        total = 0.0
        for counter in self._counters:
            try:
                commands, enabled_ns, running_ns = struct.unpack("3Q", os.read(counter, 24))
            except (OSError, struct.error) as error:
                raise DownError(str(error)) from error
            total += commands * enabled_ns / running_ns if running_ns else 0
        return {"dram_bytes": round(total * _CAS_BYTES)}

    def close(self) -> None:
        while self._counters:
            os.close(self._counters.pop())

    def _events(self) -> Iterator[tuple[Path, str]]:
        units = sorted(self._devices.glob("uncore_imc*"))
        for names in _INTEL_EVENTS:
            found = [
                (unit, terms)
                for unit in units
                for name in names
                if (terms := read_text(unit / "events" / name))
            ]
            if found:
                yield from found
                return
        yield from ((unit, _AMD_ALL_CAS) for unit in sorted(self._devices.glob("amd_umc_*")))


def _config(unit: Path, terms: str) -> int:
    """Packs `event=0x04,umask=0x03` by the unit's format files, such as `config:8-15,32-55`."""
    config = 0
    for term in terms.strip().split(","):
        name, _, text = term.partition("=")
        value = int(text or "1", 0)
        register, _, ranges = (read_text(unit / "format" / name) or "").strip().partition(":")
        if register != "config":
            raise ValueError(f"{name} is not a field of config")
        for bit in _expand(ranges):
            config |= (value & 1) << bit
            value >>= 1
    return config


def _expand(ranges: str) -> Iterator[int]:
    for part in ranges.strip().split(","):
        first, _, last = part.partition("-")
        yield from range(int(first), int(last or first) + 1)


def _open_counter(unit_type: int, config: int, cpu: int) -> int:
    packed = struct.pack("IIQQQQ", unit_type, _ATTRIBUTE_BYTES, config, 0, 0, _READ_TIMES)
    attributes = ctypes.create_string_buffer(packed, _ATTRIBUTE_BYTES)
    arguments = map(ctypes.c_long, (-1, cpu, -1, _CLOSE_ON_EXEC))
    libc = ctypes.CDLL(None, use_errno=True)
    counter: int = libc.syscall(ctypes.c_long(_SYSCALLS[platform.machine()]), attributes, *arguments)
    if counter < 0:
        raise OSError(os.strerror(ctypes.get_errno()))
    return counter
