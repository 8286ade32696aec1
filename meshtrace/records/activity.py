"""Requests that have no verdict: those still open, and those that were only counted."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from meshtrace.records.timeline import Outcome

WaitKind = Literal["model_call", "tool", "dependency", "admission", "app_code"]


class CallTally(NamedTuple):
    operation: str
    protocol: str
    model: str
    endpoint: str
    duration_s: float
    error: str


class Tally(NamedTuple):
    """What is known of a finished request without analysing it."""

    name: str
    outcome: Outcome
    duration_s: float
    first_useful_s: float | None
    tools: tuple[tuple[str, float], ...] = ()
    calls: tuple[CallTally, ...] = ()


@dataclass(frozen=True, slots=True)
class OpenRequest:
    name: str
    age_s: float
    waits_for: WaitKind
    target: str  # A tool's name, or a server's host and port.
    waited_s: float  # Since it last had a sign of life from that.
    phase: str  # As far as it can be told before the end.


@dataclass(frozen=True, slots=True)
class Silence:
    """An engine that has sent nothing on any call, while calls were waiting for it."""

    endpoint: str
    seconds: float
    calls: int


@dataclass(frozen=True, slots=True)
class Activity:
    requests: tuple[OpenRequest, ...] = ()
    silences: tuple[Silence, ...] = ()
