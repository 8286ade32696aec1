"""What goes into the analysis of a call, and what comes out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from meshtrace.calls.layout import Layout
from meshtrace.calls.response import Response
from meshtrace.engines import UNKNOWN
from meshtrace.engines.engine import Engine
from meshtrace.engines.observed import Samples
from meshtrace.protocols.frames import Frames
from meshtrace.protocols.request_body import RequestBody
from meshtrace.protocols.routes import Route
from meshtrace.records.conditions import Baseline
from meshtrace.records.hardware import EngineLoad
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import Interval, ModelCall, Outcome
from meshtrace.records.wire import Leg

_NO_FACTS = ModelFacts()


@dataclass(slots=True)
class Exchange:
    """One HTTP request and its response, as the client saw them."""

    route: Route
    endpoint: str
    start_ns: int
    end_ns: int
    body: RequestBody
    response: Response | None
    body_ended: bool = True  # The client read the response to its end.
    outcome: Outcome = "accepted"  # How the client's own reading ended.
    error_type: str | None = None
    legs: Sequence[Leg] = ()
    body_bytes: int = 0

    @property
    def frames(self) -> Frames | None:
        return self.response.frames if self.response else None

    @property
    def pauses(self) -> Sequence[Interval]:
        return self.response.pauses if self.response else ()


@dataclass(slots=True)
class Surroundings:
    """What is known of the engine around one call, beside its reply."""

    engine: Engine = UNKNOWN
    loads: tuple[EngineLoad, EngineLoad] | None = None  # From before the call ended, and from after.
    process: Samples = ()  # From a little before the call to its end.
    engine_started_ns: int | None = None
    newest_child_ns: int | None = None
    overlapped: bool = False  # With another of the client's calls.
    facts: ModelFacts = _NO_FACTS  # As last found out.
    baseline: Callable[[], Baseline] = Baseline  # The model's. It is fitted only where it is needed.
    loop_blocks: Sequence[Interval] = ()  # When other tasks held the client's event loop.
    callers_ahead: int = 0  # Other calls at this engine when this one reached it.
    callers_at_start: int = 0  # Other calls at this engine before this one had a connection.
    peer_ends_ns: Sequence[int] = ()  # Of other calls that ended during this one.

    @property
    def contended(self) -> bool:
        return bool(self.callers_ahead or self.peer_ends_ns)


@dataclass(slots=True)
class AnalysedCall:
    call: ModelCall
    layout: Layout
    legs: Sequence[Leg] = ()
