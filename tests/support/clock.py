"""A clock for the app's side that moves only when a test says so."""

import time

from meshtrace.probe import calls, foreign, http_calls, markers, spans, steps, wrappers
from meshtrace.probe.integrations import otel_spans

_PAST_NS = 600 * 10**9  # So that the worker never waits for a reading from the future.


class Clock:
    def __init__(self, monkeypatch):
        self._now_ns, self._cpu_ns = max(time.monotonic_ns() - _PAST_NS, 1), 1
        for module in (otel_spans, calls, foreign, http_calls, markers, spans, steps, wrappers):
            monkeypatch.setattr(module, "monotonic_ns", self._read)
        monkeypatch.setattr(spans, "process_time_ns", lambda: self._cpu_ns)

    def wait(self, seconds):
        self._now_ns += round(seconds * 1e9)

    def work(self, seconds):
        self.wait(seconds)
        self._cpu_ns += round(seconds * 1e9)

    def _read(self):
        self._now_ns += 1  # Events keep their order.
        return self._now_ns
