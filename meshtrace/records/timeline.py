"""What happened in a request."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

from meshtrace.records.failures import Failure
from meshtrace.records.prompts import PromptCache, PromptReuse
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
Interval = tuple[int, int]
Stage = tuple[Phase, int, int]  # A part of a model call, with its start and its end.
# What a request asks for that makes its tokens dearer.
Extra = Literal[
    "grammar", "schema", "json", "forced_tool", "logprobs", "prompt_logprobs", "no_top_k", "mirostat", "dry"
]
EngineState = Literal["idle", "busy"]
# What showed a wait: the call took longer than the engine's own total; the engine stood idle at first;
# its timings do not account for the time; or the model's usual speeds do not.
WaitFinder = Literal["engine_total", "idle_engine", "timings", "speeds"]

PHASES: tuple[Phase, ...] = get_args(Phase)
FAILED_OUTCOMES: tuple[Outcome, ...] = ("error", "timeout")
WAITING_PHASES: tuple[Phase, ...] = ("admission", "engine_queue")
APP_PHASES: tuple[Phase, ...] = ("prompt_prep", "assembly", "other")
IN_PROCESS = "process"  # The endpoint of an engine that runs inside the app.
EMBEDDINGS = "embeddings"  # The two operations that generate nothing.
PULL = "pull"
UNKNOWN_ENGINE = "unknown"
UNTRACED = "untraced callers"  # In place of an agent's name, for calls that only the engine reports.


@dataclass(frozen=True, slots=True)
class Rhythm:
    """The pace at which a stream's tokens came."""

    usual_gap_s: float  # The median.
    long_gaps: tuple[Interval, ...] = ()  # The longest few of those far above it, in order.
    more_long_gaps_s: float = 0  # By how much the others exceeded the median, summed.


@dataclass(frozen=True, slots=True)
class Rival:
    """One agent's calls at the same engine, during a call. Seconds are summed over those calls."""

    agent: str  # Empty for all those together that took least, where there are many.
    at_once: int = 1  # When the call arrived, or on average if that is more.
    ahead_s: float = 0  # They were served while the call waited.
    prompts_s: float = 0
    decoding_s: float = 0  # During the call's decode.
    longest_prompt_tokens: int | None = None  # Evaluated, by the engine's count.
    longest_answer_tokens: int | None = None
    same_conversation: bool = False
    is_elsewhere: bool = False  # Another process of the engine served them, with another model.


@dataclass(frozen=True, slots=True)
class Sharing:
    """What other calls did at the same engine meanwhile."""

    decoding: float = 0  # How many decoded during this call's decode, on average.
    unplaced: float = 0  # How many more were at the engine then, either decoding or waiting.
    prompts: tuple[Interval, ...] = ()  # When their prompts were evaluated, in order.
    prompt_count: int = 0
    prompt_tokens: int = 0
    unplaced_prompt_tokens: int = 0  # Of calls that arrived meanwhile, and whose prefill was not seen.
    fastest_step_s: float | None = None  # Among those that decoded beside it.
    rivals: tuple[Rival, ...] = ()  # Those that took most of the engine come first.
    demand: float = 1  # The work that came in the last minute, over what the engine can do in one.
    is_partial: bool = False  # There were too many calls to look at each.


@dataclass(frozen=True, slots=True)
class EngineCpu:
    """The engine's use of the CPU during a call, in ticks: the times between two samples."""

    tick_ns: int  # The longest.
    idle_ns: int = 0
    steady: bool = False  # No tick but the first and the last had under half the use of another.


@dataclass(frozen=True, slots=True)
class Wait:
    """Time before the engine began on a call, and what was seen meanwhile. Diagnosis says what it was."""

    start_ns: int
    end_ns: int
    found_by: WaitFinder
    revision: int  # Of the rules that gave the call its stages.
    queue_reported: bool = False  # The engine's own figures hold most of it.
    load_reported: bool = False  # The engine gave its load time apart.
    contended: bool = False  # Another call of ours was ahead, or ended during this one.
    other_load_ended_ns: int | None = None  # Another call had made the engine load this model.
    child_started_ns: int | None = None  # The engine started a process.
    peer_ended_ns: int | None = None  # When another call of ours last ended before `child_started_ns`.
    may_load: bool = False  # The model may have been unloaded, and a load would not show.
    swapped: bool = False  # The previous call was to another model, and the engine's process is not seen.
    cached_tokens: int | None = None
    engine_was: EngineState | None = None  # Just before the call, with none of ours.
    engine_cpu: EngineCpu | None = None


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
    sampling_s: float | None = None  # The part of it that went to sampling, where that is large.
    first_token_s: float | None = None
    finish_reason: str | None = None
    sequences: int = 1
    callers_ahead: int = 0  # The service's calls in flight at the engine when this one began.
    queue_reported: bool = False  # The engine's own figures hold its wait.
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
    engine_busy_in_pool_wait: bool = False  # The service's calls at the engine held the connections.
    streamed: bool = False  # The app asked for a stream, even if the engine held its tokens back.
    is_tool_call: bool = False  # The reply asks for a tool, so its tokens are no answer to the user.
    is_hosted: bool = False  # Its endpoint handed it on to a hosted service, so its hardware is not there.
    extras: tuple[Extra, ...] = ()
    images: int = 0
    failure: Failure | None = None
    buffered_s: float | None = None  # How long a buffer on the way held the first token back.
    waits: tuple[Wait, ...] = ()
    cache: PromptCache | None = None
    engine_s: float | None = None  # Its part of the engine's time. Calls that are served together share that.
    options: Mapping[str, str] = field(default_factory=dict, hash=False)  # They override engine settings.
    # These three are set only where it waited, or loaded its model.
    idle_s: float | None = None  # Since the last call to this model.
    rivals: int = 0  # Other models that were loaded in that time.
    options_before: Mapping[str, str] = field(default_factory=dict, hash=False)  # Load options that changed.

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


@dataclass(frozen=True, slots=True)
class Blocked:
    """Another task held the event loop, and the request went on only once it let go."""

    share: float  # Of the span's own time.
    function: Function | None = None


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
    sent_span_id: str | None = None  # Of an HTTP call: the `parent_span_id` of the request that served it.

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
    ahead_ns: Mapping[Phase, int] = field(default_factory=dict)  # Of the requests ahead in its queue.
    session: str | None = None
    connection: str | None = None  # Shared by the turns of one WebSocket.
    remote: bool = False  # Seen by the proxy, which knows nothing of the client but its calls.
    parent_span_id: str | None = None  # The caller's span, in another service.
    has_traced_caller: bool = False  # A request that meshtrace judges waits for this one.

    @property
    def root(self) -> Span:
        return self.spans[0]

    @property
    def first_useful_s(self) -> float | None:
        if self.first_useful_ns is None:
            return None
        return (self.first_useful_ns - self.root.start_ns) / NS_PER_S
