"""The hardware that a plan is for: this machine, a named card, or one that is described."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

from meshtrace.hardware import host_sources
from meshtrace.hardware.calibration import StoredCeilings
from meshtrace.hardware.sampler import Sampler
from meshtrace.performance.step_cost import Link
from meshtrace.plan import cards
from meshtrace.plan.figures import Basis, Figure
from meshtrace.records.gpu_layout import GpuLayout


@dataclass(frozen=True)
class PlannedDevice:
    """Where the weights live. For a GPU, `dram` and `pcie` are the slower places around it."""

    name: str
    domain: Literal["hbm", "dram", "memory"]  # The last, where it is not said what kind of memory it is.
    memory: Figure | None = None
    bandwidth: Figure | None = None
    pcie: Figure | None = None
    dram: Figure | None = None
    unified: bool = False  # The GPU shares the host's memory, so nothing can be offloaded.
    layout: GpuLayout = field(default_factory=GpuLayout)  # The figures above are for each of its cards.
    link: Link | None = None

    @property
    def gpus(self) -> int:
        """Of one data parallel rank."""
        return self.layout.cards_per_call

    @property
    def tensor_parallel(self) -> bool:
        return self.layout.tensor > 1


def choose(name: str | None, **given: float | None) -> PlannedDevice:
    """`given` has the figures that the user described, by the names of PlannedDevice's fields."""
    figures = {part: Figure(value, "given") for part, value in given.items() if value}
    if name is None and figures.keys() & {"bandwidth", "pcie"}:
        device = PlannedDevice("the described device", "hbm" if "pcie" in figures else "memory")
    elif name is None or name.lower() == "cpu":
        device = _this_machine(use_gpu=name is None)
    else:
        device = _named(name)
    if device.domain == "dram" and "dram" in figures:
        figures.setdefault("bandwidth", figures.pop("dram"))
    return replace(device, **figures)  # type: ignore[arg-type]


def _named(name: str) -> PlannedDevice:
    card = cards.find(name)
    memory, bandwidth, pcie = (_figure(value * 1e9, "spec") for value in cards.CARDS[card])
    return PlannedDevice(card, "hbm", memory, bandwidth, pcie, unified=pcie is None)


def _this_machine(*, use_gpu: bool) -> PlannedDevice:
    sample, ceilings = Sampler(host_sources(), 1).sample(), StoredCeilings().current()
    dram, ram = _figure(ceilings.dram_bytes_per_s), _figure(sample.ram_limit_bytes)
    if not (use_gpu and sample.gpus):
        return PlannedDevice("this machine's CPU", "dram", ram, dram)
    gpu = max(sample.gpus, key=lambda one: one.memory_total_bytes or 0)
    return PlannedDevice(
        f"this machine's {gpu.name}",
        "hbm",
        ram if gpu.unified else _figure(gpu.memory_total_bytes),
        _figure(ceilings.hbm_bytes_per_s.get(gpu.uuid)) or _figure(gpu.peak_bytes_per_s, "spec"),
        _figure(ceilings.pcie_bytes_per_s.get(gpu.uuid)) or _figure(gpu.link_bytes_per_s, "spec"),
        None if gpu.unified else dram,
        gpu.unified,
    )


def _figure(value: float | None, basis: Basis = "measured") -> Figure | None:
    return Figure(value, basis) if value else None
