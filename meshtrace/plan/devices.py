"""The hardware that a plan is for: this machine, a named card, or one that is described."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Literal

from meshtrace.errors import InputError
from meshtrace.hardware import host_sources
from meshtrace.hardware.calibration import StoredCeilings
from meshtrace.hardware.sampler import Sampler

Basis = Literal["measured", "spec", "given", "assumed", "estimate"]

# From the makers' data sheets: memory in GB, its bandwidth in GB/s, and PCIe's rating one way in GB/s.
CARDS = {
    "T4": (16, 320, 15.8),
    "L4": (24, 300, 31.5),
    "A10": (24, 600, 31.5),
    "L40S": (48, 864, 31.5),
    "A100-40GB": (40, 1555, 31.5),
    "A100-80GB": (80, 2039, 31.5),
    "H100-PCIe": (80, 2000, 63),
    "H100-SXM": (80, 3350, 63),
    "H200": (141, 4800, 63),
    "RTX-3090": (24, 936, 31.5),
    "RTX-4090": (24, 1008, 31.5),
    "RTX-5090": (32, 1792, 63),
}


@dataclass(frozen=True)
class Figure:
    value: float
    basis: Basis


@dataclass(frozen=True)
class Device:
    """Where the weights live. For a GPU, `dram` and `pcie` are the slower places around it."""

    name: str
    domain: Literal["hbm", "dram", "memory"]  # The last, where it is not said what kind of memory it is.
    memory: Figure | None = None
    bandwidth: Figure | None = None
    pcie: Figure | None = None
    dram: Figure | None = None


def choose(name: str | None, **given: float | None) -> Device:
    """`given` has the figures that the user described, by the names of Device's fields."""
    figures = {field: Figure(value, "given") for field, value in given.items() if value}
    if name is None and figures.keys() & {"bandwidth", "pcie"}:
        device = Device("the described device", "hbm" if "pcie" in figures else "memory")
    elif name is None or name.lower() == "cpu":
        device = _this_machine(use_gpu=name is None)
    else:
        device = _named(name)
    if device.domain == "dram" and "dram" in figures:
        figures.setdefault("bandwidth", figures.pop("dram"))
    return replace(device, **figures)  # type: ignore[arg-type]


def _named(name: str) -> Device:
    def plain(text: str) -> str:
        return re.sub(r"[^a-z0-9]|nvidia|geforce|rtx", "", text.lower())

    exact = [card for card in CARDS if plain(card) == plain(name)]
    matches = exact or [card for card in CARDS if plain(card.partition("-")[0]) == plain(name) != ""]
    if len(matches) > 1:
        raise InputError(f"does {name!r} mean {' or '.join(matches)}?")
    if not matches:
        raise InputError(
            f"the device {name!r} is not known. Describe it with --memory and --bandwidth, "
            f"or name one of: cpu, {', '.join(CARDS)}"
        )
    memory, bandwidth, pcie = (Figure(value * 1e9, "spec") for value in CARDS[matches[0]])
    return Device(matches[0], "hbm", memory, bandwidth, pcie)


def _this_machine(*, use_gpu: bool) -> Device:
    sample, ceilings = Sampler(host_sources(), 1).sample(), StoredCeilings().current()
    dram, ram = _figure(ceilings.dram_bytes_per_s), _figure(sample.ram_limit_bytes)
    if not (use_gpu and sample.gpus):
        return Device("this machine's CPU", "dram", ram, dram)
    gpu = max(sample.gpus, key=lambda one: one.memory_total_bytes or 0)
    peak = None if gpu.partitioned else gpu.peak_bytes_per_s
    return Device(
        f"this machine's {gpu.name}",
        "hbm",
        ram if gpu.unified else _figure(gpu.memory_total_bytes),
        _figure(ceilings.hbm_bytes_per_s.get(gpu.uuid)) or _figure(peak, "spec"),
        _figure(ceilings.pcie_bytes_per_s.get(gpu.uuid)) or _figure(gpu.link_bytes_per_s, "spec"),
        None if gpu.unified else dram,
    )


def _figure(value: float | None, basis: Basis = "measured") -> Figure | None:
    return Figure(value, basis) if value else None
