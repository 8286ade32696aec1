"""NVIDIA GPUs, through NVML. A call that fails costs only the figure that it would have given."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, Literal

from meshtrace.hardware.gpu import slow_reads
from meshtrace.hardware.gpu.vendor import GpuSource
from meshtrace.hardware.source import AbsentError, DownError, Fields
from meshtrace.records.hardware import GpuReading

_KIB, _MIB = 1024, 1024**2
_CLOCK_SM, _CLOCK_MEMORY = 1, 2
_PCIE_TX, _PCIE_RX = 0, 1
_GPM_HBM_PERCENT, _GPM_PCIE_TX_MIB, _GPM_PCIE_RX_MIB = 10, 20, 21
_GPM_SHORTEST_INTERVAL_S = 0.1  # The driver refreshes these counters no faster.
_VIRTUAL_GUEST = 2
_SLOW_READS_PER_TICK = 2  # The other GPUs keep their last figures until their turn.
# "Idle" and "application clocks" are reasons too, but neither is throttling.
_THROTTLES: tuple[tuple[int, Literal["thermal", "hardware", "power_cap"]], ...] = (
    (0x20 | 0x40, "thermal"),
    (0x08 | 0x80, "hardware"),
    (0x04, "power_cap"),
)


class NvidiaSource(GpuSource):
    name = "nvml"
    library = "pynvml"
    remedy = "check that `nvidia-smi` works; after a driver update, reboot"

    def __init__(self) -> None:
        self._nvml: Any = None
        self._gpus: list[_Gpu] = []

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
        for cuda_index, gpu in enumerate(_in_cuda_order(self._gpus, count)):
            gpu.cuda_index = cuda_index

    def read(self) -> Fields:
        readings = {gpu: reading for gpu in self._gpus if (reading := gpu.read())}
        if not readings:
            raise DownError("every GPU is lost")
        # Without GPM, a GPU's PCIe traffic takes 40 ms to read.
        lacking = [
            gpu for gpu, one in readings.items() if one.pcie_rx_bytes_per_s is None and not one.unified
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
        return {"gpus": tuple(readings.values())}

    def close(self) -> None:
        for gpu in self._gpus:
            gpu.close()
        self._gpus = []
        nvml, self._nvml = self._nvml, None
        if nvml:
            try:
                nvml.nvmlShutdown()  # Counted by the library, so the app's own use of NVML goes on.
            except nvml.NVMLError:
                return


SOURCE = NvidiaSource


def _from_mib(rate: float | None) -> float | None:
    return None if rate is None else rate * _MIB


def _mismatch(nvml: Any) -> type[Exception]:
    """It is not an NVMLError, and older bindings do not have it."""
    return getattr(nvml, "NVMLLibraryMismatchError", nvml.NVMLError_LibRmVersionMismatch)  # type: ignore[no-any-return]


def _in_cuda_order(gpus: Sequence[_Gpu], count: int) -> list[_Gpu]:
    """CUDA puts the fastest card first, and NVML goes by bus. Where that leaves doubt, there is no order."""
    alike = len({gpu.name for gpu in gpus}) == 1
    by_bus = len(gpus) == count and (alike or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return list(gpus) if by_bus else []
    ordered = []
    for entry in map(str.strip, visible.split(",")):
        if entry.isdecimal():
            matches = list(gpus[int(entry) : int(entry) + 1]) if by_bus else []
        else:
            matches = [gpu for gpu in gpus if entry and gpu.uuid.startswith(entry)]
        if len(matches) != 1:  # CUDA too ignores everything from the first bad entry on.
            break
        ordered += matches
    return ordered


class _Gpu:
    def __init__(self, nvml: Any, index: int) -> None:
        self._nvml = nvml
        self._unsupported: set[str] = set()
        self._lost = False
        self._handle = self._call("nvmlDeviceGetHandleByIndex", index)
        self.uuid: str = (self._handle and self._ask("UUID")) or ""
        self.cuda_index: int | None = None
        self.name = ""
        self._gpm_samples: list[Any] = []
        self._gpm_sampled_at: float | None = None
        self._gpm_figures: dict[int, float] = {}
        self._process_times_us = 0
        self.pcie: slow_reads.Pair | None = None
        self.pcie_read_at = 0.0
        if not self.uuid:
            return

        self.name = self._ask("Name") or ""
        bus_bits, memory_mhz = self._ask("MemoryBusWidth"), self._ask("MaxClockInfo", _CLOCK_MEMORY)
        self._peak_bytes_per_s = bus_bits / 8 * memory_mhz * 1e6 * 2 if bus_bits and memory_mhz else None
        self._highest_mhz = self._ask("MaxClockInfo", _CLOCK_SM)
        # The best that this card and this slot can do together.
        self._link_best = self._ask("MaxPcieLinkGeneration"), self._ask("MaxPcieLinkWidth")
        self._mig = bool((self._ask("MigMode") or [0])[0])
        self._partitioned = self._mig or self._ask("VirtualizationMode") == _VIRTUAL_GUEST
        support = self._call("nvmlGpmQueryDeviceSupport", self._handle)
        if support and support.isSupportedDevice and not self._partitioned:
            self._gpm_samples = [sample for _ in range(2) if (sample := self._call("nvmlGpmSampleAlloc"))]

    def read(self) -> GpuReading | None:
        self._lost = False
        memory, utilisation = self._ask("MemoryInfo"), self._ask("UtilizationRates")
        if self._lost:
            return None
        unified = "nvmlDeviceGetMemoryInfo" in self._unsupported and not self._partitioned
        gpm = self._gpm()
        hbm_percent = gpm.get(_GPM_HBM_PERCENT)
        listed = self._ask("ComputeRunningProcesses")
        processes = None if listed is None else {process.pid: process.usedGpuMemory for process in listed}
        clock_mhz = self._ask("ClockInfo", _CLOCK_SM)
        return GpuReading(
            uuid=self.uuid,
            name=self.name,
            cuda_index=self.cuda_index,
            memory_used_bytes=memory.used if memory else None,
            memory_total_bytes=memory.total if memory else None,
            process_bytes=processes,
            process_busy=self._process_busy() if len(processes or ()) > 1 else None,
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
            clock_share=clock_mhz / self._highest_mhz if clock_mhz and self._highest_mhz else None,
            throttle=self._throttle(),
            partitioned=self._partitioned,
            unified=unified,
        )

    def close(self) -> None:
        while self._gpm_samples:
            self._call("nvmlGpmSampleFree", self._gpm_samples.pop())

    def read_pcie(self) -> None:
        """The cumulative counters are not used: they wrap at 32 bits, several times a tick on a fast link."""

        def read() -> slow_reads.Pair | None:
            rx, tx = (self._ask("PcieThroughput", direction) for direction in (_PCIE_RX, _PCIE_TX))
            return None if rx is None or tx is None else (float(rx * _KIB), float(tx * _KIB))

        self.pcie, self.pcie_read_at = slow_reads.shared(self.uuid, read), time.monotonic()

    def _throttle(self) -> Literal["thermal", "hardware", "power_cap"] | None:
        reasons = self._ask("CurrentClocksEventReasons")
        if reasons is None:
            reasons = self._ask("CurrentClocksThrottleReasons") or 0
        return next((name for mask, name in _THROTTLES if reasons & mask), None)

    def _process_busy(self) -> dict[int, float] | None:
        samples = self._ask("ProcessUtilization", self._process_times_us)
        if not samples:
            return None
        self._process_times_us = max(sample.timeStamp for sample in samples)
        return {sample.pid: sample.smUtil / 100 for sample in samples if sample.pid}

    def _gpm(self) -> dict[int, float]:
        """Averages since the last sample. Hopper and later."""
        now, previous = time.monotonic(), self._gpm_sampled_at
        if len(self._gpm_samples) < 2 or (previous and now - previous < _GPM_SHORTEST_INTERVAL_S):
            return self._gpm_figures
        self._gpm_samples.reverse()
        self._gpm_figures = {}
        taken = self._call("nvmlGpmSampleGet", self._handle, self._gpm_samples[1])
        self._gpm_sampled_at = now if taken else None
        if taken and previous:
            wanted = (_GPM_HBM_PERCENT, _GPM_PCIE_TX_MIB, _GPM_PCIE_RX_MIB)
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
        nvml = self._nvml
        if function in self._unsupported or not hasattr(nvml, function):
            return None
        try:
            return getattr(nvml, function)(*arguments)
        except (nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound, _mismatch(nvml)):
            self._unsupported.add(function)
        except (nvml.NVMLError_GpuIsLost, nvml.NVMLError_Uninitialized, nvml.NVMLError_Unknown):
            self._lost = True
        except (nvml.NVMLError, UnicodeDecodeError):  # WSL's driver has given names that are not UTF-8.
            return None
        return None
