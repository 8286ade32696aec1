"""What happened in a request."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

from meshtrace.units import NS_PER_S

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
SpanKind = Literal["request", "marker", "tool", "model_call", "stage", "download"]
Split = Literal["engine", "arrival", "markers", "none"]
Interval = tuple[int, int]

PHASES: tuple[Phase, ...] = get_args(Phase)
WAITING_PHASES: tuple[Phase, ...] = ("admission", "engine_queue")
IN_PROCESS = "process"  # The endpoint of an engine that runs inside the app.
EMBEDDINGS = "embeddings"  # The two operations that generate nothing.
PULL = "pull"
UNKNOWN_ENGINE = "unknown"


@dataclass(frozen=True, slots=True)
class PromptReuse:
    """How a prompt compares with the last few that went to the same model."""

    repeated_share: float  # Text that one of them held too, wherever it stood.
    prefix_share: float  # Text before the first difference: all that a prefix cache can reuse.
    uncached_tokens_per_s: float | None = None  # The model's prefill rate on new text.


@dataclass(frozen=True, slots=True)
class ModelCall:
    engine: str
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
    protocol: str | None = None  # Of a call on the wire.

    @property
    def provider(self) -> str:
        """As the GenAI conventions ask, an unrecognised server goes by the API that it speaks."""
        return self.protocol or self.engine if self.engine == UNKNOWN_ENGINE else self.engine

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
