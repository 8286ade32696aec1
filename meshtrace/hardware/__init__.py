"""Hardware readings. A new source is one file and one line here."""

from __future__ import annotations

from collections.abc import Callable, Collection

from meshtrace.hardware import gpu
from meshtrace.hardware.host.cgroup import ContainerSource
from meshtrace.hardware.host.perf import MemoryControllerSource
from meshtrace.hardware.host.pressure import PressureSource
from meshtrace.hardware.host.resctrl import ResctrlSource
from meshtrace.hardware.host.system import HostSource
from meshtrace.hardware.source import Source


def host_sources(
    engine_pids: Callable[[], Collection[int]] = tuple,
    *,
    whole_host: bool = False,
    memory_counters: bool = False,
) -> list[Source]:
    """Where two give the same figure, the later one wins. GPUs add up."""
    gpus = [source() for source in gpu.SOURCES]
    for source in gpus:
        source.engine_pids = engine_pids
    sources = [HostSource(), *([] if whole_host else [ContainerSource()]), PressureSource(), ResctrlSource()]
    if memory_counters:  # They count the whole machine's traffic, and need a privilege.
        sources.append(MemoryControllerSource())
    return [*sources, *gpus]
