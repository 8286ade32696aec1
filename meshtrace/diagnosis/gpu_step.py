"""Divides a decode step on a GPU: first the time in which the GPU waited, then the time of its kernels.

Every figure named a share is of the span's own time, unless it says otherwise.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from meshtrace.diagnosis.phase_interval import Bandwidth, PhaseInterval, remembered
from meshtrace.engines.options import COMPLETE
from meshtrace.performance.estimate import Estimate
from meshtrace.performance.shares import clamp, ramp
from meshtrace.performance.step_cost import (
    Device,
    Step,
    attained_share,
    changed_cost,
    changed_step_s,
    observed_cost,
    step_cost,
)

# Launch commands, inputs and activations stay well below this for a step.
_STREAMED_STEP_BYTES = 64e6
# PCIe is 10 to 100 times slower than HBM, so a few percent of the weights cost as much as all the rest.
_STREAMED_WEIGHT_SHARE = 0.03
# Weights flow one way. The exchanges of tensor parallelism flow equally in both.
_OUT_TO_IN_RATIOS = (0.5, 0.25)
# Bytes outside the GPU explain no more time than they would take on the slowest of machines.
_SLOWEST_LINK_BYTES_PER_S, _SLOWEST_CPU_BYTES_PER_S = 1e9, 5e9
_HBM_TO_DRAM = 4  # At the least, for a card whose own rate is not known.
# A GPU engine spins one core while it waits. More than that is arithmetic on the CPU.
_COMPUTING_CORES = (1.5, 2.5)
# Below these, the work cannot be on this GPU.
_WORKING_BUSY_SHARES, _WORKING_BANDWIDTH_SHARES = (0.01, 0.04), (0, 0.005)
# Stock engines keep a GPU 88 to 97% busy, and the fixed cost of a layer includes those gaps.
_WAITING_BUSY_SHARES = (0.85, 0.6)
# Few stock engines take half as long again as the cost model expects, and hardly any take twice as long.
_SLOWER_THAN_STOCK = (1.5, 2)
# Beside a process whose share of the GPU is not known, what exceeds the model's usual error may be its work.
SLOWER_BESIDE_A_NEIGHBOUR = (1.25, 1.5)
_SLOWER_THAN_USUAL = 1.15  # Undisturbed steps differ by a few percent, and the context's cost is fitted.
_BATCH_COST_DOUBT = 2.7  # A batch's own cost differs by this factor between engines.


class Waits(NamedTuple):
    """The shares in which the GPU waited: for weights over PCIe, for layers on the CPU, for launches."""

    streaming: float = 0
    offload: float = 0
    host: float = 0


class Kernels(NamedTuple):
    """The shares of the rest of a lone step. `excess` is what no stock engine would have needed."""

    reading: float = 0
    fixed: float = 0
    exchange: float = 0  # For the whole batch.
    excess: float = 0


@remembered
def waits(interval: PhaseInterval) -> Waits:
    if interval.conditions.processor != "gpu":
        return Waits()
    steady = 1 - interval.disturbed
    streaming = _streaming(interval, steady)
    offload = clamp(_offload(interval) * steady, 0, steady - streaming)
    return Waits(
        streaming,
        offload,
        clamp(_host(interval) * (steady + interval.batched), 0, steady - streaming - offload),
    )


@remembered
def kernels(interval: PhaseInterval) -> Kernels:
    used = bandwidth(interval) if interval.device else None
    if used is None or interval.device is None or not (sure := _trust(interval, used)):
        return Kernels()
    share, step_s = max(1 - interval.disturbed - sum(waits(interval)), 0), interval.step_s
    device = interval.device.without_offload
    if not step_s:  # The counter alone says for how long memory was at work.
        return Kernels(reading=sure * share * clamp(used.bytes_per_s / device.attained_bytes_per_s))
    step, kernels_s = replace(as_read(interval), exchanged_tokens=interval.step.batch), share * step_s
    ordinary_s = modelled_s = explained_s(interval, kernels_s, step, device)
    if usual := usual_step_s(interval, step):
        ordinary_s -= max(modelled_s - usual.high * _SLOWER_THAN_USUAL, 0) * interval.trust_in_usual
    cost = observed_cost(ordinary_s, step, device)
    if (gpu := interval.conditions.gpu) and gpu.has_unmeasured_neighbour:
        sure *= 1 - ramp(kernels_s / step_cost(step, device).total_s, *SLOWER_BESIDE_A_NEIGHBOUR)
    parts_s = cost.hbm_s, cost.fixed_s + cost.batch_s, cost.exchange_s, kernels_s - modelled_s
    return Kernels(*(sure * one / step_s for one in parts_s))


def batching(interval: PhaseInterval) -> float:
    """The share that other sequences add to the kernels. Their exchanges and the host's work are apart."""
    step_s, device, step = interval.left_step_s, interval.device, interval.step
    if not (interval.other_sequences and step_s and device):
        return 0
    most = 1 - interval.own_step.batch / step.batch
    if not interval.facts.step_bytes:
        return interval.lost_share(0, 0, most)
    modelled_s = step_s if device.cpu_share else explained_s(interval, step_s, step, device)
    alone = replace(interval.own_step, exchanged_tokens=step.batch)
    added = (modelled_s - changed_cost(modelled_s, (step, device), (alone, device)).total_s) / step_s
    if usual := usual_step_s(interval, alone):
        seen = clamp(1 - usual.expected / step_s, 0, added * _BATCH_COST_DOUBT)
        added += interval.trust_in_usual * (seen - added)
    return interval.left * clamp(added, 0, most) * (1 - _host(interval))


def explained_s(interval: PhaseInterval, took_s: float, step: Step, device: Device) -> float:
    """The part of a step's time that the cost model accounts for."""
    gpu, stock_s = interval.conditions.gpu, step_cost(step, device).total_s
    slower = SLOWER_BESIDE_A_NEIGHBOUR if gpu and gpu.has_unmeasured_neighbour else _SLOWER_THAN_STOCK
    return took_s - (took_s - stock_s) * ramp(took_s / stock_s, *slower)


def usual_step_s(interval: PhaseInterval, step: Step) -> Estimate | None:
    """By the baseline, which is of a lone call."""
    device, own = interval.device, interval.own_step
    if not (interval.usual_s and device and interval.facts.step_bytes):
        return None
    after = replace(own, batch=step.batch, exchanged_tokens=step.exchanged_tokens)
    return changed_step_s(interval.usual_s / interval.steps, (own, device), (after, device))


def learnt_share(interval: PhaseInterval) -> float | None:
    """Of the card's bandwidth, where a lone decode shows it: it is mostly bytes, and nothing is amiss."""
    device, gpu, call, step_s = interval.device, interval.conditions.gpu, interval.call, interval.step_s
    if not (device and gpu and call and step_s and interval.facts.step_bytes) or interval.phase != "decode":
        return None
    device, step = replace(device, learnt_share=None), interval.own_step
    if gpu.shared or call.drafted or any(waits(interval)) or may_hide_a_batch(interval):
        return None
    is_ordinary = explained_s(interval, step_s, step, device) == step_s
    return attained_share(step_s, step, device) if is_ordinary else None


def savings(interval: PhaseInterval, device: Device, weights: float = 1) -> dict[int, Estimate]:
    """What a decode would save on these GPUs, with this ratio of its weights' bytes."""
    expected, low, high = changed(interval, _scaled(interval.step, weights), device)
    return {interval.index: Estimate(*((1 - interval.stalled) * (1 - one) for one in (expected, high, low)))}


def changed(interval: PhaseInterval, after: Step, device: Device) -> Estimate:
    """A step's time after a change, over its time now. Waits do not shrink as kernels do."""
    step_s, waited = interval.working_step_s, waits(interval)
    if not (step_s and interval.device and interval.facts.step_bytes):
        return Estimate(1, 1, 1)
    outside, host = (one / (1 - interval.stalled) for one in (waited.streaming + waited.offload, waited.host))
    on_gpu = max(1 - outside - host, 0)

    # The GPU has room for as many bytes as it holds now, so smaller weights move in.
    size = after.weight_bytes / interval.step.weight_bytes
    by_its_time = waited.offload * step_s * _SLOWEST_CPU_BYTES_PER_S / interval.step.weight_bytes
    missing = clamp(max(_share_on_cpu(interval), by_its_time) + _streamed_share(interval))
    still_missing = max(1 - (1 - missing) / size, 0) if size < 1 else missing
    outside_ratio = size * still_missing / missing if missing else 1

    def resident(step: Step, gpus: Device, share_on_cpu: float) -> tuple[Step, Device]:
        return _scaled(step, 1 - share_on_cpu), gpus.without_offload

    cpu_share = interval.device.cpu_share
    before = resident(interval.step, interval.device, cpu_share)
    then = resident(after, device, cpu_share * still_missing / missing if missing else 0)
    expected, low, high = (one / step_s - on_gpu for one in changed_step_s(on_gpu * step_s, before, then))
    # While the host sets the pace, launches overlap kernels, and shorter kernels may gain nothing.
    expected, high = (change * (1 - host) if change < 0 else change for change in (expected, high))
    return Estimate(*(1 + outside * (outside_ratio - 1) + change for change in (expected, low, high)))


@remembered
def bandwidth(interval: PhaseInterval) -> Bandwidth | None:
    """What the whole batch drew while the engine was working."""
    return interval.bandwidth(interval.working_step_s)


def as_read(interval: PhaseInterval) -> Step:
    """A lone step, with the bytes that the GPU read: by its counter, where it has one."""
    own, used, step_s = interval.own_step, bandwidth(interval), interval.working_step_s
    if used is None or used.source != "measured" or not step_s:
        return _scaled(own, 1 - (interval.device.cpu_share if interval.device else 0))
    counted_bytes = used.bytes_per_s * step_s
    if not own.weight_bytes:
        return replace(own, facts=replace(own.facts, step_bytes=max(round(counted_bytes), 1)))
    own_bytes = counted_bytes * own.size_bytes / interval.step.size_bytes
    return _scaled(own, (own_bytes - own.kv_bytes) / own.weight_bytes)


def may_hide_a_batch(interval: PhaseInterval) -> bool:
    """Other processes' calls may fill the engine's other slots, and only its metrics would show them."""
    return (interval.facts.slots or 1) > 1 and interval.conditions.load.running is None


def crossing_bytes(interval: PhaseInterval) -> float:
    """What went into the GPU for each step."""
    gpu = interval.conditions.gpu
    return (gpu.pcie_rx_bytes_per_s or 0) * (interval.step_s or 0) if gpu else 0


def _streamed_share(interval: PhaseInterval) -> float:
    """The share of a step's weights that cross PCIe."""
    weight_bytes = interval.step.weight_bytes
    return clamp(_is_streaming(interval) * crossing_bytes(interval) / weight_bytes) if weight_bytes else 0


def _scaled(step: Step, factor: float) -> Step:
    return step if factor == 1 else replace(step, facts=step.facts.with_weights_scaled(max(factor, 1e-3)))


def _trust(interval: PhaseInterval, used: Bandwidth) -> float:
    gpu, call = interval.conditions.gpu, interval.call
    steps_are_tokens = call and call.drafted and interval.steps >= (call.output_tokens or 0) - 1
    if gpu is None or (steps_are_tokens and used.source == "derived"):
        return 0
    working = 1 if gpu.busy is None else ramp(gpu.busy, *_WORKING_BUSY_SHARES)
    return used.plausible * working * ramp(used.share or 0, *_WORKING_BANDWIDTH_SHARES)


def _is_streaming(interval: PhaseInterval) -> float:
    """Judged by the bytes that cross in each step: a virtualised link is full far below its rating."""
    gpu = interval.conditions.gpu
    if gpu is None or not gpu.pcie_rx_bytes_per_s or gpu.shared or gpu.unified:
        return 0
    least_bytes = max(_STREAMED_STEP_BYTES, _STREAMED_WEIGHT_SHARE * (interval.facts.step_bytes or 0))
    one_way = ramp((gpu.pcie_tx_bytes_per_s or 0) / gpu.pcie_rx_bytes_per_s, *_OUT_TO_IN_RATIOS)
    return ramp(crossing_bytes(interval), least_bytes / 2, least_bytes) * one_way


def _streaming(interval: PhaseInterval, steady: float) -> float:
    """A copy counts as a kernel on some drivers, so the cost model gives the time, and not `busy`."""
    if not (sure := _is_streaming(interval)) or not interval.step_s:
        return 0
    resident_s = step_cost(interval.own_step, interval.device).total_s if interval.device else 0
    most_s = crossing_bytes(interval) / _SLOWEST_LINK_BYTES_PER_S
    return sure * clamp(steady - resident_s / interval.step_s, 0, most_s / interval.step_s)


def _may_offload(interval: PhaseInterval) -> bool:
    """Other engines upload what does not fit, and a unified memory has no slower side."""
    gpu = interval.conditions.gpu
    return interval.engine.offloads_to_cpu and not (gpu and gpu.unified)


def _share_on_cpu(interval: PhaseInterval) -> float:
    """The share of all weights on the CPU. It is a lower bound where it comes from GPU memory use."""
    return 1 - (interval.conditions.gpu_share or 1) if _may_offload(interval) else 0


def _cpu_computes(interval: PhaseInterval) -> float:
    """A large cache can fill the GPU's memory and hide that layers are missing. Busy cores show it."""
    unreported = _may_offload(interval) and interval.facts.gpu_share is None
    return ramp(interval.conditions.cpu.engine_cores or 0, *_COMPUTING_CORES) if unreported else 0


def _offload(interval: PhaseInterval) -> float:
    """The share of an undisturbed step in which the GPU waited for layers on the CPU."""
    gpu, on_cpu, step_s = interval.conditions.gpu, _share_on_cpu(interval), interval.steady_step_s
    weight_bytes = interval.own_step.weight_bytes
    if gpu and gpu.busy is not None and not gpu.shared:
        # The GPU and the CPU take turns, so the CPU has the time in which the GPU was idle.
        most = on_cpu * (weight_bytes / _SLOWEST_CPU_BYTES_PER_S / step_s if weight_bytes and step_s else 10)
        idle = 1 - gpu.busy
        by_cores = idle * _cpu_computes(interval) * ramp(gpu.busy, *_WAITING_BUSY_SHARES)
        return max(min(idle, most), by_cores * ramp(gpu.busy, *_WORKING_BUSY_SHARES))
    if interval.device and weight_bytes and step_s:
        device = interval.device
        return device.cpu_share and observed_cost(step_s, interval.own_step, device).dram_s / step_s
    return _HBM_TO_DRAM * on_cpu / (_HBM_TO_DRAM * on_cpu + 1 - on_cpu)


def _host(interval: PhaseInterval) -> float:
    gpu = interval.conditions.gpu
    if gpu is None or gpu.busy is None:
        return 0
    used = bandwidth(interval)
    # The driver's figure lags, and the GPU cannot have idled while it was reading the weights.
    idle = min(1 - gpu.busy, 1 - ((used and used.share) or 0))
    waiting = ramp(gpu.busy, *_WAITING_BUSY_SHARES) * ramp(gpu.busy, *_WORKING_BUSY_SHARES)
    return idle * waiting * _is_resident(interval)


def _is_resident(interval: PhaseInterval) -> float:
    """A GPU also idles while it waits for weights, or for layers on the CPU. Both must be ruled out."""
    gpu, gpu_share = interval.conditions.gpu, interval.conditions.gpu_share
    if gpu is None or gpu.unified:
        return gpu is not None
    if gpu.pcie_rx_bytes_per_s is None or not interval.step_s:
        engine, facts = interval.engine, interval.facts
        told = engine.claims_memory_at_start and COMPLETE in facts.settings  # Only a flag makes it offload.
        return 1 if told and not engine.count("gpu_layers", facts) else ramp(facts.gpu_share or 0, 0.95, 1)
    if gpu_share is None and interval.engine.offloads_to_cpu:
        return 0
    return ramp(gpu_share or 1, 0.95, 1) * (1 - _is_streaming(interval)) * (1 - _cpu_computes(interval))
