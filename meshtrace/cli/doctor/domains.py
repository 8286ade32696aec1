"""What can be read of this host's memory, GPUs and network."""

from __future__ import annotations

from collections.abc import Iterator

from meshtrace import units
from meshtrace.cli.doctor.check import CALIBRATE, WITHOUT_A_CEILING, Check
from meshtrace.hardware import calibration
from meshtrace.hardware.gpu.vendor import GpuSource
from meshtrace.hardware.sampler import SourceHealth
from meshtrace.records.hardware import Ceilings, GpuReading, Sample


def domain_checks(sample: Sample, health: dict[str, SourceHealth]) -> Iterator[Check]:
    try:
        ceilings = calibration.load()
    except calibration.CalibrationError as error:
        ceilings = Ceilings()
        yield Check("Calibration", "broken", str(error))

    counter = next((name for name in ("perf", "resctrl") if health[name].up), None)
    source = f"measured ({counter})" if counter else "derived from bytes per step"
    if ceilings.dram_bytes_per_s:
        how = "rough; `meshtrace calibrate` refines it" if ceilings.rough else "measured"
        yield Check("DRAM", "ok", f"{source}; ceiling {units.rate(ceilings.dram_bytes_per_s)} ({how})")
    else:
        yield Check("DRAM", "absent", f"{source}; no ceiling, {WITHOUT_A_CEILING}", CALIBRATE)
    if not counter:
        yield Check(
            "DRAM counters", "absent", f"optional: {health['perf'].problem}; {health['resctrl'].problem}"
        )

    for gpu in sample.gpus:
        yield from _gpu(gpu, ceilings)
    drivers = [(one.source, one) for one in health.values() if isinstance(one.source, GpuSource)]
    for driver, state in drivers:
        if state.up is False:
            yield Check("HBM, PCIe", "broken", state.problem, driver.remedy)
    if not sample.gpus and all(state.up is not False for _, state in drivers):
        remedy = "nothing, without a GPU; in a container, pass the GPUs in (--gpus all)"
        yield Check(
            "HBM, PCIe", "absent", "; ".join(one.problem for _, one in drivers if one.problem), remedy
        )

    if sample.network_rx_bytes is None:
        yield Check("Network", "absent", "no interface but loopback; only pulls and hub downloads are seen")
    else:
        link = sample.network_link_bytes_per_s
        ceiling = f"ceiling {units.rate(link)} (spec)" if link else "the link gives no speed"
        yield Check("Network", "ok", f"measured (psutil); {ceiling}")
    if sample.ram_limit_bytes:
        used, limit = units.size(sample.ram_used_bytes or 0), units.size(sample.ram_limit_bytes)
        whose = "the container's limit" if health["cgroup"].up else "RAM"
        yield Check("Memory", "ok", f"{used} used of {limit} ({whose})")
    if not health["pressure"].up:
        yield Check("Pressure", "absent", f"optional: {health['pressure'].problem}")


def _gpu(gpu: GpuReading, ceilings: Ceilings) -> Iterator[Check]:
    name = f"{gpu.name} ({gpu.uuid[:12]})"
    source = "derived from bytes per step" if gpu.hbm_bytes_per_s is None else "measured (GPM)"
    is_nvidia = gpu.uuid.startswith("GPU-")  # A whole card or a vGPU, which is all that is calibrated.
    area = "GPU memory" if gpu.unified else "HBM"
    if measured := ceilings.hbm_bytes_per_s.get(gpu.uuid):
        yield Check(area, "ok", f"{name}: {source}; ceiling {units.rate(measured)} (measured)")
    elif gpu.peak_bytes_per_s:
        yield Check(area, "ok", f"{name}: {source}; ceiling {units.rate(gpu.peak_bytes_per_s)} (spec)")
    else:
        yield Check(
            area, "absent", f"{name}: {source}; no ceiling", f"install torch, and {CALIBRATE}" * is_nvidia
        )

    if gpu.unified:
        yield Check("PCIe", "ok", f"{name}: unified memory, so nothing crosses a bus")
    elif gpu.pcie_rx_bytes_per_s is None:
        finding = f"{name}: the driver gives no throughput, as on a vGPU, a MIG instance or an AMD card"
        remedy = "give the engine a whole GPU to see weights cross the bus" * gpu.partitioned
        yield Check("PCIe", "absent", finding, remedy)
    else:
        measured = ceilings.pcie_bytes_per_s.get(gpu.uuid)
        rate, how = (measured, "measured") if measured else (gpu.link_bytes_per_s, "spec")
        ceiling = f"; ceiling {units.rate(rate)} ({how})" if rate else ""
        yield Check("PCIe", "ok", f"{name}: measured{ceiling}")
