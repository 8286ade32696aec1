"""Divides a decode step on a GPU: first the time in which the GPU waited, then the time of its kernels.

Every figure named a share is of the span's own time, unless it says otherwise.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from meshtrace.diagnosis.stretch import Bandwidth, Stretch
from meshtrace.performance.estimate import Estimate
from meshtrace.performance.shares import clamp, ramp
from meshtrace.performance.step_cost import Device, Step, changed_step_s, observed_cost, step_cost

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


class Waits(NamedTuple):
    """The shares in which the GPU waited: for weights over PCIe, for layers on the CPU, for launches."""

    streaming: float = 0
    offload: float = 0
    host: float = 0


class Kernels(NamedTuple):
    """The shares of the rest of a lone step. `excess` is what no stock engine would have needed."""

    reading: float = 0
    fixed: float = 0
    excess: float = 0


def waits(stretch: Stretch) -> Waits:
    if stretch.conditions.processor != "gpu":
        return Waits()
    steady = 1 - stretch.disturbed
    streaming = _streaming(stretch, steady)
    offload = clamp(_offload(stretch) * steady, 0, steady - streaming)
    return Waits(streaming, offload, clamp(_host(stretch, steady), 0, steady - streaming - offload))


def kernels(stretch: Stretch) -> Kernels:
    used = bandwidth(stretch) if stretch.device else None
    if used is None or stretch.device is None or not (sure := _trust(stretch, used)):
        return Kernels()
    share, step_s = max(1 - stretch.disturbed - sum(waits(stretch)), 0), stretch.step_s
    device = replace(stretch.device, cpu_share=0)
    if not step_s:  # The counter alone says for how long memory was at work.
        return Kernels(reading=sure * share * clamp(used.bytes_per_s / device.attained_bytes_per_s))
    step, kernels_s = as_read(stretch), share * step_s
    stock_s = step_cost(step, device).total_s
    excess_s = (kernels_s - stock_s) * ramp(kernels_s / stock_s, *_SLOWER_THAN_STOCK)
    cost = observed_cost(kernels_s - excess_s, step, device)
    return Kernels(*(sure * one / step_s for one in (cost.hbm_s, cost.fixed_s + cost.batch_s, excess_s)))


def changed(stretch: Stretch, after: Step, device: Device) -> Estimate:
    """A step's time after a change, over its time now. Waits do not shrink as kernels do."""
    step_s, waited = working_step_s(stretch), waits(stretch)
    if not (step_s and stretch.device and stretch.facts.step_bytes):
        return Estimate(1, 1, 1)
    outside, host = (one / (1 - stretch.stalled) for one in (waited.streaming + waited.offload, waited.host))
    on_gpu = max(1 - outside - host, 0)

    # The GPU has room for as many bytes as it holds now, so smaller weights move in.
    size = after.weight_bytes / stretch.step.weight_bytes
    by_its_time = waited.offload * step_s * _SLOWEST_CPU_BYTES_PER_S / stretch.step.weight_bytes
    missing = clamp(max(_share_on_cpu(stretch), by_its_time) + _streamed_share(stretch))
    still_missing = max(1 - (1 - missing) / size, 0) if size < 1 else missing
    outside_ratio = size * still_missing / missing if missing else 1

    def resident(step: Step, gpus: Device, share_on_cpu: float) -> tuple[Step, Device]:
        return _scaled(step, 1 - share_on_cpu), replace(gpus, cpu_share=0)

    cpu_share = stretch.device.cpu_share
    before = resident(stretch.step, stretch.device, cpu_share)
    then = resident(after, device, cpu_share * still_missing / missing if missing else 0)
    expected, low, high = (one / step_s - on_gpu for one in changed_step_s(on_gpu * step_s, before, then))
    # While the host sets the pace, launches overlap kernels, and shorter kernels may gain nothing.
    expected, high = (change * (1 - host) if change < 0 else change for change in (expected, high))
    return Estimate(*(1 + outside * (outside_ratio - 1) + change for change in (expected, low, high)))


def working_step_s(stretch: Stretch) -> float | None:
    return stretch.step_s and stretch.step_s * (1 - stretch.stalled)


def bandwidth(stretch: Stretch) -> Bandwidth | None:
    """What the whole batch drew while the engine was working."""
    return stretch.bandwidth(working_step_s(stretch))


def as_read(stretch: Stretch) -> Step:
    """A lone step, with the bytes that the GPU read: by its counter, where it has one."""
    own, used, step_s = stretch.own_step, bandwidth(stretch), working_step_s(stretch)
    if used is None or used.source != "measured" or not step_s:
        return _scaled(own, 1 - (stretch.device.cpu_share if stretch.device else 0))
    counted_bytes = used.bytes_per_s * step_s
    if not own.weight_bytes:
        return replace(own, facts=replace(own.facts, step_bytes=max(round(counted_bytes), 1)))
    own_bytes = counted_bytes * own.size_bytes / stretch.step.size_bytes
    return _scaled(own, (own_bytes - own.kv_bytes) / own.weight_bytes)


def may_hide_a_batch(stretch: Stretch) -> bool:
    """Other processes' calls may fill the engine's other slots, and only its metrics would show them."""
    return (stretch.facts.slots or 1) > 1 and stretch.conditions.load.running is None


def crossing_bytes(stretch: Stretch) -> float:
    """What went into the GPU for each step."""
    gpu = stretch.conditions.gpu
    return (gpu.pcie_rx_bytes_per_s or 0) * (stretch.step_s or 0) if gpu else 0


def _streamed_share(stretch: Stretch) -> float:
    """Of a step's weights."""
    weight_bytes = stretch.step.weight_bytes
    return clamp(_is_streaming(stretch) * crossing_bytes(stretch) / weight_bytes) if weight_bytes else 0


def _scaled(step: Step, factor: float) -> Step:
    return replace(step, facts=step.facts.with_weights_scaled(max(factor, 1e-3)))


def _trust(stretch: Stretch, used: Bandwidth) -> float:
    gpu, call = stretch.conditions.gpu, stretch.call
    steps_are_tokens = call and call.drafted and stretch.steps >= (call.output_tokens or 0) - 1
    if gpu is None or (steps_are_tokens and used.source == "derived"):
        return 0
    working = 1 if gpu.busy is None else ramp(gpu.busy, *_WORKING_BUSY_SHARES)
    return used.plausible * working * ramp(used.share or 0, *_WORKING_BANDWIDTH_SHARES)


def _is_streaming(stretch: Stretch) -> float:
    """Judged by the bytes that cross in each step: a virtualised link is full far below its rating."""
    gpu = stretch.conditions.gpu
    if gpu is None or not gpu.pcie_rx_bytes_per_s or gpu.shared or gpu.unified:
        return 0
    least_bytes = max(_STREAMED_STEP_BYTES, _STREAMED_WEIGHT_SHARE * (stretch.facts.step_bytes or 0))
    one_way = ramp((gpu.pcie_tx_bytes_per_s or 0) / gpu.pcie_rx_bytes_per_s, *_OUT_TO_IN_RATIOS)
    return ramp(crossing_bytes(stretch), least_bytes / 2, least_bytes) * one_way


def _streaming(stretch: Stretch, steady: float) -> float:
    """A copy counts as a kernel on some drivers, so the cost model gives the time, and not `busy`."""
    if not (sure := _is_streaming(stretch)) or not stretch.step_s:
        return 0
    resident_s = step_cost(stretch.own_step, stretch.device).total_s if stretch.device else 0
    most_s = crossing_bytes(stretch) / _SLOWEST_LINK_BYTES_PER_S
    return sure * clamp(steady - resident_s / stretch.step_s, 0, most_s / stretch.step_s)


def _may_offload(stretch: Stretch) -> bool:
    """Other engines upload what does not fit, and a unified memory has no slower side."""
    gpu = stretch.conditions.gpu
    return stretch.engine.offloads_to_cpu and not (gpu and gpu.unified)


def _share_on_cpu(stretch: Stretch) -> float:
    """Of all the weights. Where it comes from the process's GPU memory, it is a lower bound."""
    return 1 - (stretch.conditions.gpu_share or 1) if _may_offload(stretch) else 0


def _cpu_computes(stretch: Stretch) -> float:
    """A large cache can fill the GPU's memory and hide that layers are missing. Busy cores show it."""
    unreported = _may_offload(stretch) and stretch.facts.gpu_share is None
    return ramp(stretch.conditions.cpu.engine_cores or 0, *_COMPUTING_CORES) if unreported else 0


def _offload(stretch: Stretch) -> float:
    """Of the steady step."""
    gpu, on_cpu, step_s = stretch.conditions.gpu, _share_on_cpu(stretch), stretch.steady_step_s
    weight_bytes = stretch.own_step.weight_bytes
    if gpu and gpu.busy is not None and not gpu.shared:
        # The GPU and the CPU take turns, so the CPU has the time in which the GPU was idle.
        most = on_cpu * (weight_bytes / _SLOWEST_CPU_BYTES_PER_S / step_s if weight_bytes and step_s else 10)
        idle = 1 - gpu.busy
        by_cores = idle * _cpu_computes(stretch) * ramp(gpu.busy, *_WAITING_BUSY_SHARES)
        return max(min(idle, most), by_cores * ramp(gpu.busy, *_WORKING_BUSY_SHARES))
    if stretch.device and weight_bytes and step_s:
        return observed_cost(step_s, stretch.own_step, stretch.device).dram_s / step_s
    return _HBM_TO_DRAM * on_cpu / (_HBM_TO_DRAM * on_cpu + 1 - on_cpu)


def _host(stretch: Stretch, steady: float) -> float:
    gpu = stretch.conditions.gpu
    if gpu is None or gpu.busy is None:
        return 0
    used = bandwidth(stretch)
    # The driver's figure lags, and the GPU cannot have idled while it was reading the weights.
    idle = min(1 - gpu.busy, 1 - ((used and used.share) or 0))
    waiting = ramp(gpu.busy, *_WAITING_BUSY_SHARES) * ramp(gpu.busy, *_WORKING_BUSY_SHARES)
    return steady * idle * waiting * _is_resident(stretch)


def _is_resident(stretch: Stretch) -> float:
    """A GPU also idles while it waits for weights, or for layers on the CPU. Both must be ruled out."""
    gpu, gpu_share = stretch.conditions.gpu, stretch.conditions.gpu_share
    if gpu is None or gpu.unified:
        return gpu is not None
    if gpu.pcie_rx_bytes_per_s is None or not stretch.step_s:
        return ramp(stretch.facts.gpu_share or 0, 0.95, 1)
    if gpu_share is None and stretch.engine.offloads_to_cpu:
        return 0
    return ramp(gpu_share or 1, 0.95, 1) * (1 - _is_streaming(stretch)) * (1 - _cpu_computes(stretch))
