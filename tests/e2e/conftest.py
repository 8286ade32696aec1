import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import meshtrace
from tests.support import real_engines
from tests.support.scrapes import until
from tests.support.traced import ROOT

# These judge no hardware, so CI runs them side by side. Any other file, and any test that uses a real
# engine's fixture, gets the machine to itself.
FILES_THAT_SHARE_THE_MACHINE = {
    "test_across_services.py",
    "test_alert_rules.py",
    "test_analyser_under_real_hosts.py",
    "test_cache_shapes.py",
    "test_coding_agent.py",
    "test_frameworks.py",
    "test_pages.py",
    "test_released.py",
    "test_same_with_and_without.py",
    "test_scraping.py",
    "test_sidecar.py",
    "test_stack.py",
}
REAL_ENGINE_FIXTURES = {"ollama", "llama"}
ENOUGH_STOLEN_TO_MATTER_S = 0.1


class MachineWasNotIdleError(AssertionError):
    """Other work on a shared machine changes the true verdict."""


def pytest_configure(config):
    config.addinivalue_line("markers", "idle: needs an idle machine, with no other test running")


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.timeout(1800))  # A first run downloads and builds.
            if item.path.name not in FILES_THAT_SHARE_THE_MACHINE or REAL_ENGINE_FIXTURES & {
                *item.fixturenames
            }:
                item.add_marker(pytest.mark.idle)
                item.add_marker(pytest.mark.flaky(reruns=3, only_rerun=MachineWasNotIdleError.__name__))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    before_s = psutil.cpu_times().steal
    try:
        return (yield)
    except AssertionError as failure:
        stolen_s = psutil.cpu_times().steal - before_s
        # A daemon's burst or another guest's memory traffic steals nothing, so one retry needs no proof.
        is_first_try = item.get_closest_marker("idle") and item.execution_count == 1
        if stolen_s < ENOUGH_STOLEN_TO_MATTER_S and not is_first_try:
            raise
        raise MachineWasNotIdleError(f"{stolen_s:.1f} s of CPU time were stolen") from failure


@pytest.fixture(scope="session")
def calibration_file(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    command = [sys.executable, "-m", "meshtrace", "calibrate", "--force"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"XDG_CACHE_HOME": str(cache)}, check=True)
    (stored,) = cache.glob("meshtrace/calibration-*.json")
    return stored


@pytest.fixture(scope="session")
def measured_ceilings(calibration_file):
    return SimpleNamespace(**json.loads(calibration_file.read_text()))


@pytest.fixture(autouse=True)
def prepared(isolated, calibration_file, monkeypatch, caplog):
    monkeypatch.setattr("meshtrace.settings.DEFAULT_ANALYSIS", "process")
    folder = Path(os.environ["XDG_CACHE_HOME"], "meshtrace")
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(calibration_file, folder)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    # The hub's cache would otherwise move with XDG_CACHE_HOME, which each test has of its own.
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME") or str(Path.home() / ".cache" / "huggingface"))
    yield
    meshtrace.shutdown()
    # The guard cannot raise in the analyser's process, whose faults come back as warnings.
    warnings = [one.getMessage() for one in (*caplog.get_records("call"), *caplog.records)]
    assert not [one for one in warnings if "The app is not affected" in one]


@pytest.fixture(scope="module")
def ollama():
    with real_engines.ollama() as server:
        yield server


@pytest.fixture(scope="module")
def llama():
    with real_engines.llama_server() as server:
        yield server


@pytest.fixture
def redis(tmp_path_factory):
    path = tmp_path_factory.mktemp("redis") / "socket"
    command = ["redis-server", "--port", "0", "--unixsocket", path, "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        until(path.exists)
        yield str(path)
        server.kill()


@pytest.fixture
def shell():
    def run(*command, cwd=ROOT, status=0, **env):
        env = os.environ | {name: str(value) for name, value in env.items()}
        done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stdout[-3000:] + done.stderr[-5000:]
        return done

    return run
