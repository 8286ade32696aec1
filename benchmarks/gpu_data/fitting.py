"""Fits the cost model's constants, so that a source can be predicted without having been seen."""

import math
from collections import Counter
from dataclasses import fields, replace

from meshtrace.performance.step_cost import Constants, step_cost

_SETUP = ("set", "gpu", "gpu_count", "engine", "model", "quant")
# Round numbers that owe nothing to the runs.
_START = Constants(
    layer_s=100e-6, all_reduce_s=10e-6, sequence_s=100e-6, kv_slowdown=1, operations_per_byte=100
)


def fit(runs):
    """Least absolute error of the logarithm, by coordinate descent."""
    weighted = list(zip(runs, _weights(runs), strict=True))

    def loss(constants):
        return sum(
            weight
            * math.hypot(math.log(step_cost(run.step, run.device, constants).total_s / run.step_s), 0.05)
            for run, weight in weighted
        )

    best, least, factor = _START, loss(_START), 1.5
    while factor > 1.01:
        before = least
        for name in (field.name for field in fields(Constants)):
            for change in (factor, 1 / factor):
                trial = replace(best, **{name: getattr(best, name) * change})
                if (trial_loss := loss(trial)) < least - 1e-6:
                    best, least = trial, trial_loss
        if least == before:
            factor = math.sqrt(factor)
    return best


def _weights(runs):
    """A set-up counts once however many contexts it was run at, and a large collection counts for less."""
    setups = [(*run.described_by(*_SETUP), run.step.batch > 1) for run in runs]
    repeats = Counter(setups)
    collected = Counter((setup[0], setup[-1]) for setup in repeats)
    return [1 / repeats[setup] / math.sqrt(collected[setup[0], setup[-1]]) for setup in setups]
