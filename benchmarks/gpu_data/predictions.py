"""Cases of (source, predicted step, measured seconds), by constants that never saw that source."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import permutations

from meshtrace.performance.step_cost import attained_share, changed_step_s, expected_step_s

_COLUMNS = ("set", "variant", "engine", "gpu", "gpu_count", "model", "quant", "context", "batch")
_HIGHEST_CLOCK_MHZ = 2100  # Of the one card whose power was capped.


def unmeasured(runs, constants, *, only_bytes=False):
    """What `plan` predicts."""
    for run in runs:
        facts = replace(run.facts, layers=None, bits_per_weight=None) if only_bytes else run.facts
        step = replace(run.step, facts=facts)
        yield run.source, expected_step_s(step, run.device, constants[run.source]), run.step_s


def pairs(runs, column):
    """Runs that differ only in `column`, in both orders."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.described_by(*(other for other in _COLUMNS if other != column))].append(run)
    every = (pair for group in groups.values() for pair in permutations(group, 2))
    return [(before, after) for before, after in every if before.row[column] != after.row[column]]


def changes(runs, constants, column, setup=lambda run: (run.step, run.device)):
    for before, after in pairs(runs, column):
        estimate = changed_step_s(before.step_s, setup(before), setup(after), constants[after.source])
        yield after.source, estimate, after.step_s


def after_learning(runs, constants, *, learn=True):
    """A model's step, once another model or format has shown what the card attains."""
    for before, after in (*pairs(runs, "model"), *pairs(runs, "quant")):
        if share := attained_share(before.step_s, before.step, before.device, constants[after.source]):
            device = replace(after.device, learnt_share=share if learn else None)
            yield after.source, expected_step_s(after.step, device, constants[after.source]), after.step_s


def at_its_clock(run):
    return run.step, replace(run.device, clock_share=run.number("sm_mhz") / _HIGHEST_CLOCK_MHZ)


def as_offloaded(run):
    return run.step, replace(run.device, cpu_share=cpu_share(run))


def cpu_share(run):
    """Of the weights that a step reads, by llama.cpp's flag. None where the run does not give one."""
    flag, facts = re.fullmatch(r"(n-cpu-moe|ngl) (\d+)", run.row["offload"]), run.facts
    if flag and flag[1] == "ngl":  # The output head counts as one more layer.
        return max(1 - int(flag[2]) / (facts.layers + 1), 0)
    if flag and facts.expert_bytes:
        read_bytes = facts.expert_bytes * facts.experts_used / facts.experts
        return int(flag[2]) / facts.layers * read_bytes / facts.step_bytes
    return None
