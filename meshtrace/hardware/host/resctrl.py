"""DRAM traffic from resctrl's memory bandwidth monitoring."""

from __future__ import annotations

from pathlib import Path

from meshtrace.hardware.source import AbsentError, DownError, Fields, Source, read_number

# Each group counts only its own tasks, and a control group's figure includes its monitoring groups.
_COUNTERS = ("mon_data/mon_L3_*/mbm_total_bytes", "*/mon_data/mon_L3_*/mbm_total_bytes")


class ResctrlSource(Source):
    name = "resctrl"

    def __init__(self, root: Path = Path("/")) -> None:
        self._mount = root / "sys/fs/resctrl"
        self._files: list[Path] = []

    def open(self) -> None:
        self._files = [file for pattern in _COUNTERS for file in self._mount.glob(pattern)]
        if not self._files:
            raise AbsentError("resctrl is not mounted (bare metal: mount -t resctrl resctrl /sys/fs/resctrl)")

    def read(self) -> Fields:
        counts = [read_number(file) for file in self._files]
        if None in counts:  # A part of the total would read as a fall in traffic.
            raise DownError("a counter is unavailable")
        return {"dram_bytes": sum(filter(None, counts))}
