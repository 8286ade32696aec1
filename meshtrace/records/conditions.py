"""All that a verdict uses of the readings. The journal keeps it, so a verdict can be worked out again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from meshtrace.records.hardware import PeerPath, Throttle
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import Phase


@dataclass(frozen=True, slots=True)
class Neighbour:
    """Other processes on the engine's GPU."""

    name: str = ""  # Of the busiest, or else the largest.
    busy: float | None = None  # Their share of the GPU's time, where the driver gives it.


@dataclass(frozen=True, slots=True)
class GpuConditions:
    """The engine's GPUs. Rates are of all of them together, and ceilings of one."""

    uuids: tuple[str, ...]
    name: str = ""
    peak_bytes_per_s: float | None = None  # By specification.
    ceiling_bytes_per_s: float | None = None  # As calibrated.
    hbm_bytes_per_s: float | None = None
    pcie_rx_bytes_per_s: float | None = None
    pcie_tx_bytes_per_s: float | None = None
    busy: float | None = None  # Share of time in which a kernel ran.
    clock_share: float | None = None  # Core clock over its maximum.
    throttle: Throttle | None = None
    throttled_share: float = 0  # Of the time.
    free_bytes: int | None = None  # This and `used_share` are of the fullest GPU.
    used_share: float | None = None
    shared: bool = False  # Another process may account for the figures that cover a whole device.
    partitioned: bool = False
    unified: bool = False
    link_degraded: bool = False
    memory_busy: float | None = None  # Share of time in which memory was touched.
    neighbour: Neighbour | None = None
    link: PeerPath | None = None  # The slowest among the cards that exchange data.
    nvlink_rx_bytes_per_s: float | None = None

    @property
    def all_free_bytes(self) -> int | None:
        """At least, on all the GPUs together."""
        return None if self.free_bytes is None else self.free_bytes * len(self.uuids)

    @property
    def has_unmeasured_neighbour(self) -> bool:
        return self.shared and (self.neighbour is None or self.neighbour.busy is None)


@dataclass(frozen=True, slots=True)
class CpuConditions:
    """The engine's processes and their host. Times are thread-seconds in each second."""

    engine_cores: float | None = None
    engine_cores_at_most: float | None = None  # For a phase that is shorter than the sampling interval.
    usable_cores: int | None = None
    run_queue_s_per_s: float | None = None
    neighbour_cores: float | None = None
    stolen_share: float | None = None
    pressure: float | None = None
    quota_cores: float | None = None
    throttled_s_per_s: float | None = None
    major_faults_per_s: float | None = None
    disk_bytes_per_s: float | None = None
    dram_bytes_per_s: float | None = None  # Of the whole host.
    dram_ceiling_bytes_per_s: float | None = None
    calibrated_cores: int | None = None
    cache_bytes: int | None = None
    physical_cores: int | None = None  # Among the usable ones.
    dram_ceiling_is_rough: bool = False


@dataclass(frozen=True, slots=True)
class LoadConditions:
    """From the engine's own metrics, so every caller counts."""

    running: float | None = None
    waiting: float | None = None
    kv_used_share: float | None = None
    preemptions: float | None = None
    prompt_tokens: float | None = None
    connections: float | None = None
    deferred: float | None = None  # Of those that wait: not for capacity.


@dataclass(frozen=True, slots=True)
class Transfer:
    share: float  # Of the phase's time.
    bytes_per_s: float


@dataclass(frozen=True, slots=True)
class IdleGpu:
    name: str
    free_bytes: int
    peak_bytes_per_s: float | None = None


@dataclass(frozen=True, slots=True)
class Conditions:
    """What one model's hardware did in one phase of a request."""

    # "hidden": the engine's host cannot be seen. "unsampled": it can, but no sample covers the phase.
    sight: Literal["hidden", "unsampled", "sampled"] = "hidden"
    processor: Literal["cpu", "gpu", "unknown"] = "unknown"
    gpu_share: float | None = None  # Of the weights.
    gpu: GpuConditions | None = None  # None also for a GPU that cannot be read or picked out.
    cpu: CpuConditions = CpuConditions()
    load: LoadConditions = LoadConditions()
    idle_gpu: IdleGpu | None = None  # Beside a model on the CPU.
    download: Transfer | None = None  # `download` and `upload` are set only during a model load.
    upload: Transfer | None = None


@dataclass(frozen=True, slots=True)
class Usual:
    """A time for each step or token, as earlier calls that ran alone and undisturbed show it."""

    seconds: float  # At an empty context.
    seconds_per_context_token: float
    spread: float  # How far single calls lie from that line, as a share.
    shortest_context: float  # What those calls covered.
    longest_context: float
    calls: int

    def at(self, context_tokens: float) -> float:
        return self.seconds + self.seconds_per_context_token * context_tokens


@dataclass(frozen=True, slots=True)
class OtherFormat:
    """The same model with other weights, as it was seen on the same device."""

    bits_per_weight: float
    step_bytes: int
    step: Usual
    prefill: Usual | None = None


@dataclass(frozen=True, slots=True)
class Baseline:
    step: Usual | None = None
    prefill: Usual | None = None
    other_formats: tuple[OtherFormat, ...] = ()
    attained_share: float | None = None  # Of its GPU's bandwidth, in undisturbed calls to any model.


@dataclass(frozen=True, slots=True)
class ModelRun:
    """One model at one endpoint, during one request."""

    facts: ModelFacts = field(default_factory=ModelFacts)
    conditions: Mapping[Phase, Conditions] = field(default_factory=dict)
    baseline: Baseline = Baseline()


ModelKey = tuple[str, str]  # The endpoint and the model, as `ModelCall.key` gives them.
ModelRuns = Mapping[ModelKey, ModelRun]
