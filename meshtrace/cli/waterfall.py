"""One request of a journal, drawn in the terminal."""

from __future__ import annotations

from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from meshtrace.cli.terminal import text
from meshtrace.diagnosis import units
from meshtrace.export.console import WARNING_TEXTS, advice

_NAME_COLUMNS = 30
_MOST_ROWS = 24
PHASE_STYLES = {
    "admission": "red",
    "engine_queue": "red",
    "model_load": "magenta",
    "prefill": "yellow",
    "decode": "blue",
    "tool": "green",
    "prompt_prep": "cyan",
    "assembly": "cyan",
}


def waterfall(entry: dict[str, Any], width: int, *, levers: bool = True) -> RenderableType:
    diagnosis = entry["diagnosis"]
    heading = Text.assemble(
        text(entry["name"], "bold"),
        f"  {units.seconds(entry['duration_s'])}  ",
        text(diagnosis["summary"], "bold"),
    )
    if entry["outcome"] != "accepted":
        heading.append_text(text(f"  [{entry['outcome']}]", "red"))
    lines: list[RenderableType] = [_bars(entry, max(min(width, 100) - _NAME_COLUMNS - 14, 10))]
    lines.append(text(diagnosis["detail"]))
    if levers:
        lines.append(text(f"Try: {advice(diagnosis['levers'])}", "cyan"))
        lines += [
            text(f"Warning: {WARNING_TEXTS.get(name, name)}", "yellow") for name in diagnosis["warnings"]
        ]
    return Group(heading, Padding(Group(*lines), (0, 0, 1, 2), expand=False))


def _bars(entry: dict[str, Any], columns: int) -> Table:
    spans, total_s = entry["spans"], entry["duration_s"] or 1
    split = {span["parent"] for span in spans if span["kind"] == "stage"}
    # A model call is drawn as its stages, and what is too short to see is left out.
    rows = [
        span
        for index, span in enumerate(spans)
        if index and index not in split and span["duration_s"] >= total_s / 500
    ]
    longest = sorted(rows, key=lambda span: -span["duration_s"])[:_MOST_ROWS]
    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True, width=_NAME_COLUMNS, overflow="ellipsis")
    table.add_column(no_wrap=True, justify="right", width=8)
    table.add_column(no_wrap=True)
    for span in sorted(longest, key=lambda span: span["start_s"]):
        first = min(round(span["start_s"] / total_s * columns), columns - 1)
        length = max(round((span["start_s"] + span["duration_s"]) / total_s * columns) - first, 1)
        label = span["phase"] if span["name"] == span["phase"] else f"{span['phase']} {span['name']}"
        bar = Text(" " * first).append("█" * length, PHASE_STYLES.get(span["phase"], "dim"))
        table.add_row(text(label), units.seconds(span["duration_s"]), bar)
    return table
