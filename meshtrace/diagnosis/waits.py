"""Decides whether a call's wait was a queue, a model load or the network, from what the journal keeps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from meshtrace import engines
from meshtrace.diagnosis.engine_activity import working
from meshtrace.engines.observed import SHORTEST_LOAD_S, longer_than_fixed_cost
from meshtrace.performance.shares import ramp
from meshtrace.records.conditions import Conditions, ModelRuns
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import ModelCall, Span, Stage, Timeline, Wait
from meshtrace.units import to_ns

# Raise it with each change to this file's rules. Reports then judge the waits of older journals again.
REVISION = 1


def divide(wait: Wait) -> list[Stage]:
    """A queue among these stages must still pass `without_unproven_queues`."""
    start_ns, end_ns = wait.start_ns, wait.end_ns
    stages: list[Stage]
    if wait.found_by in ("engine_total", "idle_engine"):
        stages = [("transport", start_ns, end_ns)]
    elif wait.load_reported:
        stages = _queue_or_network(wait, start_ns)
    elif wait.other_load_ended_ns is not None:
        loaded_ns = min(wait.other_load_ended_ns, end_ns)
        stages = [("model_load", start_ns, loaded_ns)]
        if longer_than_fixed_cost(end_ns - loaded_ns, contended=wait.contended):
            stages += _queue_or_network(wait, loaded_ns)
    elif wait.child_started_ns is not None:
        # A model is swapped in once the calls to the one before it have ended.
        freed_ns = wait.peer_ended_ns or start_ns
        stages = [("engine_queue", start_ns, freed_ns), ("model_load", freed_ns, end_ns)]
    elif points_to_a_load(wait) and end_ns - start_ns >= to_ns(SHORTEST_LOAD_S):
        stages = [("model_load", start_ns, end_ns)]
    else:
        stages = _queue_or_network(wait, start_ns)
    return [stage for stage in stages if stage[1] < stage[2]]


def points_to_a_load(wait: Wait) -> bool:
    """Infers an unseen load: an idle engine has no queue, and a model just loaded has an empty cache."""
    if wait.contended:
        return False
    if wait.found_by == "timings":
        return (wait.swapped and wait.cached_tokens == 0) or (wait.may_load and not wait.cached_tokens)
    if not wait.may_load or wait.engine_was == "busy":
        return False
    return wait.engine_was == "idle" or wait.cached_tokens == 0


def _queue_or_network(wait: Wait, start_ns: int) -> list[Stage]:
    """With none of our calls ahead, a wait is a queue only if the engine was at work all through the call."""
    end_ns, cpu = wait.end_ns, wait.engine_cpu
    if cpu is None or wait.contended or wait.queue_reported:
        return [("engine_queue", start_ns, end_ns)]
    if cpu.idle_ns:
        # The two ticks in which the work began and ended are partly idle too. The first holds earlier work.
        all_idle = end_ns - start_ns <= cpu.idle_ns + 3 * cpu.tick_ns
        reached_ns = end_ns if all_idle else start_ns + cpu.idle_ns + cpu.tick_ns
        return [("transport", start_ns, reached_ns), ("engine_queue", reached_ns, end_ns)]
    worked = wait.engine_was == "busy" or (cpu.steady and end_ns - start_ns >= 2 * cpu.tick_ns)
    return [("engine_queue" if worked else "model_unsplit", start_ns, end_ns)]


def served_others(call: ModelCall, conditions: Conditions) -> float:
    """How sure it is, from 0 to 1, that the engine had other work during the call's queue."""
    if call.callers_ahead or call.queue_reported:
        return 1
    gpu_busy = conditions.gpu.busy if conditions.gpu and not conditions.gpu.shared else None
    return max(
        ramp(conditions.load.waiting or 0, 0, 0.5),
        ramp(conditions.load.running or 0, 1, 1.5),  # One of them may be this call.
        working(conditions.cpu.engine_cores or 0),
        ramp(gpu_busy or 0, 0.2, 0.5),
    )


def outlasted_keep_alive(call: ModelCall, facts: ModelFacts) -> bool:
    kept_s = engines.named(call.engine).keep_alive_s(facts)
    return kept_s is not None and (kept_s == 0 or (call.idle_s or 0) > kept_s)


def _woke_the_engine(call: ModelCall, facts: ModelFacts) -> bool:
    """An engine that slept reports no load, and has lost its cache."""
    alone = not (call.callers_ahead or call.sharing or call.cached_tokens)
    return alone and not any(wait.load_reported for wait in call.waits) and outlasted_keep_alive(call, facts)


def without_unproven_queues(timeline: Timeline, runs: ModelRuns) -> Timeline:
    """A queue in which nothing shows other work at the engine is left unsplit, or is its waking up."""

    def checked(span: Span) -> Span:
        call = timeline.spans[span.parent or 0].call if _may_be_a_wait(span) else None
        if call is None or call.sharing or call.key not in runs:
            return span
        if any(_is_in(span, wait) for wait in call.waits) and _woke_the_engine(call, runs[call.key].facts):
            return replace(span, name="model_load", phase="model_load")
        conditions = runs[call.key].conditions.get("engine_queue", Conditions())
        if served_others(call, conditions) or conditions.load.preemptions:
            return span
        return replace(span, name="model_unsplit", phase="model_unsplit")

    if not any(map(_may_be_a_wait, timeline.spans)):
        return timeline
    return replace(timeline, spans=tuple(map(checked, timeline.spans)))


def _may_be_a_wait(span: Span) -> bool:
    return span.phase == "engine_queue" or (span.kind == "stage" and span.phase == "model_unsplit")


def judged_again(
    timeline: Timeline, runs: ModelRuns, critical_ns: Sequence[int]
) -> tuple[Timeline, list[int]]:
    """A stored request with today's stages for its waits, and each span's time on the critical path."""
    spans: list[Span] = []
    owned_ns: list[int] = []
    moved: dict[int | None, int] = {}  # Each span's new index.
    replaced: set[int] = set()
    for index, span in enumerate(timeline.spans):
        if index in replaced:
            continue
        moved[index] = len(spans)
        spans.append(replace(span, parent=moved.get(span.parent)))
        owned_ns.append(critical_ns[index])
        for wait in span.call.waits if span.call else ():
            old = [at for at, one in enumerate(timeline.spans) if one.parent == index and _is_in(one, wait)]
            replaced.update(old)
            # Its stages keep the share of their time that was on the critical path.
            length_ns = sum(timeline.spans[at].end_ns - timeline.spans[at].start_ns for at in old)
            share = sum(critical_ns[at] for at in old) / length_ns if length_ns else 1
            owned_ns[moved[index]] += sum(critical_ns[at] for at in old)
            for phase, start_ns, end_ns in divide(wait):
                start_ns, end_ns = min(start_ns, span.end_ns), min(end_ns, span.end_ns)
                spans.append(Span(phase, "stage", phase, start_ns, end_ns, moved[index], (), span.unfinished))
                owned_ns.append(min(round(share * (end_ns - start_ns)), owned_ns[moved[index]]))
                owned_ns[moved[index]] -= owned_ns[-1]
    return without_unproven_queues(replace(timeline, spans=tuple(spans)), runs), owned_ns


def _is_in(span: Span, wait: Wait) -> bool:
    return span.kind == "stage" and wait.start_ns <= span.start_ns < span.end_ns <= wait.end_ns
