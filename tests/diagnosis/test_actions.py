from dataclasses import replace

import pytest

from meshtrace.diagnosis import assess
from meshtrace.diagnosis.what_if import Change, predict
from meshtrace.records.conditions import Baseline, OtherFormat, Usual
from meshtrace.records.hardware import Ceilings
from meshtrace.records.model import ModelFacts, SettingChange
from meshtrace.records.timeline import ModelCall, Span, Timeline
from tests.support.scenes import ENDPOINT, PID, Host, S, action, judge, scene, seconds, verdict

F16 = ModelFacts(270_000_000, 270_000_000, bits_per_weight=16)
DRAM = Ceilings(29e9, cores=2)


def on_cpu(facts=F16, baseline=None, host=None, steps_per_s=15, **call):
    host = host or Host(2, accelerated=False, usable_cores=2)
    return scene("decode", 6, facts, host, DRAM, steps_per_s, baseline, **call)


def timeline(*steps, **fields):
    """Each step is `tool:NAME`, a model call's phase or a marker's, with its start and end."""
    spans = [Span("agent", "request", "other", 0, round(max(end for *_, end in steps) * S))]
    for what, start_s, end_s in steps:
        phase, _, tool = what.partition(":")
        times = round(start_s * S), round(end_s * S)
        if phase == "decode":
            call = ModelCall(
                "ollama", "chat", "m", output_tokens=1001, decode_steps=1000, decode_s=end_s - start_s
            )
            spans.append(Span("chat m", "model_call", "other", *times, 0, call=call))
            spans.append(Span(phase, "stage", phase, *times, len(spans) - 1))
        else:
            spans.append(Span(tool or phase, "tool" if tool else "marker", phase, *times, 0))
    return assess(Timeline(tuple(spans), **fields), {})


def test_a_faster_tool_saves_only_until_the_other_is_the_longest():
    found = timeline(("tool:first", 0, 10), ("tool:second", 0, 9))
    assert predict(found, Change(actions={"faster_tool:first"})).duration_s.expected == pytest.approx(9)


def test_no_action_restates_that_a_tool_is_slow_or_says_that_all_is_well():
    assert not timeline(("tool:search", 0, 10)).diagnosis.actions


def test_a_fix_in_the_app_comes_before_a_tradeoff_that_saves_more():
    found = timeline(("tool:search", 0, 3), ("tool:search", 3, 6), ("decode", 6, 14)).diagnosis
    assert [one.kind for one in found.actions] == ["code", None, "tradeoff"]
    assert found.actions[0].saves_s < found.actions[2].saves_s


@pytest.mark.parametrize(("each_s", "decode_s"), [(0.5, 9), (0.02, 0.01)])
def test_a_fix_that_nobody_would_notice_is_not_listed(each_s, decode_s):
    tools = ("tool:search", 0, each_s), ("tool:search", each_s, 2 * each_s)
    found = timeline(*tools, ("decode", 2 * each_s, 2 * each_s + decode_s)).diagnosis
    assert not action(found, "parallel_tool:search")


@pytest.mark.parametrize("tokens", [15, 2000])
def test_a_healthy_prefill_has_nothing_to_fix_and_only_a_long_prompt_can_be_halved(driver, tokens):
    found = judge("prefill", 2, F16, Host(2, accelerated=False), input_tokens=tokens)
    kinds = [(one.id, one.kind) for one in found.actions]
    assert kinds == [("nothing_to_fix", None), *[("shorter_context", "tradeoff")] * (tokens > 15)]


def test_a_request_whose_time_is_unknown_is_first_told_how_to_find_out():
    assert [one.id for one in timeline(("decode", 0, 5)).diagnosis.actions] == [
        "get_evidence",
        "shorter_answer",
    ]


def test_only_calls_of_one_turn_can_run_at_once():
    one_turn = timeline(("tool:search", 0, 2), ("tool:search", 2, 4), ("tool:search", 4, 7), ("decode", 7, 8))
    assert action(one_turn.diagnosis, "parallel_tool:search").saves_s == pytest.approx(4)
    two_turns = timeline(("tool:search", 0, 2), ("decode", 2, 3), ("tool:search", 3, 5))
    assert action(two_turns.diagnosis, "parallel_tool:search") is None


@pytest.mark.parametrize(("decode_s", "said"), [(0.5, True), (2, False)])
def test_will_not_help_is_said_only_under_a_tenth(decode_s, said):
    found = timeline(("tool:search", 0, 9), ("decode", 9, 9 + decode_s)).diagnosis
    assert any("will not help" in lever for lever in found.levers) == said


def test_shorter_work_shortens_the_queue_behind_it():
    found = timeline(("admission", 0, 6), ("decode", 6, 8), ahead_ns={"decode": 6 * S})
    after_s = predict(found, Change(actions={"shorter_answer"})).duration_s
    assert (after_s.expected, after_s.high) == pytest.approx((4, 7), rel=0.01)
    assert not action(found.diagnosis, "shorter_answer")


def test_a_long_loop_is_told_what_one_turn_costs():
    found = timeline(("decode", 0, 1), ("decode", 1, 2), ("decode", 2, 3), ("decode", 3, 8)).diagnosis
    assert action(found, "fewer_turns").saves_s == pytest.approx(1)


def test_reasoning_is_named_with_its_share(driver):
    found = assess(*on_cpu(engine="ollama", output_tokens=100, reasoning_tokens=80)).diagnosis
    less = action(found, "less_reasoning")
    assert less.text.endswith(": reasoning was 80% of the output tokens") and less.kind == "tradeoff"
    assert less.saves_s == pytest.approx(4.8, rel=0.05)


def test_an_answer_that_was_cut_off_is_not_told_to_be_shorter(driver):
    assert action(assess(*on_cpu()).diagnosis, "shorter_answer")
    assert not action(assess(*on_cpu(finish_reason="length")).diagnosis, "shorter_answer")


def test_a_reply_that_asks_for_a_tool_is_not_told_to_be_shorter(driver):
    assert not action(assess(*on_cpu(is_tool_call=True)).diagnosis, "shorter_answer")


@pytest.mark.parametrize(("cached_tokens", "surely_gains"), [(0, True), (1500, False)])
def test_half_a_prompt_may_save_nothing_if_that_half_was_cached(driver, cached_tokens, surely_gains):
    prefill = scene("prefill", 6, F16, input_tokens=2000, cached_tokens=cached_tokens)
    assert (action(assess(*prefill).diagnosis, "shorter_context").low_s > 0) == surely_gains


def test_no_formula_says_what_another_format_does_on_a_cpu(driver):
    found = assess(*on_cpu()).diagnosis
    assert found.cause == "compute" and not any("not help" in lever for lever in found.levers)
    unmeasured = action(found, "other_format")
    assert unmeasured.saves_s is None and "meshtrace bench" in unmeasured.text


def test_a_format_that_ran_faster_on_this_host_is_advised(driver):
    def ran_at(steps_per_s, bits):
        return OtherFormat(bits, round(bits * 17e6), Usual(1 / steps_per_s, 0, 0.03, 50, 200, 9))

    found = assess(*on_cpu(baseline=Baseline(other_formats=(ran_at(16, 4.5), ran_at(41, 8.5))))).diagnosis
    other = action(found, "other_format")
    assert "8.5-bit weights" in other.text and other.basis == "baseline"
    assert other.saves_s == pytest.approx(6 * (1 - 15 / 41), rel=0.02)


@pytest.mark.parametrize(
    ("gpu", "unused"), [({}, True), ({"busy_percent": 90}, False), ({"used": 25e9}, False)]
)
def test_an_idle_gpu_with_room_comes_first(driver, gpu, unused):
    driver.add("L4", **gpu)
    found = assess(*on_cpu()).diagnosis
    assert ("gpu_unused" in found.warnings, found.actions[0].id == "use_gpu") == (unused, unused)


def test_a_neighbour_s_traffic_in_the_host_s_counters_is_not_the_engine_s(driver):
    found = assess(*on_cpu(host=Host(2, accelerated=False, host={"dram_bytes": 27e9}))).diagnosis
    assert "saturated" not in seconds(found)


@pytest.mark.parametrize(("ratio", "calls", "warned"), [(1.2, 9, False), (2, 9, True), (2, 2, False)])
def test_a_step_far_above_the_baseline_is_slower_than_usual(driver, ratio, calls, warned):
    baseline = Baseline(Usual(1 / 15 / ratio, 0, 0.03, 50, 200, calls))
    assert ("slower_than_usual" in assess(*on_cpu(baseline=baseline)).diagnosis.warnings) == warned


def test_a_context_that_the_baseline_has_not_seen_is_not_slower_than_usual(driver):
    baseline = Baseline(Usual(1 / 45, 0, 0.03, 50, 200, 9))
    assert not assess(*on_cpu(baseline=baseline, input_tokens=4000)).diagnosis.warnings


def test_each_action_gives_the_same_figure_as_a_what_if(driver):
    driver.add("A100", busy_percent=97).runs((PID, 17e9, 97))
    facts = ModelFacts(15 * 10**9, bits_per_weight=16, layers=32)
    assessment = assess(*scene("decode", 6, facts, steps_per_s=53, reasoning_tokens=100))
    estimated = [one for one in assessment.diagnosis.actions if one.saves_s]
    assert {"smaller_weights", "less_reasoning", "shorter_answer"} <= {one.id for one in estimated}
    for one in estimated:
        assert 6 - predict(assessment, Change(actions={one.id})).duration_s.expected == pytest.approx(
            one.saves_s
        )


def test_half_the_weights_gain_alike_on_either_side_of_saturation(driver):
    def gain(share_of_ceiling):
        assessment = assess(*on_cpu(steps_per_s=share_of_ceiling * 29e9 / F16.step_bytes))
        return 1 - predict(assessment, Change(weights=0.5)).duration_s.expected / 6

    assert 0.25 < gain(0.64) < gain(0.66) < gain(0.64) + 0.02


def test_an_expert_model_with_little_on_the_gpu_is_offloaded(driver):
    driver.add("RTX 4090", busy_percent=30).runs((PID, 2.9e9, 30))
    dense = ModelFacts(1_860_000_000, 17 * 10**9, layers=48)
    for facts in (dense, replace(dense, experts=128, experts_used=8, expert_bytes=16 * 10**9)):
        found = judge("decode", 4, facts, Host(8), Ceilings(60e9), steps_per_s=40)
        assert verdict(found) == ("decode", "dram", "partial_offload")


@pytest.mark.parametrize("call", [{"sequences": 4}, {"sampling_s": 4.0}])
def test_a_call_with_more_work_in_each_step_is_not_slower_than_usual(driver, call):
    baseline = Baseline(Usual(1 / 45, 0, 0.03, 50, 200, 9))
    assert not assess(*on_cpu(baseline=baseline, **call)).diagnosis.warnings


def test_a_binding_phase_of_many_small_parts_still_gets_its_actions():
    markers = [Span(f"step {at}", "marker", "prompt_prep", at * S, (at + 1) * S, 0) for at in range(40)]
    tools = [Span(f"tool {at}", "tool", "tool", (40 + 2 * at) * S, (42 + 2 * at) * S, 0) for at in range(15)]
    found = assess(Timeline((Span("agent", "request", "other", 0, 70 * S), *markers, *tools)), {}).diagnosis
    assert found.phase == "prompt_prep" and "Mark what step" in found.levers[0]


def test_reasoning_that_is_off_already_is_not_turned_off_again(driver):
    scene = on_cpu(engine="ollama", output_tokens=100, reasoning_tokens=80, options={"think": "false"})
    less = action(assess(*scene).diagnosis, "less_reasoning")
    assert less.setting is None and less.text.startswith("Use a model that does not reason")


@pytest.mark.parametrize(("fixed_s", "healthy"), [(0.2, True), (0.5, False)])
def test_only_an_ordinary_fixed_cost_leaves_a_short_call_healthy(driver, fixed_s, healthy):
    found, runs = scene("prefill", 0.5, F16, Host(2, accelerated=False))
    *longer, stage = found.spans
    spans = (*(replace(one, start_ns=one.start_ns - round(fixed_s * S)) for one in longer), stage)
    assert bool(action(assess(Timeline(spans), runs).diagnosis, "nothing_to_fix")) == healthy


def test_a_prompt_that_was_cut_is_given_a_context_that_holds_it(driver):
    call = {"engine": "ollama", "input_tokens": 2048, "prompt_words": 3000, "context_tokens": 2048}
    found = judge("prefill", 2, F16, Host(2, accelerated=False), **call)
    assert found.warnings == ("prompt_truncated",)
    assert found.actions[0].setting == SettingChange("num_ctx", "2048", "8192")


def test_a_buffered_stream_is_not_healthy_though_it_takes_no_longer(driver):
    found = assess(*on_cpu(buffered_s=1.5)).diagnosis
    assert found.warnings == ("stream_buffered",) and "proxy_buffering off" in found.levers[0]
    assert (found.actions[0].kind, found.actions[0].saves_s) == ("setting", None)


def test_the_summary_names_the_tool_and_gives_its_own_share():
    found = timeline(("tool:search", 0, 6), ("tool:rates", 6, 10)).diagnosis
    assert found.summary == "bound by tool search (60%): slow_tool"


@pytest.mark.parametrize("baseline", [None, Baseline(Usual(1 / 17.5, 0, 0.01, 50, 200, 9))])
def test_a_neighbour_with_a_tenth_of_a_core_is_nothing_to_fix(driver, baseline):
    host = Host(1.9, accelerated=False, usable_cores=2, run_queue_s=0.1, host={"cpu_busy_s": 2})
    found = assess(*on_cpu(replace(F16, slots=1), baseline, host)).diagnosis
    assert seconds(found)["cpu_contention"] > 0.5 and found.actions[0].id == "nothing_to_fix"


def test_the_step_that_finds_evidence_can_be_pasted(driver):
    found = judge("prefill", 2, F16, split="arrival")
    assert found.levers[0] == f"Run `meshtrace doctor {ENDPOINT}`"


def test_a_healthy_vllm_is_offered_a_quantised_checkpoint_as_a_tradeoff_with_no_flag(driver):
    driver.add("A100", busy_percent=97).runs((PID, 17e9, 97))
    facts = ModelFacts(15 * 10**9, bits_per_weight=16, layers=32, slots=1)
    found = judge("decode", 6, facts, steps_per_s=75, engine="vllm")
    smaller = action(found, "smaller_weights")
    assert found.actions[0].id == "nothing_to_fix"
    assert (smaller.kind, smaller.setting) == ("tradeoff", None) and "checkpoint" in smaller.text


def test_a_brief_failure_that_the_request_survived_comes_after_what_took_its_time():
    call, ending = ModelCall("ollama", "chat", "m"), {"outcome": "error", "error_type": "404"}
    spans = (
        Span("agent", "request", "other", 0, 10 * S),
        Span("chat m", "model_call", "model_unsplit", 0, S // 10, 0, call=call, **ending),
        Span("chat n", "model_call", "model_unsplit", S // 10, 10 * S, 0, call=replace(call, model="n")),
    )
    listed = assess(Timeline(spans), {}).diagnosis.actions
    assert listed[0].id == "get_evidence" and "named m" in listed[-1].text
