"""The monitor and an app, with the stand-in driver as the engine's GPU."""

import contextlib
import json
import threading
import time
import urllib.error

import pytest

import meshtrace
from meshtrace.cli import main
from meshtrace.discovery import ports, snapshot
from meshtrace.discovery.monitor_client import MonitorClient
from meshtrace.export.http_server import HttpServer
from meshtrace.records.hardware import EngineLoad, GpuReading, ProcessReading, Sample
from meshtrace.records.model import ModelFacts
from meshtrace.server.monitor import Monitor
from meshtrace.settings import EngineKeys, MonitorAddress
from tests.support.canned_engine import Answer
from tests.support.real_engines import free_port, http
from tests.support.scrapes import until
from tests.support.traced import Traced, verdict


@contextlib.contextmanager
def monitoring(engine, token=None):
    monitor, stopped = Monitor([engine.url], token, 0.02, EngineKeys()), threading.Event()
    monitor.start()
    threading.Thread(target=monitor.watch, args=[stopped]).start()
    listener = HttpServer("127.0.0.1", 0, monitor, token)
    try:
        yield f"http://127.0.0.1:{listener.port}"
    finally:
        stopped.set()
        listener.stop()


@pytest.fixture(autouse=True)
def no_engine_of_the_machine_s(monkeypatch):
    monkeypatch.setattr(ports, "engine_ports", lambda *_, **__: [])
    monkeypatch.setattr("meshtrace.server.monitor._POLL_S", 0.02)


def vllm_that_queues(halfway=lambda: None):
    """It reports the wait that there really was, however long the machine made it."""

    def respond(*_):
        began = time.monotonic()
        time.sleep(0.6)
        halfway()
        time.sleep(0.6)
        queue_ms = (time.monotonic() - began) * 1000
        metrics = {"queue_time_ms": queue_ms, "time_to_first_token_ms": 5, "generation_time_ms": 20}
        reply = {"choices": [{"message": {}, "finish_reason": "stop"}], "metrics": metrics}
        return Answer(json.dumps(reply).encode(), wait_s=0.025)

    return respond


def test_vllm_s_preemptions_reach_the_app(engine, tmp_path, monkeypatch):
    engine.pages["/metrics"] = b"vllm:num_preemptions_total 1\nvllm:kv_cache_usage_perc 0.99\n"

    def evict():
        engine.pages["/metrics"] = engine.pages["/metrics"].replace(b"total 1", b"total 4")

    engine.responder = vllm_that_queues(halfway=evict)
    with monitoring(engine, "token") as url:
        monkeypatch.setenv("MESHTRACE_MONITOR_URL", url)
        monkeypatch.setenv("MESHTRACE_MONITOR_TOKEN", "token")
        traced = Traced(tmp_path / "journal")
        until(lambda: engine.looked_up.count("/metrics"))
        http(f"{engine.url}/v1/chat/completions", {"model": "m", "messages": []})
        entry = traced.one()
    assert verdict(entry) == ("engine_queue", "unknown", "kv_preemption")  # Its device is not known.
    assert "evicted 3 sequences" in entry["diagnosis"]["detail"]


def test_a_monitor_that_is_down_costs_only_its_readings(engine, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MESHTRACE_MONITOR_URL", f"http://127.0.0.1:{free_port()}")
    traced = Traced(tmp_path / "journal")
    engine.responder = vllm_that_queues()
    for _ in range(2):
        http(f"{engine.url}/v1/chat/completions", {"model": "m", "messages": []})
        meshtrace.flush()
    assert [verdict(entry) for entry in traced.all()] == [("engine_queue", "none", "overload")] * 2
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    ("path", "token", "status"),
    [
        ("/metrics", "", 401),
        ("/v1/readings", "wrong", 401),
        ("/v1/readings?back_s=nan", "token", 400),
        ("/", "token", 404),
    ],
)
def test_what_it_refuses(engine, path, token, status):
    with monitoring(engine, "token") as url, pytest.raises(urllib.error.HTTPError) as caught:
        http(url + path, headers={"Authorization": f"Bearer {token}"})
    assert caught.value.status == status


def test_a_foreign_host_is_refused_unless_it_brings_the_token(engine):
    foreign = {"Host": "other.example"}
    with monitoring(engine) as url:
        for path in ("/metrics", "/v1/readings"):
            with pytest.raises(urllib.error.HTTPError, match="403"):
                http(url + path, headers=foreign)
    with monitoring(engine, "token") as url:
        assert http(f"{url}/v1/readings", headers=foreign | {"Authorization": "Bearer token"})


def test_beyond_loopback_it_needs_a_token(capsys):
    assert main(["monitor", "--host", "0.0.0.0"]) == 2
    assert "MESHTRACE_MONITOR_TOKEN" in capsys.readouterr().err


def test_a_monitor_speaks_only_for_its_own_host():
    endpoint, addresses = "http://gpu-b:11434", {"192.0.2.2"}
    assert not MonitorClient(MonitorAddress("http://192.0.2.1:9465"), None).serves(endpoint, addresses)
    assert MonitorClient(MonitorAddress("http://192.0.2.2:9465"), None).serves(endpoint, addresses)
    assert MonitorClient(MonitorAddress("http://192.0.2.1:9465", endpoint), None).serves(endpoint, addresses)


def test_a_snapshot_survives_the_wire_and_gives_the_clocks_difference():
    gpu = GpuReading("GPU-a", process_bytes={7: None}, process_busy={7: 0.5}, throttle="thermal")
    sample = Sample(5, gpus=(gpu,), processes={"e": ProcessReading((7,), 1.5)}, loads={"e": EngineLoad(2)})
    engines = [snapshot.SeenEngine("e", "vllm", 8000, ModelFacts(9))]
    decoded = snapshot.decode(snapshot.encode(snapshot.MonitorSnapshot(1, 0, "run", [sample], engines)))
    assert (decoded.samples, decoded.engines) == ((sample,), tuple(engines))
    assert (
        snapshot.MonitorSnapshot(9_010, 9_090, "run").clock_offset_ns(asked_ns=0, answered_ns=100) == -9_000
    )
