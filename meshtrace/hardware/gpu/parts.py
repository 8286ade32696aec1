"""What the makers state of their GPUs."""

from __future__ import annotations

import re

# From the makers' data sheets: memory in GB, its bandwidth in GB/s, and the link to the host one way in GB/s.
# A GPU that shares the host's memory has no link. Where that comes in several sizes, this is the smallest.
PARTS: dict[str, tuple[float, float, float]] = {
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
    "MI50": (16, 1024, 31.5),
    "MI60": (32, 1024, 31.5),
    "MI100": (32, 1229, 31.5),
    "MI210": (64, 1638, 31.5),
    "MI300X": (192, 5300, 63),
    "MI325X": (256, 6000, 63),
    "MI350X": (288, 8000, 63),
    "MI355X": (288, 8000, 63),
    "RX-6800": (16, 512, 31.5),
    "RX-6800-XT": (16, 512, 31.5),
    "RX-6900-XT": (16, 512, 31.5),
    "RX-6950-XT": (16, 576, 31.5),
    "RX-7600": (8, 288, 15.8),
    "RX-7600-XT": (16, 288, 15.8),
    "RX-7700-XT": (12, 432, 31.5),
    "RX-7800-XT": (16, 624, 31.5),
    "RX-7900-GRE": (16, 576, 31.5),
    "RX-7900-XT": (20, 800, 31.5),
    "RX-7900-XTX": (24, 960, 31.5),
    "RX-9060-XT": (8, 320, 63),
    "RX-9060-XT-16GB": (16, 320, 63),
    "RX-9070": (16, 640, 63),
    "RX-9070-XT": (16, 640, 63),
    "PRO-W7800": (32, 576, 31.5),
    "PRO-W7900": (48, 864, 31.5),
    "AI-PRO-R9700": (32, 640, 63),
    "Ryzen-AI-Max": (32, 256, 0),
    "M1": (8, 68, 0),
    "M1-Pro": (16, 200, 0),
    "M1-Max": (32, 400, 0),
    "M1-Ultra": (64, 800, 0),
    "M2": (8, 100, 0),
    "M2-Pro": (16, 200, 0),
    "M2-Max": (32, 400, 0),
    "M2-Ultra": (64, 800, 0),
    "M3": (8, 100, 0),
    "M3-Pro": (18, 150, 0),
    "M3-Max-30-core": (36, 300, 0),
    "M3-Max-40-core": (48, 400, 0),
    "M3-Ultra": (96, 819, 0),
    "M4": (16, 120, 0),
    "M4-Pro": (24, 273, 0),
    "M4-Max-32-core": (36, 410, 0),
    "M4-Max-40-core": (48, 546, 0),
    "M5": (16, 153, 0),
    "M5-Pro": (24, 307, 0),
    "M5-Max-32-core": (36, 460, 0),
    "M5-Max-40-core": (48, 614, 0),
}
_OTHER_NAMES = {
    "A100-PCIe-40GB": "A100-40GB",
    "A100-SXM-40GB": "A100-40GB",
    "A100-SXM-80GB": "A100-80GB",
    "H100-80GB-HBM3": "H100-SXM",
    "H200-NVL": "H200",
    "DGX-Spark": "GB10",
    "Ryzen-AI-Max-395": "Ryzen-AI-Max",
    "Strix-Halo": "Ryzen-AI-Max",
}


def named(name: str) -> str | None:
    """Takes a name as people or a driver write it: `4070ti`, `NVIDIA A100-SXM4-80GB`."""
    words = _words(name)
    for written, part in ({part: part for part in PARTS} | _OTHER_NAMES).items():
        if sorted(_words(written)) == sorted(words) or "".join(_words(written)) == "".join(words):
            return part
    return None


def like(name: str) -> list[str]:
    """The parts whose names go on where this one stops."""
    words = set(_words(name))
    return [part for part in PARTS if words and words <= set(_words(part))]


def peak_bytes_per_s(name: str) -> float | None:
    part = named(name)
    return PARTS[part][1] * 1e9 if part else None


def _words(name: str) -> list[str]:
    filler = r"nvidia|geforce|tesla|rtx|generation|amd|radeon|instinct|rx|apple|(?<=\d) ?gb|(?<=sxm)\d\b"
    return re.findall(r"[a-z0-9]+", re.sub(filler, " ", name.lower()))
