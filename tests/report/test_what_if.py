import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshtrace.errors import InputError
from meshtrace.records.journal import Line
from meshtrace.report import requests
from meshtrace.report.requests import Agents
from meshtrace.report.what_if import WhatIf
from tests.support.journals import as_the_first_release_wrote, dram, on_a_cpu, on_a_gpu, request, write
from tests.support.json_values import places

SERIAL = (("model_load", 0, 2), ("tool:search", 2, 6), ("prefill", 6, 8), ("decode", 8, 18))


def tried(change, *lines):
    trial, agents = WhatIf(change), Agents()
    for line in map(Line, lines):
        agents.add(line)
        trial.notice(line)
    trial.resolve_names(agents)
    return trial.result(*agents.values())


def after_s(change, line):
    return tried(change, line)["latency_s"]["p50"]


@pytest.mark.parametrize(
    ("change", "expected_s"),
    [
        ("tool search twice as fast", 16),
        ("search 4x faster", 15),
        ("tools 100% faster", 16),
        ("prefill three times as slow", 22),
        ("half the output tokens", 8 + 4.95),  # The first token comes out of prefill.
        ("30% fewer prompt tokens", 17.4),
        ("weights of 4 GB", 13),
        ("half the weights", 13),
        ("320 GB/s", 10.5),
        ("No model load, and weights of 4GB and 160GB/s", 8.5),
        ("keep_loaded and search twice as fast", 14),
    ],
)
def test_each_kind_of_change(change, expected_s):
    assert after_s(change, request(*SERIAL)) == pytest.approx(expected_s)


def test_of_two_tools_that_run_at_once_halving_the_longer_saves_only_their_difference():
    parallel = request(("tool:slow", 0, 10), ("tool:quick", 0, 9), ("decode", 10, 12))
    assert after_s("tool slow twice as fast", parallel) == after_s("faster_tool:slow", parallel) == 11
    assert after_s("tool quick twice as fast", parallel) == 12
    assert after_s("tool quick twice as slow", parallel) == 20


def test_shorter_work_shortens_the_queue_behind_it():
    result = tried("decode twice as fast", request(("admission", 0, 10), ("decode", 10, 20)))
    assert (result["latency_s"]["p50"], result["high_latency_s"]["p50"]) == (10, 15)
    assert after_s("no queue", request(("admission", 0, 10), ("decode", 10, 20))) == 10


@pytest.mark.parametrize(("with_a_child", "expected_s"), [(False, 4 + 6 / 2), (True, 4 + 2 + 4 / 2)])
def test_a_faster_stream_leaves_its_consumer_s_time_as_it_was(with_a_child, expected_s):
    line = request(("tool:pages", 0, 10), *[("prompt_prep", 0, 2)] * with_a_child)
    line["spans"][0]["critical_s"] = line["spans"][1]["paused_s"] = 4
    line["spans"][1]["critical_s"] -= 4
    if with_a_child:
        line["spans"][1]["critical_s"] -= 2
        line["spans"][2] |= {"parent": 1, "critical_s": 2}
    assert after_s("tool pages twice as fast", line) == pytest.approx(expected_s)


@pytest.mark.parametrize("device", [on_a_cpu, on_a_gpu])
def test_half_the_weights_gain_about_the_same_at_64_and_at_66_percent_of_the_ceiling(device):
    first_s, second_s = (
        after_s("half the weights", request(("decode", 0, 10), run=device(8e10 / share)))
        for share in (0.64, 0.66)
    )
    assert first_s == pytest.approx(second_s, rel=0.03) and 5 <= first_s < 7


def test_the_gain_of_fewer_bytes_at_batch_16_is_the_live_verdict_s():
    line = request(("decode", 0, 1.5), run=on_a_gpu(1e12, batch=16))
    (action,) = (one for one in line["diagnosis"]["actions"] if one["id"] == "smaller_weights")
    saved_s = 1.5 - after_s("smaller_weights", line)
    assert (
        saved_s == pytest.approx(action["saves_s"])
        and saved_s > 1.5 - after_s("half the weights", line) > 0.2
    )


def test_a_line_of_the_first_release_gives_the_same_gain():
    line = request(("decode", 0, 10), run=on_a_cpu(2e11), readings=dram(8e10, 2e11))
    assert (
        after_s("half the weights", as_the_first_release_wrote(line))
        == after_s("half the weights", line)
        == 8
    )


def test_every_action_can_be_asked_for_by_its_id_and_by_its_text():
    steps = (
        ("admission", 0, 3),
        ("model_load", 3, 6),
        ("tool:a", 6, 8),
        ("tool:a", 8, 10),
        ("decode", 10, 20),
    )
    line = request(*steps, run=on_a_gpu(1e11))
    estimated = [one for one in line["diagnosis"]["actions"] if one["saves_s"]]
    assert len(estimated) >= 4
    for action in estimated:
        for phrase in (action["id"], action["id"].replace("_", " ").replace(":", " "), action["text"]):
            result = tried(phrase, line)
            low_s, expected_s, high_s = (result[f"{one}latency_s"]["p50"] for one in ("low_", "", "high_"))
            assert low_s <= expected_s <= high_s and 20 - expected_s == pytest.approx(action["saves_s"])


@pytest.mark.parametrize(
    ("phrase", "action"),
    [
        ("keep the model loaded", "keep_loaded"),
        ("Shorter answers", "shorter_answer"),
        ("add replicas", "more_replicas"),
        ("faster tools", "faster_tool"),
        ("faster search", "faster_tool:search"),
    ],
)
def test_an_action_can_be_asked_for_in_plain_words(phrase, action):
    assert tried(phrase, request(*SERIAL, ("engine_queue", 18, 20)))["actions"] == [action]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("weights of 4", "Give the unit"),
        ("weights of 4G", "4GB or 4GiB"),
        ("a 0x faster", "above zero"),
        ("tool serach twice as fast", "The tools are: search"),
        ("tool serach twice as fast and no model load", "The tools are: search"),
        ("faster_tool:serach and no model load", "these requests are: .*faster_tool:search"),
        ("fewer replicas", "does not understand"),
    ],
)
def test_an_unclear_or_mistyped_change_is_an_error(change, cause):
    with pytest.raises(InputError, match=cause):
        tried(change, request(*SERIAL, ("engine_queue", 18, 20)))


def test_the_result_has_a_range_and_says_what_it_leaves_out(command, tmp_path):
    path = write(tmp_path / "j", [request(("decode", 0, 10), run=on_a_cpu(1e11))])
    output = command("report", path, "--what-if", "half the weights")
    assert "half the weights 6 s (5 s to " in output and "fewer bits can be faster or slower" in output


def test_a_large_input_is_sampled_and_a_rare_tool_is_still_known(monkeypatch):
    monkeypatch.setattr(requests, "_SAMPLED", 100)
    lines = [request(("tool:rates", 0, 1 + number / 10)) for number in range(400)]
    result = tried("rates twice as fast and rare twice as fast", request(("tool:rare", 0, 1)), *lines)
    assert result["latency_s"]["p50"] == pytest.approx(20.9 / 2) and result["requests_changed"] == 401
    assert result["leaves_out"] == ["It was tried on a random 100 of the 401 requests."]


@settings(max_examples=300)
@given(st.booleans(), st.integers(0, 10**6), st.sampled_from([None, "x", -1, -8, 0, 1e19, 1e-300, []]))
def test_a_damaged_line_never_breaks_a_what_if(on_gpu, place, value):
    line = json.loads(json.dumps(request(*SERIAL, run=(on_a_gpu if on_gpu else on_a_cpu)(1e11))))
    every = list(places(line["spans"])) + list(places(line["models"]))
    holder, key = every[place % len(every)]
    holder[key] = value
    result = tried("half the weights, half the prompt and keep_loaded", line)
    assert json.dumps(result, allow_nan=False) and result["latency_s"]["p50"] >= 0
