import pytest

from meshtrace.cli import calibrate
from meshtrace.discovery import ports
from meshtrace.hardware import calibration, ceilings
from meshtrace.records.hardware import Ceilings
from tests.support.nvml_stand_in import NOT_SUPPORTED, VERSION_MISMATCH
from tests.support.otlp_sink import OtlpSink


@pytest.fixture(autouse=True)
def no_engine_of_the_machine_s(monkeypatch, driver):
    monkeypatch.setattr(ports, "engine_ports", lambda *_, **__: [])


def test_each_thing_missing_has_its_fix(command):
    output = command("doctor")
    assert (
        "no ceiling, so slow decode on the CPU cannot be diagnosed Fix: run `meshtrace calibrate`" in output
    )
    assert "no NVIDIA driver was found" in output and "set OTEL_EXPORTER_OTLP_ENDPOINT" in output


def test_each_domain_s_source_and_ceiling(command, driver):
    hopper = driver.add("H100")
    driver.add("L4", virtualization=2, nvmlDeviceGetPcieThroughput=NOT_SUPPORTED)
    calibration.save(Ceilings(82e9, pcie_bytes_per_s={hopper.uuid: 50e9}))
    output = command("doctor")
    for expected in (
        "ceiling 82 GB/s (measured)",
        "measured (GPM); ceiling 3.35 TB/s (spec)",
        "50 GB/s (measured)",
        "as on a vGPU",
    ):
        assert expected in output


def test_a_driver_mismatch_is_broken(command, driver):
    driver.set(count=1, nvmlInitWithFlags=VERSION_MISMATCH)
    assert "after a driver update, reboot" in command("doctor", status=1)


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_an_endpoint_that_answers(command, monkeypatch, protocol):
    with OtlpSink(protocol) as sink:
        for name, value in sink.env.items():
            monkeypatch.setenv(name, value)
        assert command("doctor").count(f"({protocol}) answers") == 2


def test_an_endpoint_that_refuses_is_broken_and_its_password_is_not_shown(command, monkeypatch):
    with OtlpSink() as sink:
        sink.status = 401
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://user:secret@127.0.0.1:{sink.port}")
        output = command("doctor", status=1)
    assert "did not take an empty export" in output and "401" in output and "secret" not in output


def test_calibrate_measures_and_keeps_a_gpu_s_earlier_figures(command, monkeypatch):
    monkeypatch.setattr(ceilings, "_SMALLEST_BUFFER_BYTES", 2**27)
    monkeypatch.setattr(ceilings, "cache_bytes", lambda: 2**20)
    monkeypatch.setattr(ceilings, "_ROUND_S", 0.01)
    monkeypatch.setattr(ceilings, "_DRAM_ROUNDS", 3)
    calibration.save(Ceilings(hbm_bytes_per_s={"GPU-a": 2e11}))
    assert "DRAM" in command("calibrate", "--force")
    stored = calibration.load()
    assert 1e8 < stored.dram_bytes_per_s < 1e13
    assert (stored.cores, stored.hbm_bytes_per_s) == (ceilings.usable_cores(), {"GPU-a": 2e11})


def test_calibrate_refuses_a_busy_machine(command, monkeypatch):
    monkeypatch.setattr(calibrate.psutil, "cpu_percent", lambda _: 90)
    assert "90% busy" in command("calibrate", status=2)
    assert not calibration.path().exists()
