"""Decode speed on paper: what to expect, the ceiling in each domain, and what reaches a target."""

from __future__ import annotations

from collections.abc import Iterator

from meshtrace.json_fields import Json
from meshtrace.performance import step_cost
from meshtrace.plan.figures import Figure, plain_estimate
from meshtrace.plan.memory import Footprint

# Bits for a weight. The K types are mixtures, and vary a little from model to model.
_QUANTISATIONS = {"F16": 16, "Q8_0": 8.5, "Q6_K": 6.6, "Q5_K_M": 5.7, "Q4_K_M": 4.9, "Q3_K_M": 4.0}
_EXAMPLE_OFFLOAD = 0.1  # Shown where everything fits, as the price of nearly fitting.


def describe(footprint: Footprint) -> Json | None:
    if not footprint.facts.step_bytes:
        return None
    return {
        "bytes_per_step": plain_estimate(footprint.step.size_bytes, "By"),
        "expected": _expected(footprint),
        "ceilings": list(_ceilings(footprint)),
    }


def describe_target(footprint: Footprint) -> Json | None:
    facts, device, workload = footprint.facts, footprint.device, footprint.workload
    target = workload.target_tokens_per_s
    if not target or not facts.step_bytes:
        return None
    scales = {"as it is": 1.0, "3/4 of the bytes": 0.75, "1/2 of the bytes": 0.5, "1/4 of the bytes": 0.25}
    if bits := facts.bits_per_weight:
        scales = {f"as it is ({bits:.1f} bits)": 1.0} | {
            name: other / bits for name, other in _QUANTISATIONS.items()
        }
    attainable = _gpus(footprint, device.bandwidth).attained_bytes_per_s if device.bandwidth else None
    options = []
    for name, scale in scales.items():
        option = footprint.with_weights_scaled(scale)
        needed, expected = option.step.size_bytes * target, _expected(option)
        if expected:
            fast_enough = expected["tokens_per_s"] >= target
        else:  # A ceiling can rule a speed out, but cannot promise one.
            fast_enough = False if attainable and needed > attainable and _step_is_known(option) else None
        options.append(
            {
                "quantisation": name,
                "weight_bytes": option.facts.stored_bytes,
                "needs_bytes_per_s": needed,
                "expected": expected,
                "basis": "estimate",
                "fast_enough": fast_enough,
                "fits": option.fits,
            }
        )
    return {"tokens_per_s": target, "attainable": plain_estimate(attainable, "By/s"), "options": options}


def why_no_expected_speed(footprint: Footprint) -> str | None:
    device = footprint.device
    if not device.bandwidth:
        return "the device's bandwidth is not known. Run `meshtrace calibrate`, or give --bandwidth"
    if device.domain == "dram":
        return "on a CPU it depends on the engine's code for each format. Measure it with `meshtrace bench`"
    if footprint.facts.unreadable_cache:
        return "the size of the cache is not known"
    if not _step_is_known(footprint):
        return "the share of the weights that are experts is not known. Name the model's own files"
    if footprint.missing_bytes and (device.unified or device.domain == "memory"):
        return "the model does not fit"
    if footprint.missing_bytes > footprint.weight_bytes:
        return "the caches alone do not fit. Ask for fewer sequences or a shorter context"
    return None


def _step_is_known(footprint: Footprint) -> bool:
    return (footprint.facts.experts or 1) == 1 or bool(footprint.facts.expert_bytes)


def _gpus(footprint: Footprint, bandwidth: Figure) -> step_cost.Device:
    device = footprint.device
    return step_cost.Device(
        bandwidth.value,
        calibrated=bandwidth.basis == "measured" or device.domain == "dram",
        link=device.link,
        cpu_share=footprint.cpu_share,
        dram_bytes_per_s=device.dram.value if device.dram else None,
    ).laid_out(device.layout)


def _expected(footprint: Footprint) -> Json | None:
    """For each sequence."""
    if why_no_expected_speed(footprint) or not footprint.device.bandwidth:
        return None
    gpus = _gpus(footprint, footprint.device.bandwidth)
    step_s = step_cost.expected_step_s(footprint.step, gpus)
    return {
        "tokens_per_s": 1 / step_s.expected,
        "low": 1 / step_s.high,
        "high": 1 / step_s.low,
        "share_on_cpu": gpus.cpu_share,
        "share_in_exchanges": step_cost.step_cost(footprint.step, gpus).exchange_s / step_s.expected,
        "basis": "estimate",
    }


def _ceilings(footprint: Footprint) -> Iterator[Json]:
    device, step = footprint.device, footprint.step
    weights = step_cost.Device(0).laid_out(device.layout).weight_bytes(step)
    size = weights + step.kv_bytes
    own, dram, pcie = (rate.value if rate else 0 for rate in (device.bandwidth, device.dram, device.pcie))
    own, pcie = own * device.layout.tensor, pcie * device.layout.tensor
    share = footprint.cpu_share or _EXAMPLE_OFFLOAD
    moved = weights * share
    ways: list[tuple[str, str, float, list[tuple[float, float]]]] = [
        ("resident", "dram" if device.unified else device.domain, 0, [(size, own)]),
        ("partly offloaded to the CPU", "dram", share, [(size - moved, own), (moved, dram)]),
        ("all on the CPU", "dram", 1, [(size, dram)]),
        # What is streamed in is then read from the GPU's own memory as well.
        ("partly streamed", "pcie", share, [(size, own), (moved, pcie)]),
        ("all streamed", "pcie", 1, [(weights, pcie)]),
    ]
    for way, domain, outside, crossings in ways:
        if all(rate for _, rate in crossings):
            step_s = sum(size_bytes / rate for size_bytes, rate in crossings)
            yield {
                "way": way,
                "domain": domain,
                "share_outside": outside,
                "possible": bool(outside) or not (footprint.missing_bytes or footprint.cpu_expert_bytes),
                "ms_per_token": 1000 * step_s,
                "tokens_per_s": 1 / step_s,
                "basis": "estimate",
            }
