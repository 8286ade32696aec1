"""Calls that are slowed by other calls: their prompts, their sequences, and their KV caches."""

from dataclasses import replace

import pytest

from meshtrace.records.conditions import Baseline, Usual
from meshtrace.records.hardware import Ceilings, EngineLoad
from meshtrace.records.model import ModelFacts
from meshtrace.records.prompts import PromptReuse
from meshtrace.records.timeline import UNTRACED, Rhythm, Sharing
from tests.support.scenes import Host, S, action, judge, seconds, verdict

SMALL = ModelFacts(145_000_000, slots=4)
DRAM = Ceilings(29e9, cores=2)
LONE_STEPS = Baseline(Usual(0.02, 0, 0.03, 50, 200, 9), Usual(0.004, 0, 0.03, 50, 900, 9))
STALLS = ((2 * S, 10 * S), (round(10.1 * S), round(17.9 * S)))
TWO_PROMPTS = Sharing(prompts=((2 * S, 18 * S),), prompt_count=2, prompt_tokens=3400)


def on_cpu(phase, duration_s, steps=0, facts=SMALL, baseline=None, host=None, **call):
    host = host or Host(2, accelerated=False)
    return judge(phase, duration_s, facts, host, DRAM, steps / duration_s, baseline, **call)


def with_load(load):
    return Host(2, accelerated=False, load=load)


@pytest.mark.parametrize("rhythm", [Rhythm(0.02, STALLS), None], ids=["streamed", "whole"])
def test_an_answer_that_stood_still_for_other_prompts(driver, rhythm):
    found = on_cpu("decode", 17.7, 96, baseline=LONE_STEPS, rhythm=rhythm, sharing=TWO_PROMPTS)
    assert verdict(found) == ("decode", "none", "prefill_interference")
    assert seconds(found)["prefill_interference"] == pytest.approx(15.8, abs=0.1)
    assert seconds(found)["compute"] == pytest.approx(1.9, abs=0.1)
    first = found.actions[0]
    assert first.id == "separate_prompts" and first.low_s < 15.8 < first.high_s
    assert action(found, "smaller_prefill_chunks") is None  # The prompts would still end first.


def test_another_process_s_prompts_are_seen_in_the_engine_s_count(driver):
    host = with_load(lambda now_s: EngineLoad(running=1, prompt_tokens=200 * now_s))
    found = on_cpu("decode", 17.7, 96, host=host, rhythm=Rhythm(0.02, STALLS))
    assert found.cause == "prefill_interference"


def test_on_a_gpu_short_prompts_that_only_lengthen_steps_are_interference(driver):
    gaps = tuple((S + at * S // 10, S + at * S // 10 + S // 20) for at in range(20))
    sharing, facts = Sharing(prompts=gaps, prompt_count=20), replace(SMALL, gpu_share=1)
    found = judge("decode", 2, facts, steps_per_s=35, rhythm=Rhythm(0.02, gaps), sharing=sharing)
    assert seconds(found)["prefill_interference"] == pytest.approx(20 * 0.03)


def test_a_stall_with_no_evidence_is_unknown_and_not_compute(driver):
    found = on_cpu("decode", 17.7, 96, rhythm=Rhythm(0.02, STALLS))
    assert verdict(found) == ("decode", "unknown", "unknown")
    assert "stopped for up to 8 s" in found.detail
    assert seconds(found)["compute"] == pytest.approx(1.9, abs=0.1)


def test_a_gap_full_of_tokens_that_were_held_back_is_no_stall(driver):
    found = on_cpu("decode", 4, 200, rhythm=Rhythm(0.02, ((2 * S, 5 * S),)))
    assert seconds(found)["compute"] == pytest.approx(4)


def test_calls_that_only_wait_for_the_one_slot_cost_nothing(driver):
    facts = ModelFacts(SMALL.step_bytes, slots=1)
    found = on_cpu("decode", 4, 50, facts, sharing=Sharing(unplaced=3, unplaced_prompt_tokens=3000))
    assert seconds(found)["compute"] == pytest.approx(4)


@pytest.mark.parametrize("baseline", [LONE_STEPS, None])
@pytest.mark.parametrize("seen_by", ["process", "engine"])
def test_a_batch_says_what_each_caller_pays(driver, baseline, seen_by):
    evidence = {"sharing": Sharing(decoding=3)}
    if seen_by == "engine":
        evidence = {"host": with_load(lambda _: EngineLoad(running=4))}
    found = on_cpu("decode", 8, 96, baseline=baseline, **evidence)
    assert verdict(found) == ("decode", "none", "batching")
    assert seconds(found)["batching"] == pytest.approx(6, rel=0.1)
    assert found.detail.startswith("on average 4 calls shared each step")
    assert "each got 12 tokens/s and not about" in found.detail
    assert found.subject == (UNTRACED if seen_by == "engine" else "m")


def test_a_batch_that_costs_little_does_not_take_the_verdict(driver):
    found = on_cpu("decode", 2.2, 96, baseline=LONE_STEPS, sharing=Sharing(decoding=3))
    assert found.cause == "compute" and seconds(found)["batching"] == pytest.approx(0.28, abs=0.02)


def test_a_wait_behind_a_prompt_is_interference_only_with_a_slot_free(driver):
    call = {"sharing": Sharing(prompts=((0, 4 * S),), prompt_count=1, prompt_tokens=900), "callers_ahead": 1}
    assert (
        on_cpu("engine_queue", 2.3, facts=ModelFacts(), engine="vllm", **call).cause == "prefill_interference"
    )
    assert on_cpu("engine_queue", 2.3, facts=ModelFacts(slots=1), **call).cause == "overload"


@pytest.mark.parametrize(
    ("cores", "call", "cause"),
    [
        (0.02, {}, "unknown"),
        (2, {}, "overload"),
        (0.02, {"callers_ahead": 1}, "overload"),
        (0.02, {"queue_reported": True}, "overload"),
    ],
)
def test_overload_needs_a_caller_ahead_or_the_engine_s_word(driver, cores, call, cause):
    assert on_cpu("engine_queue", 2, host=Host(cores, accelerated=False), **call).cause == cause


def preempting():
    return with_load(lambda now_s: EngineLoad(1, 1, kv_used_share=0.99, preemptions=min(int(now_s / 2), 2)))


@pytest.mark.parametrize(
    "evidence",
    [{"rhythm": Rhythm(0.02, STALLS)}, {"sharing": Sharing(fastest_step_s=0.02)}],
    ids=["streamed", "whole"],
)
def test_a_preempted_call_on_a_cpu_lacked_dram(driver, evidence):
    settings = {"kv_cache_tokens": "384", "--kv-cache-memory-bytes": "100M"}
    facts = ModelFacts(SMALL.step_bytes, cache_block_tokens=128, settings=settings)
    found = on_cpu("decode", 17.7, 96, facts, host=preempting(), engine="vllm", **evidence)
    assert verdict(found) == ("decode", "dram", "kv_preemption") and "evicted 2 sequences" in found.detail
    change = found.actions[0].setting
    assert change.name == "--kv-cache-memory-bytes"
    assert int(change.proposed.removesuffix("M")) >= 100 * 512 / 384  # Two sequences of two blocks.


def test_a_short_answer_behind_a_very_long_prompt_gets_smaller_pieces(driver):
    sharing = Sharing(prompts=((2 * S, 18 * S),), prompt_count=1, prompt_tokens=8000)
    facts = replace(SMALL, settings={"--batch-size": "2048"})
    first = on_cpu("decode", 17.7, 24, facts, rhythm=Rhythm(0.02, STALLS), sharing=sharing).actions[0]
    assert (first.setting.name, first.setting.proposed) == ("--batch-size", "64")
    assert first.saves_s == pytest.approx(15.8 * (1 - 64 * 24 / 8000), rel=0.02)


def test_a_call_that_a_preemption_did_not_hit_is_not_charged_for_it(driver):
    found = on_cpu("decode", 6, 300, host=preempting(), engine="vllm", rhythm=Rhythm(0.02))
    assert "kv_preemption" not in seconds(found)


def test_one_preemption_in_a_minute_cannot_win(driver):
    rhythm = Rhythm(0.02, ((2 * S, 3 * S),))
    found = on_cpu("decode", 61, 3000, host=preempting(), engine="vllm", rhythm=rhythm)
    assert found.cause == "compute" and seconds(found)["kv_preemption"] == pytest.approx(1, abs=0.05)


def test_the_rest_of_a_cache_block_is_no_miss(driver):
    facts = ModelFacts(SMALL.step_bytes, cache_block_tokens=128)
    found = on_cpu("prefill", 1, facts=facts, input_tokens=1011, cached_tokens=896, reuse=PromptReuse(1, 1))
    assert set(seconds(found)) == {"compute"}


def test_slight_contention_does_not_hide_a_cache_miss(driver):
    host = Host(1.7, accelerated=False, run_queue_s=0.3, host={"cpu_busy_s": 2})
    found = on_cpu("prefill", 1.7, host=host, input_tokens=600, cached_tokens=0, reuse=PromptReuse(0.97, 0))
    assert found.cause == "prefix_cache_miss" and found.actions[0].id == "stable_prefix"
    assert seconds(found)["prefix_cache_miss"] == pytest.approx(1.3, abs=0.1)
    assert 0.2 < seconds(found)["cpu_contention"] < 0.5


def test_an_engine_whose_own_processes_spin_is_not_told_to_keep_its_threads(driver):
    host = Host(2, accelerated=False, run_queue_s=1.4, usable_cores=2)
    found = on_cpu("decode", 4, 40, ModelFacts(SMALL.step_bytes, threads=2), host=host, engine="vllm")
    assert found.cause == "cpu_contention"
    assert found.levers[0].startswith("Give the engine 4 cores")


@pytest.mark.parametrize(("cores", "share"), [(0.3, 0), (0.45, 0.5), (0.6, 1)])
def test_a_queue_and_steady_work_need_the_same_evidence_of_a_working_engine(driver, cores, share):
    queue, prefill = (
        seconds(on_cpu(phase, 2, host=Host(cores, accelerated=False)))
        for phase in ("engine_queue", "prefill")
    )
    assert (queue["overload"], prefill["compute"]) == pytest.approx((2 * share, 2 * share), abs=1e-6)


def test_a_batch_s_time_is_not_given_to_a_slight_wait_for_a_core(driver):
    host = Host(1.9, accelerated=False, run_queue_s=0.08, host={"cpu_busy_s": 2})
    found = on_cpu("decode", 5, 80, baseline=LONE_STEPS, host=host, sharing=Sharing(decoding=2))
    assert seconds(found)["cpu_contention"] == pytest.approx(0.08 * 5, rel=0.05)
