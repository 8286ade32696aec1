"""Which requests a report is about."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

from meshtrace import units
from meshtrace.records.journal import Header, unix_time


@dataclass(frozen=True)
class Selection:
    since: float | None = None
    until: float | None = None
    agent: str | None = None
    bundle: str | None = None
    trace_id: str | None = None  # Or its start.

    def admits(self, request: Header) -> bool:
        if self.since is not None or self.until is not None:
            at = unix_time(request.started_at)
            if not (self.since or -math.inf) <= at < (self.until or math.inf):  # Also where it has no time.
                return False
        return (
            self.agent in (None, request.name)
            and self.bundle in (None, request.bundle)
            and (request.trace_id or "").startswith(self.trace_id or "")
        )


def moment(text: str) -> float:
    """A time as a person gives it: a date and time, or how long ago."""
    if not math.isnan(at := unix_time(text)):
        return at
    try:
        return time.time() - units.parse_seconds(text.removesuffix("ago"))
    except units.QuantityError:
        raise units.QuantityError(f"{text!r} is not a time, such as 2026-12-25T07:00 (UTC) or 2h") from None
