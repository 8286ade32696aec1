"""Checks what the app tells `model_call` about its model."""

from __future__ import annotations

import re
from numbers import Real

from meshtrace import faults

_DEVICE = re.compile(r"cpu|cuda(:\d+)?|(GPU|MIG)-[\w/-]+")
_BARE_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")  # As torch prints it.


@faults.guarded
def declared_facts(weight_bytes: object, device: object) -> dict[str, object]:
    step_bytes = None
    if isinstance(weight_bytes, Real) and 1 <= float(weight_bytes) < 1e15:
        step_bytes = round(float(weight_bytes))
    elif weight_bytes is not None:
        faults.warn_once(
            "weight_bytes", f"weight_bytes must be a positive number, not {weight_bytes!r}; it is ignored"
        )

    name = None if device is None else str(device)
    if name is not None and _BARE_UUID.fullmatch(name):
        name = f"GPU-{name}"
    if name is not None and not _DEVICE.fullmatch(name):
        faults.warn_once(
            "device", f'device must be "cpu", "cuda:N" or a GPU\'s UUID, not {name!r}; it is ignored'
        )
        name = None
    return {"weight_bytes": step_bytes, "device": name}
