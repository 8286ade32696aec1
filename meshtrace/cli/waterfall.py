"""One request of a journal, drawn in the terminal."""

from __future__ import annotations

from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from meshtrace import units
from meshtrace.cli.terminal import text
from meshtrace.export.console import WARNING_TEXTS, advice
from meshtrace.report import Entry, charts

_NAME_COLUMNS = 26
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


def waterfall(entry: Entry, width: int, *, levers: bool = True) -> RenderableType:
    chart = charts.waterfall(entry)
    if chart is None:
        return text("This request has no spans to draw.", "dim")
    duration = f"  {units.seconds(chart['duration_s'])}  "
    heading = Text.assemble(text(chart["name"], "bold"), duration, text(chart["summary"], "bold"))
    if chart["outcome"] != "accepted":
        heading.append_text(text(f"  [{chart['outcome']}]", "red"))
    lines = [_bars(chart["rows"], max(min(width, 100) - _NAME_COLUMNS - 14, 10)), text(chart["detail"])]
    if levers:
        lines.append(text(f"Try: {advice(chart['levers'])}", "cyan"))
        lines += [text(f"Warning: {WARNING_TEXTS.get(name, name)}", "yellow") for name in chart["warnings"]]
    return Group(heading, Padding(Group(*lines), (0, 0, 1, 2), expand=False))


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
