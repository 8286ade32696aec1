"""The figures are an M4 Pro's, from the capture in Sushil-Thapa/sonar@d7b6401."""

import pytest

from meshtrace.hardware.gpu import apple
from meshtrace.hardware.sampler import Sampler
from meshtrace.plan import cards


def registry(model="Apple M4 Pro", cores=16):
    statistics = (
        '"In use system memory (driver)"=0,"Device Utilization %"=100,"In use system memory"=10977263616'
    )
    return f'"PerformanceStatistics" = {{{statistics}}}\n"model" = "{model}"\n"gpu-core-count" = {cores}\n'


@pytest.fixture
def mac(monkeypatch):
    def sampler(*command):
        monkeypatch.setattr(apple.platform, "system", lambda: "Darwin")
        monkeypatch.setattr(apple, "COMMAND", command)
        return Sampler([apple.AppleSource()], 1)

    return sampler


def test_the_gpu_is_unified_and_gives_its_memory_and_how_busy_it_is(mac):
    (gpu,) = mac("echo", registry()).sample().gpus
    assert (gpu.name, gpu.unified, gpu.peak_bytes_per_s) == ("Apple M4 Pro", True, 273e9)
    assert (gpu.busy, gpu.memory_used_bytes, gpu.process_bytes) == (1, 10977263616, None)


@pytest.mark.parametrize(
    ("model", "cores", "peak"),
    [
        ("Apple M4 Max", 32, 410e9),
        ("Apple M4 Max", 40, 546e9),
        ("Apple M1 Max", 24, 400e9),
        ("Apple M99", 8, None),
    ],
)
def test_the_peak_goes_by_the_chip_and_its_cores(mac, model, cores, peak):
    assert mac("echo", registry(model, cores)).sample().gpus[0].peak_bytes_per_s == peak


def test_an_intel_mac_is_silent_and_a_failing_ioreg_is_said_once(mac, caplog):
    assert (mac("echo", '"model" = <"Radeon Pro 5500M">').sample().gpus, caplog.records) == ((), [])
    assert mac("false").sample().gpus == mac("false").sample().gpus == ()
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    ("name", "part"),
    [("Apple M4 Pro", "M4-Pro"), ("m3 max 40-core", "M3-Max-40-core"), ("Radeon RX 7900 XTX", "RX-7900-XTX")],
)
def test_a_plan_knows_the_parts_by_their_usual_names(name, part):
    assert cards.find(name) == part
