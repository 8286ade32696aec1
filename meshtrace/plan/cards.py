"""The GPUs that a plan can name."""

from __future__ import annotations

import re

from meshtrace.errors import InputError

# From the makers' data sheets: memory in GB, its bandwidth in GB/s, and the link to the host one way in GB/s.
# A GPU that shares the host's memory has no link.
CARDS: dict[str, tuple[float, float, float]] = {
    "P40": (24, 346, 15.8),
    "P100": (16, 732, 15.8),
    "V100-16GB": (16, 900, 15.8),
    "V100-32GB": (32, 900, 15.8),
    "T4": (16, 320, 15.8),
    "A2": (16, 200, 15.8),
    "A10": (24, 600, 31.5),
    "A10G": (24, 600, 31.5),
    "A30": (24, 933, 31.5),
    "A40": (48, 696, 31.5),
    "A100-40GB": (40, 1555, 31.5),
    "A100-80GB": (80, 2039, 31.5),
    "A100-PCIe-80GB": (80, 1935, 31.5),
    "L4": (24, 300, 31.5),
    "L20": (48, 864, 31.5),
    "L40": (48, 864, 31.5),
    "L40S": (48, 864, 31.5),
    "H20": (96, 4000, 63),
    "H100-NVL": (94, 3900, 63),
    "H100-PCIe": (80, 2000, 63),
    "H100-SXM": (80, 3350, 63),
    "H200": (141, 4800, 63),
    "GH200": (96, 4000, 450),
    "B200": (180, 7700, 63),
    "GB10": (128, 273, 0),
    "RTX-A4000": (16, 448, 31.5),
    "RTX-A5000": (24, 768, 31.5),
    "RTX-A6000": (48, 768, 31.5),
    "RTX-4000-Ada": (20, 360, 31.5),
    "RTX-5000-Ada": (32, 576, 31.5),
    "RTX-6000-Ada": (48, 960, 31.5),
    "RTX-PRO-6000": (96, 1792, 63),
    "RTX-2080-Ti": (11, 616, 15.8),
    "RTX-3060": (12, 360, 31.5),
    "RTX-3060-Ti": (8, 448, 31.5),
    "RTX-3070": (8, 448, 31.5),
    "RTX-3080": (10, 760, 31.5),
    "RTX-3080-Ti": (12, 912, 31.5),
    "RTX-3090": (24, 936, 31.5),
    "RTX-3090-Ti": (24, 1008, 31.5),
    "RTX-4060": (8, 272, 15.8),
    "RTX-4060-Ti": (8, 288, 15.8),
    "RTX-4060-Ti-16GB": (16, 288, 15.8),
    "RTX-4070": (12, 504, 31.5),
    "RTX-4070-SUPER": (12, 504, 31.5),
    "RTX-4070-Ti": (12, 504, 31.5),
    "RTX-4070-Ti-SUPER": (16, 672, 31.5),
    "RTX-4080": (16, 717, 31.5),
    "RTX-4080-SUPER": (16, 736, 31.5),
    "RTX-4090": (24, 1008, 31.5),
    "RTX-5060-Ti": (8, 448, 31.5),
    "RTX-5060-Ti-16GB": (16, 448, 31.5),
    "RTX-5070": (12, 672, 63),
    "RTX-5070-Ti": (16, 896, 63),
    "RTX-5080": (16, 960, 63),
    "RTX-5090": (32, 1792, 63),
}
_OTHER_NAMES = {
    "A100-PCIe-40GB": "A100-40GB",
    "A100-SXM-40GB": "A100-40GB",
    "A100-SXM-80GB": "A100-80GB",
    "H100-80GB-HBM3": "H100-SXM",
    "H200-NVL": "H200",
    "DGX-Spark": "GB10",
}


def find(name: str) -> str:
    """Takes a name as people or the driver write it: `4070ti`, `NVIDIA A100-SXM4-80GB`."""
    words = _words(name)
    for written, card in ({card: card for card in CARDS} | _OTHER_NAMES).items():
        if sorted(_words(written)) == sorted(words) or "".join(_words(written)) == "".join(words):
            return card
    if near := [card for card in CARDS if words and set(words) <= set(_words(card))]:
        raise InputError(f"does {name!r} mean {' or '.join(near)}?")
    raise InputError(
        f"the device {name!r} is not known. Describe it with --memory and --bandwidth, "
        f"or name one of: cpu, {', '.join(CARDS)}"
    )


def _words(name: str) -> list[str]:
    filler = r"nvidia|geforce|tesla|rtx|generation|(?<=\d) ?gb|(?<=sxm)\d\b"
    return re.findall(r"[a-z0-9]+", re.sub(filler, " ", name.lower()))
