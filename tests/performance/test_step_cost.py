import random
from dataclasses import replace

import pytest

from meshtrace.performance.step_cost import (
    Device,
    Step,
    changed_step_s,
    expected_step_s,
    observed_cost,
    step_cost,
)
from meshtrace.records.model import KvLayers, ModelFacts

LLAMA_F16 = ModelFacts(15_012_000_000, kv=(KvLayers(131_072),), layers=32, bits_per_weight=16)
LLAMA_Q4 = replace(LLAMA_F16, step_bytes=4_622_000_000, bits_per_weight=4.9)
MIXTRAL = ModelFacts(25_495_000_000, layers=32, experts=8, experts_used=2, expert_bytes=90_194_000_000)
A100, RTX_4090, L4 = Device(2039e9), Device(1008e9), Device(300e9)


def random_setup(rng):
    size = 10 ** rng.uniform(7, 11)
    facts = replace(
        rng.choice([LLAMA_F16, MIXTRAL]),
        step_bytes=size,
        expert_bytes=3 * size,
        layers=rng.choice([None, 48]),
    )
    device = Device(
        10 ** rng.uniform(11, 13),
        gpus=rng.choice([1, 4]),
        tensor_parallel=rng.random() < 0.5,
        cpu_share=rng.choice([0, rng.random()]),
        clock_share=rng.uniform(0.1, 1),
    )
    return Step(facts, rng.uniform(0, 30_000), rng.choice([1, rng.uniform(1, 64)])), device


# The rates are from XiongjieDai/GPU-Benchmarks-on-LLM-Inference: llama.cpp, Llama 3 8B.
@pytest.mark.parametrize(("facts", "tokens_per_s"), [(LLAMA_F16, 54.3), (LLAMA_Q4, 127.7)])
def test_a_published_speed_lies_in_the_expected_range(facts, tokens_per_s):
    estimate = expected_step_s(Step(facts, 512), RTX_4090)
    assert estimate.low < 1 / tokens_per_s < estimate.high < 2 * estimate.low


def test_fewer_bits_gain_even_on_a_card_that_was_far_from_its_specification():
    estimate = changed_step_s(1 / 53.2, (Step(LLAMA_F16, 512), A100), (Step(LLAMA_Q4, 512), A100))
    assert 1 / estimate.expected == pytest.approx(133.4, rel=0.15)
    assert estimate.low < 1 / 133.4 < estimate.high


def test_a_batch_reads_more_experts_but_never_more_than_there_are():
    alone, four, crowd = (Step(MIXTRAL, 0, batch).weight_bytes for batch in (1, 4, 10_000))
    assert alone == MIXTRAL.step_bytes < four < 4 * alone
    assert crowd == pytest.approx(alone + 0.75 * MIXTRAL.expert_bytes)
    assert Step(LLAMA_F16, 0, 64).weight_bytes == LLAMA_F16.step_bytes


def test_each_sequence_reads_its_own_cache_and_rewrites_its_own_state():
    assert Step(replace(LLAMA_F16, state_bytes=500), 10, 3).kv_bytes == 3 * (1_310_720 + 1000)


def test_only_tensor_parallelism_adds_up_the_bandwidth_of_several_cards():
    step, four = Step(LLAMA_F16, 512), replace(A100, gpus=4)
    one, parallel = step_cost(step, A100), step_cost(step, replace(four, tensor_parallel=True))
    assert step_cost(step, four) == one
    assert parallel.hbm_s == pytest.approx(one.hbm_s / 4)
    assert parallel.fixed_s > one.fixed_s


def test_offloaded_weights_are_read_from_dram_and_not_from_the_gpu():
    step = Step(ModelFacts(14e9), 0)
    resident, offloaded = step_cost(step, L4), step_cost(step, replace(L4, cpu_share=1 / 7))
    assert resident.dram_s == 0 < offloaded.dram_s
    assert offloaded.hbm_s == pytest.approx(resident.hbm_s * 6 / 7)


def test_a_slightly_lower_clock_costs_less_than_its_share_and_a_very_low_one_costs_in_full():
    def at(clock):
        return step_cost(Step(LLAMA_F16, 512), replace(RTX_4090, clock_share=clock)).total_s

    assert 1 < at(0.8) / at(1) < 1.1
    assert at(0.1) / at(0.2) == pytest.approx(2, rel=0.02)


def test_layers_are_estimated_from_the_size_with_a_wider_range():
    known, bare = (expected_step_s(Step(facts, 0), A100) for facts in (LLAMA_Q4, ModelFacts(4_622_000_000)))
    assert bare.expected == pytest.approx(known.expected, rel=0.1)
    assert bare.high / bare.low > known.high / known.low


def test_a_model_of_unknown_size_predicts_no_change():
    setup = Step(ModelFacts(), 100), A100
    assert changed_step_s(0.02, setup, setup) == (0.02, 0.02, 0.02)


def test_the_observed_terms_sum_to_the_observed_step_and_no_change_predicts_it():
    rng = random.Random(1)
    for _ in range(500):
        setup, observed_s = random_setup(rng), 10 ** rng.uniform(-6, 3)
        assert observed_cost(observed_s, *setup).total_s == pytest.approx(observed_s)
        assert changed_step_s(observed_s, setup, setup) == pytest.approx((observed_s,) * 3)


def test_a_small_change_in_any_input_makes_a_small_change_in_the_estimate():
    rng = random.Random(2)
    for _ in range(500):
        (step, device), after = random_setup(rng), random_setup(rng)
        observed_s = step_cost(step, device).total_s * rng.uniform(0.5, 5)
        nudged = (
            replace(step, batch=step.batch + 1e-4, context_tokens=step.context_tokens * 1.0001),
            replace(device, cpu_share=device.cpu_share + 1e-7, clock_share=device.clock_share * 0.9999),
        )
        estimate = changed_step_s(observed_s, (step, device), after)
        assert estimate.low <= estimate.expected <= estimate.high
        assert changed_step_s(observed_s * 1.0001, nudged, after) == pytest.approx((*estimate,), rel=0.01)


def test_no_expected_range_reaches_beyond_the_specification():
    for size_bytes in (1e8, 1e10, 1e12):
        assert expected_step_s(Step(ModelFacts(size_bytes, layers=32), 0), L4).low > size_bytes / 300e9


def test_an_impossibly_short_step_still_gives_a_finite_range():
    estimate = changed_step_s(1e-9, (Step(LLAMA_F16, 30_000), L4), (Step(LLAMA_F16, 100), L4))
    assert 0 < estimate.low < estimate.high < 1e-8
