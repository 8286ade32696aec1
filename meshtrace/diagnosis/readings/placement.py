"""Where an engine's weights are. Only that hardware may count as evidence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from meshtrace.diagnosis.readings.window import Window, mean
from meshtrace.records.hardware import GpuReading, ProcessReading
from meshtrace.records.model import ModelFacts

# A driver context and scratch buffers take this little, with every layer on the CPU.
_CONTEXT_ONLY_SHARE = 0.05
# A GPU engine spins one core while it waits. More than that is arithmetic on the CPU.
_CPU_ENGINE_CORES = 1.5
# Drawing a desktop takes less of a GPU's time than this, and running a model takes more.
_WORKING_GPU_SHARE = 0.3


@dataclass(frozen=True)
class Placement:
    processor: Literal["cpu", "gpu", "unknown"]
    gpus: tuple[GpuReading, ...] = ()  # Empty for a GPU that we cannot read or cannot pick out.
    gpu_share: float | None = None


def place(facts: ModelFacts, window: Window | None) -> Placement:
    if facts.device == "cpu" or facts.gpu_share == 0:
        return Placement("cpu")
    samples = window.around if window else []
    if window is None or not samples:
        return Placement("gpu" if facts.device or facts.gpu_share else "unknown", (), facts.gpu_share)

    gpus = samples[-1].gpus
    process = samples[-1].processes.get(window.readings.engine)
    held = _held_by(process, gpus)
    if facts.device:
        return Placement("gpu", _named(facts.device, gpus, held), facts.gpu_share)
    if held:
        share = facts.gpu_share or _resident_share(process, held, facts)
        if share is not None and share < _CONTEXT_ONLY_SHARE:
            return Placement("cpu")
        if share is None and uses_many_cores(window) and _all_idle(held, window):
            return Placement("unknown")  # The driver gives no sizes, and it may hold only a context.
        return Placement("gpu", held, share)
    if facts.gpu_share:
        return Placement("gpu", _only_fit(gpus, facts), facts.gpu_share)
    return _by_behaviour(process, gpus, facts, window)


def _held_by(process: ProcessReading | None, gpus: tuple[GpuReading, ...]) -> tuple[GpuReading, ...]:
    pids = set(process.pids if process else ())
    return tuple(gpu for gpu in gpus if pids.intersection(gpu.process_bytes or ()))


def _named(device: str, gpus: tuple[GpuReading, ...], held: tuple[GpuReading, ...]) -> tuple[GpuReading, ...]:
    named = tuple(gpu for gpu in gpus if device in (gpu.uuid, f"cuda:{gpu.cuda_index}"))
    if named:
        return named
    if device.startswith("mps"):
        return tuple(gpu for gpu in gpus if gpu.unified)
    if device.startswith("GPU-"):  # torch writes the UUID of an AMD card or a MIG instance like this too.
        return held if len(held) == 1 and not held[0].uuid.startswith("GPU-") else ()
    return held if device == "cuda" or (device.startswith("cuda") and len(held) == 1) else ()


def _resident_share(
    process: ProcessReading | None, held: tuple[GpuReading, ...], facts: ModelFacts
) -> float | None:
    """An upper bound, since a process's allocation also holds its KV cache and its context."""
    pids = process.pids if process else ()
    sizes = [size for gpu in held for pid, size in (gpu.process_bytes or {}).items() if pid in pids]
    if not facts.step_bytes or None in sizes:
        return None
    return min(1.0, sum(size or 0 for size in sizes) / _needed_bytes(facts, facts.step_bytes))


def _needed_bytes(facts: ModelFacts, step_bytes: int) -> float:
    """Every expert must be on the GPU, though a step reads few. Lookup tables stay on the CPU by design."""
    if facts.expert_bytes and facts.experts and facts.experts_used:
        return step_bytes + facts.expert_bytes * (1 - facts.experts_used / facts.experts)
    stored_bytes = facts.stored_bytes or 0
    return stored_bytes if stored_bytes > 2 * step_bytes else step_bytes  # Tables are never half of a model.


def _only_fit(gpus: tuple[GpuReading, ...], facts: ModelFacts) -> tuple[GpuReading, ...]:
    """Containers hide process ids. The engine's GPU is then the only one that holds enough, if any."""
    if len(gpus) == 1 and gpus[0].unified:  # It reads mapped files, which may not count as its memory.
        return gpus
    needed = (facts.step_bytes or 0) * (facts.gpu_share or 1) / 2
    fitting = tuple(gpu for gpu in gpus if gpu.memory_used_bytes is None or gpu.memory_used_bytes >= needed)
    return fitting if len(fitting) == 1 else ()


def _by_behaviour(
    process: ProcessReading | None, gpus: tuple[GpuReading, ...], facts: ModelFacts, window: Window
) -> Placement:
    if process is None:
        return Placement("unknown")
    if process.accelerated is False:
        return Placement("cpu")
    many_cores, fitting = uses_many_cores(window), _only_fit(gpus, facts)
    if process.accelerated:
        return Placement("unknown") if many_cores else Placement("gpu", fitting)
    # Its descriptors are hidden. Workers that drive several GPUs spin many cores too.
    if many_cores:
        return Placement("cpu" if gpus and _all_idle(gpus, window) else "unknown")
    # A driver that lists no processes, as on a Mac, leaves only this: the GPU worked while the engine did.
    if (
        fitting
        and fitting[0].process_bytes is None
        and (_busy(fitting[0], window) or 0) >= _WORKING_GPU_SHARE
    ):
        return Placement("gpu", fitting)
    return Placement("unknown")


def uses_many_cores(window: Window) -> bool:
    return (window.engine_rate("cpu_s") or 0) >= _CPU_ENGINE_CORES


def _all_idle(gpus: Sequence[GpuReading], window: Window) -> bool:
    return all((busy := _busy(gpu, window)) is not None and busy < _WORKING_GPU_SHARE for gpu in gpus)


def _busy(gpu: GpuReading, window: Window) -> float | None:
    return mean(one.busy for sample in window.around for one in sample.gpus if one.uuid == gpu.uuid)
