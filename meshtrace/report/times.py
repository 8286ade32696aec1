"""Times as people type them and read them. Like the journal's, they are in UTC unless they name a zone."""

from __future__ import annotations

import math
import re
import time
from datetime import date, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from meshtrace import units
from meshtrace.records.journal import unix_time

EXAMPLES = "14:05, 2pm, '14:05 local', '14:05 Europe/Berlin', '2026-12-25 14:05+01:00', or '2h ago'"
_CLOCK = re.compile(
    r"(?:(?P<day>\d{4}-\d\d-\d\d)[T ]+)?(?P<hour>\d\d?)(?=:| ?[ap]m)(?::(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d))?)? ?(?P<half>[ap]m\b)? ?(?P<zone>[a-z+-]\S*)?",
    re.IGNORECASE,
)


def moment(text: str, latest: float | None = None) -> float:
    """A clock time with no date is its last occurrence before `latest`, or before now."""
    text = text.strip()
    if found := _CLOCK.fullmatch(text):
        try:
            return _of_clock(found, time.time() if latest is None else latest)
        except (ValueError, OverflowError) as error:
            raise units.QuantityError(f"{text!r} is not a time: {error}") from None
    if not math.isnan(at := unix_time(text)):
        return at
    try:
        return max(time.time() - units.parse_seconds(text.removesuffix("ago")), 1)  # No clock is earlier.
    except units.QuantityError:
        raise units.QuantityError(f"{text!r} is not a time, such as {EXAMPLES}") from None


def lacks_a_date(text: str) -> bool:
    return bool((found := _CLOCK.fullmatch(text.strip())) and not found["day"])


def stamp(at: float | None) -> str | None:
    """For JSON."""
    if at is None or math.isnan(at):
        return None
    return datetime.fromtimestamp(at, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def in_both_zones(at: float) -> str:
    local = time.localtime(at)
    here = time.strftime(" (%H:%M:%S local time, %Z)", local) if local.tm_gmtoff else ""
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(at)) + here


def _of_clock(found: re.Match[str], latest: float) -> float:
    hour, minute, second = (int(found[part] or 0) for part in ("hour", "minute", "second"))
    if half := (found["half"] or "").lower():
        if not 1 <= hour <= 12:
            raise ValueError(f"with {half}, the hour must be in 1..12")
        hour = hour % 12 + 12 * (half == "pm")
    zone = _zone(found["zone"] or "UTC")

    def on(day: date) -> float:
        return datetime(day.year, day.month, day.day, hour, minute, second, tzinfo=zone).timestamp()

    if found["day"]:
        return on(date.fromisoformat(found["day"]))
    last_day = datetime.fromtimestamp(latest, zone).date()
    return on(last_day) if on(last_day) <= latest else on(last_day - timedelta(days=1))


def _zone(name: str) -> tzinfo | None:
    """None is this machine's."""
    if name.lower() in ("local", "utc", "gmt", "z"):
        return None if name.lower() == "local" else timezone.utc
    if offset := re.fullmatch(r"(?:UTC|GMT)?([+-])(\d\d?):?(\d\d)?", name, re.IGNORECASE):
        hours = int(offset[2]) + int(offset[3] or 0) / 60
        return timezone(timedelta(hours=hours if offset[1] == "+" else -hours))
    try:
        if "/" in name:  # People write EST or CET in summer too, and IST has three meanings.
            return ZoneInfo(name)
    except (ZoneInfoNotFoundError, OSError):
        pass
    raise ValueError(
        f"the zone {name} is not known. Write local, UTC, +01:00, or a name such as Europe/Berlin"
    )
