"""llama.cpp's native API."""

from __future__ import annotations

from meshtrace.json_fields import Json, name
from meshtrace.protocols.reply import Reply


def read_completion(frame: Json, reply: Reply) -> None:
    reply.model = name(frame, "model") or reply.model
    if frame.get("stop") is True:
        reply.complete = True
        reply.finish_reason = "length" if frame.get("stop_type") == "limit" else "stop"
