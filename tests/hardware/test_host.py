import json
import math
import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from meshtrace.hardware import calibration, ceilings, host_sources
from meshtrace.hardware.history import MOST_SAMPLES, History
from meshtrace.hardware.host import cgroup, perf, processes
from meshtrace.hardware.host.pressure import PressureSource
from meshtrace.hardware.host.processes import ProcessSource
from meshtrace.hardware.host.resctrl import ResctrlSource
from meshtrace.hardware.host.system import HostSource
from meshtrace.hardware.sampler import Sampler
from meshtrace.records.hardware import Ceilings, Sample
from tests.support.scrapes import until


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def read(*sources):
    return Sampler(sources, 1).sample()


VERSION_2 = {
    "proc/self/cgroup": "0::/pod/app",
    "sys/fs/cgroup/pod/cpu.max": "150000 100000",
    "sys/fs/cgroup/pod/cpu.stat": "usage_usec 9\nthrottled_usec 2500000",
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/app/memory.max": "max",
    "sys/fs/cgroup/pod/memory.max": 900_000_000,
    "sys/fs/cgroup/pod/memory.current": 700_000_000,
    "sys/fs/cgroup/pod/memory.stat": "inactive_file 200000000",
}
VERSION_1 = {  # As inside a container, which sees its own group at the top.
    "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 150_000,
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100_000,
    "sys/fs/cgroup/cpu/cpu.stat": "throttled_time 2500000000",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 900_000_000,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 700_000_000,
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 200000000",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_a_container_s_limits_replace_the_host_s(tmp_path, files):
    root = lay_out(tmp_path, files)
    cores, folder = cgroup.Cgroup(root=root).cpu_limit()
    assert (cores, cgroup.throttled_s(folder)) == (1.5, 2.5)
    sample = read(HostSource(), cgroup.ContainerSource(root))
    assert (sample.ram_used_bytes, sample.ram_limit_bytes) == (500_000_000, 900_000_000)


def test_absent_sources_give_nothing_and_say_nothing(tmp_path, caplog):
    kinds = (PressureSource, ResctrlSource, perf.MemoryControllerSource, cgroup.ContainerSource)
    sample = read(*(kind(tmp_path) for kind in kinds))
    assert sample == Sample(sample.at_ns)
    assert not caplog.records


def test_pressure(tmp_path):
    root = lay_out(tmp_path, {"proc/pressure/cpu": "some avg10=0.00 total=1500000\nfull avg10=0.00 total=7"})
    sample = read(PressureSource(root))
    assert (sample.cpu_pressure_s, sample.io_pressure_s) == (1.5, None)


def test_memory_controllers_are_preferred_to_resctrl(tmp_path, monkeypatch):
    unit = "sys/bus/event_source/devices/uncore_imc_0"
    files = {f"sys/fs/resctrl/mon_data/mon_L3_0{node}/mbm_total_bytes": 500 for node in range(2)}
    files |= {f"{unit}/type": 13, f"{unit}/cpumask": "0,28"}
    files |= {f"{unit}/events/cas_count_read": "event=0x04,umask=0x03"}
    files |= {f"{unit}/format/event": "config:0-7", f"{unit}/format/umask": "config:8-15"}
    root, opened = lay_out(tmp_path, files), []

    def open_counter(*arguments):
        opened.append(arguments)
        reader, writer = os.pipe()
        os.write(writer, b"".join(figure.to_bytes(8, sys.byteorder) for figure in (100, 2, 1)))
        os.close(writer)
        return reader

    monkeypatch.setattr(perf, "_open_counter", open_counter)
    assert read(ResctrlSource(root)).dram_bytes == 1000
    # Two sockets, each counted for half of the time, at 64 bytes a command.
    assert read(ResctrlSource(root), perf.MemoryControllerSource(root)).dram_bytes == 2 * 200 * 64
    assert opened == [(13, 0x0304, 0), (13, 0x0304, 28)]


def test_loopback_is_not_the_network(monkeypatch):
    # Scripted, since every program on the machine moves the real counters.
    addresses = {"lo": ["127.0.0.1", "::1"], "uplink0": ["02:00:00:00:00:01", "192.0.2.7"]}
    interfaces = {name: [SimpleNamespace(address=one) for one in held] for name, held in addresses.items()}
    counters = {
        "lo": SimpleNamespace(bytes_recv=40_000_000, bytes_sent=40_000_000),
        "uplink0": SimpleNamespace(bytes_recv=700, bytes_sent=300),
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(psutil, "net_io_counters", lambda **_: counters)
    sample = read(HostSource())
    assert (sample.network_rx_bytes, sample.network_tx_bytes) == (700, 300)


def test_an_engine_s_children_count_as_the_engine():
    spin = "import time\nwhile time.process_time() < 0.1: pass\ninput()"
    command = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {spin!r}])"
    with subprocess.Popen([sys.executable, "-c", command], stdin=subprocess.PIPE) as parent:
        source = ProcessSource()
        source.watch("engine", parent.pid)
        until(lambda: read(source).processes["engine"].cpu_s >= 0.07)
        assert len(read(source).processes["engine"].pids) == 2
        parent.communicate(b"\n")
    assert read(source).processes == {}


def test_a_cpu_limit_that_is_set_later_is_read_as_soon_as_threads_wait(monkeypatch, tmp_path):
    lay_out(tmp_path, {"cpu.stat": "throttled_usec 250000"})
    waited_ns, limit, real_read = 0, None, processes.read_text
    monkeypatch.setattr(processes, "_SLOW_FIGURES_EVERY_S", math.inf)
    monkeypatch.setattr(cgroup.Cgroup, "cpu_limit", lambda _: limit)
    monkeypatch.setattr(
        processes,
        "read_text",
        lambda path: f"0 {waited_ns} 0" if path.endswith("schedstat") else real_read(path),
    )
    source = ProcessSource()
    source.watch("engine", os.getpid(), children=False)
    assert read(source).processes["engine"].quota_cores is None
    waited_ns, limit = 100_000_000, (0.5, tmp_path)
    engine = read(source).processes["engine"]
    assert (engine.quota_cores, engine.throttled_s) == (0.5, 0.25)


def test_history_is_bounded_and_gives_a_sample_on_either_side():
    history = History()
    for index in range(MOST_SAMPLES + 10):
        history.add(Sample(index * 10))
    assert len(history.covering(0, 10**9)) == MOST_SAMPLES
    assert [sample.at_ns for sample in history.covering(1005, 1025)] == [1000, 1010, 1020, 1030]


def test_a_calibration_of_schema_1_opens_whole():
    stored = {"schema": 1, "machine": calibration.machine(), "dram_bytes_per_s": 8.2e10, "cores": 8}
    stored |= {
        "cache_bytes": 2**25,
        "hbm_bytes_per_s": {"GPU-a": 2.5e11},
        "pcie_bytes_per_s": {"GPU-a": 4.5e9},
    }
    calibration.save(Ceilings()).write_text(json.dumps(stored))
    expected = Ceilings(8.2e10, 8, 2**25, {"GPU-a": 2.5e11}, {"GPU-a": 4.5e9})
    assert calibration.load() == expected
    calibration.save(expected)
    assert calibration.load() == expected


def test_another_machine_s_calibration_is_not_used():
    path = calibration.save(Ceilings(8.2e10))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"machine": "another"}))
    assert calibration.load() == Ceilings()


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"schema": 2}, "its schema is 2"), ({"dram_bytes_per_s": -1}, "not a positive number")],
)
def test_a_bad_calibration_is_named_once_and_ignored(caplog, change, cause):
    path = calibration.save(Ceilings(8.2e10))
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    stored = calibration.StoredCeilings()
    assert stored.current() == stored.current() == Ceilings()
    (record,) = caplog.records
    assert cause in record.getMessage()


def test_shared_caches_are_counted_once(tmp_path):
    files = {}
    for cpu, sharers in enumerate(("0-1", "0-1", "2-3", "2-3")):
        for index, (level, size) in enumerate(((2, "1024K"), (3, "32768K"))):
            folder = f"sys/devices/system/cpu/cpu{cpu}/cache/index{index}"
            files |= {f"{folder}/level": level, f"{folder}/size": size, f"{folder}/shared_cpu_list": sharers}
    assert ceilings.cache_bytes(lay_out(tmp_path, files)) == 64 * 2**20


def test_an_engine_s_quota_is_found_from_another_pod_s_cgroup_namespace(tmp_path):
    (tmp_path / "proc/7").mkdir(parents=True)
    (tmp_path / "proc/7/cgroup").write_text("0::/../../pod-b/engine\n")
    for group, pid, quota in (("besteffort", 8, 100_000), ("burstable", 7, 250_000)):
        (pod := tmp_path / "sys/fs/cgroup/kubepods" / group / "pod-b").joinpath("engine").mkdir(parents=True)
        (pod / "engine/cgroup.procs").write_text(f"{pid}\n")
        (pod / "cpu.max").write_text(f"{quota} 100000\n")
    assert cgroup.Cgroup(7, tmp_path).cpu_limit() == (2.5, pod)


def test_the_monitor_gives_the_node_s_memory_and_not_its_own_container_s():
    def names(**options):
        return {source.name for source in host_sources(**options)}

    assert names() - names(whole_host=True) == {"cgroup"}


def test_perf_counters_are_opened_only_when_they_are_asked_for():
    assert "perf" not in {source.name for source in host_sources()}
    assert "perf" in {source.name for source in host_sources(memory_counters=True)}
