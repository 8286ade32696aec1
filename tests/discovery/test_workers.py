"""The app's workers are other processes, as they are for the analyser."""

import subprocess
import sys
import time

import pytest

from meshtrace import settings
from meshtrace.discovery.local_host import LocalHost
from meshtrace.discovery.workers import Workers

SPIN = "import time\nwhile time.process_time() < 0.3: pass\nprint(flush=True)\ninput()"
PARENT_OF_SPIN = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {SPIN!r}])"


@pytest.fixture
def start():
    started = []

    def start(source):
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        started.append(subprocess.Popen([sys.executable, "-S", "-c", source], **pipes))
        started[-1].stdout.readline()
        return started[-1].pid

    yield start
    for process in started:
        process.communicate(b"\n")


@pytest.fixture
def local():
    return LocalHost(1, settings.EngineKeys())


def readings_now(local, workers, pid):
    local.sampler.history.add(local.sampler.sample())
    return workers.readings(pid, time.monotonic_ns(), time.monotonic_ns())


def engine_of(local, workers, pid):
    readings = readings_now(local, workers, pid)
    return readings.samples[-1].processes.get(readings.engine)


def test_each_worker_is_an_engine_of_its_own_without_its_children(local, start):
    workers, busy, idle = Workers(local), start(SPIN), start(PARENT_OF_SPIN)
    for pid in (busy, idle):
        workers.joined(pid, {})
        workers.engine_called(pid)
    first, second = (engine_of(local, workers, pid) for pid in (busy, idle))
    assert (first.pids, second.pids) == ((busy,), (idle,))
    assert second.cpu_s < 0.25 <= first.cpu_s


def test_a_worker_is_read_only_from_the_call_of_its_engine_until_it_leaves(local, start):
    workers, pid = Workers(local), start("print(flush=True); input()")
    workers.joined(pid, {})
    assert readings_now(local, workers, pid).samples[-1].processes == {}
    workers.engine_called(pid)
    assert engine_of(local, workers, pid)
    workers.left(pid)
    workers.engine_called(pid)
    assert readings_now(local, workers, pid).samples[-1].processes == {}


def test_cuda_0_is_the_worker_s_own_first_gpu(driver, local):
    uuids, workers = [driver.add("L4").uuid for _ in range(2)], Workers(local)
    for index, pid in enumerate((101, 102)):
        workers.joined(pid, {"CUDA_VISIBLE_DEVICES": str(index)})
        gpus = workers.numbered_for(pid, readings_now(local, workers, pid)).samples[-1].gpus
        assert [gpu.uuid for gpu in gpus if gpu.cuda_index == 0] == [uuids[index]]
