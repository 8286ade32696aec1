"""Predicts each A40 run's step from each other run of the same model, at another batch or layout."""

import re
from statistics import mean, median

from benchmarks.gpu_replay.sources import QWEN_7B
from meshtrace.performance.step_cost import Device, Step, changed_step_s
from meshtrace.records.gpu_layout import GpuLayout

_FEWEST_TOKENS = 32


def errors(recordings):
    """By the run that was observed, the errors of the predictions from it."""
    runs = {
        one.name: _observed(one) for one in recordings if one.name.startswith("a40") and one.shape is QWEN_7B
    }
    return {
        name: [
            abs(changed_step_s(step_s, before, after).expected / other_s - 1)
            for other, (other_s, after) in runs.items()
            if other != name
        ]
        for name, (step_s, before) in runs.items()
    }


def _observed(recording):
    """The median request's time for a token. It holds other calls' prompts, which the model omits."""
    steps_s, batches, contexts = [], [], []
    for request in recording.requests:
        decode_s = request.timings_s[2]
        during = [one.load.running for one in recording.ticks if 0 < request.end_s - one.at_s < decode_s]
        if during and request.output_tokens >= _FEWEST_TOKENS:
            steps_s.append(decode_s / (request.output_tokens - 1))
            batches.append(mean(during))
            contexts.append(request.prompt_tokens + request.output_tokens / 2)
    layout = GpuLayout(*map(int, re.findall(r"-size (\d+)", recording.command)))
    device = Device(recording.ticks[0].gpus[0].peak_bytes_per_s, link="host").laid_out(layout)
    return median(steps_s), (Step(recording.shape, mean(contexts), median(batches)), device)
