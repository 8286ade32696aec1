"""The immutable records that every part shares. `None` always means "not known", never zero."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

Phase = Literal[
    "admission",
    "prompt_prep",
    "model_load",
    "engine_queue",
    "prefill",
    "decode",
    "tool",
    "assembly",
    "model_unsplit",
    "other",
]
Outcome = Literal["accepted", "rejected", "error", "timeout", "cancelled"]
Domain = Literal["hbm", "pcie", "dram", "network", "none", "unknown"]
Cause = Literal[
    "saturated",
    "inefficient_kernels",
    "host_overhead",
    "weights_not_resident",
    "partial_offload",
    "compute",
    "gpu_throttled",
    "cpu_contention",
    "cpu_quota",
    "paging",
    "prefix_cache_miss",
    "kv_preemption",
    "download",
    "upload",
    "cold_load",
    "reload",
    "overload",
    "slow_tool",
    "redundant_calls",
    "app_code",
    "unknown",
]
Caution = Literal["prompt_truncated", "output_capped", "pcie_link_degraded", "hbm_nearly_full"]
Source = Literal["measured", "derived", "spec"]
SpanKind = Literal["request", "marker", "tool", "model_call", "stage", "download"]
Split = Literal["engine", "arrival", "markers", "none"]
Engine = Literal["ollama", "llama.cpp", "vllm", "openai", "transformers", "custom"]
KvKind = Literal["full", "sliding", "shared", "latent"]
Interval = tuple[int, int]

PHASES: tuple[Phase, ...] = get_args(Phase)
WAITING_PHASES: tuple[Phase, ...] = ("admission", "engine_queue")
IN_PROCESS = "process"  # The endpoint of an engine that runs inside the app.
EMBEDDINGS = "embeddings"  # The two operations that generate nothing.
PULL = "pull"
NS_PER_S = 1_000_000_000
_LANE_BYTES_PER_S = {1: 0.25e9, 2: 0.5e9, 3: 0.985e9, 4: 1.969e9, 5: 3.938e9, 6: 7.563e9}


# What happened


@dataclass(frozen=True, slots=True)
class PromptReuse:
    """How a prompt compares with the last few that went to the same model."""

    repeated_share: float  # Text that one of them held too, wherever it stood.
    prefix_share: float  # Text before the first difference: all that a prefix cache can reuse.
    uncached_tokens_per_s: float | None = None  # The model's prefill rate on new text.


@dataclass(frozen=True, slots=True)
class ModelCall:
    engine: Engine
    operation: str
    model: str
    endpoint: str = IN_PROCESS
    split: Split = "none"
    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    decode_steps: int | None = None
    decode_s: float | None = None  # The time that those steps took the engine.
    sampling_s: float | None = None  # The part of it that went to constrained sampling.
    first_token_s: float | None = None
    finish_reason: str | None = None
    sequences: int = 1
    callers_ahead: int = 0  # This process's calls in flight at the engine when this one began.
    overlapped: bool = False  # Other calls were at the engine during its decode.
    drafted: bool = False  # Speculative decoding: a step yields several tokens.
    prompt_words: int | None = None
    context_tokens: int | None = None
    reuse: PromptReuse | None = None
    reloaded_by: Literal["options", "rival"] | None = None

    @property
    def key(self) -> tuple[str, str]:
        return self.endpoint, self.model


@dataclass(frozen=True, slots=True)
class Span:
    """Times are on the monotonic clock. `parent` indexes an earlier span of the same timeline."""

    name: str
    kind: SpanKind
    phase: Phase
    start_ns: int
    end_ns: int
    parent: int | None = None
    pauses: tuple[Interval, ...] = ()  # When its consumer had control, in order.
    unfinished: bool = False  # Still running when the request ended.
    outcome: Outcome = "accepted"
    error_type: str | None = None
    fingerprint: int | None = None  # Equal for tool calls with the same arguments and result.
    size_bytes: int | None = None  # Of a download.
    call: ModelCall | None = None

    @property
    def duration_s(self) -> float:
        return (self.end_ns - self.start_ns) / NS_PER_S

    @property
    def paused_s(self) -> float:
        return sum(end_ns - start_ns for start_ns, end_ns in self.pauses) / NS_PER_S

    @property
    def generates(self) -> bool:
        return self.call is not None and self.call.operation not in (EMBEDDINGS, PULL)


@dataclass(frozen=True, slots=True)
class Timeline:
    """One request. The first span is the request itself."""

    spans: tuple[Span, ...]
    started_unix_ns: int = 0
    first_useful_ns: int | None = None
    reject_reason: str | None = None
    dropped_spans: int = 0
    ahead_ns: Mapping[Phase, int] = field(default_factory=dict)  # Work of those it waited behind.

    @property
    def root(self) -> Span:
        return self.spans[0]

    @property
    def first_useful_s(self) -> float | None:
        if self.first_useful_ns is None:
            return None
        return (self.first_useful_ns - self.root.start_ns) / NS_PER_S


# What the model is


@dataclass(frozen=True, slots=True)
class KvLayers:
    """Layers that keep the same number of tokens."""

    bytes_per_token: float
    window_tokens: int | None = None
    kind: KvKind = "full"  # A shared layer reads another's cache, and allocates none.
    layers: int = 1


@dataclass(frozen=True, slots=True)
class ModelFacts:
    step_bytes: int | None = None  # Weights that one decode step reads.
    stored_bytes: int | None = None
    kv: tuple[KvLayers, ...] = ()
    context_tokens: int | None = None
    gpu_share: float | None = None
    device: str | None = None  # "cpu", "cuda:N" or a GPU's UUID, where the app told us.
    slots: int | None = None
    architecture: str | None = None
    trained_tokens: int | None = None
    bits_per_weight: float | None = None

    def kv_bytes(self, tokens: float) -> float:
        return sum(group.bytes_per_token * min(tokens, group.window_tokens or tokens) for group in self.kv)


# What the hardware did


@dataclass(frozen=True, slots=True)
class GpuReading:
    uuid: str
    name: str = ""
    cuda_index: int | None = None  # As the sampling process sees it.
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    process_bytes: Mapping[int, int | None] | None = None
    process_busy: Mapping[int, float] | None = None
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
    clock_share: float | None = None  # Core clock over its maximum.
    throttle: Literal["power_cap", "thermal", "hardware"] | None = None
    partitioned: bool = False  # MIG or vGPU: the engine has only a part of the card.
    unified: bool = False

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


@dataclass(frozen=True, slots=True)
class EngineLoad:
    """From an engine's own metrics page."""

    running: float | None = None
    waiting: float | None = None
    kv_used_share: float | None = None
    preemptions: float | None = None


@dataclass(frozen=True, slots=True)
class Sample:
    """One host at one moment. Seconds and the network and DRAM bytes are running totals."""

    at_ns: int
    cpus: int | None = None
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


# What we conclude


@dataclass(frozen=True, slots=True)
class Evidence:
    name: str
    value: float
    unit: str  # UCUM, as OpenTelemetry spells it.
    source: Source


@dataclass(frozen=True, slots=True)
class Diagnosis:
    phase: Phase
    share: float
    domain: Domain
    cause: Cause
    summary: str
    detail: str
    evidence: tuple[Evidence, ...] = ()
    levers: tuple[str, ...] = ()
    warnings: tuple[Caution, ...] = ()


@dataclass(frozen=True, slots=True)
class Segment:
    """A stretch of the critical path, and the index of the span that owns it."""

    span: int
    start_ns: int
    end_ns: int


@dataclass(frozen=True, slots=True)
class Usage:
    """One hardware figure, averaged over a request or over its decode."""

    name: str
    device: str
    value: float
    unit: str
    source: Source


@dataclass(frozen=True, slots=True)
class Assessment:
    timeline: Timeline
    path: tuple[Segment, ...]
    phases_ns: Mapping[Phase, int]
    diagnosis: Diagnosis
    usage: tuple[Usage, ...] = ()
    facts: Mapping[tuple[str, str], ModelFacts] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class SpanIdentity:
    """A span's place in its trace, and what the app added to it through OpenTelemetry's API."""

    span_id: int
    parent_id: int | None
    attributes: Mapping[str, Any] | None = None
    events: tuple[tuple[str, Mapping[str, Any] | None, int], ...] = ()
    borrowed: bool = False  # Another instrumentation exports this span itself.
    echo: bool = False  # Another one describes the same event, so this goes out without GenAI attributes.
    metered: bool = False  # Another one records the conventions' metrics for it.


@dataclass(frozen=True, slots=True)
class Report:
    """What the exporters get for each request."""

    assessment: Assessment
    trace_id: int
    sampled: bool
    identities: tuple[SpanIdentity, ...]  # One for each span of the timeline.
    trace_state: Any = None
    remote_parent: bool = False
    local_engine: bool = True  # Its hardware figures are this host's.
