"""What crossed the network and the bus while a model was loaded."""

from __future__ import annotations

from meshtrace.diagnosis.readings.placement import Placement
from meshtrace.diagnosis.readings.window import Window
from meshtrace.performance.shares import ramp
from meshtrace.records.conditions import Transfer
from meshtrace.records.model import ModelFacts
from meshtrace.units import NS_PER_S

# Slower traffic than this is the host's background, not a model being fetched.
_DOWNLOAD_BYTES_PER_S = 1e6
_DOWNLOAD_SHARE_OF_MODEL = 0.25
_DOWNLOAD_BYTES = 50e6  # Where the model's size is unknown: the smallest useful models are larger.
# A load that feeds the GPU more slowly than even a virtualised link can is waiting for the disk or the CPU.
_SLOWEST_LINK_BYTES_PER_S = 4e9


def download(window: Window, facts: ModelFacts) -> Transfer | None:
    """Traffic as large as a model's."""
    busy_s = total_bytes = 0.0
    for before, after, inside_s in window.ticks:
        if before.network_rx_bytes is None or after.network_rx_bytes is None:
            continue
        rate = (
            max(after.network_rx_bytes - before.network_rx_bytes, 0) * NS_PER_S / (after.at_ns - before.at_ns)
        )
        busy_s += inside_s * ramp(rate, _DOWNLOAD_BYTES_PER_S / 2, _DOWNLOAD_BYTES_PER_S)
        total_bytes += rate * inside_s
    least_bytes = facts.stored_bytes * _DOWNLOAD_SHARE_OF_MODEL if facts.stored_bytes else _DOWNLOAD_BYTES
    seconds = busy_s * ramp(total_bytes, least_bytes / 2, least_bytes)
    return Transfer(seconds / window.duration_s, total_bytes / busy_s) if seconds else None


def upload(window: Window, placement: Placement, *, has_a_call: bool) -> Transfer | None:
    """The time in which the bus into one of the engine's GPUs was occupied."""
    uuids = {gpu.uuid for gpu in placement.gpus} if placement.gpus or has_a_call else _filled_gpus(window)
    ceilings = window.readings.ceilings.pcie_bytes_per_s
    busy_s = total_bytes = 0.0
    for _, after, inside_s in window.ticks:
        rates = {gpu.uuid: gpu.pcie_rx_bytes_per_s or 0 for gpu in after.gpus if gpu.uuid in uuids}
        shares = (rate / ceilings.get(uuid, _SLOWEST_LINK_BYTES_PER_S) for uuid, rate in rates.items())
        busy_s += inside_s * min(max(shares, default=0), 1)
        total_bytes += inside_s * sum(rates.values())
    return Transfer(busy_s / window.duration_s, total_bytes / busy_s) if busy_s else None


def _filled_gpus(window: Window) -> set[str]:
    """A bare `model_load` marker names no device: its GPUs are those whose memory grew meanwhile."""
    process = window.engine_process
    before = {gpu.uuid: gpu.memory_used_bytes for gpu in window.ticks[0][0].gpus}
    return {
        gpu.uuid
        for gpu in window.ticks[-1][1].gpus
        if not gpu.process_bytes or process is None or process.accelerated is not False
        if (gpu.memory_used_bytes or 0) > (before.get(gpu.uuid) or 0)
    }
