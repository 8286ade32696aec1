"""Learns a model's prefill and decode speeds from earlier calls, even ones that gave only a duration.

Calls that are all alike cannot give both speeds. So it weighs a grid of guesses by how well each explains
the calls, and answers with a range.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, cycle
from math import exp, log
from operator import mul, sub, truediv
from statistics import median
from typing import NamedTuple

from meshtrace.records.conditions import Baseline

_KEPT_TIMINGS = 16
_TIMINGS_PER_FIT = 4  # Once the store is full. A fit costs as much as the rest of a call's analysis.
_TIMINGS_OF_ITS_OWN = 4  # From then on, a stored baseline is left out: it may be of another server.
_SPREAD = 0.1  # How much like calls differ, as a share.
_FIXED_COST_S = 0.1  # What a call may spend outside the model.
_TAIL = 0.1  # Of the weight, left out at each end of a range.

# How many prompt tokens are evaluated in the time of one decode step. The grid runs from 1.5 to 300.
_RATIOS = [1.5 * 1.2**power for power in range(30)]
# Its usual value and the factor by which it varies: with a GPU, without one, and where that is not known.
_USUAL_RATIO = {True: (40, 2.5), False: (6, 2.0), None: (16, 3.5)}
# By what share each token of context lengthens a step, and how common that is.
_CONTEXT_COSTS = {0: 3, 1 / 4000: 2, 1 / 1000: 1}
# The guesses are each ratio with each of those costs, in that order.


class Work(NamedTuple):
    input_tokens: float
    new_tokens: float = 0  # The end of the input, which was not cached.
    steps: float = 0

    def costs(self) -> list[float]:
        """Under each guess, in steps at an empty context."""
        per_token, fixed = [], []
        for context_cost in _CONTEXT_COSTS:
            per_token.append(self.new_tokens * (1 + context_cost * (self.input_tokens - self.new_tokens / 2)))
            fixed.append(bool(self.new_tokens) + self.decode_cost(context_cost))
        terms = list(zip(per_token, fixed, strict=True))
        return [prompt / ratio + rest for ratio in _RATIOS for prompt, rest in terms]

    def decode_cost(self, context_cost: float) -> float:
        return self.steps * (1 + context_cost * (self.input_tokens + self.steps / 2))


class Range(NamedTuple):
    low: float
    likely: float
    high: float


@dataclass
class _TimedWork:
    work: Work
    seconds: float

    @property
    def spread(self) -> float:
        return _SPREAD + (_FIXED_COST_S / self.seconds if self.work.new_tokens else 0)

    @cached_property
    def log_steps_s(self) -> list[float]:
        """The time of a step that it implies under each guess."""
        return [log(self.seconds / cost) for cost in self.work.costs()]


@dataclass(frozen=True)
class Fit:
    weights: Sequence[float]  # Of each guess.
    log_steps_s: Sequence[float] | None  # A step's time under each guess. None before the first timing.
    prompts: int  # The timings that held a prefill.

    def seconds(self, work: Work) -> Range | None:
        if self.log_steps_s is None:
            return None
        return _range(list(map(mul, work.costs(), map(exp, self.log_steps_s))), self.weights)

    def decode_share(self, work: Work, seconds: float) -> Range:
        """Of work that took this long."""
        weights = self.weights
        if self.log_steps_s is not None:
            weights = _after(_TimedWork(work, seconds), weights, self.log_steps_s)
        decode_costs = cycle(map(work.decode_cost, _CONTEXT_COSTS))
        return _range(list(map(truediv, decode_costs, work.costs())), weights)


class Speeds:
    def __init__(self) -> None:
        self._timings: deque[_TimedWork] = deque(maxlen=_KEPT_TIMINGS)
        self._fit: Fit | None = None
        self._fitted_for: tuple[bool | None, bool] | None = None
        self._unfitted = 0

    def add(self, work: Work, seconds: float) -> None:
        if seconds > 0 and (work.new_tokens or work.steps):
            self._timings.append(_TimedWork(work, seconds))
            self._unfitted += 1
            if len(self._timings) < _KEPT_TIMINGS or self._unfitted >= _TIMINGS_PER_FIT:
                self._fit = None

    def fit(self, on_gpu: bool | None, baseline: Baseline) -> Fit:
        if self._fit is None or self._fitted_for != (on_gpu, baseline.step is None):
            stored = _stored(baseline) if len(self._timings) < _TIMINGS_OF_ITS_OWN else ()
            self._fit = _fit([*stored, *self._timings], on_gpu)
            self._fitted_for, self._unfitted = (on_gpu, baseline.step is None), 0
        return self._fit


def _stored(baseline: Baseline) -> Iterator[_TimedWork]:
    if step := baseline.step:
        for context in (step.shortest_context, step.longest_context):
            if step.at(context) > 0:
                yield _TimedWork(Work(context, steps=1), step.at(context))
    if prefill := baseline.prefill:
        for context in (prefill.shortest_context, prefill.longest_context):
            if context > 0 and prefill.at(context) > 0:
                yield _TimedWork(Work(context, context), context * prefill.at(context))


def _fit(timings: Sequence[_TimedWork], on_gpu: bool | None) -> Fit:
    weights = _prior(on_gpu)
    if not timings:
        return Fit(weights, None, 0)
    least_spread = min(timing.spread for timing in timings)
    # A timing of decode alone cannot hold a wait, so those set the scale where there are any.
    anchors = [timing for timing in timings if not timing.work.new_tokens] or [
        timing for timing in timings if timing.spread <= 2 * least_spread
    ]
    log_steps_s = list(map(median, zip(*(timing.log_steps_s for timing in anchors), strict=True)))
    for timing in timings:
        weights = _after(timing, weights, log_steps_s)
    return Fit(weights, log_steps_s, sum(bool(timing.work.new_tokens) for timing in timings))


@cache
def _prior(on_gpu: bool | None) -> Sequence[float]:
    usual, factor = _USUAL_RATIO[on_gpu]
    return [
        common * exp(-(log(ratio / usual, factor) ** 2) / 2)
        for ratio in _RATIOS
        for common in _CONTEXT_COSTS.values()
    ]


def _after(timing: _TimedWork, weights: Sequence[float], log_steps_s: Sequence[float]) -> list[float]:
    """The weights once this timing is known. Student's t has wide tails, so no disturbed call decides."""
    scale = 1 / (3 * timing.spread**2)
    return [
        weight / ((misfit := 1 + scale * error * error) * misfit)
        for weight, error in zip(weights, map(sub, timing.log_steps_s, log_steps_s), strict=True)
    ]


def _range(values: Sequence[float], weights: Sequence[float]) -> Range:
    order = sorted(range(len(values)), key=values.__getitem__)
    sums = list(accumulate(map(weights.__getitem__, order)))
    return Range(*(values[order[bisect_left(sums, share * sums[-1])]] for share in (_TAIL, 0.5, 1 - _TAIL)))
