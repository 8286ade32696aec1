"""What meshtrace concludes about a request."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import Phase, Timeline

Domain = Literal["hbm", "pcie", "dram", "network", "none", "unknown"]
WarningName = Literal["prompt_truncated", "output_capped", "pcie_link_degraded", "hbm_nearly_full"]
Provenance = Literal["measured", "derived", "spec"]


@dataclass(frozen=True, slots=True)
class Evidence:
    name: str
    value: float
    unit: str  # UCUM, as OpenTelemetry spells it.
    source: Provenance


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
    warnings: tuple[WarningName, ...] = ()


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
    source: Provenance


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
class FinishedRequest:
    """What each subscriber gets for each request."""

    assessment: Assessment
    trace_id: int
    sampled: bool
    identities: tuple[SpanIdentity, ...]  # One for each span of the timeline.
    trace_state: Any = None
    remote_parent: bool = False
    local_engine: bool = True  # Its hardware figures are this host's.
