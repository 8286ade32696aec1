"""What the endpoint said of an export. The official exporters keep only whether it was a success."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse


class StopRetrying(Exception):
    """Raised through an exporter, to end its own retries."""


@dataclass
class Receipt:
    stopped: threading.Event
    deadline_s: float = 0  # Older exporters retry for a minute, whatever their timeout.
    problem: str = ""  # Never the endpoint's own words or its URL, which may hold credentials.
    rejected: int = 0  # Spans or data points of a partial success.
    retry_after_s: float | None = None

    def begin_attempt(self) -> None:
        if self.stopped.is_set() or time.monotonic() > self.deadline_s:
            raise StopRetrying
        self.problem, self.rejected, self.retry_after_s = "no answer", 0, None

    def read_success(self, response: bytes) -> None:
        try:  # The response for metrics has the same fields under other names.
            count = ExportTraceServiceResponse.FromString(response).partial_success.rejected_spans
        except DecodeError:
            count = 0
        self.problem, self.rejected = "it rejected a part", max(count, 0)
