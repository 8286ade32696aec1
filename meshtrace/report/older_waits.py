"""Gives a journal line a new verdict where its waits were judged by rules that have been corrected since."""

from __future__ import annotations

from dataclasses import replace

from meshtrace.diagnosis import assess, waits
from meshtrace.json_fields import child, children, count
from meshtrace.records.codec import DecodeError
from meshtrace.records.journal import Line, to_json


def corrected(line: Line) -> Line | None:
    """None where the line stands."""
    calls = (child(span, "call") for span in children(line.to_json(), "spans") if "call" in span)
    revisions = (count(wait, "revision") for call in calls for wait in children(call, "waits"))
    if not any(revision is not None and revision < waits.REVISION for revision in revisions):
        return None
    try:
        entry = line.entry()
        stored = entry.assessment
        timeline, critical_ns = waits.judged_again(stored.timeline, stored.runs, stored.critical_ns)
        again = replace(assess(timeline, stored.runs, critical_ns), usage=stored.usage)
        return Line(line.to_json() | to_json(replace(entry, assessment=again)))
    except (DecodeError, ArithmeticError):  # Damaged spans, or impossible figures. Its header still counts.
        return None
