"""What the hardware did."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from meshtrace.records.timeline import IN_PROCESS

Throttle = Literal["power_cap", "thermal", "hardware"]
PeerPath = Literal["nvlink", "pcie", "host"]  # "host": no peer-to-peer, so bytes go through host memory.

_LANE_BYTES_PER_S = {1: 0.25e9, 2: 0.5e9, 3: 0.985e9, 4: 1.969e9, 5: 3.938e9, 6: 7.563e9}
# EngineLoad's other fields are running totals.
LOAD_GAUGES = ("running", "waiting", "deferred", "kv_used_share", "connections")


@dataclass(frozen=True, slots=True)
class GpuReading:
    """A card, or one MIG instance of a card."""

    uuid: str
    name: str = ""
    cuda_index: int | None = None  # As the sampling process sees it.
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    process_bytes: Mapping[int, int | None] | None = None
    process_busy: Mapping[int, float] | None = None  # Where several use the GPU. An idle one is left out.
    process_names: Mapping[int, str] | None = None  # Likewise. Programs' names, without arguments.
    busy: float | None = None  # Share of time in which a kernel ran.
    memory_busy: float | None = None  # Share of time in which memory was touched: not bandwidth.
    peak_bytes_per_s: float | None = None
    hbm_bytes_per_s: float | None = None
    pcie_rx_bytes_per_s: float | None = None  # Into the GPU.
    pcie_tx_bytes_per_s: float | None = None
    link_generation: int | None = None
    link_max_generation: int | None = None
    link_width: int | None = None
    link_max_width: int | None = None
    nvlink_bytes_per_s: float | None = None  # The active links' rating, in one direction.
    nvlink_rx_bytes_per_s: float | None = None
    nvlink_tx_bytes_per_s: float | None = None
    peers: Mapping[str, PeerPath] | None = None  # How it reaches each other card, by UUID.
    clock_share: float | None = None  # Core clock over its maximum.
    throttle: Throttle | None = None
    partitioned: bool = False  # MIG or vGPU: the engine has only a part of the card.
    unified: bool = False  # It reads the host's memory.

    @property
    def link_bytes_per_s(self) -> float | None:
        """PCIe's rating in one direction. It is shown, but never judged by."""
        lane = _LANE_BYTES_PER_S.get(self.link_max_generation or 0)
        return lane * self.link_max_width if lane and self.link_max_width and not self.unified else None


@dataclass(frozen=True, slots=True)
class ProcessReading:
    """An engine's process and its children. Counters only grow."""

    pids: tuple[int, ...]
    cpu_s: float
    run_queue_s: float | None = None
    major_faults: int | None = None
    disk_read_bytes: int | None = None
    throttled_s: float | None = None
    quota_cores: float | None = None
    usable_cores: int | None = None
    newest_child_ns: int | None = None
    accelerated: bool | None = None  # Whether it has any GPU's driver open.
    physical_cores: int | None = None  # Among the usable ones.


@dataclass(frozen=True, slots=True)
class EngineLoad:
    """From an engine's own metrics page."""

    running: float | None = None
    waiting: float | None = None
    kv_used_share: float | None = None
    deferred: float | None = field(default=None, kw_only=True)  # Of those that wait: not for capacity.
    # The rest are running totals, for all callers.
    preemptions: float | None = None
    prompt_tokens: float | None = None  # Evaluated, so without those that were cached.
    drafts: float | None = None  # One for each step of a sequence that checked drafted tokens.
    accepted_draft_tokens: float | None = None
    # These grow when a sequence ends.
    finished: float | None = None
    queue_s: float | None = None
    prefill_s: float | None = None
    decode_s: float | None = None
    input_tokens: float | None = None
    output_tokens: float | None = None
    evaluated_input_tokens: float | None = None  # The input tokens that were not cached.
    finished_preemptions: float | None = None
    # Not a total: other processes' connections, busy or idle, to an engine that has no such page.
    connections: float | None = None


@dataclass(frozen=True, slots=True)
class Sample:
    """One host at one moment. Seconds and the network and DRAM bytes are running totals."""

    at_ns: int
    cpus: int | None = None  # For readers of a monitor's page. No verdict uses it.
    cpu_busy_s: float | None = None
    cpu_steal_s: float | None = None
    cpu_pressure_s: float | None = None
    memory_pressure_s: float | None = None
    io_pressure_s: float | None = None
    ram_used_bytes: int | None = None
    ram_limit_bytes: int | None = None
    network_rx_bytes: int | None = None
    network_tx_bytes: int | None = None
    network_link_bytes_per_s: float | None = None
    dram_bytes: int | None = None
    gpus: tuple[GpuReading, ...] = ()
    processes: Mapping[str, ProcessReading] = field(default_factory=dict)
    loads: Mapping[str, EngineLoad] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Ceilings:
    """What `meshtrace calibrate` measured. GPUs are keyed by UUID."""

    dram_bytes_per_s: float | None = None
    cores: int | None = None
    cache_bytes: int | None = None
    hbm_bytes_per_s: Mapping[str, float] = field(default_factory=dict)
    pcie_bytes_per_s: Mapping[str, float] = field(default_factory=dict)
    rough: bool = False  # The DRAM figure is from a few rounds of reading, as a command started.


@dataclass(frozen=True, slots=True)
class Readings:
    """Samples of the host on which one engine runs."""

    samples: tuple[Sample, ...] = ()
    ceilings: Ceilings = field(default_factory=Ceilings)
    engine: str = IN_PROCESS  # Its key in each sample's `processes` and `loads`.


@dataclass(frozen=True, slots=True)
class HardwareState:
    """What the gauges show."""

    samples: tuple[Sample, ...]  # The last few seconds.
    ceilings: Ceilings
    samplers_up: Mapping[str, bool]
