"""What goes into the analysis of a call, and what comes out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from meshtrace.calls.response import Response
from meshtrace.calls.sharing import BYTES_PER_TOKEN, Peer
from meshtrace.calls.split import Layout
from meshtrace.protocols.routes import Route
from meshtrace.records.timeline import ModelCall, Outcome


@dataclass(frozen=True)
class Exchange:
    """One HTTP request and its response, as the client saw them."""

    route: Route
    endpoint: str
    start_ns: int
    end_ns: int
    request_body: bytes | None
    response: Response | None
    body_ended: bool = True  # The client read the response to its end.
    outcome: Outcome = "accepted"  # How the client's own reading ended.
    error_type: str | None = None
    callers_ahead: int = 0  # The client's other calls at this engine when this one began.
    peer_ends_ns: Sequence[int] = ()


@dataclass(frozen=True)
class AnalysedCall:
    call: ModelCall
    layout: Layout
    outcome: Outcome
    error_type: str | None
    first_text_ns: int | None = None
    size_bytes: int | None = None

    def as_peer(self, start_ns: int, end_ns: int, body_bytes: int) -> Peer:
        call, layout = self.call, self.layout
        tokens = body_bytes // BYTES_PER_TOKEN if call.input_tokens is None else call.input_tokens
        step_s = call.decode_s / call.decode_steps if call.decode_s and call.decode_steps else None
        stages = layout.interval("prefill"), layout.interval("decode")
        return Peer(start_ns, end_ns, max(tokens - (call.cached_tokens or 0), 0), *stages, step_s)
