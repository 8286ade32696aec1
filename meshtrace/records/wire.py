"""What the probe and the analyser both know of a model call on the wire."""

from __future__ import annotations

from typing import Literal, NamedTuple

from meshtrace.records.timeline import EMBEDDINGS, PULL, Phase

LegName = Literal["connection_pool", "dns", "connect", "tls", "send"]

# A client library takes less than this to hand over a frame. Longer, and the consumer is at work.
CONSUMER_PAUSE_NS = 2_000_000
END_BYTES = 2048  # A body's options are at its ends. The prompt lies between them.

# The end of each route's path, and its `gen_ai.operation.name`. A longer one stands before its own ending.
OPERATIONS = {
    "/api/chat": "chat",
    "/api/v1/chat": "chat",
    "/api/generate": "text_completion",
    "/api/embed": EMBEDDINGS,
    "/api/embeddings": EMBEDDINGS,
    "/api/pull": PULL,
    "/chat/completions": "chat",
    "/completions": "text_completion",
    "/responses": "chat",
    "/v1/messages": "chat",
    "/embeddings": EMBEDDINGS,
    "/embedding": EMBEDDINGS,
    "/completion": "text_completion",
    "/infill": "text_completion",
    "": "text_completion",  # Any other route, if it is sent a prompt and streams tokens back.
}
SUFFIXES = tuple(filter(None, OPERATIONS))
PROMPT_KEYS = ("prompt", "messages", "inputs", "contents", "sampling_params")


class Leg(NamedTuple):
    """A step of the way to a server."""

    name: LegName
    start_ns: int
    end_ns: int

    @property
    def phase(self) -> Phase:
        return "admission" if self.name == "connection_pool" else "transport"


class Framing(NamedTuple):
    """How a response's body is delimited, for a tap that sees the socket's own bytes."""

    chunked: bool
    length: int | None


def split_route(path: str) -> tuple[str, str]:
    """The prefix that a gateway put before a model route, and that route's key in `OPERATIONS`."""
    suffix = next(suffix for suffix in OPERATIONS if path.endswith(suffix))
    return path.removesuffix(suffix).removesuffix("/v1") if suffix else "", suffix


def ends_of(body: bytes) -> bytes:
    """Enough of a request's body to name the model. It is never valid JSON."""
    return body[:END_BYTES] + b"\0" + body[max(len(body) - END_BYTES, END_BYTES) :]
