"""Joins the readings of the replicas that served one request's calls in turn, as if they were one engine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields, replace
from itertools import pairwise
from typing import TypeVar

from meshtrace.records.hardware import LOAD_GAUGES, EngineLoad, ProcessReading, Readings
from meshtrace.records.timeline import Interval

_Reading = TypeVar("_Reading", ProcessReading, EngineLoad)
_PROCESS_TOTALS = ("cpu_s", "run_queue_s", "major_faults", "disk_read_bytes", "throttled_s")
_LOAD_TOTALS = tuple(one.name for one in fields(EngineLoad) if one.name not in LOAD_GAUGES)


def joined(readings: Readings, calls: Sequence[tuple[Interval, str]]) -> Readings | None:
    """Each call comes with its replica's key. None where two replicas served the request at once."""
    calls = sorted(calls)
    latest_end_ns, serving = 0, ""
    for (start_ns, end_ns), key in calls:
        if key != serving and start_ns < latest_end_ns:
            return None
        latest_end_ns, serving = max(latest_end_ns, end_ns), key

    samples, index = [], 0
    process, load = None, None
    for before, after in pairwise((*readings.samples[:1], *readings.samples)):
        while index + 1 < len(calls) and calls[index + 1][0][0] <= (before.at_ns + after.at_ns) // 2:
            index += 1
        key = calls[index][1]
        process = _advanced(process, before.processes.get(key), after.processes.get(key), _PROCESS_TOTALS)
        load = _advanced(load, before.loads.get(key), after.loads.get(key), _LOAD_TOTALS)
        samples.append(
            replace(
                after,
                processes={readings.engine: process} if process else {},
                loads={readings.engine: load} if load else {},
            )
        )
    return replace(readings, samples=tuple(samples))


def _advanced(
    so_far: _Reading | None, before: _Reading | None, after: _Reading | None, totals: Sequence[str]
) -> _Reading | None:
    if so_far is None or after is None:
        return after
    if before is None:
        return None
    grown = {}
    for name in totals:
        total, first, last = (getattr(one, name) for one in (so_far, before, after))
        grown[name] = last if None in (total, first, last) else total + last - first
    return replace(after, **grown)
