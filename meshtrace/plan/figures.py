"""Every figure of a plan says what it rests on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from meshtrace.json_fields import Json

Basis = Literal["measured", "spec", "given", "assumed", "estimate"]


@dataclass(frozen=True)
class Figure:
    value: float
    basis: Basis


def given_or(given: float | None, assumed: float) -> Figure:
    return Figure(given, "given") if given else Figure(assumed, "assumed")


def plain_estimate(value: float | None, unit: str) -> Json | None:
    return plain(Figure(value, "estimate") if value else None, unit)


def plain(figure: Figure | None, unit: str) -> Json | None:
    if figure is None:
        return None
    value = round(figure.value) if unit == "By" else figure.value
    return {"value": value, "unit": unit, "basis": figure.basis}
