import pytest

from meshtrace.records.hardware import Ceilings, EngineLoad
from meshtrace.records.model import KvLayers, ModelFacts
from meshtrace.records.timeline import PromptReuse, Sharing
from tests.support.nvml_stand_in import GIB, NOT_SUPPORTED
from tests.support.scenes import PID, Host, judge, verdict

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
    assert "15.3 tokens/s needs 116 GB/s at this size; this host gives 82 GB/s" in found.levers[0]
    assert found.levers[-1] == "More threads will not help"


@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize(
    ("host", "cause"),
    [
        ({"run_queue_s": 3.0}, "cpu_contention"),
        ({"host": {"cpu_steal_s": 3.0}}, "cpu_contention"),
        ({"run_queue_s": 3.0, "throttled_s": 4.0, "quota_cores": 2.0}, "cpu_quota"),
        ({"major_faults": 900, "disk_read_bytes": 3e9}, "paging"),
        ({"run_queue_s": 0.6, "host": {"cpu_busy_s": 5.0}}, "cpu_contention"),
        ({"run_queue_s": 0.6}, "compute"),  # Its own helper threads, with nobody else there.
        ({}, "compute"),
    ],
)
def test_a_denied_processor_is_ruled_out_first(driver, phase, host, cause):
    assert verdict(on_cpu(phase, **host)) == (phase, "none", cause)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ({"steps_per_s": 20}, "calibrate"),  # 151 GB/s cannot come from 82.
        ({"ceilings": Ceilings()}, "calibrate"),
        ({"facts": ModelFacts()}, "weight_bytes"),
        ({"run_queue_s": None}, "doctor"),
        ({"cores": 0.05}, "waits for something else"),
        ({"facts": ModelFacts(50_000_000), "steps_per_s": 1500}, "no memory upgrade"),
        ({"steps_per_s": 10, "ceilings": Ceilings(82e9, cores=2)}, "calibrate"),
    ],
)
def test_missing_or_impossible_evidence_is_unknown_and_says_how_to_get_it(driver, arguments, remedy):
    found = on_cpu(**arguments)
    assert verdict(found) == ("decode", *UNKNOWN)
    assert remedy in found.levers[0]


def test_a_memory_controller_s_count_is_preferred(driver):
    found = on_cpu(facts=ModelFacts(), host={"dram_bytes": 75e9})
    assert verdict(found) == ("decode", "dram", "saturated")
    assert "75 GB/s (measured)" in found.detail


def test_the_kv_cache_counts_for_each_sequence_and_the_weights_once(driver):
    facts = ModelFacts(10**9, kv=(KvLayers(1e5), KvLayers(1e5, window_tokens=1000)))
    found = on_cpu(facts=facts, call={"input_tokens": 7994, "output_tokens": 12, "sequences": 2})
    assert {one.name: one.value for one in found.evidence}["bytes_per_step"] == 1e9 + 2 * (8000 + 1000) * 1e5


@pytest.mark.parametrize("facts", [MODEL, ModelFacts(MODEL.step_bytes, gpu_share=0.0)])
def test_a_cpu_engine_beside_somebody_else_s_busy_gpu_is_not_hbm(driver, facts):
    driver.add("H100", busy_percent=100, hbm_bytes_per_s=3e12, rx_bytes_per_s=9e9).runs((999, 60e9, 100))
    assert verdict(on_cpu(facts=facts, steps_per_s=10)) == ("decode", "dram", "saturated")


def test_the_engine_s_gpu_is_found_among_several(driver):
    driver.add("H100", busy_percent=100, hbm_bytes_per_s=3e12, rx_bytes_per_s=9e9).runs((999, 60e9, 100))
    working(driver)
    found = judge("decode", 3, MODEL, steps_per_s=11)
    assert verdict(found) == ("decode", "hbm", "inefficient_kernels")
    assert "300 GB/s (spec)" in found.detail


def test_a_neighbour_on_the_same_gpu_is_not_blamed_on_the_kernels(driver):
    working(driver).runs((PID, 9e9, 30), (999, 9e9, 65))
    found = judge("decode", 3, MODEL, steps_per_s=11)
    assert verdict(found) == ("decode", *UNKNOWN)
    assert "another process shares the GPU" in found.detail


@pytest.mark.parametrize(("slots", "cause"), [(1, "inefficient_kernels"), (4, "unknown")])
def test_a_batch_is_not_blamed_on_the_kernels(driver, slots, cause):
    working(driver)
    facts = ModelFacts(MODEL.step_bytes, slots=slots)
    assert judge("decode", 3, facts, steps_per_s=11, sharing=Sharing(unplaced=1)).cause == cause


def test_layers_on_the_cpu_are_partial_offload_in_dram(driver):
    working(driver, busy_percent=25, rx_bytes_per_s=3e7)
    facts = ModelFacts(14 * 10**9, gpu_share=0.7)
    found = judge("decode", 4, facts, Host(8), DRAM, steps_per_s=9, engine="ollama")
    assert verdict(found) == ("decode", "dram", "partial_offload")
    assert "4.2 GB do not" in found.levers[0]


def test_tensor_parallel_traffic_is_not_weights(driver):
    for _ in range(2):
        working(driver, rx_bytes_per_s=8e9, tx_bytes_per_s=8e9)
    found = judge("decode", 3, ModelFacts(14 * 10**9), steps_per_s=32, engine="vllm")
    assert verdict(found) == ("decode", "hbm", "saturated")
    assert "600 GB/s" in found.detail


@pytest.mark.parametrize(
    ("reasons", "sm_mhz", "cause"),
    [
        (0x40, 1200, "gpu_throttled"),
        (0x04, 700, "gpu_throttled"),
        (0x04, 1400, "saturated"),  # A busy card at its power cap.
        (0x01 | 0x02, 700, "saturated"),  # Idle, and application clocks.
    ],
)
def test_only_a_far_fallen_clock_is_throttling(driver, reasons, sm_mhz, cause):
    working(driver, reasons=reasons, sm_mhz=sm_mhz)
    assert judge("decode", 3, MODEL, steps_per_s=28).cause == cause


def test_more_than_the_card_can_give_is_unknown(driver):
    working(driver)
    assert verdict(judge("decode", 3, MODEL, steps_per_s=45)) == ("decode", *UNKNOWN)


def test_a_mig_slice_is_not_judged_by_the_whole_card(driver):
    working(driver, "A100", mig=1, nvmlDeviceGetUtilizationRates=NOT_SUPPORTED)
    assert verdict(judge("decode", 3, MODEL, steps_per_s=30)) == ("decode", *UNKNOWN)


def test_an_idle_gpu_that_the_app_named_is_unknown(driver):
    gpu = driver.add()
    found = judge("decode", 3, ModelFacts(MODEL.step_bytes, device=gpu.uuid), steps_per_s=28, engine="custom")
    assert verdict(found) == ("decode", *UNKNOWN)


@pytest.mark.parametrize("phase", ["engine_queue", "decode"])
def test_evictions_are_kv_preemption(driver, phase):
    working(driver)
    host = Host(
        load=lambda now_s: EngineLoad(running=12, waiting=3, kv_used_share=0.99, preemptions=int(now_s))
    )
    found = judge(phase, 3, MODEL, host, steps_per_s=20, engine="vllm")
    assert verdict(found) == (phase, "hbm", "kv_preemption")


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
    assert "queue" in found.detail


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
