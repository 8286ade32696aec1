"""`meshtrace plan`"""

from __future__ import annotations

import argparse
from dataclasses import replace

from meshtrace import units
from meshtrace.cli import inputs, terminal
from meshtrace.cli.plan import view
from meshtrace.cli.terminal import text
from meshtrace.engines import ollama
from meshtrace.errors import InputError
from meshtrace.performance.step_cost import LINK_BYTES_PER_S
from meshtrace.plan import cards, devices, sources
from meshtrace.plan.budget import budget
from meshtrace.plan.workload import CACHE_TYPES, Workload
from meshtrace.records.gpu_layout import GpuLayout
from meshtrace.records.model import KvLayers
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
    device.add_argument("--device", metavar="NAME", help=f"cpu, {', '.join(cards.CARDS)}")
    device.add_argument("--memory", type=_SIZE, metavar="SIZE", help="such as 24GiB")
    device.add_argument("--bandwidth", type=_RATE, metavar="RATE", help="of that memory, such as 300GB/s")
    device.add_argument("--pcie", type=_RATE, metavar="RATE")
    device.add_argument("--dram", type=_RATE, metavar="RATE", help="of the host around a GPU")
    device.add_argument("--network", type=_RATE, metavar="RATE")
    device.add_argument("--disk", type=_RATE, metavar="RATE")
    device.add_argument("--overhead", type=_SIZE, metavar="SIZE", help="the engine's own memory")

    placement = parser.add_argument_group("where the weights go")
    placement.add_argument("--gpus", type=_COUNT, default=1, metavar="N", help="of that device; default 1")
    placement.add_argument(
        "--split",
        choices=("tensor", "layers"),
        help="how GPUs share the model; default: layers for GGUF and Ollama, otherwise tensor",
    )
    placement.add_argument(
        "--pipeline-parallel",
        type=_COUNT,
        metavar="N",
        help="divide those GPUs into N tensor parallel stages",
    )
    placement.add_argument(
        "--data-parallel",
        type=_COUNT,
        default=1,
        metavar="N",
        help="N copies of those GPUs share the sequences",
    )
    placement.add_argument(
        "--link",
        choices=LINK_BYTES_PER_S,
        help="between the GPUs; host is PCIe without peer-to-peer; default nvlink",
    )
    experts = placement.add_mutually_exclusive_group()
    experts.add_argument("--cpu-moe", action="store_true", help="keep all the experts on the CPU")
    experts.add_argument("--n-cpu-moe", type=_COUNT, metavar="N", help="keep the experts of N layers there")


def run(arguments: argparse.Namespace) -> int:
    model = _model(arguments)
    device = _device(arguments, model)
    workload = Workload(
        arguments.context,
        arguments.sequences,
        arguments.cache_type,
        arguments.target_tps,
        arguments.overhead,
        arguments.network,
        arguments.disk,
        _cpu_expert_share(arguments, model, device),
    )
    plan = budget(model, device, workload)
    if arguments.json:
        inputs.print_json(plan)
        return 0
    console = terminal.console()
    terminal.show_paragraphs(console, view.parts(plan))
    for note in plan["notes"]:
        terminal.show(console, text(note, "yellow"))
    return 0


def _model(arguments: argparse.Namespace) -> sources.FoundModel:
    shape = arguments.layers, arguments.kv_heads, arguments.head_dim
    if any(shape) and not all(shape):
        raise InputError("--layers, --kv-heads and --head-dim go together")
    if not (arguments.model or arguments.weights or all(shape)):
        raise InputError(
            "name a model: a GGUF file, a folder or config.json, an Ollama model, or a size like 7.55GB"
        )
    model = sources.find(arguments.model, http_url("--url", arguments.url or ollama.default_url()))
    if arguments.weights:
        model = sources.with_weights(model, arguments.weights)
    facts = model.facts
    if all(shape):
        kv = KvLayers(
            2 * shape[0] * shape[1] * shape[2] * CACHE_TYPES["f16"], layers=shape[0], heads=shape[1]
        )
        facts = replace(facts, kv=(kv,), layers=facts.layers or shape[0], unreadable_cache=None)
    return replace(model, facts=replace(facts, bits_per_weight=arguments.bits or facts.bits_per_weight))


def _device(arguments: argparse.Namespace, model: sources.FoundModel) -> devices.PlannedDevice:
    described = {field: getattr(arguments, field) for field in ("memory", "bandwidth", "pcie", "dram")}
    device = devices.choose(arguments.device, **described)
    if arguments.gpus > 1 and device.domain == "dram":
        raise InputError(f"--gpus needs a GPU, not {device.name}. Name one with --device")
    if arguments.data_parallel > 1 and (device.domain == "dram" or arguments.cpu_moe or arguments.n_cpu_moe):
        raise InputError("--data-parallel needs the whole model on GPUs. Name one with --device")
    gpus, stages = arguments.gpus, arguments.pipeline_parallel
    if stages and (gpus % stages or arguments.split == "layers"):
        raise InputError("--pipeline-parallel must divide --gpus, and does not go with --split layers")
    by_layers = arguments.split == "layers" if arguments.split else model.is_gguf
    stages = stages or (gpus if by_layers else 1)
    return replace(
        device, layout=GpuLayout(gpus // stages, stages, arguments.data_parallel), link=arguments.link
    )


def _cpu_expert_share(
    arguments: argparse.Namespace, model: sources.FoundModel, device: devices.PlannedDevice
) -> float:
    if not (arguments.cpu_moe or arguments.n_cpu_moe):
        return 0
    option = "--cpu-moe" if arguments.cpu_moe else "--n-cpu-moe"
    if not (model.facts.expert_bytes and model.facts.layers):
        raise InputError(f"{option} needs a mixture of experts: its files, or its config.json with --weights")
    if device.domain == "dram" or device.unified:
        raise InputError(f"{option} needs a GPU with memory of its own, not {device.name}")
    return 1 if arguments.cpu_moe else min(int(arguments.n_cpu_moe) / model.facts.layers, 1)
