"""The worker's share of CPU time, and what it leaves out when that is not enough."""

from __future__ import annotations

import time
from collections.abc import Callable
from enum import IntEnum

SHARE_OF_A_CORE = 0.15
BURST_S = 1.5  # A script's quick run of requests is analysed whole.


class Detail(IntEnum):
    FULL = 0
    NO_PROMPT_ANALYSIS = 1
    NO_STAGE_SPANS = 2
    COUNTS_ONLY = 3


# While the worker is behind, how long a request may wait before it loses each detail.
_WAITS_S = ((2.0, Detail.COUNTS_ONLY), (1.0, Detail.NO_STAGE_SPANS), (0.5, Detail.NO_PROMPT_ANALYSIS))
_FIRST_GUESS_S = 0.001


class Allowance:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._left_s = BURST_S
        self._at = clock()
        self._request_s = _FIRST_GUESS_S

    @property
    def left_s(self) -> float:
        now = self._clock()
        self._left_s, self._at = min(self._left_s + (now - self._at) * SHARE_OF_A_CORE, BURST_S), now
        return self._left_s

    def spend(self, cpu_s: float, requests: int) -> None:
        # What a flush has used is not paid back with later verdicts for long.
        self._left_s = max(self.left_s - cpu_s, -BURST_S / 10)
        if requests:
            weight = requests / (requests + 16)
            self._request_s += weight * (cpu_s / requests - self._request_s)

    def detail(self, waiting_requests: int, waited_s: float) -> Detail:
        """A wait alone is no reason: the worker may have been waiting for a monitor's answer."""
        if waiting_requests * self._request_s <= self.left_s:
            return Detail.FULL
        return next((detail for least_s, detail in _WAITS_S if waited_s >= least_s), Detail.FULL)
