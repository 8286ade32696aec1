import pytest

from meshtrace.records.hardware import Ceilings
from meshtrace.records.model import KvLayers, ModelFacts
from meshtrace.records.prompts import PromptReuse
from tests.support.nvml_stand_in import GIB
from tests.support.scenes import PID, Host, action, judge, verdict

MODEL = ModelFacts(7_550_000_000)
DRAM = Ceilings(82e9, cores=8, cache_bytes=40 * 2**20)
UNKNOWN = ("unknown", "unknown")


def on_cpu(phase="decode", facts=MODEL, ceilings=DRAM, steps_per_s=3, call=None, cores=4, **host):
    return judge(
        phase, 4, facts, Host(cores, accelerated=False, **host), ceilings, steps_per_s, **(call or {})
    )


def working(driver, card="L4", **figures):
    gpu = driver.add(card, **{"busy_percent": 97, **figures})
    gpu.runs((PID, 9e9, 97))
    return gpu


def test_a_saturated_verdict_shows_its_arithmetic(driver):
    found = on_cpu(steps_per_s=10.2)
    assert found.summary == "bound by decode (100%) in DRAM: saturated"
    assert found.detail == (
        "7.55 GB per token at 10.2 tokens/s = 77 GB/s (derived), 94% of this host's 82 GB/s (measured)"
    )


@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize(
    ("host", "cause"),
    [
        ({"run_queue_s": 3.0}, "cpu_contention"),
        ({"host": {"cpu_steal_s": 3.0}}, "cpu_contention"),
        ({"run_queue_s": 3.0, "throttled_s": 4.0, "quota_cores": 2.0}, "cpu_quota"),
        ({"major_faults": 900, "disk_read_bytes": 3e9}, "paging"),
        ({"run_queue_s": 2.0, "host": {"cpu_busy_s": 6.0}}, "cpu_contention"),
        ({"run_queue_s": 0.6}, "compute"),  # Its own helper threads, with nobody else there.
        ({}, "compute"),
    ],
)
def test_throttling_and_contention_are_not_taken_for_slow_hardware(driver, phase, host, cause):
    assert verdict(on_cpu(phase, **host)) == (phase, "none", cause)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ({"steps_per_s": 20}, "calibrate"),  # 151 GB/s cannot come from 82.
        ({"ceilings": Ceilings()}, "calibrate"),
        ({"facts": ModelFacts()}, "doctor"),
        ({"run_queue_s": None}, "doctor"),
        ({"cores": 0.05}, "waits for something else"),
        ({"facts": ModelFacts(50_000_000), "steps_per_s": 1500}, "Profile the engine"),
        ({"steps_per_s": 10, "ceilings": Ceilings(82e9, cores=2)}, "calibrate"),
    ],
)
def test_missing_or_impossible_evidence_is_unknown_and_says_how_to_get_it(driver, arguments, remedy):
    found = on_cpu(**arguments)
    assert verdict(found) == ("decode", *UNKNOWN)
    assert remedy in action(found, "get_evidence").text


def test_a_memory_controller_s_count_is_preferred(driver):
    found = on_cpu(facts=ModelFacts(), host={"dram_bytes": 75e9})
    assert verdict(found) == ("decode", "dram", "saturated")
    assert "75 GB/s (measured)" in found.detail


def test_the_kv_cache_counts_for_each_sequence_and_the_weights_once(driver):
    facts = ModelFacts(10**9, kv=(KvLayers(1e5), KvLayers(1e5, window_tokens=1000)))
    found = on_cpu(facts=facts, call={"input_tokens": 7994, "output_tokens": 12, "sequences": 2})
    assert {one.name: one.value for one in found.evidence}["bytes_per_step"] == pytest.approx(
        1e9 + 2 * (8000 + 1000) * 1e5, 1e-3
    )


@pytest.mark.parametrize("facts", [MODEL, ModelFacts(MODEL.step_bytes, gpu_share=0.0)])
def test_a_cpu_engine_beside_somebody_else_s_busy_gpu_is_not_hbm(driver, facts):
    driver.add("H100", busy_percent=100, hbm_bytes_per_s=3e12, rx_bytes_per_s=9e9).runs((999, 60e9, 100))
    assert verdict(on_cpu(facts=facts, steps_per_s=10)) == ("decode", "dram", "saturated")


@pytest.mark.parametrize(
    ("reuse", "cached_tokens", "cause"),
    [
        (PromptReuse(0.95, 0.0), 0, "prefix_cache_miss"),
        (PromptReuse(0.95, 0.95), 0, "prefix_cache_miss"),
        (PromptReuse(0.6, 0.6), 1200, "compute"),
        (PromptReuse(0.0, 0.0), 0, "compute"),
        (PromptReuse(0.95, 0.95, uncached_tokens_per_s=480), None, "prefix_cache_miss"),
        (PromptReuse(0.6, 0.6, uncached_tokens_per_s=200), None, "compute"),
    ],
)
def test_only_repeated_text_that_was_evaluated_again_is_a_cache_miss(driver, reuse, cached_tokens, cause):
    call = {"input_tokens": 2000, "cached_tokens": cached_tokens, "reuse": reuse}
    assert on_cpu("prefill", call=call).cause == cause


def test_a_first_token_without_timings_is_not_called_compute(driver):
    found = on_cpu("prefill", call={"split": "arrival", "input_tokens": 2000})
    assert verdict(found) == ("prefill", *UNKNOWN)
    assert "a wait" in found.detail


@pytest.mark.parametrize(
    ("gpu", "call", "warnings"),
    [
        ({}, {}, ()),
        ({"generation": 1}, {}, ("pcie_link_degraded",)),
        ({"width": 4}, {}, ("pcie_link_degraded",)),
        ({"generation": 1, "busy_percent": 5}, {}, ()),
        ({"used": 23.5 * GIB}, {}, ("hbm_nearly_full",)),
        ({"used": 23.5 * GIB}, {"engine": "vllm"}, ()),
        ({}, {"finish_reason": "length"}, ("output_capped",)),
        ({}, {"engine": "ollama", "context_tokens": 100}, ("prompt_truncated",)),
        ({}, {"engine": "ollama", "context_tokens": 200, "prompt_words": 900}, ("prompt_truncated",)),
        ({}, {"engine": "ollama", "context_tokens": 200, "prompt_words": 80}, ()),
    ],
)
def test_warnings(driver, gpu, call, warnings):
    working(driver).set(**gpu)
    assert judge("decode", 3, MODEL, steps_per_s=28, **call).warnings == warnings


@pytest.mark.parametrize("steps_per_s", [2, 5, 6.5, 7.4, 8.5, 10.2])
@pytest.mark.parametrize("error", [0.8, 1.25])
def test_no_verdict_hangs_on_the_error_of_a_rough_ceiling(driver, steps_per_s, error):
    true = on_cpu(steps_per_s=steps_per_s)
    rough = on_cpu(ceilings=Ceilings(82e9 * error, 8, 40 * 2**20, rough=True), steps_per_s=steps_per_s)
    assert rough.cause in (true.cause, "unknown")
    assert rough.cause != "unknown" or (steps_per_s > 2 and "meshtrace calibrate" in rough.levers[0])
