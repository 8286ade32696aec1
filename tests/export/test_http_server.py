"""Which Host headers an app's metrics port answers."""

import socket

import httpx
import pytest

import meshtrace
from tests.support.real_engines import free_port
from tests.support.scrapes import until


@pytest.fixture
def status(monkeypatch):
    port = free_port()

    def get(path, host):
        try:
            return httpx.get(
                f"http://127.0.0.1:{port}{path}", headers={"Host": host}, verify=False
            ).status_code
        except httpx.ConnectError:
            return None

    def start(address):
        monkeypatch.setenv("OTEL_EXPORTER_PROMETHEUS_HOST", address)
        meshtrace.init(prometheus_port=port)
        until(lambda: get("/metrics", "localhost"))
        return get

    return start


def test_on_loopback_only_names_that_no_web_page_can_own_are_answered(status):
    get = status("127.0.0.1")
    own = [
        "localhost:9464",
        "LOCALHOST.",
        "127.0.0.1",
        "[::1]:1",
        "host.docker.internal",
        socket.gethostname(),
    ]
    foreign = [
        "other.example",
        "other.example:9464",
        "localhost.other.example",
        "127.0.0.1.other.example",
        "[x",
    ]
    for path in ("/metrics", "/meshtrace/live"):
        assert {get(path, host) for host in own} == {200}
        assert {get(path, host) for host in foreign} == {403}


def test_beyond_loopback_the_metrics_have_any_name_but_the_live_view_does_not_trust_a_foreign_one(status):
    get = status("0.0.0.0")
    assert (get("/metrics", "app.example"), get("/meshtrace/live", "app.example")) == (200, 403)
