"""`meshtrace plan`"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rich.console import RenderableType

from meshtrace import units
from meshtrace.cli import inputs, terminal
from meshtrace.cli.errors import CommandError
from meshtrace.cli.terminal import table, text
from meshtrace.engines import ollama
from meshtrace.plan import devices, sources
from meshtrace.plan.budget import CACHE_TYPES, Budget, Workload
from meshtrace.records.model import KvLayers
from meshtrace.report import wording
from meshtrace.settings import http_url

_SIZE, _RATE, _COUNT, _NUMBER = map(
    inputs.typed, (units.parse_size, units.parse_rate, units.parse_count, units.parse_number)
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a GGUF file, a folder or config.json, an Ollama model, or a size",
    )
    parser.add_argument(
        "--context", type=_COUNT, default=4096, metavar="TOKENS", help="such as 8k; default 4096"
    )
    parser.add_argument("--sequences", type=_COUNT, default=1, metavar="N", help="at once; default 1")
    parser.add_argument("--cache-type", type=str.lower, choices=CACHE_TYPES, default="f16")
    parser.add_argument("--target-tps", type=_NUMBER, metavar="N", help="tokens a second, for each sequence")
    parser.add_argument("--url", help="of Ollama; default: OLLAMA_HOST, or this host's")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")

    model = parser.add_argument_group("a model in plain numbers")
    model.add_argument("--weights", type=_SIZE, metavar="SIZE")
    model.add_argument("--bits", type=_NUMBER, metavar="N", help="for each weight, at that size")
    for option in ("--layers", "--kv-heads", "--head-dim"):
        model.add_argument(option, type=_COUNT, metavar="N")

    device = parser.add_argument_group("the device; by default, this machine")
    device.add_argument("--device", metavar="NAME", help=f"cpu, {', '.join(devices.CARDS)}")
    device.add_argument("--memory", type=_SIZE, metavar="SIZE", help="such as 24GiB")
    device.add_argument("--bandwidth", type=_RATE, metavar="RATE", help="of that memory, such as 300GB/s")
    device.add_argument("--pcie", type=_RATE, metavar="RATE")
    device.add_argument("--dram", type=_RATE, metavar="RATE", help="of the host around a GPU")
    device.add_argument("--network", type=_RATE, metavar="RATE")
    device.add_argument("--disk", type=_RATE, metavar="RATE")
    device.add_argument("--overhead", type=_SIZE, metavar="SIZE", help="the engine's own memory")


def run(arguments: argparse.Namespace) -> int:
    described = {field: getattr(arguments, field) for field in ("memory", "bandwidth", "pcie", "dram")}
    wish = Workload(
        arguments.context,
        arguments.sequences,
        arguments.cache_type,
        arguments.target_tps,
        arguments.overhead,
        arguments.network,
        arguments.disk,
    )
    plan = Budget(_model(arguments), devices.choose(arguments.device, **described), wish).plain()
    if arguments.json:
        inputs.print_json(plan)
        return 0
    console = terminal.console()
    for part in _parts(plan):
        terminal.show(console, part)
        console.print()
    for note in plan["notes"]:
        terminal.show(console, text(note, "yellow"))
    return 0


def _model(arguments: argparse.Namespace) -> sources.Model:
    shape = arguments.layers, arguments.kv_heads, arguments.head_dim
    if any(shape) and not all(shape):
        raise CommandError("--layers, --kv-heads and --head-dim go together")
    if not (arguments.model or arguments.weights or all(shape)):
        raise CommandError(
            "name a model: a GGUF file, a folder or config.json, an Ollama model, or a size like 7.55GB"
        )
    model = sources.find(arguments.model, http_url("--url", arguments.url or ollama.default_url()))
    facts = model.facts
    if arguments.weights:
        read_share = facts.step_bytes / facts.stored_bytes if facts.step_bytes and facts.stored_bytes else 1
        stored, step = round(arguments.weights), round(arguments.weights * read_share)
        facts = replace(facts, stored_bytes=stored, step_bytes=step, bits_per_weight=None)
        model = replace(model, weights_given=True)
    if all(shape):
        keys_and_values = 2 * shape[0] * shape[1] * shape[2] * CACHE_TYPES["f16"]
        facts = replace(facts, kv=(KvLayers(keys_and_values, layers=shape[0]),))
    return replace(model, facts=replace(facts, bits_per_weight=arguments.bits or facts.bits_per_weight))


def _bytes(count: float) -> str:
    """Caches and cards come in powers of two, and files in powers of ten."""
    scale, unit = (2**30, "GiB") if count >= 2**30 else (2**20, "MiB")
    return f"{units.size(count)} = {units.number(count / scale)} {unit}" if count else "0"


def _parts(plan: dict[str, Any]) -> Iterator[RenderableType]:
    device, speed, target = plan["device"], plan["speed"], plan["target"]
    load = f"{units.plural(plan['sequences'], 'sequence')} of {plan['context_tokens']:,} tokens"
    rate = (
        f", {units.rate(device['bandwidth']['value'])} ({device['bandwidth']['basis']})"
        if device["bandwidth"]
        else ""
    )
    yield text(f"{plan['model']['name']} on {device['name']}{rate}: {load}", "bold")
    yield _memory(plan)

    if fitting := plan["memory"]["sequences_that_fit"]:
        rows = table(">Context", ">Cache for each", ">Sequences that fit (estimate)")
        for one in fitting:
            rows.add_row(f"{one['context_tokens']:,}", units.size(one["bytes_each"]), f"{one['sequences']:,}")
        yield rows
    if speed and speed["ceilings"]:
        read = units.size(speed["bytes_per_step"]["value"])
        caption = f"With full contexts, a step reads {read}. Good kernels reach 55 to 85% of a ceiling."
        rows = table("Ceiling (estimate)", "Domain", ">A token", ">Tokens/s", caption=caption)
        for one in speed["ceilings"]:
            way = one["way"].replace("partly", wording.percent(one["share_outside"])) + (
                "" if one["possible"] else ", if it fitted"
            )
            rows.add_row(
                way,
                wording.DOMAINS.get(one["domain"], ""),
                units.seconds(one["ms_per_token"] / 1000),
                units.number(one["tokens_per_s"]),
            )
        yield rows
    if target:
        gives = (
            f"The device gives about {units.rate(target['attainable']['value'])}. "
            if target["attainable"]
            else ""
        )
        caption = f"{gives}On a CPU, fewer bits can be slower: arithmetic takes over."
        rows = table(
            f"For {target['tokens_per_s']:g} tokens/s (estimate)",
            ">Weights",
            ">Needs",
            "Fast enough",
            "Fits",
            caption=caption,
        )
        for one in target["options"]:
            answers = ({True: "yes", False: "no", None: "?"}[one[key]] for key in ("fast_enough", "fits"))
            rows.add_row(
                one["quantisation"],
                units.size(one["weight_bytes"]),
                units.rate(one["needs_bytes_per_s"]),
                *answers,
            )
        yield rows
    if plan["cold_start"]:
        rows = table("Cold start (estimate)", ">Time", "At")
        for one in plan["cold_start"]:
            rows.add_row(
                one["step"],
                units.seconds(one["seconds"]),
                f"{units.rate(one['rate']['value'])} ({one['rate']['basis']})",
            )
        yield rows


def _memory(plan: dict[str, Any]) -> RenderableType:
    memory, rows = plan["memory"], table("Memory", ">", "")

    def add(title: str, figure: dict[str, Any] | None, remark: str = "") -> None:
        if figure:
            rows.add_row(title, _bytes(figure["value"]), figure["basis"] + remark)

    add("Weights", memory["weights"])
    add(f"KV cache ({plan['cache_type']}), one sequence", memory["kv_per_sequence"])
    for group in memory["kv_layers"]:
        window = f", window {group['window_tokens']:,}" if group["window_tokens"] else ""
        rows.add_row(
            f"  {group['layers']} {group['kind']} layers{window}",
            _bytes(group["bytes_per_sequence"]),
            style="dim",
        )
    if plan["sequences"] > 1:
        add(f"KV cache, {plan['sequences']:,} sequences", memory["kv_total"])
    add("Overhead", memory["overhead"])
    add("In all", memory["total"], {True: ": it fits", False: ": it does not fit", None: ""}[memory["fits"]])
    add("The device has", plan["device"]["memory"])
    if seen := memory["observed"]:
        context = f", at a context of {seen['context_tokens']:,}" if seen["context_tokens"] else ""
        add(
            f"{seen['engine']} holds now",
            {"value": seen["bytes"], "basis": "measured"},
            f"{context}; {units.size(seen['gpu_bytes'] or 0)} on a GPU",
        )
    return rows
