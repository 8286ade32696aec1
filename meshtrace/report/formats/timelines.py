"""Gives spans from another source the same phases and verdict as a request of our own."""

from __future__ import annotations

from meshtrace.diagnosis import assess
from meshtrace.export import journal_entry
from meshtrace.records.timeline import Timeline
from meshtrace.records.verdict import FinishedRequest
from meshtrace.report import Entry


def entry_of(timeline: Timeline, trace_id: str | None = None, bundle: str | None = None) -> Entry:
    entry = journal_entry.entry(FinishedRequest(assess(timeline, {}, {}), 0, False, ()), "", bundle)
    return entry | {
        "trace_id": trace_id,
        "started_at": entry["started_at"] if timeline.started_unix_ns else None,
    }
