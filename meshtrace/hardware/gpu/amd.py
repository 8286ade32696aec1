"""AMD GPUs, from the files that amdgpu shows to every user. It counts no bytes, so bandwidth is derived."""

from __future__ import annotations

import glob
import os
import re
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from meshtrace.hardware.gpu.parts import PARTS, peak_bytes_per_s
from meshtrace.hardware.gpu.vendor import GpuSource, process_names
from meshtrace.hardware.source import AbsentError, Fields, read_number, read_table, read_text
from meshtrace.records.hardware import GpuReading

# By PCI device id. Cards that share a chip and a size of memory have the same bandwidth.
_PARTS_OF_CHIPS = {
    "66A1": ("MI50", "MI60"),
    "738C": ("MI100",),
    "740F": ("MI210",),
    "74A1": ("MI300X",),
    "74B5": ("MI300X",),  # In a virtual machine, as is 74B9.
    "74A5": ("MI325X",),
    "74B9": ("MI325X",),
    "75A0": ("MI350X",),
    "75A3": ("MI355X",),
    "73BF": ("RX-6800", "RX-6800-XT", "RX-6900-XT"),
    "73A5": ("RX-6950-XT",),
    "7480": ("RX-7600", "RX-7600-XT"),
    "747E": ("RX-7700-XT", "RX-7800-XT"),
    "744C": ("RX-7900-GRE", "RX-7900-XT", "RX-7900-XTX"),
    "745E": ("PRO-W7800",),
    "7448": ("PRO-W7900",),
    "7590": ("RX-9060-XT", "RX-9060-XT-16GB"),
    "7550": ("RX-9070", "RX-9070-XT"),
    "7551": ("AI-PRO-R9700",),
    "1586": ("Ryzen-AI-Max",),
}
_SIZE_TOLERANCE = 0.08  # Error correction takes a sixteenth of the memory.
_FIRST_APU_METRICS_FORMAT = 2
# ROCm and Vulkan open every card, and leave a few pages on those that they do not use.
_LEAST_HELD_BYTES = 2**25
_DESCRIPTORS_EVERY_S = 2.0
_UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20}


class AmdSource(GpuSource):
    name = "amdgpu"
    remedy = "check that /sys/class/drm can be read"

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._cards: list[_Card] = []
        self._descriptors: list[tuple[int, Path]] = []
        self._listed: tuple[float, set[int]] = (0.0, set())

    def open(self) -> None:
        devices = sorted({one.resolve() for one in self._root.glob("sys/class/drm/card*/device")})
        compute_ids = {
            f"renderD{read_table(node / 'properties').get('drm_render_minor')}": read_number(node / "gpu_id")
            for node in self._root.glob("sys/class/kfd/kfd/topology/nodes/*")
        }
        self._cards = [_Card(one, compute_ids) for one in devices if _uevent(one).get("DRIVER") == "amdgpu"]
        if not self._cards:
            raise AbsentError("no AMD GPU was found")

    def read(self) -> Fields:
        of_engines = self._engine_bytes()
        rocm = [one for one in self._root.glob("sys/class/kfd/kfd/proc/*") if one.name.isdecimal()]
        if any(of_engines.values()):  # In a container, ROCm lists the engine again, under the host's id.
            rocm = [one for one in rocm if (self._root / "proc" / one.name).exists()]
        readings = [card.read(rocm, of_engines[card.slot]) for card in self._cards]
        # Most AMD processors have a small GPU for the display. It counts only while it holds a model.
        return {
            "gpus": tuple(
                one for one in readings if not one.unified or one.peak_bytes_per_s or one.process_bytes
            )
        }

    def _engine_bytes(self) -> dict[str, dict[int, dict[str, int]]]:
        """By PCI slot, process and kind of memory. Vulkan's show only here, and only to the same user."""
        found: dict[str, dict[int, dict[str, int]]] = defaultdict(
            lambda: defaultdict(lambda: defaultdict(int))
        )
        clients = {}  # Several descriptors may be one client's.
        for pid, path in self._engine_descriptors():
            text = read_text(path) or ""
            if client := re.search(r"^drm-client-id:.*", text, re.MULTILINE):
                clients[client[0]] = pid, text
        for pid, text in clients.values():
            slot = re.search(r"^drm-pdev:\s*(\S+)", text, re.MULTILINE)
            sizes = re.findall(
                r"^drm-(?:memory|resident)-(vram|gtt):\s*(\d+) ?([KM]iB|)$", text, re.MULTILINE
            )
            for kind, size in {kind: int(count) * _UNITS[unit] for kind, count, unit in sizes}.items():
                found[slot[1] if slot else ""][pid][kind] += size
        return found

    def _engine_descriptors(self) -> list[tuple[int, Path]]:
        now, pids = time.monotonic(), set(self.engine_pids())
        if now - self._listed[0] > _DESCRIPTORS_EVERY_S or pids != self._listed[1]:
            self._listed, self._descriptors = (now, pids), []
            for pid in pids:
                for link in map(Path, glob.glob(f"{self._root}/proc/{pid}/fd/*")):
                    with suppress(OSError):
                        if os.readlink(link).startswith("/dev/dri/"):
                            self._descriptors.append((pid, link.parent.with_name("fdinfo") / link.name))
        return self._descriptors


SOURCE = AmdSource


class _Card:
    def __init__(self, folder: Path, compute_ids: dict[str, int | None]) -> None:
        self._folder = folder
        uevent = _uevent(folder)
        self.slot, chip = uevent.get("PCI_SLOT_NAME", ""), uevent.get("PCI_ID", "").partition(":")[2]
        self._compute_id = next((compute_ids.get(one.name) for one in folder.glob("drm/renderD*")), None)
        self._total_bytes = read_number(folder / "mem_info_vram_total")
        parts = list(filter(self._could_be, _PARTS_OF_CHIPS.get(chip, ())))
        self._name = "AMD " + (" or ".join(parts).replace("-", " ") or f"GPU {chip}")
        self._unified = not PARTS[parts[0]][2] if parts else self._has_apu_metrics()
        self._partitioned = (read_text(folder / "current_compute_partition") or "SPX").strip() != "SPX"
        self._peak_bytes_per_s = peak_bytes_per_s(parts[0]) if parts and not self._partitioned else None

    def read(self, rocm_processes: list[Path], of_engines: dict[int, dict[str, int]]) -> GpuReading:
        # An integrated GPU keeps a model in either kind. On a card, "gtt" is the host's memory.
        kinds = ("vram", "gtt") if self._unified else ("vram",)
        used = [read_number(self._folder / f"mem_info_{kind}_used") for kind in kinds]
        sizes = {int(one.name): read_number(one / f"vram_{self._compute_id}") or 0 for one in rocm_processes}
        for pid, by_kind in of_engines.items():
            sizes[pid] = max(sizes.get(pid, 0), sum(by_kind[kind] for kind in kinds))
        held = {pid: size for pid, size in sizes.items() if size >= _LEAST_HELD_BYTES}
        # Asking a card that sleeps would wake it.
        asleep = read_text(self._folder / "power/runtime_status") == "suspended\n"
        return GpuReading(
            uuid=f"AMD-{self.slot}",
            name=self._name,
            memory_used_bytes=None if None in used else sum(filter(None, used)),
            memory_total_bytes=None if self._unified else self._total_bytes,
            # An integrated GPU also reads pages that are booked to no one, so a size proves nothing.
            process_bytes=(dict.fromkeys(held) if self._unified else held) or None,
            process_names=process_names(held),
            busy=0.0 if asleep else self._share("gpu_busy_percent"),
            memory_busy=0.0 if asleep else self._share("mem_busy_percent"),
            peak_bytes_per_s=self._peak_bytes_per_s,
            partitioned=self._partitioned,
            unified=self._unified,
        )

    def _share(self, file: str) -> float | None:
        percent = read_number(self._folder / file)
        return percent / 100 if percent is not None and percent <= 100 else None

    def _could_be(self, part: str) -> bool:
        memory_gb, _, link = PARTS[part]
        return not link or abs((self._total_bytes or 0) / 2**30 / memory_gb - 1) < _SIZE_TOLERANCE

    def _has_apu_metrics(self) -> bool:
        try:
            return (self._folder / "gpu_metrics").read_bytes()[2] >= _FIRST_APU_METRICS_FORMAT
        except (OSError, IndexError):
            return False


def _uevent(device: Path) -> dict[str, str]:
    return dict(re.findall(r"^(\w+)=(.*)$", read_text(device / "uevent") or "", re.MULTILINE))
