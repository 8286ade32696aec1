"""From samples to conditions. Only the engine's own hardware counts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from meshtrace import engines
from meshtrace.diagnosis.readings import gpus, transfers
from meshtrace.diagnosis.readings.placement import Placement, place
from meshtrace.diagnosis.readings.window import Window, mean
from meshtrace.records.conditions import Conditions, CpuConditions, LoadConditions, ModelKey, ModelRun
from meshtrace.records.hardware import Readings
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import IN_PROCESS, Interval, ModelCall, Phase, Timeline

ENGINE_PHASES: tuple[Phase, ...] = ("model_load", "engine_queue", "prefill", "decode")
NO_MODEL: ModelKey = (IN_PROCESS, "")  # For a marker outside any model call.


def observe(
    timeline: Timeline, readings: Mapping[str, Readings], facts: Mapping[ModelKey, ModelFacts]
) -> dict[ModelKey, ModelRun]:
    """`readings` is keyed by an engine's endpoint. Two models' figures are never mixed."""
    intervals: dict[ModelKey, dict[Phase, list[Interval]]] = defaultdict(lambda: defaultdict(list))
    calls: dict[ModelKey, ModelCall] = {}
    for span, owner in zip(timeline.spans, enclosing_calls(timeline), strict=True):
        if span.phase in ENGINE_PHASES:
            call = None if owner is None else timeline.spans[owner].call
            if call:
                calls[call.key] = call
            intervals[call.key if call else NO_MODEL][span.phase].append((span.start_ns, span.end_ns))
    runs = {key: ModelRun(known) for key, known in facts.items()}
    for key, by_phase in intervals.items():
        known, host = facts.get(key, ModelFacts()), readings.get(key[0])
        if key in calls and calls[key].is_hosted:
            host = None
        conditions = {
            phase: _conditions(phase, Window(host, times) if host else None, known, calls.get(key))
            for phase, times in by_phase.items()
        }
        if "prefill" in conditions and "decode" in conditions:
            conditions["prefill"] = gpus.placed_by_decode(conditions["prefill"], conditions["decode"])
        runs[key] = ModelRun(known, conditions)
    return runs


def enclosing_calls(timeline: Timeline) -> list[int | None]:
    """For each span, the index of the model call that it is, or is a part of."""
    owners: list[int | None] = []
    for index, span in enumerate(timeline.spans):
        owners.append(index if span.call else None if span.parent is None else owners[span.parent])
    return owners


def _conditions(phase: Phase, window: Window | None, facts: ModelFacts, call: ModelCall | None) -> Conditions:
    placement = place(facts, window)
    if window is None or not window.ticks:
        return Conditions("unsampled" if window else "hidden", placement.processor, placement.gpu_share)
    loading = phase == "model_load"
    if phase in ("prefill", "decode") and facts.gpu_share and gpus.hold_nothing(window, facts):
        placement = Placement("cpu")  # Whatever the engine claims.
    layout = engines.named(call.engine if call else None).layout(facts, len(placement.gpus))
    return Conditions(
        "hidden" if window.ticks[-1][1].cpu_busy_s is None and not window.engine_process else "sampled",
        placement.processor,
        placement.gpu_share,
        gpus.conditions(window, placement.gpus, layout, decoding=phase == "decode")
        if placement.gpus
        else None,
        _cpu(window),
        _load(window),
        gpus.idle_with_room(window, facts) if placement.processor == "cpu" and phase == "decode" else None,
        transfers.download(window, facts) if loading else None,
        transfers.upload(window, placement, has_a_call=call is not None) if loading else None,
    )


def _cpu(window: Window) -> CpuConditions:
    process, ceilings = window.engine_process, window.readings.ceilings
    running, spent_s = window.engine_rate("cpu_s"), window.engine_cpu_s()
    busy, stolen = window.host_rate("cpu_busy_s"), window.host_rate("cpu_steal_s")
    return CpuConditions(
        engine_cores=running,
        engine_cores_at_most=None if spent_s is None else spent_s / window.duration_s,
        usable_cores=process.usable_cores if process else None,
        physical_cores=process.physical_cores if process else None,
        run_queue_s_per_s=window.engine_rate("run_queue_s"),
        neighbour_cores=None if busy is None or running is None else max(busy - running, 0),
        stolen_share=stolen / (stolen + busy) if stolen and busy else None,
        pressure=window.host_rate("cpu_pressure_s"),
        quota_cores=process.quota_cores if process else None,
        throttled_s_per_s=window.engine_rate("throttled_s"),
        major_faults_per_s=window.engine_rate("major_faults"),
        disk_bytes_per_s=window.engine_rate("disk_read_bytes"),
        dram_bytes_per_s=window.host_rate("dram_bytes"),
        dram_ceiling_bytes_per_s=ceilings.dram_bytes_per_s,
        calibrated_cores=ceilings.cores,
        dram_ceiling_is_rough=ceilings.rough,
        cache_bytes=ceilings.cache_bytes,
    )


def _load(window: Window) -> LoadConditions:
    loads = window.loads()
    return LoadConditions(
        mean([load.running for load in loads]),
        mean([load.waiting for load in loads]),
        mean([load.kv_used_share for load in loads]),
        window.load_growth("preemptions"),
        window.load_growth("prompt_tokens"),
        connections=mean([load.connections for load in loads]),
        deferred=mean([load.deferred for load in loads]),
    )
