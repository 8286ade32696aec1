"""NVIDIA GPUs, through NVML. A call that fails costs only the figure that it would have given."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any

from meshtrace.hardware.gpu.parts import PARTS, named, peak_bytes_per_s
from meshtrace.hardware.gpu.vendor import GpuSource, process_names
from meshtrace.hardware.source import AbsentError, DownError, Fields
from meshtrace.records.hardware import GpuReading, PeerPath, Throttle

_KIB, _MIB = 1024, 1024**2
_CLOCK_SM, _CLOCK_MEMORY = 1, 2
_PCIE_TX, _PCIE_RX = 0, 1
_GPM_METRICS = _GPM_BUSY_PERCENT, _GPM_HBM_PERCENT, _GPM_PCIE_TX_MIB, _GPM_PCIE_RX_MIB = 1, 10, 20, 21
_GPM_NVLINK_MIB = 60, 61  # These two pairs are RX, then TX.
_FIELDS_NVLINK_KIB = 139, 138
_FIELDS_NVLINK_MB_PER_S = 90, 164  # Of one link. Newer drivers give only the second.
_UNSIGNED_INT = 1  # A field's type. The counters have 64 bits.
_ALL_LINKS = 2**32 - 1
_MOST_NVLINKS = 36
_P2P_READ, _P2P_NVLINK = 0, 2
_P2P_OK, _P2P_UNKNOWN = 0, 6
_MPS_SERVER = "nvidia-cuda-mps"
_MEMORY_SLICES = 8  # MIG divides a card's memory, and with it the bandwidth, into eighths or quarters.
_GPM_SHORTEST_INTERVAL_S = 0.1  # The driver refreshes these counters no faster.
_VIRTUAL_GUEST = 2
_SLOW_READS_PER_TICK = 2  # The other GPUs keep their last figures until their turn.
# "Idle" and "application clocks" are reasons too, but neither is throttling.
_THROTTLES: dict[Throttle, int] = {"thermal": 0x20 | 0x40, "hardware": 0x08 | 0x80, "power_cap": 0x04}


class NvidiaSource(GpuSource):
    name = "nvml"
    remedy = "check that `nvidia-smi` works; after a driver update, reboot"

    def __init__(self) -> None:
        self._nvml: Any = None
        self._gpus: list[_Gpu] = []
        self._count = 0  # With those that cannot be opened.

    def open(self) -> None:
        self.close()
        try:
            import pynvml
        except ImportError as error:
            raise AbsentError("nvidia-ml-py is not installed") from error
        try:
            pynvml.nvmlInit()
            self._nvml = pynvml
            count = pynvml.nvmlDeviceGetCount()
        except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded) as error:
            raise AbsentError("no NVIDIA driver was found") from error
        except (pynvml.NVMLError, _mismatch(pynvml)) as error:
            raise DownError(f"NVML does not start: {error}") from error
        if not count:
            raise AbsentError("the NVIDIA driver sees no GPU")
        self._gpus = [gpu for index in range(count) if (gpu := _Gpu(pynvml, index)).uuid]
        self._count = count
        for gpu in self._gpus:
            gpu.find_peers(self._gpus)

    def cuda_order(self, environment: Mapping[str, str]) -> list[str]:
        """CUDA puts the fastest card first, and NVML goes by bus. Where that leaves doubt, there is none."""
        uuids = [uuid for gpu in self._gpus for uuid in list(gpu.instances) or [gpu.uuid]]
        alike = len({gpu.name for gpu in self._gpus}) == 1
        by_bus = len(uuids) == self._count and (alike or environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID")
        visible = environment.get("CUDA_VISIBLE_DEVICES")
        if visible is None:
            return uuids if by_bus else []
        ordered = []
        for entry in map(str.strip, visible.split(",")):
            if entry.isdecimal():
                matches = uuids[int(entry) : int(entry) + 1] if by_bus else []
            else:
                matches = [uuid for uuid in uuids if entry and uuid.startswith(entry)]
            if len(matches) != 1:  # CUDA too ignores everything from the first bad entry on.
                break
            ordered += matches
        return ordered

    def read(self) -> Fields:
        readings = {gpu: reading for gpu in self._gpus if (reading := gpu.read())}
        if not readings:
            raise DownError("every GPU is lost")
        # Without GPM, a GPU's PCIe traffic takes 40 ms to read.
        lacking = [
            gpu
            for gpu, one in readings.items()
            if one.pcie_rx_bytes_per_s is None and not (one.unified or gpu.mig)
        ]
        if len(lacking) > _SLOW_READS_PER_TICK:
            pids = set(self.engine_pids())
            engines = [gpu for gpu in lacking if pids & (readings[gpu].process_bytes or {}).keys()]
            # In a container, the driver's process ids are not ours.
            lacking = engines or [gpu for gpu in lacking if readings[gpu].process_bytes or readings[gpu].busy]
        for gpu in sorted(lacking, key=attrgetter("pcie_read_at"))[:_SLOW_READS_PER_TICK]:
            gpu.read_pcie()
        for gpu in lacking:
            if gpu.pcie:
                readings[gpu] = replace(
                    readings[gpu], pcie_rx_bytes_per_s=gpu.pcie[0], pcie_tx_bytes_per_s=gpu.pcie[1]
                )
        found = [one for gpu, card in readings.items() for one in gpu.read_instances(card) or [card]]
        indexes = {uuid: index for index, uuid in enumerate(self.cuda_order(os.environ))}
        return {"gpus": tuple(replace(one, cuda_index=indexes.get(one.uuid)) for one in found)}

    def close(self) -> None:
        for gpu in self._gpus:
            gpu.close()
        self._gpus = []
        nvml, self._nvml = self._nvml, None
        if nvml:
            with suppress(nvml.NVMLError):
                nvml.nvmlShutdown()


SOURCE = NvidiaSource


def _from_mib(rate: float | None) -> float | None:
    return None if rate is None else rate * _MIB


def _mismatch(nvml: Any) -> type[Exception]:
    """It is not an NVMLError, and older bindings do not have it."""
    return getattr(nvml, "NVMLLibraryMismatchError", nvml.NVMLError_LibRmVersionMismatch)  # type: ignore[no-any-return]


class _Device:
    """What a card and a MIG instance have in common."""

    def __init__(self, nvml: Any, handle: Any = None) -> None:
        self._nvml = nvml
        self._handle = handle
        self._unsupported: set[tuple[object, ...]] = set()
        self._lost = False
        self._process_times_us = 0
        self._gpm_samples: list[Any] = []
        self._gpm_sampled_at: float | None = None
        self._gpm_figures: dict[int, float] = {}

    def close(self) -> None:
        while self._gpm_samples:
            self._call("nvmlGpmSampleFree", self._gpm_samples.pop())

    def _with_processes(self, reading: GpuReading) -> GpuReading:
        listed = self._ask("ComputeRunningProcesses")
        if listed is None:
            return reading
        clients = (listed and self._ask("MPSComputeRunningProcesses")) or []
        held = {process.pid: process.usedGpuMemory for process in (*listed, *clients)}
        if clients:  # The driver books all their time to the MPS server, which is nobody's rival.
            names = process_names(held) or {}
            held = {pid: size for pid, size in held.items() if not names.get(pid, "").startswith(_MPS_SERVER)}
            return replace(reading, process_bytes=held, process_names=process_names(held))
        # A game or a desktop takes the GPU's time too, but is not in that list.
        drawing = (listed and self._ask("GraphicsRunningProcesses")) or []
        busy = self._process_busy() if len({*held, *(process.pid for process in drawing)}) > 1 else None
        names_known = process_names({*held, *(busy or ())})
        return replace(reading, process_bytes=held, process_busy=busy, process_names=names_known)

    def _process_busy(self) -> dict[int, float] | None:
        """An idle process has no sample."""
        samples = sorted(
            self._ask("ProcessUtilization", self._process_times_us) or (), key=attrgetter("timeStamp")
        )
        if not samples:
            return None
        self._process_times_us = samples[-1].timeStamp
        return {sample.pid: sample.smUtil / 100 for sample in samples if sample.pid and sample.smUtil <= 100}

    def _start_gpm(self) -> None:
        self._gpm_samples = [sample for _ in range(2) if (sample := self._call("nvmlGpmSampleAlloc"))]

    def _gpm(self, take_sample: str, *of: object) -> dict[int, float]:
        """Averages since the last sample. Hopper and later."""
        now, previous = time.monotonic(), self._gpm_sampled_at
        if len(self._gpm_samples) < 2 or (previous and now - previous < _GPM_SHORTEST_INTERVAL_S):
            return self._gpm_figures
        self._gpm_samples.reverse()
        self._gpm_figures = {}
        taken = self._call(take_sample, *of, self._gpm_samples[1])
        self._gpm_sampled_at = now if taken else None
        if taken and previous:
            wanted = (*_GPM_METRICS, *_GPM_NVLINK_MIB)
            query = self._nvml.c_nvmlGpmMetricsGet_t()
            query.version, query.numMetrics = self._nvml.NVML_GPM_METRICS_GET_VERSION, len(wanted)
            query.sample1, query.sample2 = self._gpm_samples
            for slot, metric_id in enumerate(wanted):
                query.metrics[slot].metricId = metric_id
            if self._call("nvmlGpmMetricsGet", query):
                answers = query.metrics[: len(wanted)]
                self._gpm_figures = {
                    m.metricId: m.value for m in answers if not m.nvmlReturn and m.value >= 0
                }
        return self._gpm_figures

    def _ask(self, figure: str, *arguments: object) -> Any:
        return self._call(f"nvmlDeviceGet{figure}", self._handle, *arguments)

    def _call(self, function: str, *arguments: object) -> Any:
        # A driver may refuse one clock or one link, and give another.
        nvml, question = self._nvml, (function, *(one for one in arguments if isinstance(one, int)))
        if question in self._unsupported or not hasattr(nvml, function):
            return None
        try:
            return getattr(nvml, function)(*arguments)
        except (nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound, _mismatch(nvml)):
            self._unsupported.add(question)
        except (nvml.NVMLError_GpuIsLost, nvml.NVMLError_Uninitialized, nvml.NVMLError_Unknown):
            self._lost = True
        except (nvml.NVMLError, UnicodeDecodeError):  # WSL's driver has given names that are not UTF-8.
            return None
        return None


class _Instance(_Device):
    def __init__(self, nvml: Any, handle: Any, *, has_gpm: bool) -> None:
        super().__init__(nvml, handle)
        if has_gpm:
            self._start_gpm()

    def read(self, uuid: str, card: GpuReading, card_handle: Any) -> GpuReading:
        """The card's link carries all its instances' traffic, so it says nothing of this one."""
        memory, part = self._ask("MemoryInfo"), named(card.name)
        # The card's own memory is told only to a privileged caller.
        card_bytes = card.memory_total_bytes or (part and PARTS[part][0] * _KIB**3)
        slices = round(_MEMORY_SLICES * memory.total / card_bytes) if memory and card_bytes else 0
        share = slices / _MEMORY_SLICES or None
        gpm = self._gpm("nvmlGpmMigSampleGet", card_handle, self._ask("GpuInstanceId") or 0)
        reading = GpuReading(
            uuid=uuid,
            name=self._ask("Name") or card.name,
            memory_used_bytes=memory.used if memory else None,
            memory_total_bytes=memory.total if memory else None,
            busy=gpm[_GPM_BUSY_PERCENT] / 100 if _GPM_BUSY_PERCENT in gpm else None,
            peak_bytes_per_s=share and card.peak_bytes_per_s and share * card.peak_bytes_per_s,
            clock_share=card.clock_share,
            throttle=card.throttle,
            partitioned=True,
        )
        return self._with_processes(reading)


class _Gpu(_Device):
    def __init__(self, nvml: Any, index: int) -> None:
        super().__init__(nvml)
        self._handle = self._call("nvmlDeviceGetHandleByIndex", index)
        self.uuid: str = (self._handle and self._ask("UUID")) or ""
        self.instances: dict[str, _Instance] = {}
        self.pcie: tuple[float, float] | None = None
        self.pcie_read_at = 0.0
        self._peers: dict[str, PeerPath] = {}
        self._nvlink_counted: tuple[float, list[int | None]] = (0.0, [None, None])
        if not self.uuid:
            return

        self.name: str = self._ask("Name") or ""
        self.mig = bool((self._ask("MigMode") or [0])[0])
        self._virtual = self._ask("VirtualizationMode") == _VIRTUAL_GUEST
        bus_bits, memory_mhz = self._ask("MemoryBusWidth"), self._ask("MaxClockInfo", _CLOCK_MEMORY)
        peak = bus_bits / 8 * memory_mhz * 2e6 if bus_bits and memory_mhz else peak_bytes_per_s(self.name)
        self._peak_bytes_per_s = None if self._virtual else peak  # A vGPU is not told its share.
        self._highest_mhz = self._ask("MaxClockInfo", _CLOCK_SM)
        # The best that this card and this slot can do together.
        self._link_best = self._ask("MaxPcieLinkGeneration"), self._ask("MaxPcieLinkWidth")
        nvlinks = sum(bool(self._ask("NvLinkState", link)) for link in range(_MOST_NVLINKS))
        mb_per_s = nvlinks and next(filter(None, self._fields(_FIELDS_NVLINK_MB_PER_S)), 0)
        self._has_nvlink, self._nvlink_bytes_per_s = nvlinks > 0, nvlinks * mb_per_s * 1e6 or None
        support = self._call("nvmlGpmQueryDeviceSupport", self._handle)
        self._has_gpm = bool(support and support.isSupportedDevice and not self._virtual)
        if self._has_gpm and not self.mig:
            self._start_gpm()

    def find_peers(self, gpus: list[_Gpu]) -> None:
        for other in gpus:
            if other is not self:
                direct = self._ask("P2PStatus", other._handle, _P2P_READ)
                if direct == _P2P_OK:
                    linked = self._ask("P2PStatus", other._handle, _P2P_NVLINK) == _P2P_OK
                    self._peers[other.uuid] = "nvlink" if linked else "pcie"
                elif direct not in (None, _P2P_UNKNOWN):
                    self._peers[other.uuid] = "host"

    def read(self) -> GpuReading | None:
        self._lost = False
        memory, utilisation = self._ask("MemoryInfo"), self._ask("UtilizationRates")
        clock_mhz = self._ask("ClockInfo", _CLOCK_SM)
        if self._lost:
            return None
        partitioned = self.mig or self._virtual
        unified = ("nvmlDeviceGetMemoryInfo",) in self._unsupported and not partitioned
        gpm = self._gpm("nvmlGpmSampleGet", self._handle)
        hbm_percent = gpm.get(_GPM_HBM_PERCENT)
        nvlink_rx, nvlink_tx = self._nvlink_rates(gpm) if self._has_nvlink else (None, None)
        reading = GpuReading(
            uuid=self.uuid,
            name=self.name,
            memory_used_bytes=memory.used if memory else None,
            memory_total_bytes=memory.total if memory else None,
            busy=utilisation.gpu / 100 if utilisation else None,
            memory_busy=utilisation.memory / 100 if utilisation else None,
            peak_bytes_per_s=self._peak_bytes_per_s,
            hbm_bytes_per_s=(
                hbm_percent / 100 * self._peak_bytes_per_s
                if hbm_percent is not None and self._peak_bytes_per_s
                else None
            ),
            pcie_rx_bytes_per_s=None if unified else _from_mib(gpm.get(_GPM_PCIE_RX_MIB)),
            pcie_tx_bytes_per_s=None if unified else _from_mib(gpm.get(_GPM_PCIE_TX_MIB)),
            link_generation=self._ask("CurrPcieLinkGeneration"),
            link_max_generation=self._link_best[0],
            link_width=self._ask("CurrPcieLinkWidth"),
            link_max_width=self._link_best[1],
            nvlink_bytes_per_s=self._nvlink_bytes_per_s,
            nvlink_rx_bytes_per_s=nvlink_rx,
            nvlink_tx_bytes_per_s=nvlink_tx,
            peers=self._peers or None,
            clock_share=clock_mhz / self._highest_mhz if clock_mhz and self._highest_mhz else None,
            throttle=self._throttle(),
            partitioned=partitioned,
            unified=unified,
        )
        return reading if self.mig else self._with_processes(reading)

    def read_instances(self, card: GpuReading) -> list[GpuReading]:
        """They are listed anew each time, since they can be made and destroyed while we run."""
        before = dict(self.instances)
        found: dict[str, _Instance] = {}
        for index in range((self.mig and self._ask("MaxMigDeviceCount")) or 0):
            handle = self._ask("MigDeviceHandleByIndex", index)
            if uuid := handle and self._call("nvmlDeviceGetUUID", handle):
                known = before.pop(uuid, None)
                found[uuid] = known or _Instance(self._nvml, handle, has_gpm=self._has_gpm)
        self.instances = found
        for gone in before.values():
            gone.close()
        return [instance.read(uuid, card, self._handle) for uuid, instance in found.items()]

    def read_pcie(self) -> None:
        """The cumulative counters are not used: they wrap at 32 bits, several times a tick on a fast link."""
        rx, tx = (self._ask("PcieThroughput", direction) for direction in (_PCIE_RX, _PCIE_TX))
        self.pcie = None if rx is None or tx is None else (float(rx * _KIB), float(tx * _KIB))
        self.pcie_read_at = time.monotonic()

    def close(self) -> None:
        super().close()
        for instance in self.instances.values():
            instance.close()

    def _nvlink_rates(self, gpm: Mapping[int, float]) -> list[float | None]:
        if gpm.keys() >= set(_GPM_NVLINK_MIB):
            return [_from_mib(gpm[metric]) for metric in _GPM_NVLINK_MIB]
        then, before = self._nvlink_counted
        now, after = self._nvlink_counted = time.monotonic(), self._fields(_FIELDS_NVLINK_KIB, _ALL_LINKS)
        return [
            None
            if old is None or new is None or new < old or now <= then
            else (new - old) * _KIB / (now - then)
            for old, new in zip(before, after, strict=True)
        ]

    def _fields(self, ids: tuple[int, ...], link: int = 0) -> list[int | None]:
        """The call succeeds where a field does not."""
        values = self._ask("FieldValues", [(field_id, link) for field_id in ids])
        if not values:
            return [None] * len(ids)
        return [
            None
            if one.nvmlReturn
            else one.value.uiVal
            if one.valueType == _UNSIGNED_INT
            else one.value.ullVal
            for one in values
        ]

    def _throttle(self) -> Throttle | None:
        reasons = self._ask("CurrentClocksEventReasons")
        if reasons is None:
            reasons = self._ask("CurrentClocksThrottleReasons") or 0
        return next((name for name, mask in _THROTTLES.items() if reasons & mask), None)
