"""The hardware figures that go out with every request, whichever phase bound it."""

from __future__ import annotations

from collections.abc import Iterator
from operator import attrgetter

from meshtrace.diagnosis.bandwidth import decode_bandwidth
from meshtrace.diagnosis.case import Case
from meshtrace.diagnosis.window import Window, mean
from meshtrace.records import IN_PROCESS, Usage

_HOST_RATES = (
    ("cpu_busy", "{core}", attrgetter("cpu_busy_s")),
    ("cpu_pressure", "1", attrgetter("cpu_pressure_s")),
    ("memory_pressure", "1", attrgetter("memory_pressure_s")),
    ("io_pressure", "1", attrgetter("io_pressure_s")),
    ("network_rx", "By/s", attrgetter("network_rx_bytes")),
    ("network_tx", "By/s", attrgetter("network_tx_bytes")),
)
_GPU_MEANS = (
    ("hbm_used", "By", "memory_used_bytes"),
    ("gpu_busy", "1", "busy"),
    ("hbm_busy", "1", "memory_busy"),
    ("pcie_rx", "By/s", "pcie_rx_bytes_per_s"),
    ("pcie_tx", "By/s", "pcie_tx_bytes_per_s"),
)


def usage(case: Case) -> tuple[Usage, ...]:
    """Figures of the host that decoded, else of the app's own host."""
    decode = case.work_in("decode") if "decode" in case.phases_ns else None
    readings = decode.window.readings if decode and decode.window else case.readings.get(IN_PROCESS)
    if readings is None:
        return ()
    root = case.timeline.root
    figures = list(_host_usage(Window(readings, [(root.start_ns, root.end_ns)])))
    used = decode_bandwidth(decode) if decode else None
    if used and not used.impossible:
        figures += [Usage(e.name, used.device, e.value, e.unit, e.source) for e in used.evidence()]
    return tuple(figures)


def _host_usage(window: Window) -> Iterator[Usage]:
    samples = window.around()
    if not samples:
        return
    for name, unit, counter in _HOST_RATES:
        if (value := window.per_second(counter)) is not None:
            yield Usage(name, "host", value, unit, "measured")
    if (value := mean(sample.ram_used_bytes for sample in samples)) is not None:
        yield Usage("ram_used", "host", value, "By", "measured")
    for uuid in (gpu.uuid for gpu in samples[-1].gpus):
        readings = [gpu for sample in samples for gpu in sample.gpus if gpu.uuid == uuid]
        for name, unit, figure in _GPU_MEANS:
            if (value := mean(getattr(reading, figure) for reading in readings)) is not None:
                yield Usage(name, uuid, value, unit, "measured")
