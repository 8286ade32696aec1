"""What the GPUs did during a phase."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import harmonic_mean

from meshtrace.diagnosis.readings.window import Window, mean
from meshtrace.records.conditions import GpuConditions, IdleGpu
from meshtrace.records.hardware import GpuReading
from meshtrace.records.model import ModelFacts

# The driver averages utilisation over up to a second, so earlier readings describe what came before.
_UTILISATION_LAG_S = 1.0
# Another process with this share of the GPU's time distorts every figure of the whole device.
_NEIGHBOUR_BUSY_SHARE = 0.1
# Below both of these, a link may be resting at a lower generation by design.
_LOADED_LINK_BYTES_PER_S = 2e8
_LOADED_BUSY_SHARE = 0.7
_ENGINE_BYTES = 1e9  # A driver context, scratch buffers and a small KV cache.


def conditions(window: Window, gpus: Sequence[GpuReading], *, in_parallel: bool) -> GpuConditions:
    def means(figure: str, settle_s: float = 0) -> list[float]:
        """One for each GPU, or none if any lacks it."""
        each = [mean(getattr(one, figure) for one in window.gpu(gpu.uuid, settle_s)) for gpu in gpus]
        return [] if None in each else [value or 0 for value in each]

    def total(figure: str, settle_s: float = 0) -> float | None:
        return sum(each) if (each := means(figure, settle_s)) else None

    readings = [one for gpu in gpus for one in window.gpu(gpu.uuid)]
    throttled = [one for one in readings if one.throttle and one.clock_share]
    busy = means("busy", _UTILISATION_LAG_S)
    sized = [(gpu.memory_used_bytes, gpu.memory_total_bytes) for gpu in gpus]
    fills = [(used / size, size - used) for used, size in sized if used and size]
    return GpuConditions(
        uuids=tuple(gpu.uuid for gpu in gpus),
        name=gpus[0].name,
        peak_bytes_per_s=_of_one([None if gpu.partitioned else gpu.peak_bytes_per_s for gpu in gpus]),
        ceiling_bytes_per_s=_of_one([window.readings.ceilings.hbm_bytes_per_s.get(gpu.uuid) for gpu in gpus]),
        hbm_bytes_per_s=total("hbm_bytes_per_s", _UTILISATION_LAG_S),
        pcie_rx_bytes_per_s=total("pcie_rx_bytes_per_s"),
        pcie_tx_bytes_per_s=total("pcie_tx_bytes_per_s"),
        busy=None if not busy else mean(busy) if in_parallel else min(sum(busy), 1),
        clock_share=mean(one.clock_share for one in throttled or readings),
        throttle=throttled[-1].throttle if throttled else None,
        throttled_share=len(throttled) / len(readings) if throttled else 0,
        free_bytes=max(fills)[1] if fills else None,
        used_share=max(fills)[0] if fills else None,
        shared=any(_is_shared(window, gpu) for gpu in gpus),
        partitioned=any(gpu.partitioned for gpu in gpus),
        unified=any(gpu.unified for gpu in gpus),
        link_degraded=any(_link_degraded(window.gpu(gpu.uuid)) for gpu in gpus),
    )


def idle_with_room(window: Window, facts: ModelFacts) -> IdleGpu | None:
    weight_bytes, samples = facts.stored_bytes or facts.step_bytes, window.around()
    found = []
    for gpu in samples[-1].gpus if weight_bytes else ():
        busy = mean(one.busy for sample in samples for one in sample.gpus if one.uuid == gpu.uuid)
        free_bytes = (gpu.memory_total_bytes or 0) - (gpu.memory_used_bytes or 0)
        if (
            busy is not None
            and busy < _NEIGHBOUR_BUSY_SHARE
            and free_bytes >= (weight_bytes or 0) + _ENGINE_BYTES
        ):
            found.append(IdleGpu(gpu.name, free_bytes, None if gpu.partitioned else gpu.peak_bytes_per_s))
    return max(found, key=lambda gpu: gpu.peak_bytes_per_s or 0, default=None)


def _of_one(rates: list[float | None]) -> float | None:
    return harmonic_mean([rate for rate in rates if rate]) if all(rates) else None


def _is_shared(window: Window, gpu: GpuReading) -> bool:
    process = window.engine_process()
    own, holders = set(process.pids if process else ()), set(gpu.process_bytes or ())
    # Where process ids are hidden or the host's, one of the holders is the engine.
    if len(holders - own) <= (0 if holders & own else 1):
        return False
    neighbours_busy = mean(
        sum(share for pid, share in reading.process_busy.items() if pid not in own)
        for reading in window.gpu(gpu.uuid)
        if reading.process_busy is not None
    )
    return neighbours_busy is None or neighbours_busy >= _NEIGHBOUR_BUSY_SHARE


def _link_degraded(readings: Sequence[GpuReading]) -> bool:
    loaded = [
        gpu
        for gpu in readings
        if (gpu.pcie_rx_bytes_per_s or 0) >= _LOADED_LINK_BYTES_PER_S or (gpu.busy or 0) >= _LOADED_BUSY_SHARE
    ]
    return bool(loaded) and all(map(_below_its_best, loaded))


def _below_its_best(gpu: GpuReading) -> bool:
    older = 0 < (gpu.link_generation or 0) < (gpu.link_max_generation or 0)
    # The best width is the card's, not the slot's, and a board with two cards gives each half the lanes.
    narrower = 0 < 2 * (gpu.link_width or 0) < (gpu.link_max_width or 0)
    return not gpu.unified and (older or narrower)
