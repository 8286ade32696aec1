"""The hardware figures that go out with every request, whichever phase bound it."""

from __future__ import annotations

from collections.abc import Mapping

from meshtrace.diagnosis.account import Account
from meshtrace.diagnosis.readings.host_usage import host_usage
from meshtrace.diagnosis.readings.window import Window
from meshtrace.records.hardware import Readings
from meshtrace.records.timeline import IN_PROCESS
from meshtrace.records.verdict import Usage


def usage(account: Account, readings: Mapping[str, Readings]) -> tuple[Usage, ...]:
    """Figures of the host that decoded, else of the app's own host."""
    decode = max(account.in_phase("decode"), key=lambda stretch: stretch.critical_s, default=None)
    seen = decode if decode and decode.conditions.sight != "hidden" else None
    host = readings.get(seen.model[0] if seen else IN_PROCESS)
    if host is None:
        return ()
    # Where it is known which GPUs the engine uses, the others are somebody else's.
    gpu = seen and seen.conditions.gpu
    uuids = gpu.uuids if gpu else () if seen and seen.conditions.processor == "cpu" else None
    root = account.timeline.root
    figures = list(host_usage(Window(host, [(root.start_ns, root.end_ns)]), uuids))
    used = seen.bandwidth(seen.step_s) if seen else None
    if used and used.plausible:
        device = ",".join(uuids or ("host",))
        figures += [Usage(one.name, device, one.value, one.unit, one.source) for one in used.evidence()]
    return tuple(figures)
