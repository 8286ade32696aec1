"""Decode on a GPU: a step takes its bytes over the bandwidth of the slowest place that they cross."""

from __future__ import annotations

from meshtrace import units
from meshtrace.diagnosis import thresholds
from meshtrace.diagnosis.bandwidth import Bandwidth, decode_bandwidth
from meshtrace.diagnosis.case import Case, Finding
from meshtrace.diagnosis.rules import decode_levers as levers
from meshtrace.diagnosis.work import Work
from meshtrace.records.verdict import Evidence


def weights_not_resident(case: Case) -> Finding | None:
    """Judged by the bytes that cross in each step: a virtualised link is full far below its rating."""
    work = case.work
    inward, outward = work.gpu_total("pcie_rx_bytes_per_s"), work.gpu_total("pcie_tx_bytes_per_s")
    if not inward or not work.steps_per_s or work.gpu_is_shared:
        return None
    crossing = inward / work.steps_per_s
    weights = work.facts.step_bytes
    if (
        crossing < max(thresholds.STREAMED_STEP_BYTES, thresholds.STREAMED_WEIGHT_SHARE * (weights or 0))
        or inward < thresholds.STREAMED_RX_TO_TX * (outward or 0)
        or any(gpu.unified for gpu in work.placement.gpus)
    ):
        return None
    detail = (
        f"{units.size(crossing)} cross PCIe for every token: {units.rate(inward)} (measured) "
        f"at {units.number(work.steps_per_s)} tokens/s"
    )
    missing = min(crossing, weights or crossing)
    return Finding(
        "pcie",
        "weights_not_resident",
        detail,
        [
            Evidence("pcie_rx", inward, "By/s", "measured"),
            Evidence("pcie_bytes_per_step", crossing, "By", "derived"),
            *work.decode_evidence(),
        ],
        [
            f"make the weights fit and stay on the GPU: {units.size(missing)} do not{_resident_speed(work)}",
            "Nothing else will help until they do",
        ],
    )


def partial_offload(case: Case) -> Finding | None:
    """llama.cpp and Ollama run the layers that do not fit on the CPU, with PCIe nearly idle."""
    work = case.work
    share = work.placement.gpu_share
    if work.placement.processor != "gpu" or share is None or share >= 1:
        return None
    # Other engines upload what does not fit, and a unified memory has no slower side.
    if not work.engine.offloads_to_cpu or any(gpu.unified for gpu in work.placement.gpus):
        return None

    evidence = [Evidence("gpu_resident_share", share, "1", "measured" if work.facts.gpu_share else "derived")]
    detail = f"{1 - share:.0%} of the model runs on the CPU"
    dram_share = 0.0
    if work.derived_bytes_per_s:
        ceiling = work.ceilings.dram_bytes_per_s
        used = Bandwidth(
            "dram", "host", work.derived_bytes_per_s * (1 - share), "derived", ceiling, "measured"
        )
        if used.impossible:
            return None
        dram_share = used.share or 0
        evidence += used.evidence()
        detail += f", reading {units.rate(used.bytes_per_s)} (derived) from DRAM"

    if work.gpu_busy is not None and not work.gpu_is_shared:
        cpu_binds = work.gpu_busy < thresholds.GPU_WAITING_SHARE
        evidence.append(Evidence("gpu_busy", work.gpu_busy, "1", "measured"))
        detail += f"; the GPU worked for {work.gpu_busy:.0%} of the time"
    else:
        cpu_binds = 1 - share >= thresholds.OFFLOADED_SHARE
    if not cpu_binds and dram_share < thresholds.GPU_WAITING_SHARE:
        return None

    lever = "make the model fit, with a lower-bit model or a shorter context"
    if work.facts.step_bytes:
        lever += f": about {units.size(work.facts.step_bytes * (1 - share))} do not{_resident_speed(work)}"
    return Finding(
        "dram",
        "partial_offload",
        detail,
        [*evidence, *work.decode_evidence()],
        [lever, "A faster GPU of the same size, or a faster PCIe link, will not help"],
    )


def saturated(case: Case) -> Finding | None:
    work = case.work
    used, share = _hbm(work)
    if used is None or share < thresholds.HBM_SATURATED_SHARE:
        return None
    return Finding(
        "hbm",
        "saturated",
        used.describe(work),
        [*used.evidence(), *work.decode_evidence()],
        [
            levers.fewer_bytes(case, used),
            f"Or {levers.shorter_output(case)}",
            "More arithmetic, more CPU cores or a faster PCIe link will not help",
        ],
    )


def inefficient_kernels(case: Case) -> Finding | None:
    work = case.work
    used, share = _hbm(work)
    if used is None or share > thresholds.HBM_UNSATURATED_SHARE:
        return None
    # A batch, a draft model or a neighbour keeps a GPU busy with work that is not in our bytes.
    if work.steps_are_shared or work.gpu_is_shared or (work.gpu_busy or 0) < thresholds.GPU_BUSY_SHARE:
        return None
    assert work.gpu_busy is not None
    return Finding(
        "hbm",
        "inefficient_kernels",
        f"{used.describe(work)}, though kernels ran for {work.gpu_busy:.0%} of the time",
        [*used.evidence(), Evidence("gpu_busy", work.gpu_busy, "1", "measured"), *work.decode_evidence()],
        [
            f"kernels tuned for this weight format: memory allows up to {1 / share:.1f} times this speed",
            "Fusing launches will not help",
        ],
    )


def host_overhead(case: Case) -> Finding | None:
    work = case.work
    busy = work.gpu_busy
    if busy is None or not thresholds.GPU_IDLE_SHARE <= busy <= thresholds.GPU_WAITING_SHARE:
        return None
    used = decode_bandwidth(work)
    if (used and used.impossible) or (work.placement.gpu_share or 1) < 1:
        return None
    # A GPU also idles while it waits for weights, or for layers on the CPU. Both must be ruled out.
    no_bus = all(gpu.unified for gpu in work.placement.gpus)
    if not no_bus and not _resident(work):
        return None
    return Finding(
        "none",
        "host_overhead",
        f"kernels ran for only {busy:.0%} of the time; the GPU waited for the host in between",
        [
            Evidence("gpu_busy", busy, "1", "measured"),
            *(used.evidence() if used else ()),
            *work.decode_evidence(),
        ],
        [
            "fewer, larger device operations (CUDA graphs, torch.compile, no sync in the loop): "
            f"that saves up to {units.seconds(case.phase_s * (1 - busy))}",
            *levers.sampling(case),
            "A faster GPU or a lower-bit model will not help",
        ],
    )


def _resident(work: Work) -> bool:
    inward = work.gpu_total("pcie_rx_bytes_per_s")
    if inward is None or not work.steps_per_s:
        return work.facts.gpu_share == 1
    quiet_bus = inward / work.steps_per_s < max(
        thresholds.STREAMED_STEP_BYTES, thresholds.STREAMED_WEIGHT_SHARE * (work.facts.step_bytes or 0)
    )
    may_offload = work.engine.offloads_to_cpu
    return quiet_bus and (work.placement.gpu_share == 1 or not may_offload)


def _hbm(work: Work) -> tuple[Bandwidth | None, float]:
    """HBM's bandwidth, and its share of what kernels can attain."""
    used = decode_bandwidth(work) if work.placement.processor == "gpu" else None
    if used is None or used.impossible or not used.attainable_bytes_per_s or not used.bytes_per_s:
        return None, 0
    if work.gpu_busy is not None and work.gpu_busy < thresholds.GPU_IDLE_SHARE:
        return None, 0
    return used, used.bytes_per_s / used.attainable_bytes_per_s


def _resident_speed(work: Work) -> str:
    peaks = [gpu.peak_bytes_per_s for gpu in work.placement.gpus if gpu.peak_bytes_per_s]
    if not peaks or not work.bytes_per_step:
        return ""
    steps_per_s = min(peaks) * thresholds.HBM_ATTAINABLE_OF_PEAK / work.bytes_per_step
    return f"; resident, this model could reach {units.number(steps_per_s)} tokens/s"
