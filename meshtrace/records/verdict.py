"""What meshtrace concludes about a request."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from meshtrace.records.conditions import ModelRuns
from meshtrace.records.events import Trace
from meshtrace.records.model import SettingChange
from meshtrace.records.timeline import Phase, Timeline

Domain = Literal["hbm", "pcie", "nvlink", "dram", "network", "none", "unknown"]
# Of an action's figures. "measured": time that was seen, and would go. "baseline": from earlier calls.
Basis = Literal["measured", "baseline", "modelled", "none"]
# What an action costs the user, the cheapest first: a restart or an option, a change in the app,
# quality or scope, and money.
ActionKind = Literal["setting", "code", "tradeoff", "hardware"]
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
    kind: ActionKind | None = None  # None where it asks for no change.
    setting: SettingChange | None = None


@dataclass(frozen=True, slots=True)
class Delay:
    """Seconds that a request lost to one agent's calls at an engine."""

    agent: str
    endpoint: str
    seconds: float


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
    subject: str = ""  # The tool, service, function, model or agent that the cause is about.
    delays: tuple[Delay, ...] = ()  # The largest first.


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


class SpanIdentity(NamedTuple):
    """A span's place in its trace."""

    span_id: int
    parent_id: int | None
    borrowed: bool = False  # Another instrumentation exports this span itself.
    echo: bool = False  # Another one describes the same event, so this goes out without GenAI attributes.


class FinishedRequest(NamedTuple):
    """What each output gets for each request."""

    timeline: Timeline
    assessment: Assessment | None  # None where it was counted, but not explained.
    trace: Trace
    identities: tuple[SpanIdentity, ...] = ()  # One for each span of the timeline, if its trace is sampled.
