"""Requests that are still open, and the engines that they wait for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

WaitKind = Literal["model_call", "tool", "dependency", "admission", "app_code"]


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
