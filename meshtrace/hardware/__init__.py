"""Hardware readings. A new source is one file and one line here."""

from __future__ import annotations

from meshtrace.hardware.cgroup import ContainerSource
from meshtrace.hardware.host import HostSource
from meshtrace.hardware.nvml import NvmlSource
from meshtrace.hardware.perf import MemoryControllerSource
from meshtrace.hardware.pressure import PressureSource
from meshtrace.hardware.resctrl import ResctrlSource
from meshtrace.hardware.source import Source


def host_sources() -> list[Source]:
    """Where two give the same figure, the later one wins."""
    return [
        HostSource(),
        ContainerSource(),
        PressureSource(),
        ResctrlSource(),
        MemoryControllerSource(),
        NvmlSource(),
    ]
