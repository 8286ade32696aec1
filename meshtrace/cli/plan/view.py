"""A plan in the terminal."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rich.console import RenderableType

from meshtrace import units
from meshtrace.cli.terminal import table, text
from meshtrace.json_fields import Json
from meshtrace.report import wording

_SPLITS = {"tensor": ", tensor parallel", "layers": ", split by layers", None: ""}


def parts(plan: Json) -> Iterator[RenderableType]:
    speed = plan["speed"]
    yield text(_title(plan), "bold")
    if speed and speed["expected"]:
        yield text(_expected(speed["expected"], plan["sequences"]), "bold")
    yield _memory(plan)
    if fitting := plan["memory"]["sequences_that_fit"]:
        rows = table(">Context", ">Memory for each", ">Sequences that fit (estimate)")
        for one in fitting:
            rows.add_row(f"{one['context_tokens']:,}", units.size(one["bytes_each"]), f"{one['sequences']:,}")
        yield rows
    if speed and speed["ceilings"]:
        yield _ceilings(speed)
    if plan["target"]:
        yield _target(plan["target"])
    if plan["cold_start"]:
        rows = table("Cold start (estimate)", ">Time", "At")
        for one in plan["cold_start"]:
            rate = f"{units.rate(one['rate']['value'])} ({one['rate']['basis']})"
            rows.add_row(one["step"], units.seconds(one["seconds"]), rate)
        yield rows


def _title(plan: Json) -> str:
    device, bandwidth = plan["device"], plan["device"]["bandwidth"]
    name = f"{device['gpus']} x {device['name']}" if device["gpus"] > 1 else device["name"]
    rate = f", {units.rate(bandwidth['value'])} ({bandwidth['basis']})" if bandwidth else ""
    load = f"{units.plural(plan['sequences'], 'sequence')} of {plan['context_tokens']:,} tokens"
    layout = _SPLITS[device["split"]]
    if device["tensor"] > 1 and device["pipeline"] > 1:
        layout += f" in {device['pipeline']} stages"
    if device["data"] > 1:
        layout += f", for each of {device['data']} data parallel ranks"
    return f"{plan['model']['name']} on {name}{rate}{layout}: {load}"


def _expected(expected: Json, sequences: int) -> str:
    line = f"Expect about {units.number(expected['tokens_per_s'])} tokens/s ({_range(expected)})"
    if sequences > 1:
        line += f" for each sequence, {units.number(expected['tokens_per_s'] * sequences)} in all"
    if share := expected["share_on_cpu"]:
        line += f". The CPU reads {wording.percent(share)} of each step's weights"
    if share := expected["share_in_exchanges"]:
        line += f". Exchanges between the GPUs take {wording.percent(share)} of each step"
    return f"{line}."


def _range(expected: Json) -> str:
    return f"{units.number(expected['low'])} to {units.number(expected['high'])}"


def _memory(plan: Json) -> RenderableType:
    memory, device, rows = plan["memory"], plan["device"], table("Memory", ">", "")

    def add(title: str, figure: Json | None, remark: str = "") -> None:
        if figure:
            rows.add_row(title, _bytes(figure["value"]), figure["basis"] + remark)

    add("Weights", memory["weights"])
    add("  less the experts on the CPU", memory["experts_on_cpu"])
    add(f"KV cache ({plan['cache_type']}), one sequence", memory["kv_per_sequence"])
    for group in memory["kv_layers"]:
        window = f", window {group['window_tokens']:,}" if group["window_tokens"] else ""
        title = f"  {group['layers']} {group['kind']} layers{window}"
        rows.add_row(title, _bytes(group["bytes_per_sequence"]), style="dim")
    add("Recurrent state, one sequence", memory["state_per_sequence"])
    if (sequences := math.ceil(plan["sequences"] / plan["device"]["data"])) > 1:
        add(f"KV cache, {sequences:,} sequences", memory["kv_total"])
        add(f"Recurrent state, {sequences:,} sequences", memory["state_total"])
    add("Overhead", memory["overhead"])
    add("Total", memory["total"], {True: ": it fits", False: ": it does not fit", None: ""}[memory["fits"]])
    if each := device["memory"]:
        title = f"The {device['gpus']} GPUs have" if device["gpus"] > 1 else "The device has"
        add(title, each | {"value": each["value"] * device["gpus"]})
    if seen := memory["observed"]:
        context = f", at a context of {seen['context_tokens']:,}" if seen["context_tokens"] else ""
        add(
            f"{seen['engine']} holds now",
            {"value": seen["bytes"], "basis": "measured"},
            f"{context}; {units.size(seen['gpu_bytes'] or 0)} on a GPU",
        )
    return rows


def _ceilings(speed: Json) -> RenderableType:
    read = units.size(speed["bytes_per_step"]["value"])
    caption = (
        f"With full contexts, a step reads {read}. A ceiling counts only those bytes: engines are slower."
    )
    rows = table("Ceiling (estimate)", "Domain", ">Per token", ">Tokens/s", caption=caption)
    for one in speed["ceilings"]:
        way = one["way"].replace("partly", wording.percent(one["share_outside"]))
        rows.add_row(
            way if one["possible"] else f"{way}, if it fitted",
            wording.DOMAINS.get(one["domain"], ""),
            units.seconds(one["ms_per_token"] / 1000),
            units.number(one["tokens_per_s"]),
        )
    return rows


def _target(target: Json) -> RenderableType:
    tokens_per_s, attainable = target["tokens_per_s"], target["attainable"]
    caption = f"The device's memory gives about {units.rate(attainable['value'])}." if attainable else ""
    title = f"For {tokens_per_s:g} tokens/s"
    rows = table(title, ">Weights", ">Needs", ">Expected tokens/s", "Fast enough", "Fits", caption=caption)
    for one in target["options"]:
        expected = one["expected"]
        fast_enough, fits = (
            {True: "yes", False: "no", None: "?"}[one[key]] for key in ("fast_enough", "fits")
        )
        if expected and expected["low"] < tokens_per_s < expected["high"]:
            fast_enough = "probably" if one["fast_enough"] else "probably not"
        rows.add_row(
            one["quantisation"],
            units.size(one["weight_bytes"]),
            units.rate(one["needs_bytes_per_s"]),
            f"{units.number(expected['tokens_per_s'])} ({_range(expected)})" if expected else "?",
            fast_enough,
            fits,
        )
    return rows


def _bytes(count: float) -> str:
    """Caches and cards come in powers of two, and files in powers of ten."""
    scale, unit = (2**30, "GiB") if count >= 2**30 else (2**20, "MiB")
    return f"{units.size(count)} = {units.number(count / scale)} {unit}" if count else "0"
