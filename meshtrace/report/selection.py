"""Which requests a report is about."""

from __future__ import annotations

import math
import re
import time
from dataclasses import dataclass
from datetime import datetime, timezone

from meshtrace import units
from meshtrace.report import Entry


@dataclass(frozen=True)
class Selection:
    since: float | None = None
    until: float | None = None
    agent: str | None = None
    bundle: str | None = None
    trace_id: str | None = None  # Or its start.

    def admits(self, entry: Entry) -> bool:
        if self.since is not None or self.until is not None:
            at = unix_time(entry.get("started_at"))
            if not (self.since or -math.inf) <= at < (self.until or math.inf):  # Also where it has no time.
                return False
        return (
            self.agent in (None, entry.get("name"))
            and self.bundle in (None, entry.get("bundle"))
            and (self.trace_id is None or str(entry.get("trace_id")).startswith(self.trace_id))
        )


def unix_time(stamp: object) -> float:
    """NaN for what is not a time. One with no zone is in UTC, as the journal's are."""
    if type(stamp) is not str:
        number = stamp if isinstance(stamp, int | float) else 0
        return next(
            (number / scale for scale in (1, 1e3, 1e6, 1e9) if 1e8 * scale < number < 1e10 * scale), math.nan
        )
    try:
        moment = datetime.fromisoformat(stamp)
    except ValueError:
        try:  # Python 3.10 takes neither "Z" nor every number of decimals.
            whole = re.sub(r"\.(\d+)", lambda found: f".{found[1][:6]:0<6}", stamp)
            moment = datetime.fromisoformat(whole.replace("Z", "+00:00"))
        except ValueError:
            return math.nan
    at = (moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)).timestamp()
    return at if 0 <= at < 1e11 else math.nan


def moment(text: str) -> float:
    """A time as a person gives it: a date and time, or how long ago."""
    if not math.isnan(at := unix_time(text)):
        return at
    try:
        return time.time() - units.parse_seconds(text.removesuffix("ago"))
    except units.QuantityError:
        raise units.QuantityError(f"{text!r} is not a time, such as 2026-12-25T07:00 (UTC) or 2h") from None
