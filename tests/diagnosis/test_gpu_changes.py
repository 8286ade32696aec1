from dataclasses import replace

import pytest

from meshtrace.diagnosis import assess
from meshtrace.diagnosis.what_if import Change, predict
from meshtrace.records.hardware import EngineLoad
from meshtrace.records.model import KvLayers, ModelFacts
from tests.support.scenes import PID, Host, action, scene

F16 = ModelFacts(14 * 10**9, kv=(KvLayers(131_072),), layers=32)


def saved_by_half_the_weights(assessment):
    return (
        1 - predict(assessment, Change(weights=0.5)).duration_s.expected / assessment.timeline.root.duration_s
    )


def test_half_the_weights_gain_alike_on_either_side_of_any_share_of_the_ceiling(driver):
    driver.add(busy_percent=97).runs((PID, 16e9, 97))
    gains = [
        saved_by_half_the_weights(assess(*scene("decode", 9, F16, steps_per_s=share * 300 / 14)))
        for share in (0.44, 0.46, 0.64, 0.66)
    ]
    assert gains == pytest.approx([0.47] * 4, abs=0.02)


def test_in_a_batch_what_if_agrees_with_the_verdict_s_own_action(driver):
    driver.add("A100", busy_percent=97).runs((PID, 70e9, 97))
    found = assess(*scene("decode", 3, F16, Host(load=lambda _: EngineLoad(running=16)), steps_per_s=80))
    gain = saved_by_half_the_weights(found)
    assert gain > 0.25 and action(found.diagnosis, "smaller_weights").saves_s == pytest.approx(3 * gain)


def test_smaller_weights_promise_little_where_the_gpu_waits_for_the_host(driver):
    driver.add("A100", busy_percent=25, rx_bytes_per_s=2e7).runs((PID, 16e9, 25))
    found = assess(*scene("decode", 3, F16, steps_per_s=25, engine="transformers"))
    assert found.diagnosis.cause == "host_overhead"
    assert saved_by_half_the_weights(found) < 0.05


def test_smaller_weights_that_then_fit_also_end_the_offload(driver):
    driver.add(busy_percent=30, rx_bytes_per_s=2e7).runs((PID, 10e9, 30))
    found = assess(*scene("decode", 4, replace(F16, gpu_share=0.7), Host(8), steps_per_s=8, engine="ollama"))
    # 7 GB on an L4 give about 35 tokens/s.
    assert saved_by_half_the_weights(found) == pytest.approx(1 - 8 / 35, abs=0.05)
