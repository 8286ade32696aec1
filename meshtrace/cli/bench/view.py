"""A run's results in the terminal."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from rich.console import Console, RenderableType
from rich.text import Text

from meshtrace import units
from meshtrace.bench.store import grids
from meshtrace.cli import terminal
from meshtrace.cli.terminal import table, text
from meshtrace.json_fields import Json
from meshtrace.report import percentiles, wording


def show(console: Console, results: Json, folder: Path) -> None:
    console.print()
    if results["cells"]:
        terminal.show_paragraphs(console, _parts(results))
    console.print(
        text(f"In {folder}: report.html, results.json, results.csv, journal.jsonl", "dim"), soft_wrap=True
    )


def one_line(cell: Json) -> Text:
    p95 = wording.percentile(cell["latency_s"], 95).strip()
    return text(f"{cell['cell']}: p95 {p95}, {cell['invalid'] or _verdict(cell)}", "dim")


def _verdict(cell: Json) -> str:
    return wording.verdict(cell["verdict"]) if cell["verdict"] else "no reply"


def _parts(results: Json) -> Iterator[RenderableType]:
    model, first = results["settings"]["model"], results["first_request"]
    yield Text.assemble(text(model, "bold"), f"  {wording.first_request(first)}")
    yield _figures(results["cells"])
    if notes := [
        f"{cell['cell']}: {note}"
        for cell in results["cells"]
        for note in (cell["invalid"], *cell["warnings"], _runs(cell))
        if note
    ]:
        yield Text("\n").join(text(note, "yellow") for note in notes)
    if rejections := wording.rejections(results["cells"]):
        reasons = table(">Rejected", "Because", caption=wording.ABOUT_REJECTIONS)
        for reason, count in rejections:
            reasons.add_row(f"{count:,}", text(reason))
        yield reasons

    for grid in grids(results["cells"]):
        heat = table(
            ">Tokens in",
            *grid["loads"],
            caption=f"{grid['title']}: p95, the phase that took longest, and the largest causes.",
        )
        for length, row in grid["rows"]:
            heat.add_row(f"{length:,}", *map(_patch, row))
        yield heat

    if results["answers"]:
        accepted = wording.percent(results["least_accepted"])
        objective = f"p95 within {units.seconds(results['slo_s'])}, {accepted} accepted"
        rows = table(">In", ">Out", "Highest load", f"Why no higher (objective: {objective})")
        for answer in results["answers"]:
            beyond = answer["beyond"]
            why = f"at {beyond['load']}, {beyond['because']}" if beyond else "no higher load was tried"
            rows.add_row(
                f"{answer['input_tokens']:,}",
                str(answer["output_tokens"] or ""),
                text(answer["highest_load"] or "none", "bold"),
                why,
            )
        yield rows


def _runs(cell: Json) -> str:
    low, high = map(units.seconds, cell["p95_across_runs_s"])
    return f"p95 ranged from {low} to {high} in {cell['runs']} runs" if cell["runs"] > 1 else ""


def _patch(cell: Json | None) -> Text:
    if cell is None or cell["invalid"]:
        return text("invalid" if cell else "not run", "dim")
    patch = text(wording.percentile(cell["latency_s"], 95) + " ", "bold")
    patch.append(cell["verdict"]["phase"] if cell["verdict"] else "no reply")
    for cause, share in wording.main_causes(cell):
        label = f"{cause} {wording.percent(share)}" if share else cause
        patch.append("\n").append("■ ", wording.colour(cause)).append_text(text(label))
    return patch


def _figures(pooled: list[Json]) -> RenderableType:
    peaks = {
        key: title
        for key, title in (("peak_gpu_bytes", ">GPU"), ("peak_ram_bytes", ">RAM"))
        if any(cell[key] for cell in pooled)
    }
    caption = (
        "OK: accepted. Rej: rejected. Err: errors. T/o: timeouts. Out: output tokens. GPU, RAM: peak memory. "
        "* Too few requests for this percentile."
    )
    counts = {"attempted": ">n", "accepted": ">OK", "rejected": ">Rej", "errors": ">Err", "timeouts": ">T/o"}
    figures = (">Wall", ">p50", ">p95", ">p99", ">Out", ">Tok/s")
    rows = table("Cell", *counts.values(), *figures, *peaks.values(), caption=caption)
    rows.padding = (0, 1, 0, 0)
    for cell in pooled:
        rows.add_row(
            cell["cell"],
            *(str(cell[key]) for key in counts),
            units.seconds(cell["wall_s"]),
            *(wording.percentile(cell["latency_s"], percent) for percent in percentiles.PERCENTS),
            f"{cell['output_tokens_made']:,}",
            units.number(cell["output_tokens_per_s"] or 0),
            *(units.size(cell[key] or 0) for key in peaks),
        )
    return rows
