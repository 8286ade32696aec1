"""The numbers behind the page's charts. The templates only draw them."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import Counter
from datetime import datetime, timezone
from typing import Any

from meshtrace import units
from meshtrace.records.timeline import PHASES
from meshtrace.report import SHAPE_ERRORS, Entry, wording
from meshtrace.report.replay import spans_of
from meshtrace.report.requests import Requests

_COLUMNS = 48
_MOST_ROWS = 40

Chart = dict[str, Any]


def over_time(requests: Requests) -> Chart | None:
    """The mean request in each stretch of time, by phase."""
    known = [at for at in (min(requests.started_at), max(requests.started_at)) if not math.isnan(at)]
    if not requests.has_phases or len(requests) < 2:
        return None
    count = min(_COLUMNS, len(requests))
    timed = len(set(known)) == 2 and not any(map(math.isnan, requests.started_at))
    if timed and len(requests) > _COLUMNS:
        first, span_s = known[0], known[1] - known[0]
        places = bytes(min(int((at - first) / span_s * count), count - 1) for at in requests.started_at)
        labels = [_clock(first + span_s * column / count, span_s) for column in range(count)]
    else:  # So few that each gets a column, or with no clock to go by.
        order = (
            sorted(range(len(requests)), key=requests.started_at.__getitem__)
            if timed
            else range(len(requests))
        )
        ranks = bytearray(len(requests))
        for rank, index in enumerate(order):
            ranks[index] = rank * count // len(requests)
        places, labels = (
            bytes(ranks),
            [f"request {column * len(requests) // count + 1:,}" for column in range(count)],
        )

    sizes = Counter(places)
    columns: list[Chart] = [
        {"label": label, "count": sizes[at], "parts": []} for at, label in enumerate(labels)
    ]
    for phase in PHASES:
        spent, totals_s = requests.phase_column(phase), [0.0] * count
        for place, spent_s in zip(places, spent, strict=True) if any(spent) else ():
            totals_s[place] += spent_s
        for column, total_s in zip(columns, totals_s, strict=True):
            if total_s:
                column["parts"].append((phase, total_s / column["count"]))
    top_s = _round_up(max(sum(mean_s for _, mean_s in column["parts"]) for column in columns))
    return {"columns": columns, "top": top_s}


def distribution(requests: Requests, latency: dict[str, Any]) -> Chart:
    """A histogram on a logarithmic axis, since latencies span decades."""
    high_s = max(latency["max"], 1e-6) * 1.1
    low_s = min(max(min(requests.durations_s), high_s / 1e5), high_s / 2) / 1.1
    count = max(min(_COLUMNS, len(requests)), 12)
    edges = [low_s * (high_s / low_s) ** (step / count) for step in range(count + 1)]
    counts = Counter(
        (max(bisect_right(edges, duration_s) - 1, 0), outcome == 0)
        for duration_s, outcome in zip(requests.durations_s, requests.outcomes, strict=True)
    )
    columns = [
        {
            "from": edges[step],
            "to": edges[step + 1],
            "accepted": counts[step, True],
            "others": counts[step, False],
        }
        for step in range(count)
    ]

    def place(duration_s: float) -> float:
        return math.log(max(duration_s, low_s) / low_s) / math.log(high_s / low_s)

    decades = range(math.floor(math.log10(low_s)), math.ceil(math.log10(high_s)))
    ticks = [digit * 10.0**power for power in decades for digit in ((1, 2, 5) if len(decades) < 4 else (1,))]
    ticks = [tick for tick in ticks if low_s <= tick <= high_s]
    return {
        "columns": columns,
        "top": _round_up(max(max(column["accepted"] + column["others"] for column in columns), 2)),
        "ticks": [
            (units.seconds(tick), place(tick))
            for tick in (ticks if len(ticks) > 1 else (edges[1], edges[-2]))
        ],
        "marks": [
            (f"{name} {units.seconds(latency[name])}", place(latency[name])) for name in ("p50", "p95")
        ],
    }


def chosen(requests: Requests, agent: dict[str, Any]) -> list[tuple[str, Entry]]:
    """Requests worth drawing, each with the reason."""
    sample, latency = list(requests.sample()), agent["latency_s"]["all_attempts"]

    def nearest(entries: list[Entry], name: str) -> Entry:
        return min(entries, key=lambda entry: abs(entry["duration_s"] - latency[name]))

    keys = ("phase", "domain", "cause")
    typical = [agent["typical"][key] for key in keys] if agent["typical"] else None
    alike = [
        entry for entry in sample if [(entry.get("diagnosis") or {}).get(key) for key in keys] == typical
    ]
    picks = [("A typical request", nearest(alike or sample, "p50")), ("The slowest", requests.slowest)]
    picks.insert(1, ("At about p95", nearest(sample, "p95")))
    if failed := [entry for entry in sample if entry.get("outcome", "accepted") != "accepted"]:
        picks.append(("One that was not accepted", nearest(failed, "p50")))
    distinct = [pick for at, pick in enumerate(picks) if at != 1 or pick[1] != requests.slowest]
    return [pick for at, pick in enumerate(distinct) if all(pick[1] != other for _, other in distinct[:at])]


def waterfall(entry: Entry) -> Chart | None:
    """None where the entry has nothing to draw, or is damaged."""
    try:
        spans, total_s = spans_of(entry), entry["duration_s"] or 1
        split = {span["parent"] for span in spans if span["kind"] == "stage"}
        # A model call is drawn as its stages, and what is too short to see is left out.
        visible = [
            span
            for at, span in enumerate(spans)
            if at and at not in split and span["duration_s"] >= total_s / 500
        ]
        longest = sorted(visible, key=lambda span: -span["duration_s"])[:_MOST_ROWS]
        rows = [
            {
                "label": span["phase"]
                if span["name"] == span["phase"]
                else f"{span['phase']} {span['name']}"[:200],
                "phase": span["phase"] if span["phase"] in PHASES else "other",
                "start": min(max(span["start_s"] / total_s, 0), 1),
                "length": min(span["duration_s"] / total_s, 1),
                "duration_s": span["duration_s"],
                "critical": span.get("critical_s", 1) > 0,
            }
            for span in sorted(longest, key=lambda span: span["start_s"])
        ]
        diagnosis = entry.get("diagnosis") or {}
        figures = {
            one["name"]: (
                str(one["name"]).replace("_", " "),
                wording.figure(one["value"], one["unit"]),
                str(one["source"]),
            )
            for one in (*(diagnosis.get("evidence") or ()), *(entry.get("readings") or ()))[:_MOST_ROWS]
            if one["name"] != "phase_time" and math.isfinite(one["value"])
        }
        return {
            "name": str(entry.get("name")),
            "duration_s": entry["duration_s"],
            "outcome": entry.get("outcome", "accepted"),
            "trace_id": str(entry.get("trace_id") or ""),
            "summary": str(diagnosis.get("summary") or f"bound by {wording.verdict(diagnosis)}")[:500],
            "detail": str(diagnosis.get("detail") or "")[:2000],
            "levers": [str(lever)[:2000] for lever in diagnosis.get("levers") or ()][:10],
            "warnings": [str(warning) for warning in diagnosis.get("warnings") or ()][:10],
            "rows": rows,
            "hidden": len(visible) - len(rows),
            "figures": list(figures.values()),
        }
    except SHAPE_ERRORS:
        return None


def _clock(at: float, span_s: float) -> str:
    form = "%H:%M:%S" if span_s < 3600 else "%H:%M" if span_s < 86400 else "%b %d %H:%M"
    return datetime.fromtimestamp(at, timezone.utc).strftime(form)


def _round_up(value: float) -> float:
    """To a top that halves into a round number."""
    decade = 10.0 ** math.floor(math.log10(value or 1))
    return next(step * decade for step in (1, 2, 4, 6, 8, 10) if step * decade >= value)
