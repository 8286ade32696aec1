"""What a prompt costs on a GPU: two operations for each weight and token, attention, and the exchanges."""

from __future__ import annotations

import re

from meshtrace.performance.step_cost import Step

# By specification: dense 16-bit matrix products with 32-bit sums, in 10^12 operations a second.
# The first pattern that matches counts. Laptop parts have these names too, and are slower.
_MATRIX_RATES = {
    r"B200": 2250,
    r"H100.(PCIE)": 756,
    r"H[12]00.NVL": 835,
    r"G?H[12]00": 989,
    r"H20": 148,
    r"A100": 312,
    r"A40|RTX.A6000": 150,
    r"A30": 165,
    r"A10": 125,
    r"A10G": 70,
    r"L40S|RTX.6000.ADA": 362,
    r"L40": 181,
    r"L4|L20": 120,
    r"T4": 65,
    r"V100": 125,
    r"RTX.5090": 210,
    r"RTX.5080": 113,
    r"RTX.4090": 165,
    r"RTX.4080": 100,
    r"RTX.3090": 71,
    r"RTX.3060(?!.TI)": 25,
    r"MI3(00|25)X": 1307,
}


def matrix_operations_per_s(card_name: str) -> float | None:
    name = card_name.upper()
    if "LAPTOP" in name:
        return None
    return next(
        (1e12 * rate for card, rate in _MATRIX_RATES.items() if re.search(rf"\b({card})\b", name)), None
    )


def token_operations(step: Step) -> float:
    """For one prompt token, which attends to `step.context_tokens` others."""
    facts = step.facts
    attended = facts.kv_bytes(step.context_tokens) / facts.kv_bytes(1) if facts.kv_bytes(1) else 0
    return 2 * step.active_weights + 4 * step.layers * step.width * attended
