"""Which requests a report is about."""

from __future__ import annotations

import math
from dataclasses import dataclass

from meshtrace.records.journal import Header, unix_time


@dataclass(frozen=True)
class Selection:
    since: float | None = None
    until: float | None = None
    agent: str | None = None
    bundle: str | None = None
    trace_id: str | None = None  # Or its start.
    session: str | None = None

    def admits(self, request: Header) -> bool:
        if self.since is not None or self.until is not None:
            at = unix_time(request.started_at)
            if not (self.since or -math.inf) <= at < (self.until or math.inf):  # Also where it has no time.
                return False
        return (
            self.agent in (None, request.name)
            and self.bundle in (None, request.bundle)
            and self.session in (None, conversation_of(request))
            and (request.trace_id or "").startswith(self.trace_id or "")
        )


def conversation_of(request: Header) -> str | None:
    return request.session or request.connection
