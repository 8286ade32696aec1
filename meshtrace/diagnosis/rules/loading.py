"""A cold start pays the network, then the disk and CPU, then PCIe."""

from __future__ import annotations

from operator import attrgetter

from meshtrace import units
from meshtrace.diagnosis import thresholds
from meshtrace.diagnosis.case import Case, Finding
from meshtrace.diagnosis.window import Window, rate_between
from meshtrace.diagnosis.work import Work
from meshtrace.records.verdict import Evidence, Provenance

_KEEP_LOADED = "keep the model loaded (Ollama: keep_alive=-1), so that only the first request pays {}"


def cold_start(case: Case) -> Finding:
    work = case.work
    download_s, download_bytes, source = _download(case)
    upload_s, upload_bytes = _upload(work)
    upload_s = min(upload_s, case.phase_s - download_s)
    load_s = case.phase_s - download_s - upload_s

    parts: list[tuple[str, float, Provenance]] = [
        ("download", download_s, source),
        ("load", load_s, "derived"),
        ("upload", upload_s, "derived"),
    ]
    evidence = [Evidence(f"{name}_time", time_s, "s", how) for name, time_s, how in parts if time_s > 0]
    split = ", ".join(f"{name} {units.seconds(time_s)}" for name, time_s, _ in parts if time_s > 0)
    split = f" ({split})" if len(evidence) > 1 else ""

    if download_s > max(load_s, upload_s):
        moved = "the model"
        if download_bytes:
            moved = f"{units.size(download_bytes)} at {units.rate(download_bytes / download_s)}"
            evidence.append(Evidence("network_rx", download_bytes / download_s, "By/s", "measured"))
        levers = [
            f"keep the artifact local, in the image or on a volume: that saves {units.seconds(download_s)}",
            "A faster GPU will not help",
        ]
        return Finding("network", "download", f"fetched {moved}{split}", evidence, levers)

    if any(call.reloaded_by for call in work.calls):
        return _reload(case, evidence, split)

    if upload_s > load_s:
        evidence.append(Evidence("pcie_rx", upload_bytes / upload_s, "By/s", "measured"))
        detail = f"{units.size(upload_bytes)} went to the GPU at {units.rate(upload_bytes / upload_s)}{split}"
        levers = [_KEEP_LOADED.format(units.seconds(case.phase_s)), "A faster disk will not help"]
        return Finding("pcie", "upload", detail, evidence, levers)

    detail = f"loading the model took {units.seconds(case.phase_s)}{split}"
    levers = [_KEEP_LOADED.format(units.seconds(case.phase_s)), "A shorter prompt or answer will not help"]
    return Finding("none", "cold_load", detail, evidence, levers)


def _reload(case: Case, evidence: list[Evidence], split: str) -> Finding:
    saved = units.seconds(case.phase_s)
    if any(call.reloaded_by == "options" for call in case.work.calls):
        why = "its load options (num_ctx, num_gpu and the like) changed"
        lever = f"use one context size and one set of options for every call: that saves {saved}"
    else:
        why = "another model took its place"
        lever = f"make room for both models (OLLAMA_MAX_LOADED_MODELS), or use one: that saves {saved}"
    detail = f"the model was loaded again, in {saved}, because {why}{split}"
    return Finding("none", "reload", detail, evidence, [lever, "A longer keep-alive will not help"])


def _download(case: Case) -> tuple[float, float, Provenance]:
    """Seconds and bytes: of downloads that we saw, else of traffic as large as a model's."""
    seen = [(span, owned_s) for span, owned_s in case.binding_spans() if span.kind == "download"]
    if seen:
        fetched = sum((span.size_bytes or 0) * owned_s / span.duration_s for span, owned_s in seen)
        return sum(owned_s for _, owned_s in seen), fetched, "measured"

    work = case.work
    busy_s = total_bytes = 0.0
    for before, after, inside_s in work.window.ticks if work.window else ():
        rate = rate_between(before, after, attrgetter("network_rx_bytes")) or 0
        if rate >= thresholds.DOWNLOAD_BYTES_PER_S:
            busy_s += inside_s
            total_bytes += rate * inside_s
    stored = work.facts.stored_bytes
    if total_bytes < (stored * thresholds.DOWNLOAD_SHARE_OF_MODEL if stored else thresholds.DOWNLOAD_BYTES):
        return 0.0, 0.0, "derived"
    return min(busy_s, case.phase_s), total_bytes, "derived"


def _upload(work: Work) -> tuple[float, float]:
    """Seconds in which the bus into one of the engine's GPUs was the limit, and the bytes moved in them."""
    if work.window is None:
        return 0.0, 0.0
    uuids = _filled_gpus(work, work.window)
    busy_s = total_bytes = 0.0
    for _, after, inside_s in work.window.ticks:
        rates = [
            gpu.pcie_rx_bytes_per_s
            for gpu in after.gpus
            if gpu.uuid in uuids
            and gpu.pcie_rx_bytes_per_s
            and gpu.pcie_rx_bytes_per_s >= _floor(work, gpu.uuid)
        ]
        if rates:
            busy_s += inside_s
            total_bytes += sum(rates) * inside_s
    return busy_s, total_bytes


def _floor(work: Work, uuid: str) -> float:
    ceiling = work.ceilings.pcie_bytes_per_s.get(uuid)
    return ceiling * thresholds.UPLOAD_SHARE_OF_CEILING if ceiling else thresholds.UPLOAD_BYTES_PER_S


def _filled_gpus(work: Work, window: Window) -> set[str]:
    """A bare `model_load` marker names no device: its GPUs are those whose memory grew meanwhile."""
    if work.placement.gpus or work.calls or not window.ticks:
        return {gpu.uuid for gpu in work.placement.gpus}
    before = {gpu.uuid: gpu.memory_used_bytes for gpu in window.ticks[0][0].gpus}
    return {
        gpu.uuid
        for gpu in window.ticks[-1][1].gpus
        if not gpu.process_bytes or work.process is None or work.process.accelerated is not False
        if (gpu.memory_used_bytes or 0) > (before.get(gpu.uuid) or 0)
    }
