"""Each phase's rules, in the order in which they are tried. The last of each always answers."""

from __future__ import annotations

from collections.abc import Callable

from meshtrace.diagnosis.case import Case, Finding
from meshtrace.diagnosis.rules import (
    app,
    cpu_decode,
    denied,
    gpu_decode,
    loading,
    missing,
    prefill,
    tools,
    waiting,
)
from meshtrace.records.timeline import Phase

Rule = Callable[[Case], "Finding | None"]

# An engine that is denied its processor looks slow in every other way, so these come first.
_DENIED: tuple[Rule, ...] = (denied.gpu_throttled, denied.cpu_quota, denied.paging, denied.cpu_contention)

RULES: dict[Phase, tuple[Rule, ...]] = {
    "admission": (waiting.overload,),
    "engine_queue": (waiting.kv_preemption, waiting.overload),
    "model_load": (loading.cold_start,),
    "prefill": (prefill.unseparated, *_DENIED, prefill.prefix_cache_miss, prefill.compute, missing.prefill),
    "decode": (
        *_DENIED,
        waiting.kv_preemption,
        gpu_decode.weights_not_resident,
        gpu_decode.partial_offload,
        gpu_decode.saturated,
        gpu_decode.inefficient_kernels,
        gpu_decode.host_overhead,
        cpu_decode.saturated,
        cpu_decode.compute,
        missing.decode,
    ),
    "tool": (tools.redundant_calls, tools.slow_tool),
    "prompt_prep": (app.app_code,),
    "assembly": (app.app_code,),
    "other": (missing.dropped_spans, missing.call_overhead, app.app_code),
    "model_unsplit": (missing.unsplit,),
}
