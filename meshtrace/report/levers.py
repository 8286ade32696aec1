"""What could be changed, ranked by the seconds that it would have saved."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from meshtrace.report import SHAPE_ERRORS, Entry
from meshtrace.report.replay import spans_of
from meshtrace.report.requests import Requests
from meshtrace.report.what_if import Change

_MOST_TOOLS = 4
_LEAST_SHARE = 0.01  # Of all the time. A smaller gain is not worth a line.
# For a phase's costliest cause: what to do, and what will not help.
_BY_CAUSE = {
    "saturated": ("Fewer bytes per token, or faster memory", "More threads or arithmetic will not help"),
    "inefficient_kernels": ("Kernels tuned for this weight format", "Fusing launches will not help"),
    "host_overhead": ("Fewer, larger device operations", "A faster GPU will not help"),
    "weights_not_resident": ("Make the weights fit on the GPU", "Nothing else will help until they do"),
    "partial_offload": ("Make the whole model fit on the GPU", "A faster GPU of the same size will not help"),
    "gpu_throttled": ("Fix the GPU's power limit or cooling", "Tuning the model will not help until then"),
    "cpu_contention": ("Give the engine its cores back", "Faster memory will not help"),
    "cpu_quota": ("Raise the engine's CPU limit", "Faster memory will not help"),
    "paging": ("More RAM, or a smaller model", "More cores will not help"),
    "kv_preemption": ("Fewer or shorter sequences at once", "More slots will make it worse"),
}
_BY_PHASE = {
    "decode": "Shorter answers",
    "prefill": "Shorter prompts",
    "prompt_prep": "Profile retrieval and prompt building",
    "assembly": "Profile the code that checks and renders the answer",
    "other": "Mark or profile the code that no marker covers",
    "model_unsplit": "A faster model call; stream it, or use a route with timings, to see which part",
}
_LOAD_LEVERS = {
    "reload": "One context size, and room for each model",
    "download": "Keep the model's files local",
}
_AVOIDABLE = {
    "redundant_calls": ("Cache tool results within a request", "repeated calls go"),
    "prefix_cache_miss": ("Keep the prompt's prefix stable", "repeated text is not evaluated again"),
}


def levers(requests: Requests, causes: Mapping[str, str]) -> list[dict[str, Any]]:
    """`causes` has, for each phase that bound any request, the cause whose requests took the most time."""
    total_s = sum(requests.durations_s)
    if not requests.has_phases or not total_s:
        return []
    sample = [entry for entry in requests.sample() if _replays(entry)]
    sampled_s = sum(entry["duration_s"] for entry in sample)
    found = [(*_AVOIDABLE[cause], None, saved_s) for cause, saved_s in requests.avoidable_s.items()]
    for lever, assumption, warning, change in _candidates(sample, causes) if sampled_s else ():
        saved_s = sum(entry["duration_s"] - change.duration_s(entry) for entry in sample)
        found.append((lever, assumption, warning, saved_s / sampled_s * total_s))  # type: ignore[arg-type]
    return [
        {
            "lever": lever,
            "assuming": assumption,
            "will_not_help": warning,
            "saves_s": saved_s,
            "saves_each_s": saved_s / len(requests),
            "share": saved_s / total_s,
        }
        for lever, assumption, warning, saved_s in sorted(found, key=lambda one: -one[3])
        if saved_s >= _LEAST_SHARE * total_s
    ]


def _replays(entry: Entry) -> bool:
    try:
        return Change().duration_s(entry) >= 0
    except SHAPE_ERRORS:
        return False


def _candidates(
    sample: list[Entry], causes: Mapping[str, str]
) -> Iterator[tuple[str, str, str | None, Change]]:
    present = {phase for entry in sample for phase in entry.get("phases_s") or ()}
    if waits := present & {"admission", "engine_queue"}:
        lever, warning = "More capacity, or less load at once", "A longer queue will not help"
        if causes.get("engine_queue") == "kv_preemption":
            lever, warning = _BY_CAUSE["kv_preemption"]
        yield lever, "nobody waits", warning, Change(phases=dict.fromkeys(waits, 0))
    if "model_load" in present:
        lever = _LOAD_LEVERS.get(causes.get("model_load", ""), "Keep the model loaded")
        yield lever, "no request pays for a load", None, Change(phases={"model_load": 0})
    for phase in (phase for phase in _BY_PHASE if phase in present):
        cause = causes.get(phase, "")
        lever, futile = _BY_CAUSE.get(cause, (_BY_PHASE[phase], None))
        if cause == "compute":
            futile = "Faster memory or a lower-bit model will not help"
        elif cause == "saturated":
            lever += ", or shorter answers"
        yield lever, f"{phase} halves", futile, Change(phases={phase: 0.5})

    tools_s: Counter[str] = Counter()
    for span in (span for entry in sample for span in spans_of(entry) if span["kind"] == "tool"):
        tools_s[str(span["name"])] += span["duration_s"]
    for tool, _ in tools_s.most_common(_MOST_TOOLS):
        yield f"Speed up or cache the tool {tool}", "its time halves", None, Change(tools={tool: 0.5})
    if "tool" in present and not tools_s:
        yield "Speed up or cache the tools", "their time halves", None, Change(phases={"tool": 0.5})
