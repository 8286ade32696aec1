"""What could be changed, ranked by the seconds that it would have saved."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from meshtrace.records.journal import Line
from meshtrace.records.timeline import WAITING_PHASES
from meshtrace.report import SHAPE_ERRORS, Entry
from meshtrace.report.replay import spans_of
from meshtrace.report.what_if import Change
from meshtrace.report.wording import percent

_MOST_TOOLS = 4
_LEAST_SHARE = 0.01  # Of all the time. A smaller gain is not worth a line.

_Advice = tuple[str, str | None]  # What to do, and what will not help.
_BY_CAUSE: dict[str, _Advice] = {
    "saturated": (
        "Fewer bytes per token, faster memory, or shorter answers",
        "More threads or arithmetic will not help",
    ),
    "inefficient_kernels": ("Kernels tuned for this weight format", "Fusing launches will not help"),
    "host_overhead": ("Fewer, larger device operations", "A faster GPU will not help"),
    "weights_not_resident": ("Make the weights fit on the GPU", "Nothing else will help until they do"),
    "partial_offload": ("Make the whole model fit on the GPU", "A faster GPU of the same size will not help"),
    "gpu_throttled": ("Fix the GPU's power limit or cooling", "Tuning the model will not help until then"),
    "cpu_contention": ("Give the engine its cores back", "Faster memory will not help"),
    "cpu_quota": ("Raise the engine's CPU limit", "Faster memory will not help"),
    "paging": ("More RAM, or a smaller model", "More cores will not help"),
    "kv_preemption": ("Fewer or shorter sequences at once", "More slots will make it worse"),
    "reload": ("One context size, and room for each model", None),
    "download": ("Keep the model's files local", None),
}
_BY_PHASE: dict[tuple[str, ...], _Advice] = {
    WAITING_PHASES: ("More capacity, or less load at once", "A longer queue will not help"),
    ("model_load",): ("Keep the model loaded", None),
    ("decode",): ("Shorter answers", None),
    ("prefill",): ("Shorter prompts", None),
    ("prompt_prep",): ("Profile retrieval and prompt building", None),
    ("assembly",): ("Profile the code that checks and renders the answer", None),
    ("other",): ("Mark or profile the code that no marker covers", None),
    ("model_unsplit",): (
        "A faster model call; stream it, or use a route with timings, to see which part",
        None,
    ),
}
# These can go altogether. Any other phase is taken to halve.
_REMOVED: dict[tuple[str, ...], str] = {
    WAITING_PHASES: "the wait is avoided",
    ("model_load",): "the load is avoided",
}
_AVOIDABLE = {
    "redundant_calls": ("Cache tool results within a request", "repeated calls go"),
    "prefix_cache_miss": ("Keep the prompt's prefix stable", "repeated text is not evaluated again"),
}


class _Candidate(NamedTuple):
    lever: str
    assumption: str
    futile: str | None
    change: Change
    entries: list[Entry]  # Those that it would help.


def levers(count: int, total_s: float, lines: Iterable[Line]) -> list[dict[str, Any]]:
    sample = [line.to_json() for line in lines if line.header.phases_s and _replays(line.to_json())]
    sampled_s = sum(entry["duration_s"] for entry in sample)
    found = [
        (*advice, None, sum(_avoidable_s(entry, cause) for entry in sample) / sampled_s * total_s)
        for cause, advice in _AVOIDABLE.items()
        if sampled_s
    ]
    candidates = (*_of_phases(sample), *_of_tools(sample)) if sampled_s else ()
    for lever, assumption, warning, change, entries in candidates:
        saved_s = sum(entry["duration_s"] - change.duration_s(entry) for entry in entries)
        found.append((lever, assumption, warning, saved_s / sampled_s * total_s))  # type: ignore[arg-type]
    return [
        {
            "lever": lever,
            "assuming": assumption,
            "will_not_help": warning,
            "saves_s": saved_s,
            "saves_each_s": saved_s / count,
            "share": saved_s / total_s,
        }
        for lever, assumption, warning, saved_s in sorted(found, key=lambda one: -one[3])
        if saved_s >= _LEAST_SHARE * total_s
    ]


def _avoidable_s(entry: Entry, cause: str) -> float:
    diagnosis = entry.get("diagnosis") or {}
    listed = diagnosis.get("evidence") or () if diagnosis.get("cause") == cause else ()
    evidence = {one["name"]: one["value"] for one in listed}
    share = min(evidence.get("repeated_tokens", 0) / (evidence.get("prompt_tokens") or 1), 1)
    return float(evidence.get("repeated_time", share * evidence.get("phase_time", 0)))


def _replays(entry: Entry) -> bool:
    try:
        return Change().duration_s(entry) >= 0
    except SHAPE_ERRORS:
        return False


def _of_phases(sample: list[Entry]) -> Iterator[_Candidate]:
    """A cause's lever is credited only with the requests that have that cause. The rest get the phase's."""
    for phases, general in _BY_PHASE.items():
        groups: dict[_Advice, list[Entry]] = defaultdict(list)
        for entry in sample:
            if any(phase in (entry.get("phases_s") or ()) for phase in phases):
                groups[_BY_CAUSE.get(_cause(entry, phases), general)].append(entry)
        causes = {_cause(entry, phases) for entry in groups.get(general, ())}
        for advice, entries in groups.items():
            assumption = _REMOVED.get(phases, f"{phases[0]} halves")
            if len(groups) > 1:
                assumption += f" in {percent(len(entries) / len(sample))} of requests"
            lever, futile = advice
            if advice == general and "compute" in causes:
                futile = "Faster memory or a lower-bit model will not help"
            change = Change(phases=dict.fromkeys(phases, 0 if phases in _REMOVED else 0.5))
            yield _Candidate(lever, assumption, futile, change, entries)


def _cause(entry: Entry, phases: tuple[str, ...]) -> str:
    diagnosis = entry.get("diagnosis") or {}
    return str(diagnosis["cause"]) if diagnosis.get("phase") in phases else ""


def _of_tools(sample: list[Entry]) -> Iterator[_Candidate]:
    tools_s: Counter[str] = Counter()
    for span in (span for entry in sample for span in spans_of(entry) if span["kind"] == "tool"):
        tools_s[str(span["name"])] += span["duration_s"]
    for tool, _ in tools_s.most_common(_MOST_TOOLS):
        change = Change(tools={tool: 0.5})
        yield _Candidate(f"Speed up or cache the tool {tool}", "its time halves", None, change, sample)
    if not tools_s and any("tool" in (entry.get("phases_s") or ()) for entry in sample):
        change = Change(phases={"tool": 0.5})
        yield _Candidate("Speed up or cache the tools", "their time halves", None, change, sample)
