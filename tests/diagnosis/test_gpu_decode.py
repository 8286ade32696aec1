from dataclasses import replace

import pytest

from meshtrace.records.hardware import Ceilings, EngineLoad
from meshtrace.records.model import KvLayers, ModelFacts
from meshtrace.records.timeline import Sharing
from tests.support.nvml_stand_in import NOT_SUPPORTED
from tests.support.scenes import PID, Host, action, judge, seconds, verdict

MODEL = ModelFacts(7_550_000_000)
LLAMA_F16 = ModelFacts(15_012_000_000, kv=(KvLayers(131_072),), layers=32, bits_per_weight=16)
QWEN_3_30B = ModelFacts(
    1_860_000_000, 17_000_000_000, layers=48, experts=128, experts_used=8, expert_bytes=16_100_000_000
)
DRAM = Ceilings(82e9, cores=8, cache_bytes=40 * 2**20)
UNKNOWN = ("unknown", "unknown")


def working(driver, card="L4", **figures):
    gpu = driver.add(card, **{"busy_percent": 97, **figures})
    gpu.runs((PID, 9e9, 97))
    return gpu


def test_the_engine_s_gpu_is_found_among_several(driver):
    driver.add("H100", busy_percent=100, hbm_bytes_per_s=3e12, rx_bytes_per_s=9e9).runs((999, 60e9, 100))
    working(driver)
    found = judge("decode", 3, MODEL, steps_per_s=11)
    assert verdict(found) == ("decode", "hbm", "inefficient_kernels")
    assert "300 GB/s (spec)" in found.detail


def test_a_neighbour_on_the_same_gpu_is_not_blamed_on_the_kernels(driver):
    working(driver).runs((PID, 9e9, 30), (999, 9e9, 65))
    found = judge("decode", 3, MODEL, steps_per_s=11)
    assert verdict(found) == ("decode", "none", "gpu_contention")
    assert not seconds(found)["inefficient_kernels"]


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
    assert "4.2 GB of weights are not in GPU memory" in found.detail
    assert seconds(found)["partial_offload"] == pytest.approx(3)
    # On the GPU those layers take time too: 14 GB on an L4 make 18 tokens/s at the most.
    assert 1.5 < action(found, "fit_on_gpu").saves_s < 4 * (1 - 9 * 14 / 300)


@pytest.mark.parametrize("unreadable", ["nvmlDeviceGetUtilizationRates", "nvmlDeviceGetMemoryBusWidth"])
def test_offload_is_found_without_the_gpu_s_utilisation_or_its_peak(driver, unreadable):
    working(driver, busy_percent=25, **{unreadable: NOT_SUPPORTED})
    facts = ModelFacts(14 * 10**9, gpu_share=0.7)
    assert judge("decode", 4, facts, Host(8), DRAM, steps_per_s=9, engine="ollama").cause == "partial_offload"


@pytest.mark.parametrize(
    ("held_bytes", "cores"), [(2.9e9, 1), (20e9, 8)], ids=["little memory", "busy cores"]
)
def test_experts_on_the_cpu_are_not_host_overhead(driver, held_bytes, cores):
    driver.add("RTX 4090", busy_percent=30, rx_bytes_per_s=3e7).runs((PID, held_bytes, 30))
    found = judge("decode", 3, QWEN_3_30B, Host(cores), DRAM, steps_per_s=43)
    assert verdict(found) == ("decode", "dram", "partial_offload")
    assert "host_overhead" not in seconds(found)


def test_an_idle_gpu_is_not_host_overhead_until_streaming_is_ruled_out(driver):
    unreadable = dict.fromkeys(("nvmlDeviceGetPcieThroughput", "nvmlDeviceGetFieldValues"), NOT_SUPPORTED)
    working(driver, busy_percent=20, **unreadable)
    assert verdict(judge("decode", 3, MODEL, steps_per_s=4, engine="custom")) == ("decode", *UNKNOWN)


# The rates are from XiongjieDai/GPU-Benchmarks-on-LLM-Inference: llama.cpp, Llama 3 8B.
def test_a_stock_engine_on_an_a100_is_ordinary_and_gains_from_fewer_bits(driver):
    driver.add("A100", busy_percent=95).runs((PID, 17e9, 95))
    found = judge("decode", 3, LLAMA_F16, steps_per_s=53)
    assert verdict(found) == ("decode", "hbm", "saturated")
    smaller, true_saving_s = action(found, "smaller_weights"), 3 * (1 - 53 / 133)
    assert smaller.saves_s == pytest.approx(true_saving_s, rel=0.1)
    assert smaller.low_s < true_saving_s < smaller.high_s


# The rate is from QwenLM/Qwen3: SGLang, Qwen3 0.6B, on a card of 4 TB/s.
def test_a_small_model_on_a_fast_card_is_bound_by_the_fixed_cost_of_its_layers(driver):
    driver.add("A100", busy_percent=90).runs((PID, 9e9, 90))
    found = judge("decode", 3, ModelFacts(1_192_000_000, layers=28), steps_per_s=414, engine="vllm")
    assert verdict(found) == ("decode", "none", "step_overhead")
    assert set(seconds(found)) == {"step_overhead", "saturated"}


@pytest.mark.parametrize("duration_s", [0.3, 3], ids=["too short for utilisation", "long"])
def test_a_large_batch_is_batching_and_says_what_each_caller_pays(driver, duration_s):
    driver.add("A100", busy_percent=95).runs((PID, 70e9, 95))
    host = Host(load=lambda _: EngineLoad(running=64))
    found = judge("decode", duration_s, LLAMA_F16, host, steps_per_s=32, engine="vllm", input_tokens=3000)
    assert found.cause == "batching" and "each got 32 tokens/s" in found.detail
    assert set(seconds(found)) == {"batching", "saturated", "step_overhead"}


def test_calls_that_may_fill_the_other_slots_unseen_are_not_blamed_on_the_kernels(driver):
    working(driver)
    facts = replace(MODEL, slots=4)
    assert judge("decode", 3, facts, steps_per_s=11).cause == "unknown"
    alone = Host(load=lambda _: EngineLoad(running=1))
    assert judge("decode", 3, facts, alone, steps_per_s=11).cause == "inefficient_kernels"


def test_a_draft_model_is_judged_by_steps_and_not_by_tokens(driver):
    working(driver)
    found = judge("decode", 3, MODEL, steps_per_s=12, output_tokens=109, drafted=True)
    assert "30% of" in found.detail
    assert seconds(found)["saturated"] < 1.1 and "inefficient_kernels" not in seconds(found)


def test_drafted_tokens_with_no_count_of_steps_give_no_bandwidth_verdict(driver):
    working(driver)
    assert set(seconds(judge("decode", 3, MODEL, steps_per_s=36, drafted=True))) == {"unknown"}


@pytest.mark.parametrize("facts", [MODEL, ModelFacts()], ids=["too few bytes", "no bytes"])
def test_the_gpu_s_own_counter_is_believed_over_the_model_s_size(driver, facts):
    working(driver, "H100", hbm_bytes_per_s=2.6e12)
    found = judge("decode", 3, facts, steps_per_s=50)
    assert verdict(found) == ("decode", "hbm", "saturated") and "(measured)" in found.detail


def test_tuned_kernels_promise_a_stock_engine_s_speed(driver):
    working(driver)
    tuned = action(judge("decode", 3, MODEL, steps_per_s=86 / 7.55), "tuned_kernels")
    assert tuned.low_s < 3 * (1 - 86 / 250) < tuned.high_s < 3 * (1 - 86 / 300) * 1.1


def test_tensor_parallel_traffic_is_not_weights(driver):
    for _ in range(2):
        working(driver, rx_bytes_per_s=8e9, tx_bytes_per_s=8e9)
    facts = ModelFacts(14 * 10**9, settings={"--tensor-parallel-size": "2"})
    found = judge("decode", 3, facts, steps_per_s=32, engine="vllm")
    assert verdict(found) == ("decode", "hbm", "saturated")
    assert "600 GB/s" in found.detail


@pytest.mark.parametrize(
    ("reasons", "sm_mhz", "throttled"),
    [
        (0x40, 1200, True),
        (0x04, 700, True),
        (0x04, 1400, False),  # A busy card at its power cap.
        (0x01 | 0x02, 700, False),  # Idle, and application clocks.
    ],
)
def test_only_a_far_fallen_clock_is_throttling(driver, reasons, sm_mhz, throttled):
    working(driver, reasons=reasons, sm_mhz=sm_mhz)
    assert ("gpu_throttled" in seconds(judge("decode", 3, MODEL, steps_per_s=20))) == throttled


# The rates are from noonghunna/club-3090: an RTX 3090 under power caps. The highest cap gave 36.3 tokens/s.
@pytest.mark.parametrize(
    ("clock_share", "tokens_per_s", "cause"), [(0.26, 14.2, "gpu_throttled"), (0.44, 23.4, "saturated")]
)
def test_decode_loses_less_than_the_clock_does(driver, clock_share, tokens_per_s, cause):
    driver.add("RTX 4090", busy_percent=99, reasons=0x04, sm_mhz=2000 * clock_share).runs((PID, 16e9, 99))
    found = judge("decode", 10, ModelFacts(14_840_000_000, layers=64), steps_per_s=tokens_per_s)
    assert found.cause == cause
    assert action(found, "full_gpu_clock").saves_s == pytest.approx(10 * (1 - tokens_per_s / 36.3), rel=0.2)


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
