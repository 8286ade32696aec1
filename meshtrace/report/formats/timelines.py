"""Gives spans from another source the same phases and verdict as a request of our own."""

from __future__ import annotations

from meshtrace.diagnosis import assess
from meshtrace.records import journal
from meshtrace.records.timeline import Timeline
from meshtrace.report import Entry


def entry_of(timeline: Timeline, trace_id: str | None = None, bundle: str | None = None) -> Entry:
    return journal.to_json(journal.Entry(assess(timeline, {}, {}), "", bundle, trace_id))
