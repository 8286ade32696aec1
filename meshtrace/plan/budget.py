"""Memory and speed on paper. Every figure says what it rests on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from meshtrace.diagnosis import thresholds
from meshtrace.models.model_shape import KNOWN_ARCHITECTURES
from meshtrace.plan.devices import Basis, Device, Figure
from meshtrace.plan.sources import Model
from meshtrace.records.model import KvLayers

SCHEMA = 1
# Bytes for one value, with the scales that ggml's block types carry.
CACHE_TYPES = {
    "f32": 4,
    "f16": 2,
    "bf16": 2,
    "fp8": 1,
    "q8_0": 34 / 32,
    "q5_1": 24 / 32,
    "q5_0": 22 / 32,
    "q4_1": 20 / 32,
    "q4_0": 18 / 32,
}
# Bits for a weight. The K types are mixtures, and vary a little from model to model.
_QUANTISATIONS = {"F16": 16, "Q8_0": 8.5, "Q6_K": 6.6, "Q5_K_M": 5.7, "Q4_K_M": 4.9, "Q3_K_M": 4.0}
_CONTEXTS = (2048, 4096, 8192, 16_384, 32_768, 65_536, 131_072)
_OVERHEAD_BYTES = {"hbm": 1e9, "memory": 1e9, "dram": 0.5e9}  # Scratch buffers, and on a GPU its context.
_EXAMPLE_OFFLOAD = 0.1  # Shown where everything fits, as the price of nearly fitting.
_NETWORK_BYTES_PER_S, _DISK_BYTES_PER_S = 125e6, 2e9  # A gigabit link, and an NVMe disk.

Plain = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    context_tokens: int = 4096
    sequences: int = 1
    cache_type: str = "f16"
    target_tokens_per_s: float | None = None
    overhead_bytes: float | None = None
    network_bytes_per_s: float | None = None
    disk_bytes_per_s: float | None = None


class Budget:
    def __init__(self, model: Model, device: Device, wish: Workload) -> None:
        self._model, self._facts, self._device, self._wish = model, model.facts, device, wish
        # The facts are for two-byte values.
        self._cache_scale = CACHE_TYPES[wish.cache_type] / CACHE_TYPES["f16"]
        self._overhead = _given_or(wish.overhead_bytes, _OVERHEAD_BYTES[device.domain])
        self._kv_read = self._facts.kv_bytes(wish.context_tokens) * self._cache_scale * wish.sequences

    def plain(self) -> Plain:
        device, wish = self._device, self._wish
        parts = {"memory": "By", "bandwidth": "By/s", "pcie": "By/s", "dram": "By/s"}
        return {
            "schema": SCHEMA,
            "model": {"name": self._model.name, "architecture": self._facts.architecture},
            "device": {"name": device.name, "domain": device.domain}
            | {part: _plain(getattr(device, part), unit) for part, unit in parts.items()},
            "context_tokens": wish.context_tokens,
            "sequences": wish.sequences,
            "cache_type": wish.cache_type,
            "memory": self._memory(),
            "speed": self._speed(),
            "target": self._target(),
            "cold_start": list(self._cold_start()),
            "notes": list(self._notes()),
        }

    # Memory

    def _allocated(self, group: KvLayers, tokens: int) -> int:
        kept = 0 if group.kind == "shared" else min(tokens, group.window_tokens or tokens)
        return round(group.bytes_per_token * self._cache_scale * kept)

    def _per_sequence(self, tokens: int) -> int:
        return sum(self._allocated(group, tokens) for group in self._facts.kv)

    def _room_for_weights(self) -> float | None:
        cache_bytes = self._per_sequence(self._wish.context_tokens) * self._wish.sequences
        memory = self._device.memory
        return memory.value - self._overhead.value - cache_bytes if memory else None

    def _memory(self) -> Plain:
        facts, wish, memory = self._facts, self._wish, self._device.memory
        per_sequence, weights = self._per_sequence(wish.context_tokens), facts.stored_bytes
        total = weights and weights + per_sequence * wish.sequences + self._overhead.value
        basis: Basis = "measured" if self._model.from_artifact and not self._model.weights_given else "given"
        fitting = []
        if memory and weights and per_sequence:
            longest = facts.trained_tokens or _CONTEXTS[-1]
            free_bytes = max(memory.value - weights - self._overhead.value, 0)
            for tokens in sorted({wish.context_tokens, *(one for one in _CONTEXTS if one <= longest)}):
                each = self._per_sequence(tokens)
                fitting.append(
                    {
                        "context_tokens": tokens,
                        "bytes_each": each,
                        "sequences": int(free_bytes // each),
                        "basis": "estimate",
                    }
                )
        return {
            "weights": _plain(Figure(weights, basis) if weights else None, "By"),
            "kv_layers": [
                {"kind": group.kind, "layers": group.layers, "window_tokens": group.window_tokens}
                | {"bytes_per_sequence": self._allocated(group, wish.context_tokens)}
                for group in facts.kv
            ],
            "kv_per_sequence": _estimate(per_sequence or None, "By"),
            "kv_total": _estimate(per_sequence * wish.sequences or None, "By"),
            "overhead": _plain(self._overhead, "By"),
            "total": _estimate(total, "By"),
            "fits": total <= memory.value if total and memory else None,
            "sequences_that_fit": fitting,
            "observed": self._model.observed and self._model.observed | {"basis": "measured"},
        }

    # Speed

    def _speed(self) -> Plain | None:
        device, weights = self._device, self._facts.step_bytes
        if not weights:
            return None
        step_bytes, room = weights + self._kv_read, self._room_for_weights()
        outside = 0 if room is None else min(1 - room / (self._facts.stored_bytes or weights), 1)
        share = outside if outside > 0 else _EXAMPLE_OFFLOAD
        kept = step_bytes - weights * share
        ways: list[tuple[str, str, float, list[tuple[float, Figure | None]]]] = [
            ("resident", device.domain, 0, [(step_bytes, device.bandwidth)]),
            (
                "partly offloaded to the CPU",
                "dram",
                share,
                [(kept, device.bandwidth), (weights * share, device.dram)],
            ),
            ("all on the CPU", "dram", 1, [(step_bytes, device.dram)]),
            # What is streamed in is then read from the GPU's own memory as well.
            (
                "partly streamed",
                "pcie",
                share,
                [(step_bytes, device.bandwidth), (weights * share, device.pcie)],
            ),
            ("all streamed", "pcie", 1, [(weights, device.pcie)]),
        ]
        ceilings = []
        for way, domain, moved, crossings in ways:
            if all(rate for _, rate in crossings):
                step_s = sum(size / rate.value for size, rate in crossings if rate)
                ceilings.append(
                    {
                        "way": way,
                        "domain": domain,
                        "share_outside": moved,
                        "possible": bool(moved) or outside <= 0,
                    }
                    | {"ms_per_token": 1000 * step_s, "tokens_per_s": 1 / step_s, "basis": "estimate"}
                )
        return {"bytes_per_step": _estimate(step_bytes, "By"), "ceilings": ceilings}

    def _target(self) -> Plain | None:
        facts, target, bandwidth = self._facts, self._wish.target_tokens_per_s, self._device.bandwidth
        if not target or not facts.step_bytes:
            return None
        scales = {
            "as it is": 1.0,
            "3/4 of the bytes": 0.75,
            "1/2 of the bytes": 0.5,
            "1/4 of the bytes": 0.25,
        }
        if bits := facts.bits_per_weight:
            scales = {f"as it is ({bits:.1f} bits)": 1.0} | {
                name: other / bits for name, other in _QUANTISATIONS.items()
            }
        # A specification is the pins' rate, which no kernel reaches.
        reach = thresholds.HBM_ATTAINABLE_OF_PEAK if bandwidth and bandwidth.basis == "spec" else 1
        attainable = bandwidth.value * reach if bandwidth else None
        room, options = self._room_for_weights(), []
        for name, scale in scales.items():
            needed = (facts.step_bytes * scale + self._kv_read) * target
            stored = (facts.stored_bytes or facts.step_bytes) * scale
            options.append(
                {
                    "quantisation": name,
                    "weight_bytes": round(stored),
                    "needs_bytes_per_s": needed,
                    "basis": "estimate",
                }
                | {
                    "fast_enough": attainable and needed <= attainable,
                    "fits": None if room is None else stored <= room,
                }
            )
        return {"tokens_per_s": target, "attainable": _estimate(attainable, "By/s"), "options": options}

    def _cold_start(self) -> Iterator[Plain]:
        steps = {
            "download": _given_or(self._wish.network_bytes_per_s, _NETWORK_BYTES_PER_S),
            "read from disk": _given_or(self._wish.disk_bytes_per_s, _DISK_BYTES_PER_S),
            "upload to the GPU": self._device.pcie,
        }
        for step, rate in steps.items():
            if rate and (weights := self._facts.stored_bytes):
                yield {
                    "step": step,
                    "seconds": weights / rate.value,
                    "rate": _plain(rate, "By/s"),
                    "basis": "estimate",
                }

    def _notes(self) -> Iterator[str]:
        facts, device = self._facts, self._device
        if self._model.from_artifact and facts.architecture not in KNOWN_ARCHITECTURES:
            which = (
                f"The architecture {facts.architecture!r} is not known"
                if facts.architecture
                else "No architecture is named"
            )
            yield f"{which}, so its cache is taken from its fields. Check it in the engine's log."
        if not facts.stored_bytes:
            yield "The weights are not at hand. Give their size with --weights."
        elif self._model.weights_given and facts.step_bytes == facts.stored_bytes:
            yield "With no tensors to go by, a step is taken to read all the weights. Experts read less."
        if not facts.kv:
            yield "The KV cache is left out. Describe it with --layers, --kv-heads and --head-dim."
        if facts.trained_tokens and self._wish.context_tokens > facts.trained_tokens:
            yield f"The model was trained for a context of {facts.trained_tokens:,} tokens, which is shorter."
        if any(group.window_tokens for group in facts.kv):
            yield "In sliding layers, engines keep a little more than the window; some keep it all."
        if not device.bandwidth:
            yield "The device's bandwidth is not known. Run `meshtrace calibrate`, or give --bandwidth."
        if device.domain == "hbm" and not device.dram:
            yield "Give the host's memory bandwidth with --dram to see what offloading to the CPU costs."
        if device.pcie and device.pcie.basis == "spec":
            yield "PCIe is taken at its rating. A virtualised link may give only a fifth of that."


def _given_or(given: float | None, assumed: float) -> Figure:
    return Figure(given, "given") if given else Figure(assumed, "assumed")


def _estimate(value: float | None, unit: str) -> Plain | None:
    return _plain(Figure(value, "estimate") if value else None, unit)


def _plain(figure: Figure | None, unit: str) -> Plain | None:
    if figure is None:
        return None
    return {
        "value": round(figure.value) if unit == "By" else figure.value,
        "unit": unit,
        "basis": figure.basis,
    }
