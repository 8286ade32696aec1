"""A real engine in a network namespace of its own, which is as good as another host."""

import contextlib
import os
import subprocess

import pytest

import meshtrace
from tests.support import clients, real_engines
from tests.support.clients import COMPATIBLE, NATIVE
from tests.support.other_host import FAR, other_host
from tests.support.scrapes import Page
from tests.support.traced import Traced, verdict

TOKEN = "a-token-for-the-test"


@pytest.fixture(scope="module")
def far():
    with other_host() as inside:
        yield inside


@contextlib.contextmanager
def monitor(far):
    # Its monotonic clock is a day ahead of ours.
    ahead = ["unshare", "--time", "--monotonic", "86400", "--boottime", "86400", "--fork"]
    command = [*far, *ahead, "meshtrace", "monitor", "--host", FAR]
    with real_engines.serving(command, f"http://{FAR}:9465/healthz", {"MESHTRACE_MONITOR_TOKEN": TOKEN}):
        yield f"http://{FAR}:9465"


@pytest.mark.parametrize(
    ("start", "path"), [(real_engines.ollama, NATIVE), (real_engines.llama_server, COMPATIBLE)]
)
def test_unknown_without_a_monitor_and_right_with_one(far, tmp_path, monkeypatch, shell, start, path):
    def ask(name):
        traced = Traced(tmp_path / name)
        clients.ask("http_client", server.url, path, False, tokens=64)
        meshtrace.shutdown()
        return traced.one()

    with start(host=FAR, launcher=far) as server:
        clients.ask("http_client", server.url, path, False)
        assert verdict(ask("alone")) == ("decode", "unknown", "unknown")

        with monitor(far) as url:
            monkeypatch.setenv("MESHTRACE_MONITOR_URL", url)
            assert "refuses our token" in " ".join(shell("meshtrace", "doctor", status=1).stdout.split())
            monkeypatch.setenv("MESHTRACE_MONITOR_TOKEN", TOKEN)
            assert f"on port {server.port}" in " ".join(shell("meshtrace", "doctor").stdout.split())

            evidence = {one["name"] for one in ask("healthy")["diagnosis"]["evidence"]}
            assert {"bytes_per_step", "dram_bandwidth", "dram_ceiling"} <= evidence
            assert ("batch_size" in evidence) == (path == COMPATIBLE)

            # Linux shares the cores out by session, so hogs in one session would take only half.
            spin = ["sh", "-c", "while :; do :; done"]
            hogs = [subprocess.Popen(spin, start_new_session=True) for _ in range(2 * os.cpu_count())]
            try:
                assert verdict(ask("crowded")) == ("decode", "none", "cpu_contention")
            finally:
                [(hog.kill(), hog.wait()) for hog in hogs]

            page = real_engines.http(f"{url}/metrics", headers={"Authorization": f"Bearer {TOKEN}"})
            assert Page(page.decode()).value("meshtrace_memory_limit_bytes", domain="dram")


def test_a_monitor_on_the_host_finds_an_engine_in_a_container(far, tmp_path, monkeypatch):
    port = real_engines.free_port()
    with (
        real_engines.llama_server("--host", "0.0.0.0", host=FAR, launcher=far) as server,
        real_engines.serving(["meshtrace", "monitor", "--port", port], f"http://127.0.0.1:{port}/healthz"),
    ):
        monkeypatch.setenv("MESHTRACE_MONITOR_URL", f"{server.url}=http://127.0.0.1:{port}")
        traced = Traced(tmp_path / "journal")
        clients.ask("http_client", server.url, COMPATIBLE, False, tokens=64)
        evidence = {one["name"] for one in traced.one()["diagnosis"]["evidence"]}
    assert {"bytes_per_step", "dram_bandwidth", "batch_size"} <= evidence
