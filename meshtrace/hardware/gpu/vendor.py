"""What a vendor's source of GPU readings is."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from meshtrace.hardware.host.processes import name_of
from meshtrace.hardware.source import Source


class GpuSource(Source):
    """`read` gives `gpus`, which the sampler joins with those of the other vendors."""

    remedy: str  # For a driver that is there, but gives no readings.
    engine_pids: Callable[[], Collection[int]] = staticmethod(tuple)  # Slow readings are for their GPUs.

    def cuda_order(self, environment: Mapping[str, str]) -> list[str]:
        """The UUIDs of "cuda:0" and on, in a process with this environment."""
        return []


def process_names(pids: Collection[int]) -> dict[int, str] | None:
    """Only where several share a GPU. A command line may hold secrets, so none is read."""
    return {pid: name for pid in pids if (name := name_of(pid))} if len(pids) > 1 else None
