"""`meshtrace bench --replay`, and what `tune` shares with it."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from meshtrace import settings, units
from meshtrace.bench import figures
from meshtrace.bench.replay import Player
from meshtrace.bench.targets import Server
from meshtrace.bench.traffic import Traffic, TrafficReader
from meshtrace.cli import inputs, terminal
from meshtrace.engines import ollama
from meshtrace.errors import InputError
from meshtrace.json_fields import Json
from meshtrace.records.objectives import ANY_AGENT, Objective
from meshtrace.report import wording

SCHEMA = 1
# A run that keeps up lasts two periods at most, since a copy of a conversation can start one period late.
_MOST_PERIODS, _LEAST_PATIENCE_S = 3, 60


def parse_load(text: str) -> float:
    return units.parse_number(text.lower().removesuffix("x").removesuffix("\N{MULTIPLICATION SIGN}"))


def check_that_tracing_is_on() -> None:
    if settings.is_disabled():
        raise InputError("MESHTRACE_DISABLED is set, so there would be no verdicts")


def read_traffic(journal: str, duration_s: float) -> Traffic:
    reader = TrafficReader()
    inputs.read([journal], argparse.Namespace(field=None, unit=None), reader.add)
    return reader.busiest(journal, duration_s)


def player(traffic: Traffic, url: str, model: str | None, timeout_s: float, *, allow_remote: bool) -> Player:
    """Ollama is called as it was in the journal, since its /v1 routes take none of its options."""
    server = Server(url if traffic.is_native else f"{url.removesuffix('/v1')}/v1", allow_remote=allow_remote)
    models = {one: found[0] for one in traffic.models if (found := server.matching(one))}
    main = traffic.models[0]
    if model:
        models[main] = server.choose(model)
    elif not models:
        served = ", ".join(server.models[:20]) or "none"
        raise InputError(
            f"the journal is for the model {main!r}, and the engine has {served}. "
            "To replay it on another model, name that with --model"
        )
    return Player(traffic, server, models, timeout_s)


def progress(errors: Console) -> Progress:
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    return Progress(
        *columns, console=errors, transient=True, disable=not errors.is_terminal, refresh_per_second=2
    )


def prepare(folder: Path, results: str) -> None:
    if (folder / results).exists():
        raise InputError(f"{folder} holds an earlier run. Pass another --output")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}") from error
    if not os.access(folder, os.W_OK):
        raise InputError(f"cannot write in {folder}")


def run(arguments: argparse.Namespace) -> int:
    if arguments.agent or arguments.resume:
        raise InputError("--replay sends its calls to an engine, and goes with neither --agent nor --resume")
    traffic, errors = read_traffic(arguments.replay, arguments.duration), terminal.console(stderr=True)
    url = settings.http_url("--url", arguments.url or traffic.local_url or ollama.default_url())
    playing = player(traffic, url, arguments.model, arguments.timeout, allow_remote=arguments.allow_remote)
    objectives = _objectives(traffic, arguments.slo)
    prepare(arguments.output, "replay.json")
    runs: list[Json] = []
    stopped: list[str] = []

    def meets(load: float) -> bool:
        with progress(errors) as bars:
            bar = bars.add_task(f"Replaying at {load:g}x", total=playing.count(load))
            journal = arguments.output / f"replay-{load:g}x.jsonl"
            runs.append(
                figures.replayed(playing.play(journal, load, None, lambda: bars.advance(bar)), objectives)
            )
        last = runs[-1]
        ending = "; ".join(last["missed"]) or (f"{last['failed']:,} failed" if last["failed"] else "done")
        errors.print(terminal.text(f"{last['load']:g}x: {ending}", "dim"))
        return not last["missed"]

    status, searches = 0, bool(objectives and not arguments.load)
    try:
        if searches:  # An overloaded engine could take hours over what it has already failed.
            playing = replace(playing, longest_s=max(_MOST_PERIODS * traffic.duration_s, _LEAST_PATIENCE_S))
            figures.search(meets, len(traffic.conversations))
        else:
            meets(arguments.load or 1)
    except KeyboardInterrupt:
        errors.print("Interrupted. The finished runs are kept.", style="yellow")
        status = 130
    except InputError as error:
        if not runs:
            raise
        status = 1
        stopped.append(f"The search ended early, since the engine stopped answering. In the next run {error}")
    results = {
        "schema": SCHEMA,
        "duration_s": traffic.duration_s,
        "journal_requests": traffic.recorded_requests,
        "recorded": figures.recorded(traffic),
        "runs": sorted(runs, key=lambda one: one["load"]),
        "capacity": figures.capacity(runs) if searches and runs else None,
        "warnings": [*figures.warnings(traffic, runs), *_left_out(traffic, playing.models), *stopped],
    }
    inputs.write(str(arguments.output / "replay.json"), json.dumps(results, indent=1) + "\n")
    if arguments.json:
        inputs.print_json(results)
    else:
        terminal.show_paragraphs(terminal.console(), _paragraphs(results, arguments.output))
    return status or int(not any(one["latency_s"] for one in runs))


def _objectives(traffic: Traffic, slo_s: float | None) -> dict[str, Objective]:
    if slo_s:
        return {ANY_AGENT: Objective(slo_s)}
    return {one.agent: one.objective for one in traffic.requests if one.objective}


def _left_out(traffic: Traffic, models: Mapping[str, str]) -> Iterator[str]:
    if missing := [one for one in traffic.models if one not in models]:
        yield f"The engine lacks {', '.join(missing)}, so those calls were replayed as waits."


def _paragraphs(results: Json, folder: Path) -> Iterator[RenderableType]:
    table = terminal.table(
        "Load", ">Requests", ">Failed", ">Conversations", ">p50", ">p95", ">Cache hits", "Largest cause"
    )
    for one in (results["recorded"], *results["runs"]):
        latency, hits = one["latency_s"], one["cache_hit_share"]
        table.add_row(
            f"{one['load']:g}x" if "load" in one else "recorded",
            f"{one['requests']:,}",
            f"{one['failed']:,}",
            f"{one['conversations']:.1f}",
            *(units.seconds(latency[name]) if latency else "" for name in ("p50", "p95")),
            "" if hits is None else f"{hits:.0%}",
            _largest_cause(one),
        )
    yield table
    yield from (terminal.text(warning, "yellow") for warning in results["warnings"])
    if results["capacity"]:
        yield terminal.text(_capacity(results["capacity"]), "bold")
    else:
        yield from (
            terminal.text(f"The objective is missed: {miss}.")
            for one in results["runs"]
            for miss in one["missed"]
        )
    shown, whole = results["recorded"]["requests"], results["journal_requests"]
    period = f"These are the busiest {units.seconds(results['duration_s'])} of the journal. " * (
        shown < whole
    )
    yield terminal.text(f"{period}Each run's journal is in {folder}, for `meshtrace report`.", "dim")


def _largest_cause(run: Json) -> str:
    part = next(iter(run.get("breakdown", ())), None)
    return f"{wording.verdict(part)} ({part['share']:.0%})" if part else ""


def _capacity(found: Json) -> str:
    said = "No load that was tried meets the objective."
    if found["load"]:
        said = (
            f"The engine meets the objective at {found['load']:g} times this traffic, "
            f"which is {found['conversations']:.1f} active conversations."
        )
    if (beyond := found["beyond"]) is None:
        return f"{said} No load that was tried missed it."
    cause = _largest_cause(beyond)
    said += f" At {beyond['load']:g}x, {beyond['missed'][0]}."
    return f"{said} The largest cause there is {cause}." if cause else said
