"""What happened in a request."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

from meshtrace.units import NS_PER_S

Phase = Literal[
    "admission",
    "prompt_prep",
    "transport",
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
SpanKind = Literal["request", "marker", "tool", "model_call", "stage", "download", "dependency"]
Split = Literal["engine", "arrival", "estimated", "markers", "none"]
GilKeeper = Literal["call", "call_or_collection"]  # A full garbage collection keeps the GIL too.
Interval = tuple[int, int]

PHASES: tuple[Phase, ...] = get_args(Phase)
WAITING_PHASES: tuple[Phase, ...] = ("admission", "engine_queue")
APP_PHASES: tuple[Phase, ...] = ("prompt_prep", "assembly", "other")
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
class Rhythm:
    """The pace at which a stream's tokens came."""

    usual_gap_s: float  # The median.
    long_gaps: tuple[Interval, ...] = ()  # The longest few of those far above it, in order.
    more_long_gaps_s: float = 0  # By how much the others exceeded the median, summed.


@dataclass(frozen=True, slots=True)
class Sharing:
    """What this process's other calls did at the same engine meanwhile."""

    decoding: float = 0  # How many decoded during this call's decode, on average.
    unplaced: float = 0  # How many more were at the engine then, either decoding or waiting.
    prompts: tuple[Interval, ...] = ()  # When their prompts were evaluated, in order.
    prompt_count: int = 0
    prompt_tokens: int = 0
    unplaced_prompt_tokens: int = 0  # Of calls that arrived meanwhile, and whose prefill was not seen.
    fastest_step_s: float | None = None  # Among those that decoded beside it.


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
    reasoning_tokens: int | None = None  # A part of the output tokens.
    decode_steps: int | None = None  # Passes through the model after prefill. They need not be tokens.
    decode_s: float | None = None  # The time that those steps took the engine.
    sampling_s: float | None = None  # The part of it that went to constrained sampling.
    first_token_s: float | None = None
    finish_reason: str | None = None
    sequences: int = 1
    callers_ahead: int = 0  # This process's calls in flight at the engine when this one began.
    queue_reported: bool = False  # The wait is the engine's own figure, not what its timings leave over.
    drafted: bool = False  # Speculative decoding: a step yields several tokens.
    prompt_words: int | None = None
    context_tokens: int | None = None
    reuse: PromptReuse | None = None
    reloaded_by: Literal["options", "rival"] | None = None
    protocol: str | None = None  # Of a call on the wire.
    rhythm: Rhythm | None = None
    sharing: Sharing | None = None
    estimated_input_tokens: int | None = None  # From the prompt's length, where the engine gave no count.
    preemptions: int | None = None  # Of this call, by the engine's own count.
    engine_busy_in_pool_wait: bool = False  # This process's calls at the engine held the connections.
    streamed: bool = False  # The app asked for a stream, even if the engine held its tokens back.
    is_tool_call: bool = False  # The reply asks for a tool, so its tokens are no answer to the user.

    @property
    def provider(self) -> str:
        """As the GenAI conventions ask, an unrecognised server goes by the API that it speaks."""
        return self.protocol or self.engine if self.engine == UNKNOWN_ENGINE else self.engine

    @property
    def key(self) -> tuple[str, str]:
        return self.endpoint, self.model


@dataclass(frozen=True, slots=True)
class Function:
    """A place in the app's code."""

    name: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.name} ({self.file}:{self.line})"


@dataclass(frozen=True, slots=True)
class FunctionTime:
    function: Function
    running_s: float = 0
    waiting_s: float = 0


@dataclass(frozen=True, slots=True)
class Profile:
    """What a span's thread was seen to do, once the request had spent long in the app's code."""

    functions: tuple[FunctionTime, ...] = ()
    waiting_s: float = 0  # Asleep, or blocked on something that no span covers.
    gil_s: float = 0
    gc_s: float = 0


@dataclass(frozen=True, slots=True)
class Blocked:
    """Another task held the event loop, and the request went on only once it let go."""

    share: float  # Of the span's own time.
    function: Function | None = None
    gil_kept_by: GilKeeper | None = None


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
    repeated: bool = False  # An earlier call of this tool had the same arguments and the same result.
    size_bytes: int | None = None  # Of a download.
    call: ModelCall | None = None
    unlisted_pauses_ns: int = 0  # A stored span may have only the sum of its pauses.
    cpu_ns: int | None = None  # The CPU time that the process used in it, outside its children.
    retried: bool = False  # One of several attempts that failed, or the back-off after one.
    retrieves: bool = False  # A framework's retriever.
    profile: Profile | None = None
    blocked: Blocked | None = None

    @property
    def duration_s(self) -> float:
        return (self.end_ns - self.start_ns) / NS_PER_S

    @property
    def paused_s(self) -> float:
        return (sum(end - start for start, end in self.pauses) + self.unlisted_pauses_ns) / NS_PER_S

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
    session: str | None = None
    connection: str | None = None  # Shared by the turns of one WebSocket.
    remote: bool = False  # Seen by the proxy, which knows nothing of the client but its calls.

    @property
    def root(self) -> Span:
        return self.spans[0]

    @property
    def first_useful_s(self) -> float | None:
        if self.first_useful_ns is None:
            return None
        return (self.first_useful_ns - self.root.start_ns) / NS_PER_S
