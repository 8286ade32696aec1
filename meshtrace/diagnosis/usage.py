"""The hardware figures that go out with every request, whichever phase bound it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from meshtrace.diagnosis.account import Account
from meshtrace.diagnosis.readings.window import Window, mean
from meshtrace.records.hardware import Readings
from meshtrace.records.timeline import IN_PROCESS
from meshtrace.records.verdict import Usage

_HOST_RATES = (
    ("cpu_busy", "{core}", "cpu_busy_s"),
    ("cpu_pressure", "1", "cpu_pressure_s"),
    ("memory_pressure", "1", "memory_pressure_s"),
    ("io_pressure", "1", "io_pressure_s"),
    ("network_rx", "By/s", "network_rx_bytes"),
    ("network_tx", "By/s", "network_tx_bytes"),
)
_GPU_MEANS = (
    ("hbm_used", "By", "memory_used_bytes"),
    ("gpu_busy", "1", "busy"),
    ("hbm_busy", "1", "memory_busy"),
    ("pcie_rx", "By/s", "pcie_rx_bytes_per_s"),
    ("pcie_tx", "By/s", "pcie_tx_bytes_per_s"),
)


def usage(account: Account, readings: Mapping[str, Readings]) -> tuple[Usage, ...]:
    """Figures of the host that decoded, else of the app's own host."""
    decode = max(account.in_phase("decode"), key=lambda interval: interval.critical_s, default=None)
    seen = decode if decode and decode.conditions.sight != "hidden" else None
    host = readings.get(seen.model[0] if seen else IN_PROCESS)
    if host is None:
        return ()
    # Where it is known which GPUs the engine uses, the others are somebody else's.
    gpu = seen and seen.conditions.gpu
    uuids = gpu.uuids if gpu else () if seen and seen.conditions.processor == "cpu" else None
    root = account.timeline.root
    figures = list(_averages(Window(host, [(root.start_ns, root.end_ns)]), uuids))
    used = seen.bandwidth(seen.step_s) if seen else None
    if used and used.plausible:
        device = ",".join(uuids or ("host",))
        figures += [Usage(one.name, device, one.value, one.unit, one.source) for one in used.evidence()]
    return tuple(figures)


def _averages(window: Window, uuids: Collection[str] | None) -> Iterator[Usage]:
    samples = window.around
    if not samples:
        return
    gpus = [gpu for gpu in samples[-1].gpus if uuids is None or gpu.uuid in uuids]
    for name, unit, counter in _HOST_RATES:
        if (value := window.host_rate(counter)) is not None:
            yield Usage(name, "host", value, unit, "measured")
    if (value := mean(sample.ram_used_bytes for sample in samples)) is not None:
        yield Usage("ram_used", "host", value, "By", "measured")
        yield Usage(
            "ram_peak", "host", max(sample.ram_used_bytes or 0 for sample in samples), "By", "measured"
        )
    if link := samples[-1].network_link_bytes_per_s:
        yield Usage("network_ceiling", "host", link, "By/s", "spec")
    for uuid, link in ((gpu.uuid, gpu.link_bytes_per_s) for gpu in gpus):
        if measured := window.readings.ceilings.pcie_bytes_per_s.get(uuid):
            yield Usage("pcie_ceiling", uuid, measured, "By/s", "measured")
        elif link:
            yield Usage("pcie_ceiling", uuid, link, "By/s", "spec")
        readings = [gpu for sample in samples for gpu in sample.gpus if gpu.uuid == uuid]
        if peak := max((reading.memory_used_bytes or 0 for reading in readings), default=0):
            yield Usage("hbm_peak", uuid, peak, "By", "measured")
        for name, unit, figure in _GPU_MEANS:
            if (value := mean(getattr(reading, figure) for reading in readings)) is not None:
                yield Usage(name, uuid, value, unit, "measured")
