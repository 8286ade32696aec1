"""Each request's verdict, on stderr."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence

from meshtrace.export.sink import Sink
from meshtrace.records.verdict import Assessment, FinishedRequest

WARNING_TEXTS = {
    "prompt_truncated": "the prompt did not fit the context, and the engine cut it",
    "output_capped": "the answer stopped at its token limit",
    "pcie_link_degraded": "under load, the PCIe link ran below its best generation or width",
    "hbm_nearly_full": "the GPU's memory is nearly full",
}


class Console(Sink):
    def __init__(self, wanted: Callable[[], bool]) -> None:
        self._wanted = wanted

    def write(self, reports: Sequence[FinishedRequest]) -> None:
        if sys.stderr is not None and self._wanted():
            text = "".join(f"{line}\n" for report in reports for line in _lines(report.assessment))
            with contextlib.suppress(OSError, ValueError):  # A closed pipe or file.
                sys.stderr.write(text)
                sys.stderr.flush()


def printable(text: str) -> str:
    """Spells out control characters, so that a name can neither move the cursor nor forge a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def advice(levers: Sequence[str]) -> str:
    return " ".join(f"{lever}." for lever in levers)


def _lines(assessment: Assessment) -> list[str]:
    root, diagnosis = assessment.timeline.root, assessment.diagnosis
    duration = f"{root.duration_s:.2f} s" if root.duration_s >= 0.1 else f"{root.duration_s * 1000:.2f} ms"
    why = root.error_type or assessment.timeline.reject_reason
    ending = "" if root.outcome == "accepted" else f"  [{root.outcome}{f': {why}' if why else ''}]"
    lines = [
        f"{root.name}  {duration}  {diagnosis.summary}{ending}",
        f"  {diagnosis.detail}",
        f"  Try: {advice(diagnosis.levers)}",
        *(f"  Warning: {WARNING_TEXTS[warning]} ({warning})" for warning in diagnosis.warnings),
    ]
    return [printable(line) for line in lines]
