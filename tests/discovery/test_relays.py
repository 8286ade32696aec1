"""Real processes and sockets, with stand-ins for the engine and for what is in front of it."""

import contextlib
import shutil
import sys
import threading

import pytest

from meshtrace import settings
from meshtrace.discovery.service import Discovery
from meshtrace.export.http_server import HttpServer
from meshtrace.server.monitor import Monitor
from tests.support.canned_engine import MESSAGES, Answer, recorded
from tests.support.model_files import write_gguf
from tests.support.real_engines import free_port, http, serving
from tests.support.scrapes import until
from tests.support.traced import ROOT, Traced, calls

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
SHAPE = {"block_count": 2, "embedding_length": 64, "attention.head_count": 4}


class Host(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.processes = folder, {}

    def program(self, name):
        return shutil.copy(ROOT / "tests/support/busy_engine.py", self.folder / name)

    def model(self, rows):
        """It reads 128 bytes a row."""
        metadata = {"general.architecture": "llama"} | {f"llama.{key}": n for key, n in SHAPE.items()}
        return write_gguf(self.folder / f"{rows}.gguf", metadata, {"blk.0.attn_q.weight": ((64, rows), 1)})

    def start(self, name, role, *arguments, port=None):
        port = port or free_port()
        command = [sys.executable, self.program(name), role, port, *arguments]
        process = self.enter_context(serving(command, f"{url(port)}/health", {"PYTHONPATH": str(ROOT)}))
        self.processes[port] = process
        return port

    def engine(self, rows=1000):
        return self.start("llama-server", "engine", self.model(rows))

    def monitor(self):
        monitor, stopped = Monitor([], None, 0.05, settings.EngineKeys()), threading.Event()
        monitor.start()
        threading.Thread(target=monitor.watch, args=[stopped]).start()
        self.callback(stopped.set)
        server = HttpServer("127.0.0.1", 0, monitor)
        self.callback(server.stop)
        return monitor, url(server.port)


@pytest.fixture
def host(tmp_path):
    with Host(tmp_path) as started:
        yield started


def url(port):
    return f"http://127.0.0.1:{port}"


def ask(port):
    http(f"{url(port)}/v1/chat/completions", {"model": "m", "messages": MESSAGES})


def weights_of_next_call(traced, port):
    ask(port)
    entry = traced.all()[-1]
    return calls(entry)[0]["call"].get("weight_bytes")


def test_each_replica_behind_a_proxy_is_found_for_its_own_calls(host, tmp_path):
    host.engine(3000)
    proxy = host.start("proxy", "relay", host.engine(1000), host.engine(2000))
    traced, seen = Traced(tmp_path / "journal", sample_interval=0.05), []
    until(lambda: seen.append(weights_of_next_call(traced, proxy)) or len(set(seen) - {None}) == 2, 30)
    assert set(seen[::2]) <= {None, 128_000} and set(seen[1::2]) <= {None, 256_000}


def test_an_engine_that_restarts_is_followed_though_another_endpoint_notices_first(host, engine, tmp_path):
    port, traced = host.engine(1000), Traced(tmp_path / "journal")
    assert until(lambda: weights_of_next_call(traced, port)) == 128_000
    host.processes[port].kill()
    host.processes[port].wait()
    host.start("llama-server", "engine", host.model(2000), port=port)
    weights_of_next_call(traced, engine.server_port)
    until(lambda: weights_of_next_call(traced, port) == 256_000)
    ask(port)
    assert "bandwidth has not been measured" in str(traced.all()[-1])  # So its process is read.


def test_a_monitor_finds_the_engine_behind_a_relay(host, tmp_path, monkeypatch):
    host.engine(3000)
    relay = host.start("relay", "relay", host.engine(1000))
    monkeypatch.setenv("MESHTRACE_MONITOR_URL", host.monitor()[1])
    monkeypatch.setattr("meshtrace.discovery.ports.is_this_host", lambda _: False)
    traced = Traced(tmp_path / "journal")
    assert until(lambda: weights_of_next_call(traced, relay), 30) == 128_000


def test_a_tunnel_beside_a_busy_engine_gets_none_of_its_readings(host, engine, tmp_path):
    busy = host.engine()
    tunnel = host.start("ssh", "relay", engine.server_port)
    engine.responder = lambda *_: Answer(recorded("llama-v1-chat.json"), wait_s=0.6)
    keep_busy = f"from tests.discovery.test_relays import ask\nwhile True: ask({busy})"
    host.enter_context(serving([sys.executable, "-c", keep_busy], f"{url(busy)}/health", cwd=ROOT))
    traced = Traced(tmp_path / "journal", sample_interval=0.05)
    assert [weights_of_next_call(traced, tunnel) for _ in range(4)] == [None] * 4


def test_the_user_can_state_the_engine(host, engine, tmp_path, monkeypatch):
    host.engine(3000)
    monkeypatch.setenv("MESHTRACE_ENGINE_URL", f"{engine.url}={url(host.engine(1000))}")
    traced = Traced(tmp_path / "journal")
    assert until(lambda: weights_of_next_call(traced, engine.server_port)) == 128_000


def test_an_engine_stated_on_another_host_is_not_the_one_on_that_port_here(
    host, engine, tmp_path, monkeypatch
):
    monkeypatch.setenv("MESHTRACE_ENGINE_URL", f"{engine.url}=http://198.51.100.7:{host.engine()}")
    traced = Traced(tmp_path / "journal")
    assert [weights_of_next_call(traced, engine.server_port) for _ in range(2)] == [None] * 2


@pytest.mark.parametrize("value", ["http://proxy", "proxy=http://127.0.0.1:1", "http://proxy=8000"])
def test_a_statement_that_is_not_two_urls_is_refused(value):
    with pytest.raises(settings.SettingError, match="MESHTRACE_ENGINE_URL must be"):
        settings.resolve(env={"MESHTRACE_ENGINE_URL": value})


@pytest.mark.parametrize("name", ["llama-swap", "llama-server"], ids=["llama-swap", "a router"])
def test_a_model_that_is_swapped_in_is_seen_to_start_during_its_call(host, tmp_path, monkeypatch, name):
    port = host.start(name, "swap", host.program("llama-server"), host.model(1000))
    started, newest_child_ns = {}, Discovery.newest_child_ns

    def note(self, endpoint, start_ns, end_ns):
        started[start_ns] = newest_child_ns(self, endpoint, start_ns, end_ns)
        return started[start_ns]

    monkeypatch.setattr(Discovery, "newest_child_ns", note)
    traced = Traced(tmp_path / "journal", sample_interval=0.05)
    assert until(lambda: weights_of_next_call(traced, port), 30) == 128_000
    start_ns, birth_ns = max(started.items())
    assert birth_ns > start_ns


def test_a_monitor_does_not_wake_an_engine_that_sleeps_when_idle(host):
    awake = host.start("llama-server", "engine", "--metrics", host.model(1))
    sleeper = host.start("llama-server", "engine", "--sleep-idle-seconds", host.model(1))
    monitor, _ = host.monitor()

    def read():
        return set(monitor._host.sampler.history.latest.loads) if monitor._host.sampler.history.latest else ()

    assert until(read) == {url(awake)}
    until(lambda: ask(sleeper) or url(sleeper) in read(), 30)
