"""The hardware gauges. A figure that was not read has no series."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from meshtrace.export import names
from meshtrace.export.names import Labels, Metric, Point
from meshtrace.records.hardware import Ceilings, GpuReading, HardwareState, Sample
from meshtrace.records.verdict import Usage
from meshtrace.units import NS_PER_S

_HOST = "host"


def hardware_points(state: HardwareState) -> list[Point]:
    figures: list[tuple[Metric, Labels, float | None]] = [
        (names.SAMPLER_UP, (sampler,), int(up)) for sampler, up in state.samplers_up.items()
    ]
    if state.samples:
        figures += _host_figures(state.samples[0], state.samples[-1], state.ceilings)
        for gpu in state.samples[-1].gpus:
            recent = [one for sample in state.samples for one in sample.gpus if one.uuid == gpu.uuid]
            figures += _gpu_figures(recent, state.ceilings)
    return [(metric, labels, value) for metric, labels, value in figures if value is not None]


def derived_labels(usage: Iterable[Usage]) -> Iterator[tuple[Labels, float]]:
    """The bandwidth that a request's decode implies, where nothing measures it."""
    for figure in usage:
        if figure.name.endswith("_bandwidth") and figure.source == "derived":
            yield (figure.name.removesuffix("_bandwidth"), figure.device, "read", "derived"), figure.value


def _host_figures(
    first: Sample, last: Sample, ceilings: Ceilings
) -> Iterator[tuple[Metric, Labels, float | None]]:
    def rate(counter: str) -> float | None:
        before, after = getattr(first, counter), getattr(last, counter)
        if first is last or before is None or after is None or after < before:
            return None
        return float((after - before) * NS_PER_S / (last.at_ns - first.at_ns))

    yield names.MEMORY_USED, ("dram", _HOST), last.ram_used_bytes
    yield names.MEMORY_LIMIT, ("dram", _HOST), last.ram_limit_bytes
    yield names.BANDWIDTH, ("dram", _HOST, "both", "measured"), rate("dram_bytes")
    yield names.CEILING, ("dram", _HOST, "measured"), ceilings.dram_bytes_per_s
    yield names.BANDWIDTH, ("network", _HOST, "rx", "measured"), rate("network_rx_bytes")
    yield names.BANDWIDTH, ("network", _HOST, "tx", "measured"), rate("network_tx_bytes")
    yield names.CEILING, ("network", _HOST, "spec"), last.network_link_bytes_per_s


def _gpu_figures(
    recent: list[GpuReading], ceilings: Ceilings
) -> Iterator[tuple[Metric, Labels, float | None]]:
    gpu = recent[-1]

    def mean(figure: str) -> float | None:
        known = [value for one in recent if (value := getattr(one, figure)) is not None]
        return None if getattr(gpu, figure) is None else float(sum(known) / len(known))

    memory = "dram" if gpu.unified else "hbm"
    yield names.MEMORY_USED, (memory, gpu.uuid), gpu.memory_used_bytes
    yield names.MEMORY_LIMIT, (memory, gpu.uuid), gpu.memory_total_bytes
    yield names.BANDWIDTH, (memory, gpu.uuid, "both", "measured"), mean("hbm_bytes_per_s")
    yield names.CEILING, (memory, gpu.uuid, "spec"), gpu.peak_bytes_per_s
    yield names.CEILING, (memory, gpu.uuid, "measured"), ceilings.hbm_bytes_per_s.get(gpu.uuid)
    yield names.BANDWIDTH, ("pcie", gpu.uuid, "rx", "measured"), mean("pcie_rx_bytes_per_s")
    yield names.BANDWIDTH, ("pcie", gpu.uuid, "tx", "measured"), mean("pcie_tx_bytes_per_s")
    yield names.CEILING, ("pcie", gpu.uuid, "spec"), gpu.link_bytes_per_s
    yield names.CEILING, ("pcie", gpu.uuid, "measured"), ceilings.pcie_bytes_per_s.get(gpu.uuid)
    yield names.BANDWIDTH, ("nvlink", gpu.uuid, "rx", "measured"), mean("nvlink_rx_bytes_per_s")
    yield names.BANDWIDTH, ("nvlink", gpu.uuid, "tx", "measured"), mean("nvlink_tx_bytes_per_s")
    yield names.CEILING, ("nvlink", gpu.uuid, "spec"), gpu.nvlink_bytes_per_s
