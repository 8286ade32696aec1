"""A run's folder. Each finished cell is on disk before the next begins."""

from __future__ import annotations

import csv
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshtrace import json_fields
from meshtrace.bench import cells
from meshtrace.bench.cells import Run
from meshtrace.bench.runner import Timing
from meshtrace.errors import InputError
from meshtrace.json_fields import Json
from meshtrace.records.codec import DecodeError, decode, encode
from meshtrace.records.journal import Entry, to_json
from meshtrace.report import page
from meshtrace.settings import resolve
from meshtrace.version import __version__

SCHEMA = 1
SERVICE = "meshtrace-bench"
_CSV_COLUMNS = (  # noqa: SIM905
    "input_tokens counted_input_tokens output_tokens load runs attempted accepted rejected errors timeouts "
    "wall_s n p50_s p95_s p99_s accepted_p95_s output_tokens_made output_tokens_per_s "
    "decode_tokens_per_s peak_gpu_bytes peak_ram_bytes phase domain cause invalid"
).split()


@dataclass(frozen=True)
class FirstRequest:
    latency_s: float
    cold: bool


@dataclass(frozen=True)
class _ResumeState:
    """What `--resume` needs of `results.json`. The rest is worked out from it."""

    settings: Json
    runs: tuple[Run, ...]
    journal_bytes: int
    first_request: FirstRequest | None = None


class Store:
    def __init__(self, folder: Path, settings: Json, *, resume: bool) -> None:
        self.folder, self._settings = folder, settings
        self._results, self._journal = folder / "results.json", folder / "journal.jsonl"
        self.runs: list[Run] = []
        self.first_request: FirstRequest | None = None
        if resume:
            self._resume()
        elif self._results.exists() or self._journal.exists():
            raise InputError(
                f"{folder} holds an earlier run. Pass --resume to continue it, or another --output"
            )

    def has(self, label: str, repeat: int) -> bool:
        return any((run.cell, run.repeat) == (label, repeat) for run in self.runs)

    def add_to_journal(self, timings: Iterable[Timing], repeat: int) -> None:
        keys = ("target", "model", "digest", "tools", "seed", "prefix_cache")
        known = {key: self._settings[key] for key in keys} | {"repeat": repeat}
        bundle = resolve(journal=os.devnull).bundle
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._journal.open("a", encoding="utf-8") as file:
            for one in timings:
                if one.assessment:
                    line = to_json(Entry(one.assessment, SERVICE, bundle, f"{one.trace_id:032x}"))
                    line["bench"] = known | {"task": one.task, "measured": one.measured, "lag_s": one.lag_s}
                    file.write(json.dumps(line, separators=(",", ":")) + "\n")

    def save(self, slo_s: float | None, least_accepted: float) -> Json:
        pooled = cells.across_runs(self.runs)
        kept = _ResumeState(
            self._settings, tuple(self.runs), self._journal.stat().st_size, self.first_request
        )
        stored = {
            "schema": SCHEMA,
            "meshtrace": __version__,
            **encode(kept, defaults=True),
            "cells": pooled,
            "slo_s": slo_s,
            "least_accepted": least_accepted,
            "answers": list(cells.answers(pooled, slo_s, least_accepted)) if slo_s else [],
        }
        draft = self._results.with_suffix(".draft")
        draft.write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")
        draft.replace(self._results)

        with (self.folder / "results.csv").open("w", newline="", encoding="utf-8") as file:
            rows = csv.DictWriter(file, _CSV_COLUMNS, extrasaction="ignore")
            rows.writeheader()
            rows.writerows(map(_flat, pooled))
        html = page.render("bench.html", results=stored, grids=grids(pooled))
        (self.folder / "report.html").write_text(html, encoding="utf-8", errors="replace")
        return stored

    def _resume(self) -> None:
        earlier = self._read()
        # A restarted engine may have another port.
        changed = [
            f"{key} was {earlier.settings[key]!r}"
            for key, value in self._settings.items()
            if key != "server" and earlier.settings.get(key, value) != value
        ]
        if changed:
            raise InputError(f"--resume needs the settings of the earlier run: {'; '.join(changed)}")
        self.runs = [run for run in earlier.runs if run.latencies_s and not run.engine_lost]
        self.first_request = earlier.first_request
        # A cell whose timings were written, but whose result was not, is about to be run again.
        with self._journal.open("ab") as file:
            file.truncate(min(max(earlier.journal_bytes, 0), file.tell()))

    def _read(self) -> _ResumeState:
        try:
            stored = json_fields.parse(self._results.read_bytes())
            if stored and (schema := decode(float, stored.get("schema"), "schema")) > SCHEMA:
                raise InputError(f"{self._results} has schema {schema}, not {SCHEMA}: upgrade meshtrace")
            return decode(_ResumeState, stored)
        except OSError as error:
            raise InputError(f"there is nothing to resume: {error.filename}: {error.strerror}") from error
        except DecodeError as error:
            raise InputError(f"{self._results} is damaged, so it cannot be resumed: {error}") from error


def grids(pooled: list[Json]) -> list[Json]:
    """The heat maps: one for each output cap, with a row for each input length."""
    made = []
    for cap in dict.fromkeys(cell["output_tokens"] for cell in pooled):
        found = {
            (cell["input_tokens"], cell["load"]): cell for cell in pooled if cell["output_tokens"] == cap
        }
        lengths, loads = (list(dict.fromkeys(key[part] for key in found)) for part in (0, 1))
        rows = [(length, [found.get((length, load)) for load in loads]) for length in lengths]
        title = f"Up to {cap:,} tokens out" if cap else "The agent's own answers"
        made.append({"title": title, "loads": loads, "rows": rows})
    return made


def _flat(cell: Json) -> dict[str, Any]:
    latency, accepted = cell["latency_s"], cell["accepted_latency_s"]
    figures = {"n": latency["n"], **{f"{name}_s": latency[name] for name in ("p50", "p95", "p99")}}
    return {**cell, **figures, **(cell["verdict"] or {}), "accepted_p95_s": accepted and accepted["p95"]}
