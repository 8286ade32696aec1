"""Learns a model's prefill and decode speeds from earlier calls, even ones that gave only a duration.

Calls that are all alike cannot give both speeds. So it weighs a grid of guesses by how well each explains
the calls, and answers with a range.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import exp, log, log1p
from statistics import median
from typing import NamedTuple

from meshtrace.records.conditions import Baseline

_KEPT_TIMINGS = 16
_TIMINGS_PER_FIT = 4  # Once the store is full. A fit takes about a millisecond.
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
_GUESSES = [(ratio, context_cost) for ratio in _RATIOS for context_cost in _CONTEXT_COSTS]


class Work(NamedTuple):
    input_tokens: float
    new_tokens: float = 0  # The end of the input, which was not cached.
    steps: float = 0

    def costs(self) -> list[tuple[float, float]]:
        """Of its prefill and of its decode under each guess, in steps at an empty context."""
        prefill_context = self.input_tokens - self.new_tokens / 2
        decode_context = self.input_tokens + self.steps / 2
        return [
            (
                self.new_tokens and 1 + self.new_tokens / ratio * (1 + context_cost * prefill_context),
                self.steps * (1 + context_cost * decode_context),
            )
            for ratio, context_cost in _GUESSES
        ]


class Range(NamedTuple):
    low: float
    likely: float
    high: float


class _Timing(NamedTuple):
    work: Work
    seconds: float

    @property
    def spread(self) -> float:
        return _SPREAD + (_FIXED_COST_S / self.seconds if self.work.new_tokens else 0)

    def log_steps_s(self) -> list[float]:
        return [log(self.seconds / (prefill + decode)) for prefill, decode in self.work.costs()]


@dataclass(frozen=True)
class Fit:
    log_weights: Sequence[float]  # Of each guess.
    log_steps_s: Sequence[float] | None  # A step's time under each guess. None before the first timing.
    prompts: int  # The timings that held a prefill.

    def seconds(self, work: Work) -> Range | None:
        if self.log_steps_s is None:
            return None
        costs = zip(work.costs(), self.log_steps_s, strict=True)
        return _range([sum(cost) * exp(log_step_s) for cost, log_step_s in costs], self.log_weights)

    def decode_share(self, work: Work, seconds: float) -> Range:
        """Of work that took this long."""
        log_weights = self.log_weights
        if self.log_steps_s is not None:
            timing = _Timing(work, seconds)
            guesses = zip(log_weights, timing.log_steps_s(), self.log_steps_s, strict=True)
            log_weights = [weight + _agreement(own - usual, timing.spread) for weight, own, usual in guesses]
        return _range([decode / (prefill + decode) for prefill, decode in work.costs()], log_weights)


class Speeds:
    def __init__(self) -> None:
        self._timings: deque[_Timing] = deque(maxlen=_KEPT_TIMINGS)
        self._fit: Fit | None = None
        self._fitted_for: tuple[bool | None, bool] | None = None
        self._unfitted = 0

    def add(self, work: Work, seconds: float) -> None:
        if seconds > 0 and (work.new_tokens or work.steps):
            self._timings.append(_Timing(work, seconds))
            self._unfitted += 1
            if len(self._timings) < _KEPT_TIMINGS or self._unfitted >= _TIMINGS_PER_FIT:
                self._fit = None

    def fit(self, on_gpu: bool | None, baseline: Baseline) -> Fit:
        if self._fit is None or self._fitted_for != (on_gpu, baseline.step is None):
            stored = _stored(baseline) if len(self._timings) < _TIMINGS_OF_ITS_OWN else ()
            self._fit = _fit([*stored, *self._timings], on_gpu)
            self._fitted_for, self._unfitted = (on_gpu, baseline.step is None), 0
        return self._fit


def _stored(baseline: Baseline) -> Iterator[_Timing]:
    if step := baseline.step:
        for context in (step.shortest_context, step.longest_context):
            if step.at(context) > 0:
                yield _Timing(Work(context, steps=1), step.at(context))
    if prefill := baseline.prefill:
        for context in (prefill.shortest_context, prefill.longest_context):
            if context > 0 and prefill.at(context) > 0:
                yield _Timing(Work(context, context), context * prefill.at(context))


def _fit(timings: Sequence[_Timing], on_gpu: bool | None) -> Fit:
    usual, factor = _USUAL_RATIO[on_gpu]
    log_weights = [
        log(_CONTEXT_COSTS[context_cost]) - log(ratio / usual, factor) ** 2 / 2
        for ratio, context_cost in _GUESSES
    ]
    if not timings:
        return Fit(log_weights, None, 0)
    spreads = [timing.spread for timing in timings]
    # A timing of decode alone cannot hold a wait, so those set the scale where there are any.
    anchors = [at for at, timing in enumerate(timings) if not timing.work.new_tokens] or [
        at for at, spread in enumerate(spreads) if spread <= 2 * min(spreads)
    ]
    log_steps_s = []
    for guess, implied in enumerate(zip(*(timing.log_steps_s() for timing in timings), strict=True)):
        log_steps_s.append(middle := median([implied[at] for at in anchors]))
        log_weights[guess] += sum(map(_agreement, [one - middle for one in implied], spreads))
    return Fit(log_weights, log_steps_s, sum(bool(timing.work.new_tokens) for timing in timings))


def _agreement(error: float, spread: float) -> float:
    """The log-likelihood under Student's t, whose wide tails keep one disturbed call from deciding."""
    return -2 * log1p((error / spread) ** 2 / 3)


def _range(values: Sequence[float], log_weights: Sequence[float]) -> Range:
    best = max(log_weights)
    ordered = sorted(zip(values, (exp(weight - best) for weight in log_weights), strict=True))
    sums = list(accumulate(weight for _, weight in ordered))

    def quantile(share: float) -> float:
        return next(
            value for (value, _), so_far in zip(ordered, sums, strict=True) if so_far >= share * sums[-1]
        )

    return Range(quantile(_TAIL), quantile(0.5), quantile(1 - _TAIL))
