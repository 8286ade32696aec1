"""`meshtrace tune`"""

from __future__ import annotations

import argparse
import json
import signal
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from types import FrameType

import psutil

from meshtrace import engines, units
from meshtrace.bench import engine_process, figures
from meshtrace.bench.replay import Played
from meshtrace.bench.traffic import Traffic
from meshtrace.bench.tuning import Trial, Tuning
from meshtrace.cli import first_ceiling, inputs, terminal
from meshtrace.cli.bench import replay
from meshtrace.diagnosis.rule import instruction
from meshtrace.engines.launch import Launch
from meshtrace.errors import InputError
from meshtrace.hardware import ceilings, host_sources
from meshtrace.hardware.sampler import Sampler
from meshtrace.json_fields import Json
from meshtrace.records.verdict import ActionKind

SCHEMA = 1
_MOST_BUSY_SHARE = 0.25  # Of the cores or of a GPU. Work on that scale moves a run by more than a gain.


def configure(parser: argparse.ArgumentParser) -> None:
    time_s = inputs.typed(units.parse_seconds)
    parser.add_argument("journal", metavar="JOURNAL", help="the traffic to tune for")
    parser.add_argument(
        "command", nargs="+", metavar="-- ENGINE_COMMAND", help="how you start the engine now"
    )
    parser.add_argument("--budget", type=time_s, default=1800.0, metavar="TIME", help="default: 30m")
    parser.add_argument(
        "--duration",
        type=time_s,
        default=60.0,
        metavar="TIME",
        help="the busiest period to replay; default 1m",
    )
    parser.add_argument("--load", type=inputs.typed(replay.parse_load), default=1.0, help="such as 2x")
    parser.add_argument("--model", help="in place of the journal's")
    parser.add_argument(
        "--timeout", type=time_s, default=600.0, metavar="TIME", help="for a call; default 600s"
    )
    parser.add_argument(
        "--allow-tradeoffs", action="store_true", help="also try settings that can alter the answers"
    )
    parser.add_argument(
        "--output", type=Path, default=Path("tune-results"), metavar="FOLDER", help="default: %(default)s"
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    first_ceiling.configure(parser)


def run(arguments: argparse.Namespace) -> int:
    replay.check_that_tracing_is_on()
    traffic = replay.read_traffic(arguments.journal, arguments.duration)
    original, errors, numbers = Launch.from_words(arguments.command), terminal.console(stderr=True), count(1)
    if original.engine is engines.UNKNOWN:
        raise InputError(
            f"{_shown(original)} starts no engine that could be told to listen on a spare port. "
            "Give the command that starts llama-server, `ollama serve` or `vllm serve` on this machine"
        )
    if launcher := original.detached_by:
        raise InputError(
            f"behind `{launcher}`, tune might not be able to set the engine's variables, or to stop it. "
            "Run tune where the engine runs, as its user, and give its command with any NAME=value first"
        )
    replay.prepare(arguments.output, "tune.json")
    if problem := _unfit_to_measure_on(traffic):
        raise InputError(
            f"{problem}, so its measurements would mislead. Stop that work, or use a spare machine"
        )
    first_ceiling.take(arguments)
    _stop_on_signals()

    def measure(launch: Launch, seed: int) -> Played:
        number, what = next(numbers), "your command" if launch == original else "the changed command"
        with replay.progress(errors) as bars:
            bar = bars.add_task(f"Run {number}: starting {what}", total=None)
            with engine_process.started(launch) as url:
                player = replay.player(traffic, url, arguments.model, arguments.timeout, allow_remote=False)
                player = replace(player, options=launch.request_options)
                bars.update(bar, description=f"Run {number}: {what}", total=player.count(arguments.load))
                journal = arguments.output / f"run-{number}.jsonl"
                played = player.play(journal, arguments.load, seed, lambda: bars.advance(bar))
        said = (
            f"a mean latency of {units.seconds(played.mean_s)}" if played.mean_s else "no request succeeded"
        )
        errors.print(terminal.text(f"Run {number}, with {what}: {said}", "dim"))
        return played

    def show(trial: Trial) -> None:
        for line in f"{instruction(trial.change)}: {trial.result}".split("\n"):
            errors.print(terminal.text(line), soft_wrap=True)

    kinds: tuple[ActionKind, ...] = ("setting", "tradeoff") if arguments.allow_tradeoffs else ("setting",)
    tuning, interrupted = Tuning(original, measure, kinds, arguments.budget, show), False
    try:
        tuning.run()
    except KeyboardInterrupt:
        interrupted = True
    except engine_process.StartError as error:
        raise InputError(f"the engine did not start: {error}") from error
    finally:
        results = _results(tuning, traffic, interrupted=interrupted)
        if tuning.first:
            inputs.write(str(arguments.output / "tune.json"), json.dumps(results, indent=1) + "\n")
    if arguments.json:
        inputs.print_json(results)
    else:
        for line in _lines(results):
            terminal.console().print(terminal.text(line), soft_wrap=True)
    return 130 if interrupted else int(results["nothing_succeeded"])


def _shown(launch: Launch) -> str:
    return engine_process.redacted(str(launch), launch)


def _stop_on_signals() -> None:
    """As on Ctrl-C, so that the engine stops too. Under `nohup`, a hangup stays ignored."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        handler = signal.getsignal(signal.SIGINT)
        (handler if callable(handler) else signal.default_int_handler)(number, frame)

    for name in {"SIGTERM", "SIGHUP"} & {*dir(signal)}:
        if signal.getsignal(number := getattr(signal, name)) is not signal.SIG_IGN:
            signal.signal(number, interrupt)


def _unfit_to_measure_on(traffic: Traffic) -> str | None:
    if (busy := min(psutil.cpu_percent(0.5) for _ in range(3)) / 100) > _MOST_BUSY_SHARE:
        return f"other work keeps {busy:.0%} of this machine's cores busy"
    gpus = Sampler(host_sources(), 1).sample_twice().gpus
    if gpus and all((gpu.busy or 0) > _MOST_BUSY_SHARE for gpu in gpus):
        return "other work keeps this machine's GPUs busy"
    free_bytes = ceilings.free_bytes()
    if traffic.on_a_gpu and gpus and all(gpu.memory_total_bytes and not gpu.unified for gpu in gpus):
        free_bytes = sum((gpu.memory_total_bytes or 0) - (gpu.memory_used_bytes or 0) for gpu in gpus)
    if free_bytes < traffic.model_bytes:
        needed, free = units.size(traffic.model_bytes), units.size(free_bytes)
        return f"the model needs {needed} of memory, and other work leaves {free}"
    return None


def _results(tuning: Tuning, traffic: Traffic, *, interrupted: bool) -> Json:
    advised = tuning.best if tuning.is_better else tuning.original
    return {
        "schema": SCHEMA,
        "improved": tuning.is_better,
        "command": _shown(advised),
        "request_options": dict(advised.request_options),
        "nothing_succeeded": bool(tuning.first and not (tuning.first.mean_s or tuning.is_better)),
        "gain": tuning.gain and asdict(tuning.gain),
        "failures": tuning.failures,
        "trials": [asdict(trial) for trial in tuning.trials],
        "interrupted": interrupted,
        "proof_error": tuning.proof_error,
        "ran_out_of_time": tuning.ran_out_of_time,
        "warnings": list(
            figures.warnings(traffic, [figures.replayed(tuning.first, {})] if tuning.first else [])
        ),
    }


def _lines(results: Json) -> Iterator[str]:
    yield from results["warnings"]
    if results["interrupted"]:
        yield "Interrupted before a gain was proved. The finished trials are kept."
        return
    if results["nothing_succeeded"]:
        yield "No request succeeded with your command, and no setting was proved to change that."
        return
    if results["ran_out_of_time"]:
        yield "The time ran out before every setting was tried. Raise --budget, or lower --duration."
    if error := results["proof_error"]:
        yield from f"The runs that were to prove the gain could not be finished: {error}".split("\n")
    before, after = results["failures"]
    if before != after:
        yield f"{after} requests failed with the changes, and {before} without."
    if gain := results["gain"]:
        was, became = units.seconds(gain["before_s"]), units.seconds(gain["after_s"])
        yield (
            f"The mean latency went from {was} to {became}: "
            f"a gain of {gain['share']:.0%} (95% interval: {gain['low']:.0%} to {gain['high']:.0%}, "
            f"from {gain['pairs']} pairs of interleaved runs)."
        )
    if not results["improved"]:
        untried = "The verdicts propose no setting. " * (
            not (results["trials"] or results["ran_out_of_time"])
        )
        yield f"No clear gain. {untried}Keep your command."
        return
    yield "Start the engine with:"
    yield f"  {results['command']}"
    if options := results["request_options"]:
        yield f"In each request, set {', '.join(f'{name}={value}' for name, value in options.items())}."
