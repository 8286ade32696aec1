import argparse
import os

import pytest

import meshtrace
from meshtrace.cli import first_ceiling
from meshtrace.hardware import calibration, ceilings
from meshtrace.records.hardware import Ceilings


@pytest.fixture(autouse=True)
def idle(monkeypatch):
    """The real measurement, on little memory, and content with however much of the cores it gets."""
    monkeypatch.delenv("MESHTRACE_CALIBRATE")
    monkeypatch.setattr(first_ceiling.psutil, "cpu_percent", lambda _: 0)
    monkeypatch.setattr(ceilings, "cache_bytes", lambda: 2**20)
    monkeypatch.setattr(ceilings, "_SMALLEST_BUFFER_BYTES", 2**27)
    monkeypatch.setattr(ceilings, "_ROUND_S", 0.01)
    monkeypatch.setattr(ceilings, "_ROUGH_BUDGET_S", 50)
    monkeypatch.setattr(ceilings, "_LEAST_RUNNING_SHARE", 0)


@pytest.fixture
def take(capsys):
    def run(*flags):
        parser = argparse.ArgumentParser()
        first_ceiling.configure(parser)
        first_ceiling.take(parser.parse_args(flags))
        printed, said = capsys.readouterr()
        assert not printed
        return said

    return run


def test_it_is_taken_once_and_keeps_a_gpu_s_figures(take):
    calibration.save(Ceilings(hbm_bytes_per_s={"GPU-a": 2e11}))
    assert "measured a rough DRAM ceiling" in take()
    stored = calibration.load()
    assert 1e8 < stored.dram_bytes_per_s < 1e13
    assert (stored.rough, stored.hbm_bytes_per_s) == (True, {"GPU-a": 2e11})
    assert (take(), calibration.load()) == ("", stored)


def test_it_never_replaces_a_full_one_even_one_that_is_saved_meanwhile(take, monkeypatch):
    full = Ceilings(82e9)
    monkeypatch.setattr(ceilings, "rough_dram_bytes_per_s", lambda _: calibration.save(full) and 9e9)
    assert (take(), calibration.load()) == ("", full)


def test_a_full_one_replaces_it(command, monkeypatch):
    calibration.save(Ceilings(9e9, rough=True))
    monkeypatch.setattr(ceilings, "dram_bytes_per_s", lambda _: 82e9)
    command("calibrate", "--force")
    assert (calibration.load().dram_bytes_per_s, calibration.load().rough) == (82e9, False)


@pytest.mark.parametrize(
    ("target", "name", "value", "reason"),
    [
        (first_ceiling.psutil, "cpu_percent", lambda _: 50, "the machine is busy"),
        (ceilings, "_LEAST_RUNNING_SHARE", 2, "other work took the cores"),
        (ceilings, "_ROUGH_BUDGET_S", 0, "too slow to fill"),
        (ceilings, "free_bytes", lambda: 10**8, "only 100 MB of RAM are free"),
        (os, "access", lambda *_: False, "Set XDG_CACHE_HOME"),
    ],
)
def test_a_figure_that_could_be_too_low_is_not_kept(take, monkeypatch, target, name, value, reason):
    monkeypatch.setattr(target, name, value)
    assert reason in take()
    assert not calibration.path().exists()


def test_time_that_a_hypervisor_withheld_does_not_lower_it(monkeypatch):
    rounds = [ceilings._Round(30e9 * share, share) for share in (0.3, 0.7, 0.5, 0.65, 0.8)]
    monkeypatch.setattr(ceilings, "_stream", lambda *_: rounds)
    assert ceilings.rough_dram_bytes_per_s(2) == pytest.approx(30e9)


def test_it_streams_through_as_much_memory_as_a_full_one_so_that_the_cache_does_not_raise_it(monkeypatch):
    sizes = []
    monkeypatch.setattr(ceilings, "_SMALLEST_BUFFER_BYTES", 2**30)
    monkeypatch.setattr(ceilings, "free_bytes", lambda: 2**34)
    monkeypatch.setattr(
        ceilings, "_stream", lambda _, size, *__: sizes.append(size) or [ceilings._Round(1, 1)]
    )
    ceilings.rough_dram_bytes_per_s(2)
    ceilings.dram_bytes_per_s(2)
    assert sizes == [2**30, 2**30]


def test_it_can_be_turned_off(take, monkeypatch):
    assert take("--no-calibrate") == ""
    monkeypatch.setenv("MESHTRACE_CALIBRATE", "off")
    assert take() == ""
    assert not calibration.path().exists()


def test_run_takes_it_before_the_program_starts_and_init_does_not(command, monkeypatch):
    meshtrace.init()
    meshtrace.shutdown()
    assert not calibration.path().exists()
    monkeypatch.setattr("signal.signal", lambda *_: None)
    seen = []
    monkeypatch.setattr(os, "execvpe", lambda *_: seen.append(calibration.load().rough))
    assert "rough DRAM ceiling" in command("run", "--", "true", status=None)
    assert seen == [True]
