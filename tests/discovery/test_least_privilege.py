"""What discovery opens and connects to, as an audit hook sees it, beside unrelated processes."""

import json
import re
import subprocess
import sys

import pytest

from meshtrace.server.monitor import Monitor
from meshtrace.settings import EngineKeys
from tests.discovery.test_relays import Host, url
from tests.support.traced import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

AUDITED = """
    import json, os, sys, threading, time
    import psutil
    from meshtrace import faults, settings
    from meshtrace.discovery.load_reader import Activity
    from meshtrace.discovery.service import Discovery
    from tests.discovery.test_relays import ask
    from tests.support.scrapes import until

    faults.strict = True
    url, interval_s, expected_engine = sys.argv[1], float(sys.argv[2]), sys.argv[3]
    test_s_own = [one.pid for one in psutil.Process().parent().children(recursive=True)]
    psutil.pids = lambda: test_s_own
    paths, ports = set(), set()

    def audit(event, arguments):
        if event in ("open", "os.listdir", "os.scandir"):
            paths.add(str(arguments[0]))
        elif event == "socket.connect":
            ports.add(arguments[1][1])

    sys.addaudithook(audit)
    configured = settings.resolve(sample_interval=interval_s)
    discovery = Discovery(configured, lambda _: Activity(True, protocol="openai"))
    discovery.start()
    discovery.workers.joined(os.getppid(), {})
    discovery.sampler.stay_eager(60)
    if not interval_s:
        discovery.workers.engine_called(os.getppid())

    def call_and_look():
        start_ns = time.monotonic_ns()
        (call := threading.Thread(target=ask, args=[int(url.rpartition(":")[2])])).start()
        while call.is_alive():
            discovery.notice([url])
            call.join(0.05)
        discovery.catch_up(start_ns, end_ns := time.monotonic_ns(), [url], urgent=True)
        return discovery.engine_at(url, start_ns, end_ns).name == expected_engine

    until(call_and_look, 40)
    call_and_look()
    print(json.dumps([list(paths.copy()), list(ports.copy())]))
"""


class Audit:
    def __init__(self, port, interval_s=0.05, engine="llama.cpp", **env):
        self.paths, ports = json.loads(run_python(AUDITED, url(port), interval_s, engine, **env).stdout)
        self.ports = set(ports)

    def read_of(self, pid):
        """The names of the files."""
        return {found[1] for path in self.paths if (found := re.match(rf"/proc/{pid}/(\w+)", path))}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with Host(tmp_path_factory.mktemp("host")) as host:
        host.called, host.other = host.engine(), host.engine()
        host.relay = host.start("relay", "relay", host.called)
        host.bystanders = [
            host.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
            for command in (["cat"], [sys.executable, "-c", "import sys; sys.stdin.read()", "--key=SECRET"])
        ]
        yield host


def read_of_bystanders(host, audit):
    return set().union(*(audit.read_of(process.pid) for process in host.bystanders))


def test_only_the_engine_that_listens_on_the_called_port_is_read_and_asked(host):
    audit = Audit(host.called)
    assert {"cmdline", "task"} <= audit.read_of(host.processes[host.called].pid)
    for port in (host.other, host.relay):
        assert audit.read_of(host.processes[port].pid) <= {"comm", "fd"}
    assert read_of_bystanders(host, audit) <= {"comm", "fd"}
    assert audit.read_of(host.bystanders[0].pid) == {"comm"}
    assert audit.ports == {host.called}


def test_behind_a_relay_only_listeners_are_read_and_only_the_relay_s_engine_is_asked(host):
    audit = Audit(host.relay)
    assert read_of_bystanders(host, audit) <= {"comm", "fd"}
    assert audit.ports == {host.relay, host.called}


def test_a_stated_engine_spares_the_search_for_others(host):
    audit = Audit(host.relay, MESHTRACE_ENGINE_URL=f"{url(host.relay)}={url(host.called)}")
    assert audit.read_of(host.processes[host.other].pid) <= {"comm", "fd"}
    assert audit.ports == {host.relay, host.called}


def test_without_sampling_no_other_process_is_read(host):
    audit = Audit(host.called, 0, "unknown")
    assert not [path for path in audit.paths if re.match(r"/proc/\d", path)]
    assert audit.ports == {host.called}


def test_the_proxy_s_monitor_does_not_look_for_other_engines(host):
    monitor = Monitor([url(host.called)], None, 1, EngineKeys(), only_named=True)
    monitor._discover()
    monitor._host.stop()
    assert [one.port for one in monitor.engines] == [host.called]
