"""The GPUs that a plan can name."""

from __future__ import annotations

from meshtrace.errors import InputError
from meshtrace.hardware.gpu import parts

CARDS = parts.PARTS


def find(name: str) -> str:
    if card := parts.named(name):
        return card
    if near := parts.like(name):
        raise InputError(f"does {name!r} mean {' or '.join(near)}?")
    raise InputError(
        f"the device {name!r} is not known. Describe it with --memory and --bandwidth, "
        f"or name one of: cpu, {', '.join(CARDS)}"
    )
