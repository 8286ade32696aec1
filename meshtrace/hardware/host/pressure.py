"""Linux's pressure stall information: time in which some task waited for a resource."""

from __future__ import annotations

from pathlib import Path

from meshtrace.hardware.source import AbsentError, Fields, Source, read_text


class PressureSource(Source):
    name = "pressure"

    def __init__(self, root: Path = Path("/")) -> None:
        self._files = {
            f"{kind}_pressure_s": root / "proc/pressure" / kind for kind in ("cpu", "memory", "io")
        }

    def open(self) -> None:
        if not self.read():
            raise AbsentError("the kernel has no /proc/pressure (Linux 4.20 or later, booted with psi=1)")

    def read(self) -> Fields:
        fields = {}
        for field, path in self._files.items():
            total_us = (read_text(path) or "").partition("\n")[0].rpartition("total=")[2]
            if total_us.isdecimal():
                fields[field] = int(total_us) / 1e6
        return fields
