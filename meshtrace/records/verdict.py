"""What meshtrace concludes about a request."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from meshtrace.records.conditions import ModelRuns
from meshtrace.records.timeline import Phase, Timeline

Domain = Literal["hbm", "pcie", "dram", "network", "none", "unknown"]
# Of an action's figures. "measured": time that was seen, and would go. "baseline": from earlier calls.
Basis = Literal["measured", "baseline", "modelled", "none"]
Provenance = Literal["measured", "derived", "spec"]


@dataclass(frozen=True, slots=True)
class Evidence:
    name: str
    value: float
    unit: str  # UCUM, as OpenTelemetry spells it.
    source: Provenance


@dataclass(frozen=True, slots=True)
class Part:
    """Some of a request's seconds, and their cause."""

    phase: Phase
    domain: Domain
    cause: str
    seconds: float
    detail: str


@dataclass(frozen=True, slots=True)
class Action:
    """A change, and the seconds by which it would have shortened the request."""

    id: str
    text: str
    saves_s: float | None = None
    low_s: float | None = None
    high_s: float | None = None
    basis: Basis = "none"


@dataclass(frozen=True, slots=True)
class Diagnosis:
    phase: Phase
    share: float
    domain: Domain
    cause: str
    summary: str
    detail: str
    evidence: tuple[Evidence, ...] = ()
    levers: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    breakdown: tuple[Part, ...] = ()  # The largest first. They sum to the request's wall time.
    actions: tuple[Action, ...] = ()  # The best first. `levers` has their texts.
    subject: str = ""  # The tool, service, function or model that the cause is about.


@dataclass(frozen=True, slots=True)
class Usage:
    """One hardware figure, averaged over a request or over its decode."""

    name: str
    device: str
    value: float
    unit: str
    source: Provenance


@dataclass(frozen=True, slots=True)
class Assessment:
    timeline: Timeline
    critical_ns: tuple[int, ...]  # Each span's own time on the critical path.
    phases_ns: Mapping[Phase, int]
    diagnosis: Diagnosis
    usage: tuple[Usage, ...] = ()
    runs: ModelRuns = field(default_factory=dict)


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
class FinishedRequest:
    """What each subscriber gets for each request."""

    assessment: Assessment
    trace_id: int
    sampled: bool
    identities: tuple[SpanIdentity, ...]  # One for each span of the timeline.
    trace_state: Any = None
    remote_parent: bool = False
    local_engine: bool = True  # Its hardware figures are this host's.
    stage_spans: bool = True  # False where the worker is shedding its work.
