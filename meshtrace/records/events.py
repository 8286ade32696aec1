"""What a probe tells its analyser: plain facts, with no conclusions.

Both ends run the same release, so nothing here is a stored format. Times are on the host's monotonic clock.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from meshtrace.records.activity import OpenRequest
from meshtrace.records.timeline import Function, Interval, Outcome, Phase, SpanKind
from meshtrace.records.wire import Framing, Leg

Role = Literal["agent", "tool", "model", "service"]
SHORTEST_BLOCK_NS = 90_000_000  # Of an event loop: two ticks, as asyncio's own limit for a slow callback is.
CALLS_EVERY_S = 0.2  # How often a probe tells of the calls of requests that are still open.
SpanPlace = tuple[int, int]  # A trace's id and a span's.


class Hello(NamedTuple):
    """The first event of a connection."""

    pid: int
    service: str
    settings: bytes  # Pickled. They are the same for all the workers of one analyser.


class Wants(NamedTuple):
    """The replies that a worker wants for its requests from now on."""

    console: bool = False
    spans: bool = False  # For the app's own tracer provider.
    points: bool = False  # For its meter provider.
    reports: bool = False  # For a command that shows them. Its requests are always explained.
    # It has an engine inside, so its own process is to be sampled. These variables number its GPUs.
    own_readings: tuple[tuple[str, str], ...] | None = None


class ResponseHead(NamedTuple):
    status: int
    content_type: str
    encoding: str
    framing: Framing | None


class CallEnding(NamedTuple):
    end_ns: int
    outcome: Outcome
    error_type: str | None
    metered: bool  # Another instrumentation records the GenAI conventions' metrics for it.
    is_orphan: bool  # No request will refer to it.


class WireEnding(NamedTuple):
    body_ended: bool
    legs: tuple[Leg, ...]
    loop_blocks: Sequence[Interval]
    counts: bool  # False while the proxy waits to hear whether a traced app counts this call itself.


class CallUpdate(NamedTuple):
    """What is new of a model call on the wire. It may come twice, if the app was interrupted meanwhile."""

    call_id: int
    request_id: int
    endpoint: str
    route: str
    remote: bool
    start_ns: int
    arrived_ns: int  # When it reached the engine; 0 while it has no connection.
    body: bytes | None  # Sent once.
    body_bytes: int
    was_cut: bool  # The probe left bytes out, because too much was waiting to be sent.
    head: ResponseHead | None
    reads_before: int
    reads: list[Any]  # Each read's start, end and data.
    ending: tuple[CallEnding, WireEnding] | None
    agent: str = ""  # Its request's name so far. Empty for a call outside any request.
    session: str | None = None


class LocalCallEnded(NamedTuple):
    """A call to an engine inside the app."""

    call_id: int
    engine: str
    model: str
    described: dict[str, Any]  # What the app, or the loaded model itself, says of the model.
    start_ns: int
    ending: CallEnding
    steps: int
    first_token_ns: int
    last_token_ns: int
    tokens_ns: Sequence[int]  # Empty for a generator, whose consumer sets the pace too.
    input_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None  # Where it is not one for each step.
    sequences: int
    finish_reason: str | None


@dataclass
class Slice:
    """Some of the watcher's ticks in one span. Its function is that of the last."""

    spans_before: int  # It never reaches across the start of another span.
    end_ns: int = 0
    seen_ns: int = 0
    waiting_ns: int = 0
    function: Function | None = None
    was_running: bool = False  # When its stack was sampled.


class LoopHold(NamedTuple):
    """Another task held a span's event loop."""

    interval: Interval
    block: Interval  # The loop ran its other tasks only at the end of this.
    function: Function | None


@dataclass(eq=False)
class ForeignRecord:
    """A span of another instrumentation."""

    place: SpanPlace
    parent: ForeignRecord | None
    role: Role | None
    name: str
    generates: bool
    start_ns: int
    end_ns: int
    failed: bool

    def lineage(self) -> Iterator[ForeignRecord]:
        """Itself, then its ancestors in its process."""
        span: ForeignRecord | None = self
        while span is not None:
            yield span
            span = span.parent


class SpanRecord:
    """A span as the probe saw it. Most fields keep their class's default, which costs nothing to send."""

    kind: SpanKind
    phase: Phase
    name: str
    start_ns: int
    parent: SpanRecord | None = None
    end_ns = 0
    start_cpu_ns = 0
    end_cpu_ns = 0
    outcome: Outcome = "accepted"
    error_type: str | None = None
    pauses: list[Interval] | None = None
    in_generator = False  # A `with` block that stayed open across a `yield`.
    automatic = False  # Made by an integration, not by a marker of the app's.
    retried = False
    fingerprint: int | None = None
    size_bytes: int | None = None

    span_id = 0
    id_was_given_out = False  # Others' spans then need it as their parent.
    foreign_parent: SpanPlace | None = None  # Another's span, if that is a nearer parent than ours.
    began_in: ForeignRecord | None = None

    slices: list[Slice] | None = None
    holds: Sequence[LoopHold] = ()
    loop_share = 1.0  # The process's CPU time holds that of every task. This much was its own request's.

    call_id = 0  # Of a model call.
    server = ""  # The host and port of an HTTP call. The rest is of HTTP calls too.
    legs: tuple[Leg, ...] = ()
    sent_ns = 0
    unfinished = False
    target_hash: int | None = None  # The same for a retry.
    sent_span_id = 0  # From the `traceparent` that went out.

    def new_child(self, kind: SpanKind, phase: Phase, name: str) -> SpanRecord:
        """For time in this span that has turned out to be something of its own."""
        child = SpanRecord()
        child.kind, child.phase, child.name, child.parent = kind, phase, name, self
        child.holds, child.loop_share = self.holds, self.loop_share
        return child

    def descends_from(self, ancestor: SpanRecord) -> bool:
        span: SpanRecord | None = self
        while span is not None and span is not ancestor:
            span = span.parent
        return span is not None


Origin = Literal[
    "marker",
    "call",  # Opened for a model call that was outside any request.
    "framework",  # A run of an agent framework, or another instrumentation's agent span.
    "server",  # An HTTP request to the app.
    "proxy",  # Another program's, seen only by the calls that it makes through the proxy.
]


class Trace(NamedTuple):
    trace_id: int
    sampled: bool
    state: tuple[tuple[str, str], ...]
    has_remote_parent: bool
    caller_span_id: int = 0  # From the `traceparent` that came in.
    has_traced_caller: bool = False


class RequestEnded(NamedTuple):
    number: int  # Counts from 1 in each worker.
    request_id: int
    spans: list[SpanRecord]  # The request's own comes first.
    foreign: dict[ForeignRecord, SpanRecord]  # Each with our innermost span where it began.
    trace: Trace
    origin: Origin
    started_unix_ns: int
    useful_ns: int | None
    first_text_ns: int | None
    reject_reason: str | None
    session: str | None
    connection: str | None
    dropped_spans: int
    tentative: bool  # Left out unless it called a model or a tool.
    routed: bool  # Its name is a route's template.
    claimed: bool  # A traced app counts it.
    aside: bool  # A part of a request, explained only for `request.diagnosis`.
    wants_diagnosis: bool


class OpenRecord(NamedTuple):
    request_id: int
    request: OpenRequest
    named_by_call: int  # The id of the call whose model is part of its name, or 0.
    in_call: int  # The id of the call whose reply gives its phase, or 0.


class Waiting(NamedTuple):
    """A worker's generating calls at one engine."""

    endpoint: str
    calls: int
    asked_ns: int  # When the oldest unanswered read began; 0 if there is none.
    last_read_ns: int


class Status(NamedTuple):
    """Sent each second."""

    at_ns: int
    open: Sequence[OpenRecord]  # The oldest first.
    waiting: Sequence[Waiting]
    dropped: Mapping[str, int]  # Since the last one.


# "death": the outputs, for a worker that may be killed next. "exit": for one that sends nothing more.
Reach = Literal["verdicts", "outputs", "death", "exit"]


class Flush(NamedTuple):
    """Answered with `Flushed`, once every earlier request has been dealt with."""

    ask_id: int
    timeout_s: float
    reach: Reach


class Ask(NamedTuple):
    """For the worker's metrics. A page comes with its WSGI environment."""

    ask_id: int
    subject: Literal["families", "gauges", "page"]
    environ: Mapping[str, str] | None = None


Event = Hello | Wants | CallUpdate | LocalCallEnded | RequestEnded | Status | Flush | Ask
