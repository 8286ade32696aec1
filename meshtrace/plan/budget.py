"""A whole plan, as plain data."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from meshtrace import units
from meshtrace.json_fields import Json
from meshtrace.models.model_shape import KNOWN_ARCHITECTURES
from meshtrace.performance.step_cost import ASSUMED_DRAM_BYTES_PER_S
from meshtrace.plan import memory, speed
from meshtrace.plan.devices import PlannedDevice
from meshtrace.plan.figures import given_or, plain
from meshtrace.plan.memory import Footprint
from meshtrace.plan.sources import FoundModel
from meshtrace.plan.workload import Workload
from meshtrace.records.model import ModelFacts

SCHEMA = 1
_NETWORK_BYTES_PER_S, _DISK_BYTES_PER_S = 125e6, 2e9  # A gigabit link, and an NVMe disk.


def budget(model: FoundModel, device: PlannedDevice, workload: Workload) -> Json:
    footprint, layout = _of_one_rank(model.facts, device, workload), device.layout
    parts = {"memory": "By", "bandwidth": "By/s", "pcie": "By/s", "dram": "By/s"}
    split = "tensor" if device.tensor_parallel else "layers"
    return {
        "schema": SCHEMA,
        "model": {"name": model.name, "architecture": model.facts.architecture},
        "device": {"name": device.name, "domain": device.domain}
        | {part: plain(getattr(device, part), unit) for part, unit in parts.items()}
        | {"gpus": device.gpus, "split": split if device.gpus > 1 else None}
        | {"tensor": layout.tensor, "pipeline": layout.pipeline, "data": layout.data, "link": device.link},
        "context_tokens": workload.context_tokens,
        "sequences": workload.sequences,
        "cache_type": workload.cache_type,
        "memory": memory.describe(model, footprint),
        "speed": speed.describe(footprint),
        "target": speed.describe_target(footprint),
        "cold_start": list(_cold_start(footprint, model.facts.stored_bytes or 0)),
        "notes": [*_model_notes(model, workload), *_device_notes(footprint)],
    }


def _of_one_rank(facts: ModelFacts, device: PlannedDevice, workload: Workload) -> Footprint:
    """Data parallel ranks divide the sequences and a mixture's experts. Each holds all the other weights."""
    ranks = device.layout.data
    if facts.stored_bytes and facts.expert_bytes:
        facts = replace(facts, stored_bytes=round(facts.stored_bytes - facts.expert_bytes * (1 - 1 / ranks)))
    return Footprint(facts, device, replace(workload, sequences=math.ceil(workload.sequences / ranks)))


def _cold_start(footprint: Footprint, stored_bytes: int) -> Iterator[Json]:
    workload = footprint.workload
    steps = (
        ("download", stored_bytes, given_or(workload.network_bytes_per_s, _NETWORK_BYTES_PER_S)),
        ("read from disk", stored_bytes, given_or(workload.disk_bytes_per_s, _DISK_BYTES_PER_S)),
        ("upload to the GPU", footprint.weight_bytes, footprint.device.pcie),
    )
    for step, size_bytes, rate in steps:
        if rate and size_bytes:
            seconds = size_bytes / rate.value
            yield {"step": step, "seconds": seconds, "rate": plain(rate, "By/s"), "basis": "estimate"}


def _model_notes(model: FoundModel, workload: Workload) -> Iterator[str]:
    facts = model.facts
    if facts.unreadable_cache:
        yield (
            f"The cache cannot be sized, because the model has {facts.unreadable_cache}. The engine's log "
            "gives its size. The ceilings count only the weights."
        )
    elif model.from_artifact and facts.architecture not in KNOWN_ARCHITECTURES:
        name = facts.architecture
        which = f"The architecture {name!r} is not known" if name else "No architecture is named"
        yield f"{which}, so its cache is worked out as ordinary attention. Check it in the engine's log."
    if not facts.stored_bytes:
        yield "The size of the weights is not known. Give it with --weights."
    elif model.tensors_estimated:
        yield "The bytes that a step reads are estimated from the configuration's shapes."
    elif facts.step_bytes == facts.stored_bytes and (model.weights_given or not model.from_artifact):
        yield "A step is assumed to read all the weights. A mixture of experts reads less, and is faster."
    if not (facts.kv or facts.state_bytes or facts.unreadable_cache):
        yield "The KV cache is left out. Describe it with --layers, --kv-heads and --head-dim."
    if facts.trained_tokens and workload.context_tokens > facts.trained_tokens:
        yield f"The context is longer than the {facts.trained_tokens:,} tokens the model was trained for."
    if any(group.window_tokens for group in facts.kv):
        yield "In sliding layers, engines keep a little more than the window, and some keep every token."


def _device_notes(footprint: Footprint) -> Iterator[str]:
    device, reason = footprint.device, speed.why_no_expected_speed(footprint)
    if reason:
        yield f"There is no expected speed: {reason}."
    elif device.domain == "memory":
        yield "The device is assumed to be a GPU. If it is a CPU, add --device cpu."
    if device.domain == "hbm" and not (device.dram or device.unified):
        if not reason and (footprint.missing_bytes or footprint.cpu_expert_bytes):
            assumed = units.rate(ASSUMED_DRAM_BYTES_PER_S)
            yield f"The host's memory bandwidth is assumed to be {assumed}. Give the real one with --dram."
        else:
            yield "Give the host's memory bandwidth with --dram to see what offloading to the CPU costs."
    if device.unified:
        yield "The GPU shares its memory with the system. macOS lets it have three quarters or less."
    if device.layout.data > 1:
        load = units.plural(footprint.workload.sequences, "sequence")
        yield f"Memory and ceilings are those of one of the {device.layout.data} ranks, which serves {load}."
    if device.link is None and (
        device.tensor_parallel or (device.layout.data > 1 and footprint.facts.expert_bytes)
    ):
        yield "The GPUs are assumed to have NVLink. If they do not, give --link pcie or --link host."
    if device.tensor_parallel:
        if (copies := max((memory.kv_copies(group, device) for group in footprint.facts.kv), default=1)) > 1:
            yield (
                f"The KV heads do not divide among {device.layout.tensor} GPUs, so the cache takes up to "
                f"{copies:.3g} times its size. The figures include that."
            )
    elif device.gpus > 1:
        yield "GPUs that hold whole layers take turns: they add memory, not speed. Compare --split tensor."
    if device.pcie and device.pcie.basis == "spec":
        yield "PCIe is assumed to reach its rating. A virtualised link may give only a fifth of that."
