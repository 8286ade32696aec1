"""Speculative decoding that only the engine's settings show."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from meshtrace import engines
from meshtrace.records.conditions import ModelKey, ModelRun
from meshtrace.records.timeline import Span, Timeline


def with_unreported_drafts(timeline: Timeline, runs: Mapping[ModelKey, ModelRun]) -> Timeline:
    """The tokens of such a call were taken for its steps, whose number is not known."""

    def checked(span: Span) -> Span:
        call = span.call
        if call is None or call.drafted or call.key not in runs:
            return span
        if not engines.named(call.engine).drafts({**runs[call.key].facts.settings, **call.options}):
            return span
        return replace(span, call=replace(call, drafted=True, decode_steps=None))

    return replace(timeline, spans=tuple(map(checked, timeline.spans)))
