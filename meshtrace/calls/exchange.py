"""What goes into the analysis of a call, and what comes out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from meshtrace.calls.layout import Layout
from meshtrace.calls.response import Response
from meshtrace.calls.sharing import BYTES_PER_TOKEN, Peer
from meshtrace.calls.way import Leg
from meshtrace.engines import UNKNOWN
from meshtrace.engines.engine import Engine
from meshtrace.protocols.routes import Route
from meshtrace.records.conditions import Baseline
from meshtrace.records.hardware import EngineLoad, ProcessReading
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import Interval, ModelCall, Outcome


@dataclass(frozen=True)
class Exchange:
    """One HTTP request and its response, as the client saw them."""

    route: Route
    endpoint: str
    start_ns: int
    end_ns: int
    request_body: bytes | None
    response: Response | None
    body_ended: bool = True  # The client read the response to its end.
    outcome: Outcome = "accepted"  # How the client's own reading ended.
    error_type: str | None = None
    callers_ahead: int = 0  # The client's other calls at this engine when this one began.
    peer_ends_ns: Sequence[int] = ()
    legs: Sequence[Leg] = ()
    body_bytes: int = 0
    callers_at_start: int = 0  # Before it had a connection.


@dataclass(frozen=True)
class Surroundings:
    """What is known of the engine around one call, beside its reply."""

    engine: Engine = UNKNOWN
    loads: tuple[EngineLoad, EngineLoad] | None = None  # From before the call ended, and from after.
    process: Sequence[tuple[int, ProcessReading]] = ()  # From a little before the call to its end.
    newest_child_ns: int | None = None
    overlapped: bool = False  # With another of the client's calls.
    # By the model's name, which only the request's body gives.
    facts: Callable[[str], ModelFacts | None] = lambda _: None
    baseline: Callable[[str], Baseline] = lambda _: Baseline()
    loop_blocks: Sequence[Interval] = ()  # When other tasks held the client's event loop.


@dataclass(frozen=True)
class AnalysedCall:
    call: ModelCall
    layout: Layout
    outcome: Outcome
    error_type: str | None
    first_text_ns: int | None = None
    size_bytes: int | None = None
    legs: Sequence[Leg] = ()
    prompt_chars: int = 0  # Attempts at one call have the same.
    asks_for_tools: tuple[str, ...] = ()
    carries_a_tool_result: bool = False

    def as_peer(self, start_ns: int, end_ns: int, body_bytes: int) -> Peer:
        call, layout = self.call, self.layout
        tokens = body_bytes // BYTES_PER_TOKEN if call.input_tokens is None else call.input_tokens
        step_s = call.decode_s / call.decode_steps if call.decode_s and call.decode_steps else None
        stages = layout.interval("prefill"), layout.interval("decode")
        return Peer(start_ns, end_ns, max(tokens - (call.cached_tokens or 0), 0), *stages, step_s)
