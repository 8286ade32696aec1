"""Saved replies of Ollama's native API, whole or streamed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from meshtrace.calls.split import split
from meshtrace.diagnosis import assess
from meshtrace.engines.observed import Observed
from meshtrace.engines.ollama import ENGINE
from meshtrace.json_fields import child
from meshtrace.protocols import ollama
from meshtrace.protocols.reply import Reply
from meshtrace.protocols.request_body import RequestBody
from meshtrace.records.codec import DecodeError
from meshtrace.records.journal import Entry, Line, to_json, unix_time
from meshtrace.records.timeline import ModelCall, Span, Timeline
from meshtrace.units import NS_PER_S


class OllamaReplies:
    def __init__(self) -> None:
        self._opening = ""

    def takes(self, value: Any) -> bool:
        return isinstance(value, dict) and (
            ("done" in value and "model" in value) or "eval_duration" in value
        )

    def convert(self, frame: dict[str, Any]) -> Iterator[Line]:
        said = frame.get("response") or child(frame, "message").get("content") or ""
        self._opening = self._opening or str(said).lstrip()[:1]
        if frame.get("done") is False:
            return
        # The request was not saved. An answer in JSON may have been sampled under a grammar.
        body, self._opening = RequestBody(constrained=self._opening in ("{", "[")), ""
        reply = Reply()
        ollama.read_generation(frame | {"done": True}, reply)
        if reply.total_s is None:
            raise DecodeError("is missing", "total_duration")

        total_ns = round(reply.total_s * NS_PER_S)
        layout = split(Observed(0, total_ns, reply, body), ENGINE, {})
        call = ModelCall(
            ENGINE.name,
            "chat" if "message" in frame else "text_completion",
            reply.model or "unknown",
            "http://ollama:11434",
            layout.split,
            reply.input_tokens,
            reply.cached_tokens,
            reply.output_tokens,
            decode_steps=max((reply.output_tokens or 1) - 1, 0),
            decode_s=reply.decode_s,
            finish_reason=reply.finish_reason,
        )
        name = f"{call.operation} {call.model}"
        spans = (
            Span(name, "request", "other", 0, total_ns),
            Span(
                name, "model_call", "other" if layout.stages else "model_unsplit", 0, total_ns, 0, call=call
            ),
            *(Span(phase, "stage", phase, start_ns, end_ns, 1) for phase, start_ns, end_ns in layout.stages),
        )
        ended_at = unix_time(frame.get("created_at"))
        timeline = Timeline(
            spans, 0 if math.isnan(ended_at) else max(round(ended_at * NS_PER_S) - total_ns, 0)
        )
        yield Line(to_json(Entry(assess(timeline, {}))))
