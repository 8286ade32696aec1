"""Any JSON Lines file with a latency in each line."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, get_args

from meshtrace import units
from meshtrace.errors import InputError
from meshtrace.records.timeline import Outcome
from meshtrace.report import Entry

_LIKE_A_LATENCY = re.compile(r"latency|duration|elapsed|(response|request|total|wall)_?time", re.IGNORECASE)
_LAST_WORD = re.compile(r"(?:[_.\- (]|(?<=[a-z])(?=[A-Z]))([A-Za-zµ][a-zµ]*|[A-Z]+)\)?$")


class Latencies:
    def __init__(self, file: str, field: str | None, unit: str | None) -> None:
        self.problem = ""  # Why the lines so far gave nothing.
        self._file = file
        self._field = field
        self._unit = unit

    def takes(self, _: Any) -> bool:
        return True

    def convert(self, value: Any) -> Iterator[Entry]:
        line = value if isinstance(value, dict) else {self._field or "latency": value}
        fields = dict(_flattened(line))
        field = self._field or self._guess(fields)
        if field not in fields:
            numeric = ", ".join([name for name, one in fields.items() if type(one) in (int, float)][:12])
            lacks = f"it has no field {field!r}" if field else "no field is plainly the latency"
            self.problem = f"{lacks}. Name it with --field; the numbers in a line are: {numeric or 'none'}"
            raise ValueError(lacks)
        self._field = field
        name = next((line[key] for key in ("agent", "name") if isinstance(line.get(key), str)), field)
        yield {
            "name": name,
            "duration_s": self._seconds(field, fields[field]),
            "outcome": _outcome(line),
            **{key: line[key] for key in ("bundle", "trace_id") if isinstance(line.get(key), str)},
            "started_at": next(
                (line[key] for key in ("started_at", "timestamp", "time", "ts") if key in line), None
            ),
        }

    def _guess(self, fields: dict[str, Any]) -> str | None:
        likely = [name for name in fields if _LIKE_A_LATENCY.search(name)]
        return likely[0] if len(likely) == 1 else None

    def _seconds(self, field: str, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float | str):
            raise ValueError(f"its {field} is not a number")
        try:
            figure = float(value)
        except ValueError:  # It may bring its own unit, as in "120ms".
            try:
                return units.parse_seconds(str(value))
            except units.QuantityError:
                raise ValueError(f"its {field} is not a number") from None
        ending = _LAST_WORD.search(field)
        scale = units.time_unit_s(
            self._unit or (ending[1] if ending and ending[1] not in ("min", "m") else "")
        )
        if scale is None:
            raise InputError(
                f"{self._file}: the unit of {field!r} is unclear. Say which with --unit s, ms, us or ns"
            )
        return figure * scale if scale >= 1 else figure / round(1 / scale)  # Dividing keeps 900 ms at 0.9.


def _flattened(line: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in line.items():
        if isinstance(value, dict) and prefix.count(".") < 8:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _outcome(line: dict[str, Any]) -> str:
    status = line.get("status", line.get("status_code"))
    for stated in (line.get("outcome"), status):
        if isinstance(stated, str) and stated.lower() in get_args(Outcome):
            return stated.lower()
    if (
        line.get("error")
        or line.get("ok") is False
        or line.get("success") is False
        or status in ("failed", "failure")
    ):
        return "error"
    if isinstance(status, int) and status >= 400:
        return "error" if status >= 500 else "rejected"
    return "rejected" if line.get("accepted") is False else "accepted"
