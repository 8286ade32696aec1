"""Any JSON Lines file with a latency in each line."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from meshtrace import units
from meshtrace.errors import InputError
from meshtrace.json_fields import Json
from meshtrace.records.codec import DecodeError, decode
from meshtrace.records.journal import Line
from meshtrace.report.formats.outcomes import outcome_of

_ABOVE_ZERO = re.compile(r"\s*[0.]*[1-9]")
_LIKE_A_LATENCY = re.compile(r"latency|duration|elapsed|(response|request|total|wall)_?time", re.IGNORECASE)
_OF_A_PART = re.compile(r"token|chunk|first|ttf[tb]", re.IGNORECASE)
_LAST_WORD = re.compile(r"(?:[_.\- (]|(?<=[a-z])(?=[A-Z]))([A-Za-zµ][a-zµ]*|[A-Z]+)\)?$")


class Latencies:
    def __init__(self, file: str, field: str | None, unit: str | None) -> None:
        self._file, self._field, self._unit = file, field, unit
        self._lacks = ""  # Why a line gave no latency, for as long as none has.
        self._timed = False
        self._failures: list[Json] = []  # They wait for the field's name, which is the agent's by default.

    def convert(self, value: Any) -> Iterator[Line]:
        line = value if isinstance(value, dict) else {self._field or "latency": value}
        fields = dict(_flattened(line))
        field = self._field or self._guess(fields)
        field = f"{field}.value" if f"{field}.value" in fields else field
        described = _described(line) | {"outcome": outcome_of(fields)}
        figure = fields.get(field or "")
        # A failure's latency is often a placeholder, such as 0, -1 or "n/a".
        if (
            field
            and figure not in (None, "")
            and (described["outcome"] == "accepted" or _ABOVE_ZERO.match(str(figure)))
        ):
            self._field, self._timed = field, True
            yield from self.finish()
            yield Line({"name": field, **described, "duration_s": self._seconds(field, fields)})
        elif described["outcome"] != "accepted":
            self._failures.append(described | {"duration_s": 0, "has_duration": False})
        else:
            lacks = f"has no field {field!r}" if field else "has no field that is clearly the latency"
            numeric = ", ".join([name for name, one in fields.items() if type(one) in (int, float)][:12])
            self._lacks = f"it {lacks}. Name it with --field; the numbers in a line are: {numeric or 'none'}"
            raise DecodeError(lacks)

    def problem(self, found_any: bool) -> str:
        """Failures alone, beside successes whose latency was not found, would read as an outage."""
        return self._lacks if not self._timed and (self._failures or not found_any) else ""

    def finish(self, agent: str | None = None) -> Iterator[Line]:
        """`agent` is that of the file's other requests, where they are of another format."""
        while self._failures:
            yield Line({"name": self._field or agent or "latency", **self._failures.pop()})

    def _guess(self, fields: Json) -> str | None:
        likely = [name for name in fields if _LIKE_A_LATENCY.search(name) and not name.endswith("unit")]
        likely = [name for name in likely if not _OF_A_PART.search(name)] or likely
        return likely[0] if len(likely) == 1 else None

    def _seconds(self, field: str, fields: Json) -> float:
        value = fields[field]
        try:
            figure = float(value if isinstance(value, str) else decode(float, value, field))
        except ValueError:  # It may bring its own unit, as in "120ms".
            try:
                return units.parse_seconds(str(value))
            except units.QuantityError:
                raise DecodeError("is not a number", field) from None
        ending = _LAST_WORD.search(field)
        unit = ending[1] if ending and ending[1] not in ("min", "m") else ""
        if field.endswith("value"):
            unit = str(fields.get(f"{field.removesuffix('value')}unit"))
        if (scale := units.time_unit_s(self._unit or unit)) is None:
            raise InputError(
                f"{self._file}: the unit of {field!r} is unclear. Give it with --unit s, ms, us or ns"
            )
        return figure * scale if scale >= 1 else figure / round(1 / scale)  # Dividing keeps 900 ms at 0.9.


def _described(line: Json) -> Json:
    texts = {key: line[key] for key in ("name", "bundle", "trace_id") if isinstance(line.get(key), str)}
    if isinstance(line.get("agent"), str):
        texts["name"] = line["agent"]
    stamps = (line[key] for key in ("started_at", "timestamp", "time", "ts") if key in line)
    return texts | {"started_at": next(stamps, None)}


def _flattened(line: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in line.items():
        if isinstance(value, dict) and prefix.count(".") < 8:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
