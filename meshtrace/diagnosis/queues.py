"""A wait that the engine's timings leave over is its queue only where something shows other work there."""

from __future__ import annotations

from dataclasses import replace

from meshtrace.performance.shares import ramp
from meshtrace.records.conditions import Conditions, ModelRuns
from meshtrace.records.timeline import ModelCall, Span, Timeline


def served_others(call: ModelCall, conditions: Conditions) -> float:
    """How sure it is, from 0 to 1."""
    if call.callers_ahead or call.queue_reported:
        return 1
    gpu_busy = conditions.gpu.busy if conditions.gpu and not conditions.gpu.shared else None
    return max(
        ramp(conditions.load.waiting or 0, 0, 0.5),
        ramp(conditions.load.running or 0, 1, 1.5),  # One of them may be this call.
        ramp(conditions.cpu.engine_cores or 0, 0.4, 0.8),
        ramp(gpu_busy or 0, 0.2, 0.5),
    )


def without_unproven_queues(timeline: Timeline, runs: ModelRuns) -> Timeline:
    def checked(span: Span) -> Span:
        call = timeline.spans[span.parent or 0].call if span.phase == "engine_queue" else None
        if call is None or call.sharing or call.key not in runs:
            return span
        conditions = runs[call.key].conditions.get("engine_queue", Conditions())
        if served_others(call, conditions) or conditions.load.preemptions:
            return span
        return replace(span, name="model_unsplit", phase="model_unsplit")

    if all(span.phase != "engine_queue" for span in timeline.spans):
        return timeline
    return replace(timeline, spans=tuple(map(checked, timeline.spans)))
