"""Each request's verdict, on stderr."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from meshtrace import stderr, units
from meshtrace.diagnosis.actions import describe
from meshtrace.diagnosis.warnings import WARNINGS
from meshtrace.export.shipper import Outbox
from meshtrace.export.sink import Sink, Wait
from meshtrace.records.verdict import Assessment, FinishedRequest

_LEAST_SHOWN_SHARE = 0.005
_MOST_PARTS = 6


class Console(Sink):
    def __init__(self, wanted: Callable[[], bool]) -> None:
        self._wanted = wanted
        self._outbox = Outbox("console", _print)

    def write(self, reports: Sequence[FinishedRequest]) -> None:
        if self._wanted():
            texts = ("".join(f"{line}\n" for line in lines(report.assessment)) for report in reports)
            self._outbox.add([text.encode() for text in texts])

    def ask_to_flush(self) -> Wait:
        return self._outbox.shipper.ask_to_flush()

    def close(self) -> None:
        self._outbox.shipper.stop()


def _print(records: list[bytes]) -> int:
    stderr.write(b"".join(records).decode(), None)
    return 0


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
    parts = [part for part in diagnosis.breakdown if part.seconds >= _LEAST_SHOWN_SHARE * root.duration_s]
    parts = parts[:_MOST_PARTS]
    phase_width, cause_width = (
        max((len(getattr(one, key)) for one in parts), default=0) for key in ("phase", "cause")
    )
    found = [
        f"{root.name}  {duration}  {diagnosis.summary}{ending}",
        *(
            f"  {units.seconds(one.seconds):>8}  {one.phase:{phase_width}}  "
            f"{one.cause:{cause_width}}  {one.detail}"
            for one in parts
        ),
        *(f"  {number}. {describe(one)}" for number, one in enumerate(diagnosis.actions, 1)),
        *(f"  Warning: {WARNINGS[warning].text} ({warning})" for warning in diagnosis.warnings),
    ]
    return [printable(line) for line in found]
