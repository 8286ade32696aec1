"""What the GPUs did during a phase."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter

from meshtrace.diagnosis.readings.placement import uses_many_cores
from meshtrace.diagnosis.readings.window import Window, mean
from meshtrace.records.conditions import Conditions, GpuConditions, IdleGpu, Neighbour
from meshtrace.records.gpu_layout import GpuLayout
from meshtrace.records.hardware import GpuReading, PeerPath
from meshtrace.records.model import ModelFacts
from meshtrace.units import NS_PER_S

# The driver averages utilisation over up to a second, so earlier readings describe what came before.
_UTILISATION_LAG_S = 1.0
# Another process with this share of the GPU's time distorts every figure of the whole device.
_NEIGHBOUR_BUSY_SHARE = 0.1
# Below both of these, a link may be resting at a lower generation by design.
_LOADED_LINK_BYTES_PER_S = 2e8
_LOADED_BUSY_SHARE = 0.7
_ENGINE_BYTES = 1e9  # A driver context, scratch buffers and a small KV cache.
_FASTEST_FIRST: tuple[PeerPath, ...] = ("nvlink", "pcie", "host")
_LEAST_WORKING_BYTES = 2**28  # A CUDA context takes more. A desktop's programs hold less, or give no size.


def conditions(
    window: Window, gpus: Sequence[GpuReading], layout: GpuLayout | None, *, decoding: bool
) -> GpuConditions:
    inside = [window.gpu(gpu.uuid) for gpu in gpus]
    settled = [window.gpu(gpu.uuid, _UTILISATION_LAG_S) for gpu in gpus]
    utilised = settled
    if decoding and _was_at_work(window):  # The lag then holds more of the same work.
        utilised = [
            [one for sample in window.around for one in sample.gpus if one.uuid == gpu.uuid] for gpu in gpus
        ]

    def means(figure: str, of_each: list[list[GpuReading]]) -> list[float]:
        """One for each GPU, or none if any lacks it."""
        each = [mean(map(attrgetter(figure), readings)) for readings in of_each]
        return [] if None in each else [value or 0 for value in each]

    def total(figure: str, of_each: list[list[GpuReading]]) -> float | None:
        return sum(each) if (each := means(figure, of_each)) else None

    readings = [one for of_one in inside for one in of_one]
    throttled = [one for one in readings if one.throttle and one.clock_share]
    working = [gpu for gpu in gpus if _works_on(window, gpu)] or gpus
    neighbours = [found for gpu in working if (found := _neighbour(window, gpu))]
    sized = [(gpu.memory_used_bytes, gpu.memory_total_bytes) for gpu in gpus]
    fills = [(used / size, size - used) for used, size in sized if used and size]
    return GpuConditions(
        uuids=tuple(gpu.uuid for gpu in gpus),
        name=gpus[0].name,
        peak_bytes_per_s=_of_one([gpu.peak_bytes_per_s for gpu in gpus]),
        ceiling_bytes_per_s=_of_one([window.readings.ceilings.hbm_bytes_per_s.get(gpu.uuid) for gpu in gpus]),
        # Nothing says which data parallel rank served the call.
        hbm_bytes_per_s=total("hbm_bytes_per_s", settled) if layout and layout.data == 1 else None,
        pcie_rx_bytes_per_s=total("pcie_rx_bytes_per_s", inside),
        pcie_tx_bytes_per_s=total("pcie_tx_bytes_per_s", inside),
        busy=_of_a_call(means("busy", utilised), layout),
        clock_share=mean(one.clock_share for one in throttled or readings),
        throttle=throttled[-1].throttle if throttled else None,
        throttled_share=len(throttled) / len(readings) if throttled else 0,
        free_bytes=max(fills)[1] if fills else None,
        used_share=max(fills)[0] if fills else None,
        shared=bool(neighbours),
        partitioned=any(gpu.partitioned for gpu in gpus),
        unified=any(gpu.unified for gpu in gpus),
        link_degraded=any(map(_link_degraded, inside)),
        memory_busy=_of_a_call(means("memory_busy", utilised), layout),
        neighbour=max(neighbours, key=lambda one: one.busy or 0, default=None),
        link=_slowest_link(gpus, layout) if layout else None,
        nvlink_rx_bytes_per_s=total("nvlink_rx_bytes_per_s", inside),
    )


def placed_by_decode(prefill: Conditions, decode: Conditions) -> Conditions:
    """A prefill may be too short for a sample of its own. It ran where its decode did."""
    if prefill.gpu or decode.gpu is None or prefill.processor == "cpu":
        return prefill
    of_decode_only = dict.fromkeys(
        (
            "busy",
            "memory_busy",
            "hbm_bytes_per_s",
            "pcie_rx_bytes_per_s",
            "pcie_tx_bytes_per_s",
            "nvlink_rx_bytes_per_s",
        )
    )
    gpu = replace(decode.gpu, **of_decode_only)  # type: ignore[arg-type]
    return replace(prefill, sight="sampled", processor="gpu", gpu_share=decode.gpu_share, gpu=gpu)


def hold_nothing(window: Window, facts: ModelFacts) -> bool:
    """Whether every GPU is idle and too empty for the weights, while the engine computes on its cores."""
    process, gpus = window.engine_process, [gpu for sample in window.around for gpu in sample.gpus]
    if not (process and gpus and facts.step_bytes):
        return False
    if process.accelerated is not False and not uses_many_cores(window):
        return False  # It may use a GPU that cannot be read.
    least_bytes = facts.step_bytes * (facts.gpu_share or 1) / 2 / len(window.around[-1].gpus or gpus)
    return all(
        gpu.memory_used_bytes is not None
        and gpu.memory_used_bytes < least_bytes
        and (gpu.busy or 0) < _NEIGHBOUR_BUSY_SHARE
        for gpu in gpus
    )


def idle_with_room(window: Window, facts: ModelFacts) -> IdleGpu | None:
    weight_bytes, samples = facts.stored_bytes or facts.step_bytes, window.around
    found = []
    for gpu in samples[-1].gpus if weight_bytes else ():
        busy = mean(one.busy for sample in samples for one in sample.gpus if one.uuid == gpu.uuid)
        free_bytes = (gpu.memory_total_bytes or 0) - (gpu.memory_used_bytes or 0)
        if (
            busy is not None
            and busy < _NEIGHBOUR_BUSY_SHARE
            and free_bytes >= (weight_bytes or 0) + _ENGINE_BYTES
        ):
            found.append(IdleGpu(gpu.name, free_bytes, gpu.peak_bytes_per_s))
    return max(found, key=lambda gpu: gpu.peak_bytes_per_s or 0, default=None)


def _of_one(rates: list[float | None]) -> float | None:
    """The harmonic mean."""
    return len(rates) / sum(1 / rate for rate in rates if rate) if all(rates) else None


def _was_at_work(window: Window) -> bool:
    """Whether the engine's metrics show sequences running all through the lag before the window."""
    start_ns, engine = window.intervals[0][0], window.readings.engine
    if not (window.inside or ((after := window.around[-1].loads.get(engine)) and after.running)):
        return False
    for sample in reversed(window.readings.samples if len(window.intervals) == 1 else ()):
        if sample.at_ns < start_ns and (load := sample.loads.get(engine)):
            age_s = (start_ns - sample.at_ns) / NS_PER_S
            if not load.running or age_s >= _UTILISATION_LAG_S:
                return bool(load.running) and age_s <= 2 * _UTILISATION_LAG_S
    return False


def _of_a_call(shares: list[float], layout: GpuLayout | None) -> float | None:
    """Stages take turns, so their shares of time add up. The call's rank is taken to be the busiest."""
    if not shares or layout is None:
        return None
    own = sorted(shares)[-layout.cards_per_call :]
    return min(sum(own) / min(layout.tensor, len(own)), 1)


def _slowest_link(gpus: Sequence[GpuReading], layout: GpuLayout) -> PeerPath | None:
    """Each card is taken to be grouped with those that it reaches best."""
    partners, ranks = min(layout.tensor if layout.tensor > 1 else len(gpus), len(gpus)) - 1, []
    for gpu in gpus if partners else ():
        paths = [path for other in gpus if (path := (gpu.peers or {}).get(other.uuid))]
        if len(paths) < len(gpus) - 1:
            return None
        ranks.append(sorted(map(_FASTEST_FIRST.index, paths))[partners - 1])
    return _FASTEST_FIRST[max(ranks)] if ranks else None


def _works_on(window: Window, gpu: GpuReading) -> bool:
    """An engine may hold a context on a card that it does not use, or have an idle rank there."""
    pids = window.engine_process.pids if window.engine_process else ()
    shares = [one.process_busy for one in window.gpu(gpu.uuid) or [gpu] if one.process_busy is not None]
    return not shares or any(share.get(pid) for share in shares for pid in pids)


def _neighbour(window: Window, gpu: GpuReading) -> Neighbour | None:
    """Other processes that hold the GPU, unless the driver shows them to be idle."""
    process, names, sizes = window.engine_process, gpu.process_names or {}, gpu.process_bytes or {}
    own = set(process.pids if process else ()).intersection(sizes)
    shares = [one.process_busy for one in window.gpu(gpu.uuid) or [gpu] if one.process_busy is not None]
    if not shares:
        others = {
            pid: size or 0
            for pid, size in sizes.items()
            if (size or 0) >= _LEAST_WORKING_BYTES and pid not in own
        }
        if own and others:
            return Neighbour(names.get(max(others, key=others.__getitem__), ""))
        # Where process ids are hidden or the host's, one of the holders is the engine.
        return Neighbour() if len(others) > 1 else None
    pids = {pid for share in shares for pid in share}.difference(process.pids if process else ())
    busy = {pid: mean(share.get(pid, 0) for share in shares) or 0 for pid in pids}
    if not own:
        return Neighbour() if sum(sorted(busy.values())[:-1]) >= _NEIGHBOUR_BUSY_SHARE else None
    if sum(busy.values()) < _NEIGHBOUR_BUSY_SHARE:
        return None
    return Neighbour(names.get(max(busy, key=busy.__getitem__), ""), min(sum(busy.values()), 1))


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
