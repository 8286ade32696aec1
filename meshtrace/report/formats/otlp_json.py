"""OTLP JSON, as a Collector's file exporter writes it: our spans, or other instrumentations'."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_args

from meshtrace.export import names
from meshtrace.records.timeline import PHASES, UNKNOWN_ENGINE, ModelCall, Outcome, Span, SpanKind, Timeline
from meshtrace.report import Entry
from meshtrace.report.formats.timelines import entry_of
from meshtrace.tracing import foreign
from meshtrace.units import NS_PER_S

_KEPT = re.compile(
    r"meshtrace\.|gen_ai\.(op|ag|tool\.name|usage|request\.model|response\.time)|.*(\.name|\.kind|\.type)$|llm\.(token|model)"
)
_EVIDENCE = re.compile(r"(\w+) = \S+ (\S+) \((\w+)\)")
_CAUSE = f"{names.BOTTLENECK}cause"


@dataclass(frozen=True, slots=True)
class _Saved:
    span_id: str
    parent_id: str
    name: str
    start_ns: int
    end_ns: int
    failed: bool
    attributes: dict[str, Any]


class OtlpJson:
    def __init__(self) -> None:
        self._traces: dict[str, dict[str, _Saved]] = defaultdict(dict)

    def takes(self, value: Any) -> bool:
        return isinstance(value, dict) and not {
            "resourceSpans",
            "resourceMetrics",
            "resourceLogs",
        }.isdisjoint(value)

    def convert(self, export: dict[str, Any]) -> list[Entry]:
        for resource in export.get("resourceSpans", ()):
            for span in (span for scope in resource.get("scopeSpans", ()) for span in scope.get("spans", ())):
                start_ns = int(span["startTimeUnixNano"])
                if not 0 <= start_ns < 2**63:
                    raise ValueError("a span's start is no time")
                self._traces[str(span["traceId"])][str(span["spanId"])] = _Saved(
                    str(span["spanId"]),
                    str(span.get("parentSpanId") or ""),
                    str(span.get("name", "")),
                    start_ns,
                    min(max(int(span["endTimeUnixNano"]), start_ns), 2**63),
                    span.get("status", {}).get("code") in (2, "STATUS_CODE_ERROR"),
                    {
                        one["key"]: _value(one["value"])
                        for one in span.get("attributes", ())
                        if _KEPT.match(one["key"])
                    },
                )
        return []

    def finish(self) -> Iterator[Entry]:
        while self._traces:
            trace_id = next(iter(self._traces))
            spans = self._traces.pop(trace_id)
            children: dict[str, list[_Saved]] = defaultdict(list)
            for span in sorted(spans.values(), key=lambda one: one.start_ns):
                children[span.parent_id].append(span)
            judged = [span for span in spans.values() if _CAUSE in span.attributes]
            for root in judged or [span for span in spans.values() if span.parent_id not in spans]:
                timeline, paused_s = _timeline(root, children)
                if judged or any(span.call or span.kind == "tool" for span in timeline.spans):
                    bundle = root.attributes.get(names.BUNDLE)
                    entry = entry_of(timeline, trace_id, bundle and str(bundle))
                    for index, seconds in paused_s.items():
                        entry["spans"][index]["paused_s"] = seconds
                    yield entry | (_as_judged(root.attributes, entry) if judged else {})


def _value(held: dict[str, Any]) -> Any:
    if "arrayValue" in held:
        return [_value(item) for item in held["arrayValue"].get("values", ())]
    return int(held["intValue"]) if "intValue" in held else next(iter(held.values()), None)


def _timeline(root: _Saved, children: dict[str, list[_Saved]]) -> tuple[Timeline, dict[int, float]]:
    """Also gives each stream's paused time by its index: OTLP has only the sum, not the intervals."""
    stated = root.attributes.get(names.OUTCOME)
    outcome: Outcome = stated if stated in get_args(Outcome) else "error" if root.failed else "accepted"  # type: ignore[assignment]
    spans = [
        Span(
            foreign.name_of(root.attributes, root.name),
            "request",
            "other",
            root.start_ns,
            root.end_ns,
            outcome=outcome,
        )
    ]
    pending, seen, paused_s = [(root, 0)], {root.span_id}, {}
    for saved, parent in pending:  # It grows on the way.
        below = [child for child in children[saved.span_id] if child.span_id not in seen]
        seen.update(child.span_id for child in below)
        has_stages = saved.attributes.get(names.SPLIT) == "markers" or any(
            names.SPLIT in child.attributes for child in below
        )
        index = _add(spans, saved, parent, has_stages)
        if (index != parent or saved is root) and (seconds := _figure(saved.attributes, names.PAUSED)):
            paused_s[index] = seconds
        pending += [(child, index) for child in below]
    return Timeline(tuple(spans), root.start_ns), paused_s


def _add(spans: list[Span], saved: _Saved, parent: int, has_stages: bool) -> int:
    """Gives the index for the span's children: its own, or its parent's if it is of no interest."""
    attributes, index = saved.attributes, len(spans)
    role, phase = foreign.role_of(attributes), attributes.get(names.PHASE)
    name, times = foreign.name_of(attributes, saved.name), (saved.start_ns, saved.end_ns)
    state: dict[str, Any] = {
        "outcome": "error" if saved.failed else "accepted",
        "unfinished": attributes.get(names.UNFINISHED) is True,
    }
    if role == "model" and foreign.generates(attributes):
        if spans[parent].call:  # Two instrumentations describe one call.
            return parent
        first_s = _figure(attributes, names.FIRST_CHUNK)
        call = ModelCall(
            UNKNOWN_ENGINE,
            str(attributes.get(names.OPERATION, "chat")),
            str(attributes.get(names.MODEL) or attributes.get("llm.model_name") or "unknown"),
            "http://engine:80",
            "engine" if has_stages else "arrival" if first_s else "none",
            _count(attributes, names.INPUT_TOKENS, "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"),
            None,
            _count(
                attributes,
                names.OUTPUT_TOKENS,
                "gen_ai.usage.completion_tokens",
                "llm.token_count.completion",
            ),
        )
        own_phase = "model_unsplit" if call.split == "none" else "other"
        spans.append(Span(name, "model_call", own_phase, *times, parent, call=call, **state))  # type: ignore[arg-type]
        if first_s and not has_stages:
            first_ns = min(saved.start_ns + round(first_s * NS_PER_S), saved.end_ns)
            spans.append(Span("prefill", "stage", "prefill", saved.start_ns, first_ns, index))
            spans.append(Span("decode", "stage", "decode", first_ns, saved.end_ns, index))
        return index
    if role == "tool":
        phase = "tool"
    elif (
        attributes.get("openinference.span.kind") in ("RETRIEVER", "RERANKER")
        or attributes.get(names.OPERATION) == "retrieval"
    ):
        phase = "tool" if spans[parent].phase == "tool" else "prompt_prep"
    if phase not in PHASES:
        return parent
    kind: SpanKind = "tool" if role == "tool" else "stage" if spans[parent].call else "marker"
    spans.append(Span(name, kind, phase, *times, parent, **state))
    return index


def _figure(attributes: dict[str, Any], *keys: str) -> float | None:
    found = (attributes.get(key) for key in keys)
    return next((value for value in found if isinstance(value, int | float) and 0 <= value < 1e18), None)


def _count(attributes: dict[str, Any], *keys: str) -> int | None:
    figure = _figure(attributes, *keys)
    return None if figure is None else int(figure)


def _as_judged(attributes: dict[str, Any], entry: Entry) -> Entry:
    """The verdict that was made with the hardware's readings, and the phases with the consumers' pauses."""

    def under(prefix: str) -> dict[str, Any]:
        return {
            key.removeprefix(prefix): value for key, value in attributes.items() if key.startswith(prefix)
        }

    verdict = under(names.BOTTLENECK)
    described = (_EVIDENCE.fullmatch(str(line)) for line in verdict.get("evidence") or ())
    evidence = [
        {
            "name": found[1],
            "value": _figure(attributes, names.EVIDENCE + found[1]),
            "unit": found[2],
            "source": found[3],
        }
        for found in filter(None, described)
    ]
    phases = {phase: _figure(attributes, names.PHASE_TIMES + phase) for phase in PHASES}
    return {
        "diagnosis": verdict | {"evidence": evidence, "warnings": attributes.get(names.WARNINGS) or []},
        "phases_s": {phase: spent_s for phase, spent_s in phases.items() if spent_s} or entry["phases_s"],
        "first_useful_s": _figure(attributes, names.FIRST_USEFUL),
    }
