import json
from dataclasses import replace

import pytest

from meshtrace.protocols.request_body import read_request_body
from meshtrace.protocols.routes import ROUTES
from meshtrace.records.conditions import Baseline, Usual
from meshtrace.records.hardware import Ceilings
from meshtrace.records.model import ModelFacts
from tests.support.scenes import PID, Host, action, judge, seconds, verdict

SCHEMA = {"type": "object"}
SMALL = ModelFacts(270_000_000, 270_000_000, bits_per_weight=16, slots=1)
LARGE = ModelFacts(4_600_000_000, 4_900_000_000, layers=32, gpu_share=1)
USUAL = Baseline(Usual(1 / 45, 0, 0.03, 50, 200, 9))


@pytest.mark.parametrize(
    ("members", "extras"),
    [
        ({"format": "json"}, ["json"]),
        ({"format": SCHEMA, "options": {"top_k": 0}}, ["schema", "no_top_k"]),
        ({"response_format": {"type": "json_object"}}, ["json"]),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, ["schema"]),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, ["schema"]),
        ({"text": {"format": {"type": "json_schema", "schema": SCHEMA}}}, ["schema"]),
        ({"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}, ["schema"]),
        ({"json_schema": SCHEMA, "n_probs": 5}, ["schema", "logprobs"]),
        ({"grammar": 'root ::= "a"', "dry_multiplier": 0.8}, ["grammar", "dry"]),
        ({"structured_outputs": {"regex": "a+"}}, ["grammar"]),
        ({"structured_outputs": {"json": SCHEMA}}, ["schema"]),
        ({"tool_choice": "required"}, ["forced_tool"]),
        ({"tool_choice": {"type": "function", "function": {"name": "a"}}}, ["forced_tool"]),
        ({"tool_choice": {"type": "any"}}, ["forced_tool"]),
        ({"logprobs": True, "prompt_logprobs": 0}, ["logprobs", "prompt_logprobs"]),
        ({"format": "", "grammar": "", "tool_choice": "auto", "logprobs": False, "top_k": 40}, []),
        ({"response_format": {"type": "text"}, "text": {"format": {"type": "text"}}, "mirostat": 0}, []),
        ({"response_format": [1], "tool_choice": 5, "options": "a", "top_k": {}, "text": "a"}, []),
    ],
)
def test_what_makes_tokens_dearer_is_read_on_every_protocol(members, extras):
    body = json.dumps({"model": "m", "messages": [], **members}).encode()
    route = ROUTES["/api/chat" if "options" in members else "/chat/completions"]
    assert list(read_request_body(route, body).extras) == extras


def on_cpu(steps_per_s=15, baseline=None, host=None, **call):
    host = host or Host(2, accelerated=False, usable_cores=2)
    return judge("decode", 6, SMALL, host, Ceilings(29e9, cores=2), steps_per_s, baseline, **call)


def on_an_idle_gpu(driver, facts=LARGE, **call):
    driver.add("RTX 4090", busy_percent=10).runs((PID, 6e9, 10))
    return judge("decode", 6, facts, steps_per_s=1 / 0.093, **call)


def test_a_grammar_that_keeps_the_gpu_waiting_is_named(driver):
    found = on_an_idle_gpu(driver, extras=("grammar",))
    assert verdict(found) == ("decode", "none", "constrained_sampling")
    assert seconds(found)["constrained_sampling"] == pytest.approx(6 * 85 / 93, rel=0.05)
    assert found.levers[0].startswith("Simplify the grammar") and "CUDA" not in str(found.levers)


def test_a_schema_is_not_blamed_where_graphs_are_off(driver):
    facts = replace(LARGE, settings={"--enforce-eager": ""})
    assert on_an_idle_gpu(driver, facts, engine="vllm", extras=("schema",)).cause == "host_overhead"


def test_a_schema_that_keeps_no_gpu_waiting_is_not_blamed(driver):
    driver.add("RTX 4090", busy_percent=95).runs((PID, 6e9, 95))
    found = judge("decode", 6, LARGE, steps_per_s=130, extras=("schema",))
    assert "constrained_sampling" not in seconds(found) and not action(found, "simpler_format")


def test_the_time_that_the_engine_leaves_between_tokens_is_the_schema_s(driver):
    found = on_cpu(engine="ollama", extras=("schema",), sampling_s=4.0)
    assert seconds(found) == pytest.approx({"constrained_sampling": 4, "compute": 2})
    assert (found.actions[0].id, found.actions[0].basis) == ("simpler_format", "measured")


@pytest.mark.parametrize(
    ("extra", "cause"), [("json", "constrained_sampling"), ("logprobs", "costly_sampling")]
)
def test_on_a_cpu_the_excess_over_plain_calls_is_the_option_s(driver, extra, cause):
    found = on_cpu(15, USUAL, extras=(extra,))
    assert seconds(found)[cause] == pytest.approx(4, rel=0.02) and not found.warnings


@pytest.mark.parametrize(
    "scene",
    [
        {"steps_per_s": 40, "baseline": USUAL},
        {},
        {"baseline": USUAL, "host": Host(2, False, run_queue_s=None)},
    ],
    ids=["as fast as ever", "no baseline", "cores unseen"],
)
def test_a_schema_alone_is_no_evidence(driver, scene):
    assert "constrained_sampling" not in seconds(on_cpu(extras=("schema",), **scene))


def test_several_choices_are_named_as_a_tradeoff(driver):
    assert action(on_cpu(sequences=4), "fewer_choices").text.endswith("the call asked for 4")


def test_a_prompt_of_images_is_told_of_those_and_not_to_drop_its_history(driver):
    found = judge("prefill", 6, SMALL, Host(2, accelerated=False), input_tokens=3000, images=4)
    assert found.levers[1:] == ("Send fewer or smaller images: the prompt had 4",)
