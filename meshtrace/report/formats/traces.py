"""Puts exported spans together as requests: meshtrace's own spans, or other instrumentations'."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

from meshtrace import json_fields
from meshtrace.diagnosis import assess
from meshtrace.engines import vllm
from meshtrace.export import names
from meshtrace.json_fields import Json
from meshtrace.performance.critical_path import critical_times_ns
from meshtrace.probe import foreign
from meshtrace.records.codec import DecodeError, decode
from meshtrace.records.journal import Entry, Line, to_json
from meshtrace.records.prompts import PromptCache
from meshtrace.records.timeline import (
    PHASES,
    UNKNOWN_ENGINE,
    ModelCall,
    Outcome,
    Span,
    SpanKind,
    Stage,
    Timeline,
)
from meshtrace.report.files import Skipped
from meshtrace.report.formats import vllm_spans
from meshtrace.units import NS_PER_S, to_ns

KEPT_ATTRIBUTES = re.compile(
    r"meshtrace\.|gen_ai\.(op|ag|tool\.name|usage|request\.model|response\.time|conv|latency)|server\.|.*(\.name|\.kind|\.type)$|llm\.(token|model)"
)
_EVIDENCE = re.compile(r"(\w+) = \S+ (\S+) \((\w+)\)")
_INPUT_TOKENS = (names.INPUT_TOKENS, "gen_ai.usage.prompt_tokens", "llm.token_count.prompt")
_OUTPUT_TOKENS = (names.OUTPUT_TOKENS, "gen_ai.usage.completion_tokens", "llm.token_count.completion")
_CAUSE = f"{names.BOTTLENECK}cause"


@dataclass(frozen=True, slots=True)
class SavedSpan:
    trace_id: str
    span_id: str
    parent_id: str
    name: str
    start_ns: int
    end_ns: int
    failed: bool
    attributes: dict[str, Any]


class Traces:
    def __init__(self, *readers: Callable[[Json], list[SavedSpan] | None]) -> None:
        """Each reader gives None for an export that is not of its kind."""
        self._readers = readers
        self._spans: dict[str, dict[str, SavedSpan]] = defaultdict(dict)
        self._places: dict[str, tuple[str, int]] = {}

    def collect(self, export: Any, file: str, line: int) -> bool:
        """Whether it is an export of spans."""
        for read in self._readers if isinstance(export, dict) else ():
            if (spans := read(export)) is not None:
                if not all(0 <= span.start_ns < 2**63 > span.end_ns for span in spans):
                    raise DecodeError("is out of range", "a span's time")
                for span in spans:
                    self._spans[span.trace_id][span.span_id] = span
                    self._places.setdefault(span.trace_id, (file, line))
                return True
        return False

    def finish(self, skipped: Skipped) -> Iterator[Line]:
        for trace_id, place in self._places.items():
            spans = self._spans.pop(trace_id)
            children: dict[str, list[SavedSpan]] = defaultdict(list)
            for span in sorted(spans.values(), key=lambda one: one.start_ns):
                children[span.parent_id].append(span)
            judged = [span for span in spans.values() if _CAUSE in span.attributes]
            for root in judged or [span for span in spans.values() if span.parent_id not in spans]:
                timeline = _timeline(root, children)
                if judged or any(span.call or span.kind == "tool" for span in timeline.spans):
                    bundle = json_fields.name(root.attributes, names.BUNDLE)
                    assessment = assess(timeline, {}, _critical_ns(timeline.spans))
                    stored = to_json(Entry(assessment, "", bundle, trace_id))
                    try:
                        yield Line(stored | _as_judged(root.attributes, stored) if judged else stored)
                    except DecodeError as error:
                        skipped.add(*place, str(error))


def _timeline(root: SavedSpan, children: dict[str, list[SavedSpan]]) -> Timeline:
    stated = root.attributes.get(names.OUTCOME)
    outcome: Outcome = stated if stated in get_args(Outcome) else "error" if root.failed else "accepted"  # type: ignore[assignment]
    name, end_ns = foreign.name_of(root.attributes, root.name), max(root.end_ns, root.start_ns)
    spans = [Span(name, "request", "other", root.start_ns, end_ns, outcome=outcome)]
    pending, seen = [(root, 0)], {root.span_id}
    for saved, parent in pending:  # It grows on the way.
        below = [child for child in children[saved.span_id] if child.span_id not in seen]
        seen.update(child.span_id for child in below)
        has_stages = saved.attributes.get(names.SPLIT) == "markers" or any(
            names.SPLIT in child.attributes for child in below
        )
        index = _add(spans, saved, parent, has_stages, None if has_stages else _in_vllm(saved, children))
        if (index != parent or saved is root) and (seconds := _figure(saved.attributes, names.PAUSED)):
            spans[index] = replace(spans[index], unlisted_pauses_ns=to_ns(seconds))  # Only the sum is sent.
        pending += [(child, index) for child in below]
    agents = (json_fields.name(one.attributes, names.AGENT) for one, _ in pending)
    if agent := next(filter(None, agents), None):
        spans[0] = replace(spans[0], name=agent)  # The root may be a web server's span.
    return Timeline(
        tuple(spans), root.start_ns, session=json_fields.name(root.attributes, names.CONVERSATION)
    )


def _in_vllm(saved: SavedSpan, children: dict[str, list[SavedSpan]]) -> SavedSpan | None:
    """vLLM's own span of a call: this one, or one that its caller's trace continued into."""
    if vllm_spans.is_request(saved.attributes):
        return saved
    pending, seen = [saved] * (foreign.role_of(saved.attributes) == "model"), {saved.span_id}
    for span in pending:  # It grows on the way.
        below = [child for child in children[span.span_id] if child.span_id not in seen]
        seen.update(child.span_id for child in below)
        pending += below
    return max(
        (one for one in pending if vllm_spans.is_request(one.attributes)),
        key=lambda one: one.end_ns,
        default=None,
    )


def _critical_ns(spans: Sequence[Span]) -> list[int]:
    """A stream's pauses are its consumer's time, though an export does not say when they were."""
    critical_ns = list(critical_times_ns(spans))
    for index, span in reversed(list(enumerate(spans))):  # Children come after their parents.
        if span.parent is not None:
            # What a child has handed up is handed on, as far as this span was paused too.
            moved_ns = min(span.unlisted_pauses_ns, critical_ns[index])
            critical_ns[index] -= moved_ns
            critical_ns[span.parent] += moved_ns
    return critical_ns


def _add(
    spans: list[Span], saved: SavedSpan, parent: int, has_stages: bool, in_vllm: SavedSpan | None
) -> int:
    """Gives the index for the span's children: its own, or its parent's if it is of no interest."""
    attributes, index = saved.attributes, len(spans)
    role, phase = foreign.role_of(attributes), attributes.get(names.PHASE)
    name, times = foreign.name_of(attributes, saved.name), (saved.start_ns, max(saved.end_ns, saved.start_ns))
    state: dict[str, Any] = {
        "outcome": "error" if saved.failed else "accepted",
        "unfinished": attributes.get(names.UNFINISHED) is True,
    }
    if in_vllm or (role == "model" and foreign.generates(attributes)):
        if spans[parent].call or spans[parent].kind == "stage":  # Two instrumentations describe one call.
            return parent
        first_s = _figure(attributes, names.FIRST_CHUNK)
        stages: list[Stage] = []
        if in_vllm:
            attributes = in_vllm.attributes | attributes
            stages = vllm_spans.stages(in_vllm.attributes, *times)
        elif first_s and not has_stages:
            first_ns = min(saved.start_ns + round(first_s * NS_PER_S), times[1])
            stages = [("prefill", saved.start_ns, first_ns), ("decode", first_ns, times[1])]
        call = ModelCall(
            vllm.ENGINE.name if in_vllm else UNKNOWN_ENGINE,
            str(attributes.get(names.OPERATION, "chat")),
            str(attributes.get(names.MODEL) or attributes.get("llm.model_name") or "unknown"),
            _endpoint(attributes),
            "engine" if has_stages or in_vllm else "arrival" if first_s else "none",
            _count(attributes, *_INPUT_TOKENS),
            None,
            _count(attributes, *_OUTPUT_TOKENS),
            queue_reported=bool(in_vllm),
            cache=_cache(attributes),
            engine_s=_figure(attributes, names.ENGINE_SECONDS),
        )
        own_phase = "model_unsplit" if call.split == "none" else "other"
        spans.append(Span(name, "model_call", own_phase, *times, parent, call=call, **state))  # type: ignore[arg-type]
        spans += (Span(stage, "stage", stage, start_ns, end_ns, index) for stage, start_ns, end_ns in stages)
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
    if kind == "marker" and names.SERVER_ADDRESS in attributes and names.PHASE in attributes:
        kind = "dependency"
    spans.append(Span(name, kind, phase, *times, parent, **state))
    return index


def _endpoint(attributes: dict[str, Any]) -> str:
    address, port = json_fields.name(attributes, names.SERVER_ADDRESS), _count(attributes, names.SERVER_PORT)
    is_plain = address and port and port < 2**16 and re.fullmatch(r"[\w.-]+", address, re.ASCII)
    return f"http://{address}:{port}" if is_plain else "http://engine:80"


def _cache(attributes: dict[str, Any]) -> PromptCache | None:
    stored = {
        key.removeprefix(names.CACHE): one for key, one in attributes.items() if key.startswith(names.CACHE)
    }
    try:
        return decode(PromptCache, stored)
    except DecodeError:
        return None


def _figure(attributes: dict[str, Any], *keys: str) -> float | None:
    return next((value for key in keys if (value := json_fields.figure(attributes, key)) is not None), None)


def _count(attributes: dict[str, Any], *keys: str) -> int | None:
    figure = _figure(attributes, *keys)
    return None if figure is None else int(figure)


def _texts(value: Any) -> list[str]:
    """Jaeger keeps an array as its JSON."""
    if isinstance(value, str):
        value = (json_fields.parse(f'{{"array": {value}}}'.encode(errors="replace")) or {}).get("array")
    return [one for one in value if isinstance(one, str)] if isinstance(value, list) else []


def _as_judged(attributes: dict[str, Any], stored: Json) -> Json:
    """The verdict that was made with the hardware's readings, and the phases with the consumers' pauses."""
    prefix = names.BOTTLENECK
    verdict = {key.removeprefix(prefix): value for key, value in attributes.items() if key.startswith(prefix)}
    verdict["evidence"] = [
        {"name": found[1], "value": value, "unit": found[2], "source": found[3]}
        for found in filter(None, map(_EVIDENCE.fullmatch, _texts(verdict.get("evidence"))))
        if (value := _figure(attributes, names.EVIDENCE + found[1])) is not None
    ]
    for key in ("breakdown", "actions", "delays"):
        verdict[key] = [json_fields.parse(text.encode(errors="replace")) for text in _texts(verdict.get(key))]
    verdict |= {"levers": _texts(verdict.get("levers")), "warnings": _texts(attributes.get(names.WARNINGS))}
    phases = {phase: _figure(attributes, names.PHASE_TIMES + phase) for phase in PHASES}
    return {
        "diagnosis": verdict,
        "phases_s": {phase: spent_s for phase, spent_s in phases.items() if spent_s} or stored["phases_s"],
        "first_useful_s": _figure(attributes, names.FIRST_USEFUL),
    }
