import os
import time

import pytest

import meshtrace
from meshtrace.hardware import sampler as sampling
from meshtrace.hardware.gpu import slow_reads as shared_reads
from meshtrace.hardware.gpu.nvidia import NvidiaSource
from meshtrace.hardware.sampler import Sampler
from tests.support.nvml_stand_in import CARDS, GIB, GPU_IS_LOST, NOT_SUPPORTED, VERSION_MISMATCH
from tests.support.scrapes import scrape, until
from tests.support.traced import Traced, run_python, verdict


def gpus():
    return Sampler([NvidiaSource()], 1).sample().gpus


@pytest.mark.parametrize("card", CARDS)
def test_the_peak_is_the_data_sheet_s(driver, card):
    stated = driver.add(card).peak
    assert gpus()[0].peak_bytes_per_s == pytest.approx(stated, rel=0.01)


def test_figures_come_in_bytes_and_shares(driver):
    gpu = driver.add(
        busy_percent=80, memory_busy_percent=40, rx_bytes_per_s=4.5e9, tx_bytes_per_s=1e8, generation=3
    )
    gpu.runs((11, 2 * GIB, 50), (12, -1, 30))
    (reading,) = gpus()
    assert (reading.uuid, reading.name) == (gpu.uuid, "NVIDIA L4")
    assert (reading.memory_used_bytes, reading.memory_total_bytes) == (2 * GIB, 24 * GIB)
    assert (reading.process_bytes, reading.process_busy) == ({11: 2 * GIB, 12: None}, {11: 0.5, 12: 0.3})
    assert (reading.busy, reading.memory_busy, reading.hbm_bytes_per_s) == (0.8, 0.4, None)
    assert (reading.pcie_rx_bytes_per_s, reading.pcie_tx_bytes_per_s) == pytest.approx((4.5e9, 1e8), rel=1e-4)
    assert (reading.link_generation, reading.link_max_generation, reading.link_width) == (3, 4, 16)


def test_gpm_measures_hbm_and_pcie_from_the_second_sample(driver):
    driver.add("H100", hbm_bytes_per_s=2e12, rx_bytes_per_s=4e10, nvmlDeviceGetPcieThroughput=NOT_SUPPORTED)
    (reading,) = Sampler([NvidiaSource()], 1).sample_twice().gpus
    assert (reading.hbm_bytes_per_s, reading.pcie_rx_bytes_per_s) == pytest.approx((2e12, 4e10))


@pytest.mark.parametrize(
    ("state", "absent"),
    [
        pytest.param(
            {"nvmlDeviceGetMemoryInfo": NOT_SUPPORTED},
            {"memory_used_bytes", "pcie_rx_bytes_per_s"},
            id="unified",
        ),
        pytest.param({"mig": 1, "nvmlDeviceGetUtilizationRates": NOT_SUPPORTED}, {"busy"}, id="MIG"),
        pytest.param(
            {"virtualization": 2, "nvmlDeviceGetPcieThroughput": NOT_SUPPORTED},
            {"pcie_rx_bytes_per_s"},
            id="vGPU",
        ),
        pytest.param({"nvmlDeviceGetMemoryBusWidth": 13}, {"peak_bytes_per_s"}, id="an old driver"),
    ],
)
def test_an_unsupported_call_costs_only_its_own_figure(driver, caplog, state, absent):
    driver.add(**state)
    (reading,) = gpus()
    figures = ("memory_used_bytes", "pcie_rx_bytes_per_s", "busy", "peak_bytes_per_s", "clock_share")
    assert {figure for figure in figures if getattr(reading, figure) is None} == absent
    assert not caplog.records


def test_one_lost_gpu_leaves_the_others(driver):
    lost, kept = driver.add(), driver.add()
    sampler = Sampler([NvidiaSource()], 1)
    assert len(sampler.sample().gpus) == 2
    lost.set(fail_all=GPU_IS_LOST)
    assert [gpu.uuid for gpu in sampler.sample().gpus] == [kept.uuid]


@pytest.mark.parametrize(
    ("cards", "visible", "expected"),
    [
        (("L4", "L4"), None, [0, 1]),
        (("L4", "L4"), "1", [None, 0]),
        (("L4", "H100"), None, [None, None]),  # CUDA's order is not NVML's, and cannot be known.
        (("L4", "H100"), "GPU-00000001,GPU-00000000", [1, 0]),
    ],
)
def test_cuda_s_numbering(driver, monkeypatch, cards, visible, expected):
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    for card in cards:
        driver.add(card)
    assert [gpu.cuda_index for gpu in gpus()] == expected


def test_no_driver_is_silent_and_a_mismatch_is_said_once(driver, caplog):
    assert gpus() == ()
    assert not caplog.records
    driver.set(count=1, nvmlInitWithFlags=VERSION_MISMATCH)
    assert gpus() == gpus() == ()
    assert len(caplog.records) == 1


def test_a_decode_gets_its_verdict_through_the_public_api(driver, tmp_path):
    gpu = driver.add(busy_percent=99, rx_bytes_per_s=4.5e9)
    gpu.runs((os.getpid(), 12e9, 99))
    traced = Traced(tmp_path / "journal", sample_interval=0.02)
    with meshtrace.request(), meshtrace.model_call("m", weight_bytes=14e9, device=gpu.uuid) as call:
        for _ in range(8):
            call.token()
            time.sleep(0.11)
    assert verdict(traced.one()) == ("decode", "pcie", "weights_not_resident")
    assert scrape().value(
        "meshtrace_bandwidth_bytes_per_second", domain="pcie", direction="rx"
    ) == pytest.approx(4.5e9)


def test_when_the_hardware_goes_away_its_gauges_go_and_verdicts_go_on(driver, tmp_path):
    gpu = driver.add(used=GIB)
    traced = Traced(tmp_path / "journal", sample_interval=0.02)
    until(lambda: scrape().value("meshtrace_memory_used_bytes", domain="hbm") == GIB)
    gpu.set(fail_all=GPU_IS_LOST)
    with meshtrace.request(), meshtrace.tool("rates"):
        time.sleep(0.2)
    assert verdict(traced.one()) == ("tool", "none", "slow_tool")
    assert scrape().value("meshtrace_sampler_up", sampler="nvml") == 0
    assert scrape().value("meshtrace_memory_used_bytes", domain="hbm") is None


def test_a_driver_call_that_hangs_costs_only_its_own_readings(driver, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "HUNG_AFTER_S", 0.05)
    driver.add()
    traced = Traced(tmp_path / "journal", sample_interval=0.02)
    until(lambda: scrape().value("meshtrace_sampler_up", sampler="nvml") == 1)
    driver.set(hang=1)
    with meshtrace.request():
        until(lambda: scrape().value("meshtrace_dropped_total", reason="sampler_hung") == 1)
        time.sleep(0.1)
    assert "ram_used" in {reading["name"] for reading in traced.one()["readings"]}
    assert scrape().value("meshtrace_sampler_up", sampler="nvml") == 0


def test_sampling_goes_on_after_a_fork():
    done = run_python("""
        import os, sys, meshtrace
        from tests.support.nvml_stand_in import Driver
        from tests.support.scrapes import scrape, until
        gpu = Driver().add(used=5)
        meshtrace.init(console=False)
        until(lambda: scrape().value("meshtrace_memory_used_bytes", domain="hbm") == 5)
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        gpu.set(used=7)
        with meshtrace.request():
            until(lambda: scrape().value("meshtrace_memory_used_bytes", domain="hbm") == 7)
        print("sampled")
    """)
    assert done.stdout == "sampled\n"


@pytest.fixture
def slow_reads(monkeypatch):
    import pynvml

    made, read = [], pynvml.nvmlDeviceGetPcieThroughput
    monkeypatch.setattr(pynvml, "nvmlDeviceGetPcieThroughput", lambda *given: made.append(1) or read(*given))
    return made


@pytest.mark.parametrize(("engine_pids", "read", "calls"), [([103], 1, 4 * 2), ([], 8, 4 * 4)])
def test_of_eight_gpus_only_the_engine_s_get_the_slow_pcie_read_and_two_a_tick_at_most(
    driver, slow_reads, engine_pids, read, calls
):
    for index in range(8):
        driver.add("A100", rx_bytes_per_s=1e9).runs((100 + index, 10**9, 50))
    source = NvidiaSource()
    source.engine_pids = lambda: engine_pids
    source.open()
    gpus = [source.read() for _ in range(4)][-1]["gpus"]
    source.close()
    assert (sum(gpu.pcie_rx_bytes_per_s is not None for gpu in gpus), len(slow_reads)) == (read, calls)


def test_a_host_s_workers_share_a_slow_read(monkeypatch):
    monkeypatch.setattr(shared_reads, "_FRESH_S", 60)
    run_python("from meshtrace.hardware.gpu.slow_reads import shared; shared('GPU-1', lambda: (1, 2))")
    assert shared_reads.shared("GPU-1", lambda: (3, 4)) == (1, 2)
