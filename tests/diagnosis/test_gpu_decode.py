import pytest

from meshtrace.records.hardware import Ceilings
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import Sharing
from tests.support.nvml_stand_in import NOT_SUPPORTED
from tests.support.scenes import PID, Host, judge, verdict

MODEL = ModelFacts(7_550_000_000)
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
