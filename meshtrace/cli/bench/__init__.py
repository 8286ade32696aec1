"""`meshtrace bench`"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import os
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from meshtrace import settings, units
from meshtrace.bench import cells, targets, tasks
from meshtrace.bench.load import MOST_IN_FLIGHT, Load
from meshtrace.bench.runner import Cell, Runner
from meshtrace.bench.store import SERVICE, FirstRequest, Store
from meshtrace.cli import inputs, terminal
from meshtrace.cli.bench import replay, view
from meshtrace.engines import ollama
from meshtrace.errors import InputError
from meshtrace.probe import lifecycle

T = TypeVar("T", int, float)
_CONTEXT_MARGIN = 1.1
_ENGINE_LOST = "The engine stopped answering. Start it again, and add --resume."
_MATRIX_OPTIONS = ("input_tokens", "output_tokens", "concurrency", "rate", "requests")


def _list_of(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    def convert(text: str) -> list[T]:
        parts = [part.strip() for part in text.split(",")]
        if any(part[:1] == "0" and part[1:2].isdecimal() for part in parts):
            raise units.QuantityError(
                f"{text!r} is read as a comma-separated list, so write 2048 or 2k, not 2,048"
            )
        return sorted(set(map(parse, parts)))

    return inputs.typed(convert)


def configure(parser: argparse.ArgumentParser) -> None:
    counts = _list_of(units.parse_count)
    count, time_s = inputs.typed(units.parse_count), inputs.typed(units.parse_seconds)
    target = parser.add_argument_group("the target")
    which = target.add_mutually_exclusive_group()
    which.add_argument("--url", help="of Ollama or an OpenAI-compatible server; default: this host's Ollama")
    which.add_argument(
        "--agent",
        metavar="MODULE:FUNCTION",
        help="your own function, which takes a prompt and returns the answer",
    )
    target.add_argument("--model", help="needed where the engine has several")
    target.add_argument(
        "--tools",
        choices=("live", "fixtures"),
        default="live",
        help="recorded with the results: whether the tools are live",
    )
    target.add_argument("--allow-remote", action="store_true", help="allow an address that is not loopback")

    recorded = parser.add_argument_group("your own traffic, in place of the matrix")
    recorded.add_argument("--replay", metavar="JOURNAL", help="send traffic of this journal's shape")
    recorded.add_argument(
        "--load",
        type=inputs.typed(replay.parse_load),
        help="multiplies the conversations, as in 2x; with an objective, it searches by default",
    )
    recorded.add_argument(
        "--duration",
        type=time_s,
        default=300.0,
        metavar="TIME",
        help="the busiest period to replay; default 5m",
    )

    matrix = parser.add_argument_group("the matrix")
    matrix.add_argument(
        "--input-tokens",
        type=counts,
        default=[512, 2048, 4096, 8192],
        metavar="LIST",
        help="default: 512,2k,4k,8k",
    )
    matrix.add_argument(
        "--output-tokens", type=counts, default=[128, 512], metavar="LIST", help="limits; default: 128,512"
    )
    load = matrix.add_mutually_exclusive_group()
    load.add_argument(
        "--concurrency", type=counts, default=[1, 2, 4, 8], metavar="LIST", help="default: 1,2,4,8"
    )
    load.add_argument(
        "--rate",
        type=_list_of(units.parse_number),
        metavar="LIST",
        help="requests a second, in place of --concurrency",
    )
    matrix.add_argument(
        "--requests", type=count, default=20, metavar="N", help="measured in each cell; default 20"
    )
    matrix.add_argument("--repeat", type=count, default=1, metavar="N", help="runs of the whole matrix")
    matrix.add_argument("--tasks", metavar="FILE", help="JSON Lines, in place of the built-in mix")
    matrix.add_argument("--seed", type=int, default=1)
    matrix.add_argument("--prefix-cache", action="store_true", help="let prompts share a prefix")
    matrix.add_argument(
        "--timeout", type=time_s, default=600.0, metavar="TIME", help="for a request; default 600s"
    )

    result = parser.add_argument_group("the result")
    result.add_argument(
        "--slo", type=time_s, metavar="TIME", help="the p95 that a load must meet, such as 10s"
    )
    result.add_argument(
        "--min-accepted",
        type=inputs.typed(units.parse_share),
        default=0.95,
        metavar="PERCENT",
        help="the share of answers that must pass their task's checks; default 95%%",
    )
    result.add_argument(
        "--output", type=Path, default=Path("bench-results"), metavar="FOLDER", help="default: %(default)s"
    )
    result.add_argument("--resume", action="store_true", help="continue the run in that folder")
    result.add_argument("--json", action="store_true", help="print the results as JSON")


def run(arguments: argparse.Namespace) -> int:
    replay.check_that_tracing_is_on()
    if max(arguments.concurrency) > MOST_IN_FLIGHT:
        raise InputError(f"--concurrency can be at most {MOST_IN_FLIGHT}")
    _allow_enough_sockets()
    if arguments.replay:
        return replay.run(arguments)
    if arguments.load:
        raise InputError("--load multiplies a journal's traffic, so it needs --replay")
    mix = tasks.from_file(arguments.tasks) if arguments.tasks else tasks.built_in(arguments.seed)
    # Before the agent's module can start it. The run has a journal of its own, so the app's gets nothing.
    lifecycle.init(SERVICE, journal=os.devnull if "MESHTRACE_JOURNAL" in os.environ else None, console=False)
    try:
        target = _target(arguments)
        store = Store(arguments.output, _settings(arguments, target, mix), resume=arguments.resume)
        runner = Runner(target, mix, arguments.seed, arguments.timeout, prefix_cache=arguments.prefix_cache)
        with contextlib.closing(runner):
            status = _measure(arguments, target, runner, store)
        results = store.save(arguments.slo, arguments.min_accepted)
    except OSError as error:
        raise InputError(f"cannot write in {arguments.output}: {error.strerror}") from error
    finally:
        lifecycle.shutdown(1)
    if arguments.json:
        inputs.print_json(results)
    else:
        view.show(terminal.console(), results, store.folder)
    return status


def _allow_enough_sockets() -> None:
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * MOST_IN_FLIGHT), hard))


def _target(arguments: argparse.Namespace) -> targets.Target:
    if arguments.agent:
        return targets.Agent(arguments.agent, arguments.tools)
    context_tokens = round(max(arguments.input_tokens) * _CONTEXT_MARGIN) + max(arguments.output_tokens) + 256
    url = settings.http_url("--url", arguments.url or ollama.default_url())
    return targets.Server(url, allow_remote=arguments.allow_remote).use(arguments.model, context_tokens)


def _settings(arguments: argparse.Namespace, target: targets.Target, mix: list[tasks.Task]) -> dict[str, Any]:
    chosen = {key: getattr(arguments, key) for key in (*_MATRIX_OPTIONS, "seed", "prefix_cache", "timeout")}
    digest = hashlib.sha256(repr(mix).encode(errors="replace")).hexdigest()[:16]
    return target.description | chosen | {"tasks": digest}


def _matrix(arguments: argparse.Namespace, target: targets.Target) -> list[tuple[int, Cell]]:
    paced = [Load(per_s=rate) for rate in arguments.rate or ()]
    loads = paced or [Load(callers) for callers in arguments.concurrency]
    caps = arguments.output_tokens if target.takes_max_tokens else [None]
    return [
        (repeat, Cell(length, cap, load))
        for repeat in range(1, arguments.repeat + 1)
        for cap in caps
        for length in arguments.input_tokens
        for load in loads
    ]


def _measure(arguments: argparse.Namespace, target: targets.Target, runner: Runner, store: Store) -> int:
    errors = terminal.console(stderr=True)
    pending = [
        (repeat, cell) for repeat, cell in _matrix(arguments, target) if not store.has(cell.label, repeat)
    ]
    if not pending:
        return 0
    with errors.status("Loading the model, and counting its tokens"):
        first, cold = runner.first_request()
        store.add_to_journal([first], 0)
        store.first_request = store.first_request or FirstRequest(first.latency_s, cold)
        store.save(arguments.slo, arguments.min_accepted)
        runner.learn_token_counts()

    sees_hardware = target.is_local or bool(os.environ.get("MESHTRACE_MONITOR_URL"))
    try:
        with replay.progress(errors) as bars:
            overall, current = bars.add_task("Cells", total=len(pending)), bars.add_task("")
            for repeat, cell in pending:
                requests = max(arguments.requests, cell.load.callers or 0)
                bars.reset(current, total=requests, description=cell.label)
                started, cpu_s = time.monotonic(), time.process_time()
                timings = runner.run(cell, requests, lambda: bars.advance(current))
                used_cores = (time.process_time() - cpu_s) / max(time.monotonic() - started, 1)
                cores = 0 if arguments.agent else used_cores  # An agent's own work is not the driver's.
                result = cells.one_run(cell, repeat, timings, cores, sees_hardware=sees_hardware)
                result = replace(result, engine_lost=bool(result.errors) and not target.is_up())
                store.add_to_journal(timings, repeat)
                store.runs.append(result)
                store.save(arguments.slo, arguments.min_accepted)
                errors.print(view.one_line(cells.across_runs([result])[0]), soft_wrap=True)
                bars.advance(overall)
                if result.engine_lost:
                    errors.print(_ENGINE_LOST, style="red")
                    return 1
    except KeyboardInterrupt:
        errors.print("Interrupted. The finished cells are kept; add --resume to continue.", style="yellow")
        return 130
    return 0
