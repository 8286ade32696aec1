"""An engine's settings against its hardware. The rules add the time that each change saves."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from meshtrace import units
from meshtrace.engines.engine import Engine
from meshtrace.engines.options import HEADROOM, Setting
from meshtrace.models.memory import OVERHEAD_BYTES, sequence_bytes
from meshtrace.records.conditions import CpuConditions
from meshtrace.records.model import ModelFacts, SettingChange

BATCH_TOKENS = 512  # llama.cpp's and Ollama's default. Reading the weights is then a small part of a step.
_SMALL_BATCH_TOKENS = 64  # Steps of this size may be a choice, made so that prompts stall answers less.
_IDLE_CORES_RATIO = 1.5  # A few spare cores may be a choice too.
_SHORT_KEEP_ALIVE_S = 60  # A person's pause between two turns is often as long.
_SMALLEST_CONTEXT_TOKENS = 4096  # Ollama's default on a small GPU.
PLAIN_ATTENTION = "flash attention reads and writes less GPU memory"
WIDE_WEIGHTS = "the checkpoint has 16 bits, and 32 double the work of each step"


class Fault(NamedTuple):
    change: SettingChange
    reason: str  # It follows the instruction and a colon.


def faults(
    engine: Engine, facts: ModelFacts, cpu: CpuConditions, *, on_gpu: bool | None, free_gpu_bytes: int | None
) -> list[Fault]:
    """What is wrong whatever the traffic is.

    Of `cpu`, the usable cores, the physical ones and the quota count. `on_gpu` is None where it is not known,
    and `free_gpu_bytes` is of a GPU that the engine can use.
    """

    def fault(setting: Setting, reason: str, amount: float | None = None) -> Fault | None:
        change = engine.change(setting, amount, facts)
        return Fault(change, reason) if change else None

    def found() -> Iterator[Fault | None]:
        if on_gpu is False:
            for setting in ("threads", "batch_threads"):
                yield too_many_threads(engine, facts, cpu, setting)
                yield too_few_threads(engine, facts, cpu, setting)
            yield slow_cpu_type(engine, facts)
        if free_gpu_bytes:
            yield fault("gpu_layers", f"the GPU has {units.size(free_gpu_bytes)} free", free_gpu_bytes)
        if on_gpu:
            yield oversized_context(engine, facts, free_gpu_bytes or 0)
            yield fault("graphs", "without CUDA graphs, the GPU waits for the CPU to launch each kernel")
            yield fault("attention", PLAIN_ATTENTION)
            yield fault("weight_type", WIDE_WEIGHTS)
        if engine.is_off("prefix_cache", facts):
            yield fault("prefix_cache", "with the prompt cache off, each turn evaluates its history again")
        yield small_batches(engine, facts)
        if (kept_s := engine.keep_alive_s(facts)) is not None and kept_s < _SHORT_KEEP_ALIVE_S:
            yield fault("keep_loaded", unloading(kept_s))

    return list(filter(None, found()))


def threads_of(engine: Engine, facts: ModelFacts, setting: Setting) -> int | None:
    return engine.count(setting, facts) or (facts.threads if setting == "threads" else None)


def cores_for_threads(cpu: CpuConditions) -> int | None:
    """Two threads on one physical core share its arithmetic, and threads beyond a quota are stopped."""
    cores = cpu.physical_cores or cpu.usable_cores
    return cores and min(cores, max(int(cpu.quota_cores or cores), 1))


def too_many_threads(engine: Engine, facts: ModelFacts, cpu: CpuConditions, setting: Setting) -> Fault | None:
    threads, cores = threads_of(engine, facts, setting), cores_for_threads(cpu)
    if not (threads and cores and cpu.usable_cores):
        return None
    if cpu.quota_cores and cpu.quota_cores < cpu.usable_cores and threads >= cpu.quota_cores + 1:
        reason = (
            f"the engine's {threads} threads share a CPU limit of {units.plural(cpu.quota_cores, 'core')}"
        )
    elif threads > cpu.usable_cores:
        reason = f"the engine's {threads} threads share {units.plural(cpu.usable_cores, 'core')}"
    else:
        return None
    change = engine.change(setting, cores, facts)
    return Fault(change, reason) if change else None


def too_few_threads(engine: Engine, facts: ModelFacts, cpu: CpuConditions, setting: Setting) -> Fault | None:
    threads, cores = threads_of(engine, facts, setting), cores_for_threads(cpu)
    if not (threads and cores and cpu.physical_cores):
        return None
    free = min(cores, cpu.physical_cores - round(cpu.neighbour_cores or 0))
    change = engine.change(setting, free, facts) if free >= _IDLE_CORES_RATIO * threads else None
    return Fault(change, f"the engine computes on {threads} of {free} free cores") if change else None


def batch_tokens(engine: Engine, facts: ModelFacts) -> int | None:
    """The most prompt tokens in one pass through the model."""
    return min(
        filter(None, (engine.count("batch_size", facts), engine.count("prefill_chunk", facts))), default=None
    )


def small_batches(engine: Engine, facts: ModelFacts) -> Fault | None:
    tokens = batch_tokens(engine, facts)
    change = (
        engine.change("batch_size", BATCH_TOKENS, facts) if tokens and tokens < _SMALL_BATCH_TOKENS else None
    )
    return (
        Fault(change, f"the weights are read again for every {units.plural(tokens or 0, 'prompt token')}")
        if change
        else None
    )


def oversized_context(
    engine: Engine, facts: ModelFacts, free_bytes: int, used_tokens: float = 0
) -> Fault | None:
    """An engine that fits its layers to the GPU first sets aside a whole context for each slot."""
    share, weight_bytes, context = facts.gpu_share, facts.stored_bytes, facts.context_tokens
    if not (share and share < 1 and weight_bytes and context) or engine.count("gpu_layers", facts):
        return None

    def cache_bytes(tokens: int) -> int:
        return sequence_bytes(facts, tokens) * (facts.slots or 1)

    room_bytes = share * (weight_bytes + cache_bytes(context)) + free_bytes - OVERHEAD_BYTES["hbm"]
    least = max(_SMALLEST_CONTEXT_TOKENS, HEADROOM * used_tokens)
    smaller = (1 << power for power in reversed(range((context - 1).bit_length())))
    tokens = next(
        (one for one in smaller if one >= least and weight_bytes + cache_bytes(one) <= room_bytes), None
    )
    if not (tokens and cache_bytes(tokens) and (change := engine.change("exact_context", tokens, facts))):
        return None
    reason = (
        f"a KV cache of {units.size(cache_bytes(context))} pushes {1 - share:.0%} of the model out of "
        f"the GPU. Check that no prompt needs more than {tokens:,} tokens"
    )
    return Fault(replace(change, current=str(context)), reason)


def more_slots(engine: Engine, facts: ModelFacts, calls: int, free_bytes: int | None) -> Fault | None:
    """As many of the calls as memory has room for. `free_bytes` is None where it is not known."""
    slots, each_bytes, wanted = facts.slots or 1, engine.slot_bytes(facts), calls
    if each_bytes and free_bytes is not None:
        wanted = min(calls, slots + int((free_bytes - OVERHEAD_BYTES["hbm"]) // each_bytes))
    change = engine.change("slots", wanted, facts) if wanted >= min(calls, slots + 1) else None
    if change is None:
        return None
    reason = f"{calls} calls came at once" if change.proposed == str(calls) else "calls had to take turns"
    more_bytes = each_bytes * (int(change.proposed or slots) - slots) if each_bytes else 0
    if free_bytes is None and more_bytes > OVERHEAD_BYTES["dram"]:
        reason += f". Check that {units.size(more_bytes)} of memory are free for the new slots"
    return Fault(change, reason)


def slow_cpu_type(engine: Engine, facts: ModelFacts) -> Fault | None:
    change = engine.change("cpu_weight_type", None, facts)
    return (
        Fault(change, f"this CPU computes faster in {change.proposed}, the checkpoint's own type")
        if change
        else None
    )


def unloading(kept_s: float) -> str:
    return (
        f"the model is unloaded after {f'{units.seconds(kept_s)} without a call' if kept_s else 'every call'}"
    )
