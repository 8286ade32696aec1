"""What a vendor's source of GPU readings is."""

from __future__ import annotations

from collections.abc import Callable, Collection

from meshtrace.hardware.source import Source


class GpuSource(Source):
    """`read` gives `gpus`, which the sampler joins with those of the other vendors."""

    library: str | None = None  # The module that `open` imports.
    remedy: str  # For a driver that is there, but gives no readings.
    engine_pids: Callable[[], Collection[int]] = staticmethod(tuple)  # Slow readings are for their GPUs.
