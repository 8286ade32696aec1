import os
import subprocess
import sys
from pathlib import Path

import pytest

from meshtrace.hardware import calibration, ceilings
from meshtrace.records.hardware import Ceilings
from tests.support import real_engines
from tests.support.traced import ROOT


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.timeout(1800))  # A first run downloads and builds.


@pytest.fixture(scope="session")
def measured_ceilings():
    cores = ceilings.usable_cores()
    return Ceilings(ceilings.dram_bytes_per_s(cores), cores, ceilings.cache_bytes())


@pytest.fixture(autouse=True)
def prepared(isolated, measured_ceilings, monkeypatch):
    calibration.save(measured_ceilings)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    # The hub's cache would otherwise move with XDG_CACHE_HOME, which each test has of its own.
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME") or str(Path.home() / ".cache" / "huggingface"))


@pytest.fixture(scope="module")
def ollama():
    with real_engines.ollama() as server:
        yield server


@pytest.fixture(scope="module")
def llama():
    with real_engines.llama_server() as server:
        yield server


@pytest.fixture
def shell():
    def run(*command, cwd=ROOT, status=0, **env):
        env = os.environ | {name: str(value) for name, value in env.items()}
        done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stdout[-3000:] + done.stderr[-5000:]
        return done

    return run
