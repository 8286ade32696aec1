"""A run's folder. Each finished cell is on disk before the next begins."""

from __future__ import annotations

import csv
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from meshtrace.bench import cells
from meshtrace.bench.cells import Plain
from meshtrace.bench.runner import Timing
from meshtrace.errors import InputError
from meshtrace.report import SHAPE_ERRORS, page
from meshtrace.version import __version__

SCHEMA = 1
_CSV_COLUMNS = (  # noqa: SIM905
    "input_tokens counted_input_tokens output_tokens load runs attempted accepted rejected errors timeouts "
    "wall_s n p50_s p95_s p99_s accepted_p95_s output_tokens_made output_tokens_per_s "
    "decode_tokens_per_s peak_gpu_bytes peak_ram_bytes phase domain cause invalid"
).split()
# The page's and the terminal's colours are named for phases. These give each family of causes one of them.
CAUSE_COLOURS = {
    "saturated": "decode",
    "compute": "prefill",
    "overload": "admission",
    "kv_preemption": "engine_queue",
    **dict.fromkeys(
        ("weights_not_resident", "partial_offload", "download", "upload", "cold_load", "reload"), "model_load"
    ),
    **dict.fromkeys(("slow_tool", "redundant_calls", "app_code"), "tool"),
    **dict.fromkeys(("gpu_throttled", "cpu_contention", "cpu_quota", "paging"), "assembly"),
    **dict.fromkeys(("inefficient_kernels", "host_overhead", "prefix_cache_miss"), "prompt_prep"),
}


class Store:
    def __init__(self, folder: Path, settings: Plain, *, resume: bool) -> None:
        self.folder = folder
        self._results, self._journal = folder / "results.json", folder / "journal.jsonl"
        self.stored: Plain = {"schema": SCHEMA, "meshtrace": __version__, "settings": settings}
        self.stored |= {"first_request": None, "runs": [], "journal_bytes": 0}
        if resume:
            self._resume(settings)
        elif self._results.exists() or self._journal.exists():
            raise InputError(
                f"{folder} holds an earlier run. Pass --resume to go on with it, or another --output"
            )

    def has(self, label: str, repeat: int) -> bool:
        return any((run["cell"], run["repeat"]) == (label, repeat) for run in self.stored["runs"])

    def keep(self, timings: Iterable[Timing], repeat: int) -> None:
        settings = self.stored["settings"]
        known = {key: settings[key] for key in ("target", "model", "digest", "tools", "seed", "prefix_cache")}
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._journal.open("a", encoding="utf-8") as journal:
            for timing in (one for one in timings if one.entry):
                note = known | {
                    "task": timing.task,
                    "repeat": repeat,
                    "measured": timing.measured,
                    "lag_s": timing.lag_s,
                }
                journal.write(json.dumps(timing.entry | {"bench": note}, separators=(",", ":")) + "\n")

    def save(self, slo_s: float | None, least_accepted: float) -> Plain:
        stored = self.stored
        stored["journal_bytes"] = self._journal.stat().st_size
        stored["cells"] = pooled = cells.across_runs(stored["runs"])
        stored |= {"slo_s": slo_s, "least_accepted": least_accepted}
        stored["answers"] = list(cells.answers(pooled, slo_s, least_accepted)) if slo_s else []
        draft = self._results.with_suffix(".draft")
        draft.write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")
        draft.replace(self._results)

        with (self.folder / "results.csv").open("w", newline="", encoding="utf-8") as file:
            rows = csv.DictWriter(file, _CSV_COLUMNS, extrasaction="ignore")
            rows.writeheader()
            rows.writerows(map(_flat, pooled))
        html = page.render("bench.html", results=stored, grids=grids(pooled), colours=CAUSE_COLOURS)
        (self.folder / "report.html").write_text(html, encoding="utf-8", errors="replace")
        return stored

    def _resume(self, settings: Plain) -> None:
        try:
            earlier = json.loads(self._results.read_bytes())
            if earlier["schema"] > SCHEMA:
                raise InputError(
                    f"{self._results} has schema {earlier['schema']}, not {SCHEMA}: upgrade meshtrace"
                )
            # A restarted engine may have another port.
            changed = [
                key
                for key in settings
                if key != "server" and earlier["settings"].get(key, settings[key]) != settings[key]
            ]
            if changed:
                was = "; ".join(f"{key} was {earlier['settings'][key]!r}" for key in changed)
                raise InputError(f"--resume needs the settings of the earlier run: {was}")
            lost = [run for run in earlier["runs"] if run.get("engine_lost")]
            self.stored = earlier | {"runs": [run for run in earlier["runs"] if run not in lost]}
            cells.across_runs(self.stored["runs"])
            # A cell whose timings were written, but whose result was not, is about to be run again.
            os.truncate(self._journal, min(earlier["journal_bytes"], self._journal.stat().st_size))
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"there is nothing to resume: {error.filename}: {error.strerror}") from error
        except SHAPE_ERRORS as error:
            raise InputError(f"{self._results} is damaged, so it cannot be resumed") from error


def grids(pooled: list[Plain]) -> list[Plain]:
    """The heat maps: one for each output cap, with a row for each input length."""
    made = []
    for cap in dict.fromkeys(cell["output_tokens"] for cell in pooled):
        found = {
            (cell["input_tokens"], cell["load"]): cell for cell in pooled if cell["output_tokens"] == cap
        }
        lengths, loads = (list(dict.fromkeys(key[part] for key in found)) for part in (0, 1))
        rows = [(length, [found.get((length, load)) for load in loads]) for length in lengths]
        made.append(
            {
                "title": f"Up to {cap:,} tokens out" if cap else "The agent's own answers",
                "loads": loads,
                "rows": rows,
            }
        )
    return made


def _flat(cell: Plain) -> dict[str, Any]:
    latency, accepted = cell["latency_s"], cell["accepted_latency_s"]
    figures = {"n": latency["n"], **{f"{name}_s": latency[name] for name in ("p50", "p95", "p99")}}
    return {**cell, **figures, **(cell["verdict"] or {}), "accepted_p95_s": accepted and accepted["p95"]}
