"""Warnings, which ride beside any verdict."""

from __future__ import annotations

from meshtrace import engines
from meshtrace.diagnosis import thresholds
from meshtrace.diagnosis.case import Case
from meshtrace.diagnosis.work import Work
from meshtrace.records.hardware import GpuReading
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import ModelCall
from meshtrace.records.verdict import WarningName


def cautions(case: Case) -> tuple[WarningName, ...]:
    calls = [span.call for span in case.spans if span.call]
    works = [case.work_in(phase) for phase in ("model_load", "prefill", "decode") if phase in case.phases_ns]
    checks: dict[WarningName, bool] = {
        "prompt_truncated": any(_truncated(call, case.facts.get(call.key)) for call in calls),
        "output_capped": any(call.finish_reason == "length" for call in calls),
        "pcie_link_degraded": any(map(_link_degraded, works)),
        "hbm_nearly_full": any(map(_nearly_full, works)),
    }
    return tuple(name for name, raised in checks.items() if raised)


def _truncated(call: ModelCall, facts: ModelFacts | None) -> bool:
    """Only Ollama cuts a prompt silently. The other engines refuse it."""
    context_tokens = call.context_tokens or (facts and facts.context_tokens)
    if not engines.named(call.engine).truncates_prompts or not context_tokens or not call.input_tokens:
        return False
    # A word is at least one token, so this also catches the versions that keep less than a full context.
    return call.input_tokens >= context_tokens - 1 or (call.prompt_words or 0) > context_tokens


def _link_degraded(work: Work) -> bool:
    for gpu in work.placement.gpus:
        loaded = list(filter(_link_is_loaded, work.window.gpu(gpu.uuid) if work.window else ()))
        if loaded and all(map(_below_its_best, loaded)):
            return True
    return False


def _link_is_loaded(gpu: GpuReading) -> bool:
    """An idle link drops to generation 1 to save power."""
    moving = (gpu.pcie_rx_bytes_per_s or 0) >= thresholds.LOADED_LINK_BYTES_PER_S
    return moving or (gpu.busy or 0) >= thresholds.GPU_BUSY_SHARE


def _below_its_best(gpu: GpuReading) -> bool:
    pairs = ((gpu.link_generation, gpu.link_max_generation), (gpu.link_width, gpu.link_max_width))
    return not gpu.unified and any(now and best and now < best for now, best in pairs)


def _nearly_full(work: Work) -> bool:
    if work.engine.claims_memory_at_start:
        return False
    return any(
        gpu.memory_used_bytes >= thresholds.HBM_NEARLY_FULL_SHARE * gpu.memory_total_bytes
        for gpu in work.placement.gpus
        if gpu.memory_used_bytes and gpu.memory_total_bytes
    )
