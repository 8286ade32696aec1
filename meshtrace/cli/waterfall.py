"""One request, drawn in the terminal."""

from __future__ import annotations

from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from meshtrace import units
from meshtrace.cli.terminal import text
from meshtrace.diagnosis.actions import NOTHING_TO_FIX, describe_gain, numbered
from meshtrace.records.verdict import Action, Assessment, Diagnosis, Part
from meshtrace.report import charts, wording

_NAME_COLUMNS = 26
PHASE_STYLES = {
    "admission": "red",
    "engine_queue": "red",
    "transport": "bright_cyan",
    "model_load": "magenta",
    "prefill": "yellow",
    "decode": "blue",
    "tool": "green",
    "prompt_prep": "cyan",
    "assembly": "cyan",
}


def waterfall(assessment: Assessment, width: int) -> RenderableType:
    root, diagnosis, chart = assessment.timeline.root, assessment.diagnosis, charts.waterfall(assessment)
    duration = f"  {units.seconds(root.duration_s)}  "
    heading = Text.assemble(text(root.name, "bold"), duration, text(chart["summary"], "bold"))
    if root.outcome != "accepted":
        heading.append_text(text(f"  [{root.outcome}]", "red"))
    lines = [
        _bars(chart["rows"], max(min(width, 100) - _NAME_COLUMNS - 14, 10)),
        _parts(chart["parts"]) if chart["parts"] else text(diagnosis.detail),
        _actions(diagnosis),
        *(text(f"Warning: {wording.warning(name)}", "yellow") for name in diagnosis.warnings),
    ]
    return Group(heading, Padding(Group(*lines), (0, 0, 1, 2), expand=False))


def _parts(parts: list[Part]) -> RenderableType:
    rows = Table.grid(
        Column(justify="right", no_wrap=True), Column(no_wrap=True), Column(no_wrap=True), padding=(0, 2)
    )
    for part in parts:
        cause = text(part.cause, wording.colour(part.cause))
        rows.add_row(units.seconds(part.seconds), text(part.phase), cause, text(part.detail))
    return rows


def _actions(diagnosis: Diagnosis) -> RenderableType:
    rows = Table.grid(Column(no_wrap=True), padding=(0, 1))
    # A line of the first release has only the texts.
    for number, action in numbered(diagnosis.actions or [Action("", lever) for lever in diagnosis.levers]):
        advice = text(action.text, "bold green" if action.id == NOTHING_TO_FIX.id else "cyan")
        about = " ".join(filter(None, (action.kind and f"[{action.kind}]", describe_gain(action))))
        rows.add_row(number.strip(), Text.assemble(advice, "  ", text(about, "dim")))
    return rows


def _bars(rows: list[dict[str, Any]], columns: int) -> RenderableType:
    bars = Table.grid(padding=(0, 1))
    bars.add_column(no_wrap=True, width=_NAME_COLUMNS, overflow="ellipsis")
    bars.add_column(no_wrap=True, justify="right", width=8)
    bars.add_column(no_wrap=True)
    for row in rows:
        first = min(round(row["start"] * columns), columns - 1)
        length = max(round((row["start"] + row["length"]) * columns) - first, 1)
        bar = Text(" " * first).append(
            ("█" if row["critical"] else "░") * length, PHASE_STYLES.get(row["phase"], "dim")
        )
        bars.add_row(text(row["label"]), units.seconds(row["duration_s"]), bar)
    return bars
