import gc
import importlib
import json
import logging
import os
import signal

import pytest
from hypothesis import HealthCheck, settings
from opentelemetry import context

import meshtrace
from meshtrace import faults
from meshtrace import settings as settings_module
from meshtrace.cli import COMMANDS, main
from tests.support.canned_engine import CannedEngine
from tests.support.clock import Clock
from tests.support.nvml_stand_in import Driver
from tests.support.traced import Traced

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A run in the background starts with Ctrl-C ignored, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """No setting or calibration of the machine's reaches a test, and the guard raises.

    The analyser runs inside the tests' process, where it starts at once and can be given stand-ins.
    """
    for name in tuple(os.environ):
        if name.startswith(("OTEL_", "MESHTRACE_")) and name != "MESHTRACE_DEV_CACHE":
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("MESHTRACE_CALIBRATE", "0")
    monkeypatch.setattr(settings_module, "DEFAULT_ANALYSIS", "thread")  # Other processes keep the default.
    monkeypatch.setenv("NO_PROXY", ",".join(filter(None, (os.environ.get("NO_PROXY"), "127.0.0.1"))))
    monkeypatch.setattr(faults, "strict", True)
    faults.reset()
    yield
    meshtrace.shutdown(1)
    left_behind = context.get_current()
    context.attach(context.Context())
    assert not left_behind
    if faults.strict:
        assert "internal_error" not in faults.dropped()


@pytest.fixture
def traced(tmp_path):
    return Traced(tmp_path / "journal.jsonl")


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture
def engine():
    with CannedEngine() as server:
        yield server


@pytest.fixture
def driver():
    stand_in = Driver()
    yield stand_in
    stand_in.set(hang=0)
    meshtrace.shutdown(1)
    stand_in.reset()


@pytest.fixture
def command(capsys):
    """Runs a command here, and gives its output with the wrapping undone."""

    def run(*arguments, status=0, raw=False):
        try:
            assert main(list(map(str, arguments))) == status
        except SystemExit as refusal:  # From argparse.
            assert refusal.code == status
        output = "".join(capsys.readouterr())
        return output if raw else " ".join(output.split())

    yield run
    logging.disable(logging.NOTSET)


@pytest.fixture
def as_json(capsys):
    def run(*arguments, status=0):
        assert main([*map(str, arguments), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return run


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="a skipped test fails the run")


def pytest_collection_modifyitems(items):
    """Another process has real deadlines, such as 1.5 s at its exit, which a swamped machine can miss."""
    for item in items:
        if {"run_python", "subprocess"} & vars(item.module).keys() and "e2e" not in item.path.parts:
            item.add_marker(pytest.mark.flaky(reruns=1))


def pytest_collection_finish():
    # A module that is first imported during a test would keep that test's patched values for good.
    for module in ("probe.installation", "analyser.main", *(f"cli.{name}" for name in COMMANDS)):
        importlib.import_module(f"meshtrace.{module}")
    gc.freeze()  # Every collection would otherwise walk all the libraries that the tests import.


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
