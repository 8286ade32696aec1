"""The numbers behind the page's charts. The templates only draw them."""

from __future__ import annotations

import contextlib
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from datetime import datetime, timezone
from typing import Any

from meshtrace import units
from meshtrace.records.codec import DecodeError
from meshtrace.records.journal import Entry, Line
from meshtrace.records.timeline import PHASES
from meshtrace.records.verdict import Assessment, Evidence, Usage
from meshtrace.report import wording
from meshtrace.report.requests import ACCEPTED, Requests
from meshtrace.report.unexplained import UNREPRESENTED

_COLUMNS = 48
_MOST_ROWS = 40
_LEAST_SHARE = 0.01  # Of a request's time. A smaller part is not worth a line.

Chart = dict[str, Any]


def over_time(requests: Requests) -> Chart | None:
    """The mean request in each interval of time, by phase."""
    if not requests.has_phases or len(requests) < 2:
        return None
    known = [at for at in (min(requests.started_at), max(requests.started_at)) if not math.isnan(at)]
    count = min(_COLUMNS, len(requests))
    timed = len(set(known)) == 2 and not any(map(math.isnan, requests.started_at))
    if timed and len(requests) > _COLUMNS:
        first, span_s = known[0], known[1] - known[0]
        places = bytes(min(int((at - first) / span_s * count), count - 1) for at in requests.started_at)
        labels = [_clock(first + span_s * column / count, span_s) for column in range(count)]
    else:  # So few that each gets a column, or with no clock to go by.
        order = list(range(len(requests)))
        if timed:
            order.sort(key=requests.started_at.__getitem__)
        ranks = bytearray(len(requests))
        for rank, index in enumerate(order):
            ranks[index] = rank * count // len(requests)
        places = bytes(ranks)
        firsts = [-(-column * len(requests) // count) for column in range(count)]
        labels = [
            _clock(requests.started_at[order[rank]], known[1] - known[0])
            if timed
            else f"request {rank + 1:,}"
            for rank in firsts
        ]
    states = requests.unexplained.states
    sizes = Counter(place for place, state in zip(places, states, strict=True) if state != UNREPRESENTED)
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
        (max(bisect_right(edges, duration_s) - 1, 0), outcome == ACCEPTED)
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


def examples(requests: Requests, agent: dict[str, Any]) -> Iterator[tuple[str, Entry]]:
    """Requests worth drawing, each with the reason."""
    sample = [line for line in requests.sample() if not line.header.unexplained]
    if requests.slowest is None or not sample:
        return
    latency = agent["latency_s"]["all_attempts"]

    def nearest(lines: list[Line], name: str) -> Line:
        return min(lines, key=lambda line: abs(line.header.duration_s - latency[name]))

    typical = agent["typical"] or {"phase": None, "cause": None}
    alike = [
        line
        for line in sample
        if (found := line.header.diagnosis)
        and (found.phase, found.cause) == (typical["phase"], typical["cause"])
    ]
    title = "A typical request" if agent["typical"] else "An explained request"
    picks = [(title, nearest(alike or sample, "p50"))]
    slow = nearest(sample, "p95")
    if slow.header != requests.slowest.header and slow.header.duration_s >= latency["p95"] / 2:
        picks.append(("At about p95", slow))
    picks.append(("The slowest", requests.slowest))
    if failed := [line for line in sample if line.header.outcome != "accepted"]:
        picks.append(("One that was not accepted", nearest(failed, "p50")))
    for at, (title, line) in enumerate(picks):
        if all(line.header != earlier.header for _, earlier in picks[:at]):
            with contextlib.suppress(DecodeError):  # A plain latency, or damaged spans.
                yield title, line.entry()


def waterfall(assessment: Assessment) -> Chart:
    spans, diagnosis = assessment.timeline.spans, assessment.diagnosis
    root, total_s = spans[0], spans[0].duration_s or 1
    split = {span.parent for span in spans if span.kind == "stage"}
    split = {
        at
        for at in split
        if at is not None and 10 * assessment.critical_ns[at] < spans[at].end_ns - spans[at].start_ns
    }
    # A call is drawn as its stages where they fill it, and what is too short to see is left out.
    visible = [at for at in range(1, len(spans)) if at not in split and spans[at].duration_s >= total_s / 500]
    longest = sorted(visible, key=lambda at: -spans[at].duration_s)[:_MOST_ROWS]
    rows = [
        {
            "label": span.phase if span.name == span.phase else f"{span.phase} {span.name}"[:200],
            "phase": span.phase,
            "start": min(max((span.start_ns - root.start_ns) / units.NS_PER_S / total_s, 0), 1),
            "length": min(span.duration_s / total_s, 1),
            "duration_s": span.duration_s,
            "critical": assessment.critical_ns[at] > 0,
        }
        for at, span in sorted(((at, spans[at]) for at in longest), key=lambda one: one[1].start_ns)
    ]
    readings: list[Evidence | Usage] = [*diagnosis.evidence, *assessment.usage]
    figures = {
        one.name: (one.name.replace("_", " "), wording.figure(one.value, one.unit), one.source)
        for one in readings[:_MOST_ROWS]
        if one.name != "phase_time"
    }
    return {
        "summary": diagnosis.summary or f"bound by {wording.verdict(asdict(diagnosis))}",
        "parts": [part for part in diagnosis.breakdown if part.seconds >= _LEAST_SHARE * total_s],
        "rows": rows,
        "hidden": len(visible) - len(rows),
        "figures": list(figures.values()),
    }


def _clock(at: float, span_s: float) -> str:
    form = "%H:%M:%S" if span_s < 3600 else "%H:%M" if span_s < 86400 else "%b %d %H:%M"
    return datetime.fromtimestamp(at, timezone.utc).strftime(f"{form} UTC")


def _round_up(value: float) -> float:
    """To a top that halves into a round number."""
    decade = 10.0 ** math.floor(math.log10(value or 1))
    return next(step * decade for step in (1, 2, 4, 6, 8, 10) if step * decade >= value)
