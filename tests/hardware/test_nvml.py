import os
import shutil
import subprocess
import time

import pytest

import meshtrace
from meshtrace.hardware import sampler as sampling
from meshtrace.hardware.gpu.nvidia import NvidiaSource
from meshtrace.hardware.sampler import Sampler
from tests.support.nvml_stand_in import (
    CARDS,
    GIB,
    GPU_IS_LOST,
    GRAPHICS,
    MIB,
    MPS_CLIENT,
    NOT_SUPPORTED,
    VERSION_MISMATCH,
)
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
        pytest.param({"mig": 1}, {"busy", "memory_used_bytes", "pcie_rx_bytes_per_s"}, id="MIG, no instance"),
        pytest.param(
            {"virtualization": 2, "nvmlDeviceGetPcieThroughput": NOT_SUPPORTED},
            {"pcie_rx_bytes_per_s", "peak_bytes_per_s"},
            id="vGPU",
        ),
        pytest.param({"nvmlDeviceGetMemoryBusWidth": 13}, set(), id="an old driver: the peak is the name's"),
        pytest.param({"card": "A100", "memory_mhz": 0}, {"peak_bytes_per_s"}, id="one clock of two"),
    ],
)
def test_an_unsupported_call_costs_only_its_own_figure(driver, caplog, state, absent):
    driver.add(**state)
    (reading,) = gpus()
    figures = ("memory_used_bytes", "pcie_rx_bytes_per_s", "busy", "peak_bytes_per_s", "clock_share")
    assert {figure for figure in figures if getattr(reading, figure) is None} == absent
    assert not caplog.records


@pytest.mark.parametrize("card", ["A100", "H100"])
def test_nvlink_s_rates_come_from_its_counters_or_from_gpm(driver, card):
    driver.add(card, nvlinks=18, nvlink_mb_per_s=26562, nvlink_rx_bytes_per_s=8e10, nvlink_tx_bytes_per_s=2e9)
    driver.add("L4")
    linked, plain = Sampler([NvidiaSource()], 1).sample_twice().gpus
    assert linked.nvlink_bytes_per_s == pytest.approx(478e9, rel=0.01)
    assert linked.nvlink_rx_bytes_per_s / linked.nvlink_tx_bytes_per_s == pytest.approx(40, rel=0.01)
    assert linked.nvlink_rx_bytes_per_s == pytest.approx(8e10, rel=0.9)
    assert plain.nvlink_bytes_per_s is plain.nvlink_rx_bytes_per_s is None


def test_a_card_whose_nvlinks_are_all_inactive_has_none(driver):
    driver.add(nvlinks=0, nvlink_mb_per_s=25781)
    assert gpus()[0].nvlink_bytes_per_s is None


@pytest.mark.parametrize(
    ("state", "path"),
    [
        ({"nvlinks": 12}, "nvlink"),
        ({"p2p_status": 0}, "pcie"),
        ({"p2p_status": 1}, "host"),  # The chipset does not support it.
        ({"p2p_status": 6}, None),
        ({"nvmlDeviceGetP2PStatus": NOT_SUPPORTED}, None),
    ],
)
def test_each_card_says_how_it_reaches_the_other(driver, state, path):
    first, second = driver.add("A100", **state), driver.add("A100", **state)
    assert [gpu.peers for gpu in gpus()] == [path and {second.uuid: path}, path and {first.uuid: path}]


@pytest.fixture
def program(tmp_path):
    """Starts a process of this name, with an argument that must not be read."""
    started = []

    def start(name):
        (tmp_path / name).symlink_to(shutil.which("sh"))
        started.append(subprocess.Popen([tmp_path / name, "-c", "echo; read SECRET"], stdin=-1, stdout=-1))
        started[-1].stdout.readline()
        return started[-1].pid

    yield start
    for process in started:
        process.communicate()


def test_a_neighbour_has_a_name_and_an_idle_one_has_no_time(driver, program):
    engine, idle, game = program("engine"), program("memhog"), program("game")
    driver.add().runs((engine, 9 * GIB, 60), (idle, GIB, 0), (game, GIB, 35, GRAPHICS))
    (gpu,) = gpus()
    assert gpu.process_bytes == {engine: 9 * GIB, idle: GIB}
    assert gpu.process_busy == {engine: 0.6, game: 0.35}
    assert gpu.process_names == {engine: "engine", idle: "memhog", game: "game"}


def test_under_mps_the_clients_hold_the_gpu_and_its_server_is_no_neighbour(driver, program):
    server, engine = program("nvidia-cuda-mps-server"), program("engine")
    driver.add().runs((server, 30 * MIB, 99), (engine, 9 * GIB, 0, MPS_CLIENT))
    (gpu,) = gpus()
    assert (gpu.process_bytes, gpu.process_busy) == ({engine: 9 * GIB}, None)


def share_of_an_h200(gpu):
    return pytest.approx(gpu.peak_bytes_per_s / 4800e9, rel=0.01)


@pytest.mark.parametrize("privileged", [False, True])
def test_each_mig_instance_has_its_own_memory_processes_and_share(driver, monkeypatch, privileged):
    driver.set(privileged=privileged)
    # An H200's 3g.71gb, 2g.35gb and 1g.18gb, from utkuozdemir/nvidia_gpu_exporter's captures.
    instances = driver.add("H200", rx_bytes_per_s=9e9).partition(71424, 33280, 16384)
    instances[1].runs((11, 13 * GIB, 0))
    instances[1].set(busy_percent=97)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", instances[1].uuid)
    read = Sampler([NvidiaSource()], 1).sample_twice().gpus
    assert [(gpu.uuid, share_of_an_h200(gpu), gpu.cuda_index, gpu.busy) for gpu in read] == [
        (instances[0].uuid, 1 / 2, None, 0),
        (instances[1].uuid, 1 / 4, 0, 0.97),
        (instances[2].uuid, 1 / 8, None, 0),
    ]
    assert (read[1].memory_total_bytes, read[1].process_bytes) == (33280 * MIB, {11: 13 * GIB})
    assert (read[1].peak_bytes_per_s, read[1].pcie_rx_bytes_per_s) == (pytest.approx(1200e9, rel=0.01), None)


def test_instances_that_are_made_and_destroyed_later_are_followed(driver):
    card = driver.add("H200")
    card.partition(71424, 71424)
    sampler = Sampler([NvidiaSource()], 1)
    assert len(sampler.sample().gpus) == 2
    card.partition(16384)
    assert [share_of_an_h200(gpu) for gpu in sampler.sample().gpus] == [1 / 8]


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
    done = run_python(
        """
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
    """,
        MESHTRACE_ANALYSIS="thread",
    )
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
