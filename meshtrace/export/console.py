"""A request's verdict as text for a terminal."""

from __future__ import annotations

from meshtrace import units
from meshtrace.diagnosis.actions import describe, numbered
from meshtrace.diagnosis.warnings import WARNINGS
from meshtrace.records.verdict import Assessment, Diagnosis, Part

_LEAST_SHOWN_SHARE = 0.05
_MOST_PARTS = 4


def printable(text: str) -> str:
    """Spells out control characters, so that a name can neither move the cursor nor forge a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def lines(assessment: Assessment) -> list[str]:
    root, diagnosis = assessment.timeline.root, assessment.diagnosis
    duration = f"{root.duration_s:.2f} s" if root.duration_s >= 0.1 else f"{root.duration_s * 1000:.2f} ms"
    why = root.error_type or assessment.timeline.reject_reason
    ending = "" if root.outcome == "accepted" else f"  [{root.outcome}{f': {why}' if why else ''}]"
    parts = _parts(diagnosis, root.duration_s)
    phase_width, cause_width = (
        max((len(getattr(one, key)) for one in parts), default=0) for key in ("phase", "cause")
    )
    said = "model_calls_failed" if any(part.cause in ("call_failed", "retries") for part in parts) else ""
    warned = [warning for warning in diagnosis.warnings if warning != said]
    found = [
        f"{root.name}  {duration}  {diagnosis.summary}{ending}",
        *(
            f"  {units.seconds(one.seconds):>8}  {one.phase:{phase_width}}  "
            f"{one.cause:{cause_width}}  {one.detail}"
            for one in parts
        ),
        *(f"  {number}{describe(one)}" for number, one in numbered(diagnosis.actions)),
        *(f"  Warning: {WARNINGS[warning].text} ({warning})" for warning in warned),
    ]
    return [printable(line) for line in found]


def _parts(diagnosis: Diagnosis, total_s: float) -> list[Part]:
    """The verdict's own comes first. A failure is shown however fast it came."""
    shown = (
        part
        for part in diagnosis.breakdown
        if part.seconds >= _LEAST_SHOWN_SHARE * total_s
        or part.cause == "call_failed"
        or part.detail == diagnosis.detail
    )
    verdict = diagnosis.phase, diagnosis.cause
    return sorted(shown, key=lambda part: (part.phase, part.cause) != verdict)[:_MOST_PARTS]
