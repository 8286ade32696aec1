"""The account's two laws, on seeded random requests: it sums to wall time, and it never jumps."""

import random
from dataclasses import fields, replace
from typing import get_args

import pytest

from meshtrace.diagnosis import assess
from meshtrace.diagnosis.account import Account
from meshtrace.diagnosis.actions import proposals
from meshtrace.records.conditions import (
    Baseline,
    Conditions,
    CpuConditions,
    GpuConditions,
    IdleGpu,
    LoadConditions,
    ModelRun,
    Transfer,
    Usual,
)
from meshtrace.records.model import KvLayers, ModelFacts
from meshtrace.records.prompts import PromptReuse
from meshtrace.records.timeline import ModelCall, Rhythm, Sharing, Span, Timeline
from meshtrace.records.verdict import ActionKind
from tests.support.scenes import S, seconds

PHASES = ("model_load", "engine_queue", "prefill", "decode")
SEEDS = range(60)


def made_up(seed):
    draw = random.Random(seed)

    def maybe(value, chance=0.5):
        return value if draw.random() < chance else None

    def between(low, high):
        return low * (high / low) ** draw.random()

    on_gpu, steps, prompt = seed % 2, draw.randrange(20, 400), draw.randrange(50, 4000)
    weights, rate = between(3e8, 3e10), between(3e11, 3e12) if seed % 2 else between(2e10, 2e11)
    step_s = weights / rate * between(1, 6)
    decode_s = steps * step_s
    edges = [0]
    for length_s in (between(0.01, 0.3), between(0.01, 0.3), between(0.05, 1), 1):
        edges.append(edges[-1] + round(length_s * decode_s * S))
    stall = (edges[3] + 1000, edges[3] + round(between(0.02, 0.7) * decode_s * S))
    call = ModelCall(
        draw.choice(("llama.cpp", "vllm", "ollama")),
        "chat",
        "m",
        "http://engine:1",
        "engine",
        input_tokens=prompt,
        cached_tokens=maybe(draw.randrange(prompt)),
        output_tokens=steps + 1,
        reasoning_tokens=maybe(steps // 2),
        decode_steps=steps,
        decode_s=decode_s,
        callers_ahead=draw.randrange(3),
        reuse=maybe(PromptReuse(between(0.5, 0.99), between(0.01, 0.5), maybe(between(100, 5000)))),
        rhythm=maybe(Rhythm(step_s * between(0.3, 1), (stall,))),
        sharing=maybe(
            Sharing(between(0.1, 8), 0, (stall,) * draw.randrange(2), 1, 900, 100, maybe(step_s / 1.1))
        ),
    )
    gpu = GpuConditions(
        ("GPU-1",),
        peak_bytes_per_s=rate,
        pcie_rx_bytes_per_s=between(1e7, 1e10),
        pcie_tx_bytes_per_s=between(1e7, 1e9),
        busy=maybe(between(0.2, 0.99), 0.9),
        clock_share=between(0.4, 0.99),
        throttle=draw.choice((None, None, "power_cap", "thermal")),
        throttled_share=between(0.3, 0.99),
    )
    cpu = CpuConditions(
        engine_cores=between(0.3, 8),
        usable_cores=16,
        run_queue_s_per_s=between(0.01, 2),
        neighbour_cores=between(0.01, 2),
        stolen_share=maybe(between(0.01, 0.3), 0.2),
        quota_cores=2.0,
        throttled_s_per_s=maybe(between(0.01, 3), 0.2),
        major_faults_per_s=maybe(between(1, 5000), 0.2),
        disk_bytes_per_s=between(1e6, 1e9),
        dram_ceiling_bytes_per_s=60e9 if on_gpu else rate,
        calibrated_cores=6,
        cache_bytes=2**27,
    )
    conditions = Conditions(
        "sampled",
        "gpu" if on_gpu else "cpu",
        maybe(between(0.3, 0.99), 0.3) if on_gpu else None,
        gpu if on_gpu else None,
        cpu,
        LoadConditions(maybe(between(0.5, 9)), maybe(between(0.1, 2)), between(0.5, 0.99), maybe(2, 0.3)),
        None if on_gpu else maybe(IdleGpu("L4", 24 * 10**9, 3e11), 0.3),
        maybe(Transfer(between(0.1, 0.9), 1e8)),
        maybe(Transfer(between(0.1, 0.9), 4e9)),
    )
    facts = ModelFacts(round(weights), kv=(KvLayers(1e5),), layers=maybe(32), bits_per_weight=maybe(16.0))
    baseline = Baseline(maybe(Usual(step_s * between(0.2, 1), 0, 0.05, 50, between(500, 4000), 9)))
    tools = [
        Span(name, "tool", "tool", edges[-1], edges[-1] + round(between(0.01, 1) * edges[-1]), 0)
        for name in "ab"
    ]
    spans = (
        Span("agent", "request", "other", 0, max(tool.end_ns for tool in tools) + 1000, cpu_ns=500),
        Span("chat m", "model_call", "other", 0, edges[-1], 0, call=call),
        *(Span(phase, "stage", phase, *edges[at : at + 2], 1) for at, phase in enumerate(PHASES)),
        *tools,
    )
    return spans, ModelRun(facts, dict.fromkeys(PHASES, conditions), baseline)


def assessed(spans, run):
    return assess(Timeline(spans), {spans[1].call.key: run})


def figures(spans, run):
    """Every part's seconds, and every action's three."""
    found = assessed(spans, run)
    account = Account(found.timeline, found.runs, found.critical_ns)
    estimates = {
        (name, bound): seconds
        for name, proposal in proposals(account).items()
        for bound, seconds in enumerate(account.saved_s(proposal.savings))
    }
    return {
        (part.phase, part.domain, part.cause): part.seconds for part in found.diagnosis.breakdown
    }, estimates


def readings(spans, run):
    """For each reading, its name and a function that gives the request with it multiplied by a factor."""
    conditions, call = run.conditions["decode"], spans[1].call

    def with_conditions(name, record):
        return spans, replace(run, conditions=dict.fromkeys(PHASES, replace(conditions, **{name: record})))

    def with_call(name, record):
        return (spans[0], replace(spans[1], call=replace(call, **{name: record})), *spans[2:]), run

    groups = [(name, conditions, with_conditions) for name in ("cpu", "gpu", "load", "download", "upload")]
    for name, owner, rebuild in (
        *groups,
        *((name, call, with_call) for name in ("rhythm", "sharing", "reuse")),
    ):
        record = getattr(owner, name)
        for field in fields(record) if record else ():
            if isinstance(value := getattr(record, field.name), float):

                def scaled(factor, name=name, record=record, field=field, value=value, rebuild=rebuild):
                    moved = value * factor
                    is_share = field.name.endswith(("share", "busy"))
                    return rebuild(
                        name, replace(record, **{field.name: min(moved, 1) if is_share else moved})
                    )

                yield f"{name}.{field.name}", scaled


def largest_change(before, after):
    (parts, estimates), (new_parts, new_estimates) = before, after
    changes = {key: abs(parts.get(key, 0) - new_parts.get(key, 0)) for key in parts | new_parts}
    # One action may give way to another that says who took the cores. Their seconds are the part's.
    changes |= {key: abs(estimates[key] - new_estimates[key]) for key in estimates.keys() & new_estimates}
    return max(changes.items(), key=lambda item: item[1])


@pytest.mark.parametrize("seed", SEEDS)
def test_the_parts_sum_to_each_phase_and_to_wall_time(seed):
    found = assessed(*made_up(seed))
    diagnosis = found.diagnosis
    assert sum(seconds(diagnosis).values()) == pytest.approx(found.timeline.root.duration_s, rel=1e-8)
    for phase, spent_ns in found.phases_ns.items():
        parts = [part for part in diagnosis.breakdown if part.phase == phase]
        assert sum(part.seconds for part in parts) == pytest.approx(spent_ns / S, rel=1e-8)
        assert phase != diagnosis.phase or max(parts, key=lambda part: part.seconds).cause == diagnosis.cause
    gains = [one for one in diagnosis.actions if one.saves_s is not None]
    assert gains == sorted(gains, key=lambda one: (get_args(ActionKind).index(one.kind), -one.saves_s))
    assert all(one.low_s <= one.saves_s <= one.high_s <= found.timeline.root.duration_s for one in gains)


@pytest.mark.parametrize("seed", SEEDS[:30])
def test_a_small_change_in_a_reading_makes_a_small_change_in_every_part_and_estimate(seed):
    """Halves a wide range towards its largest change. A jump stays as large as it was; a slope shrinks."""
    spans, run = made_up(seed)
    for name, scaled in readings(spans, run):
        low, high = 0.4, 2.5
        below, above = figures(*scaled(low)), figures(*scaled(high))
        while high / low > 1.0002 and largest_change(below, above)[1] > 0.01 * spans[0].duration_s:
            middle = (low * high) ** 0.5
            there = figures(*scaled(middle))
            if largest_change(below, there)[1] > largest_change(there, above)[1]:
                high, above = middle, there
            else:
                low, below = middle, there
        figure, change_s = largest_change(below, above)
        assert change_s <= 0.02 * spans[0].duration_s, (name, low, figure)
