import threading

import pytest

import meshtrace
from meshtrace import settings
from tests.support.traced import read_journal


@pytest.mark.parametrize(
    ("name", "value", "accepted"),
    [
        ("prometheus_port", 70000, "1 to 65535"),
        ("prometheus_port", True, "1 to 65535"),
        ("sample_interval", -1, "0.01 to 60"),
        ("sample_interval", float("nan"), "0.01 to 60"),
        ("console", "loud", "true"),
        ("instrument", ["htpx"], "httpx"),
        ("service_name", "", "non-empty"),
        ("bundle", 7, "string"),
        ("journal", "/", "appended"),
        ("MESHTRACE_PROMETHEUS_PORT", "http", "1 to 65535"),
        ("MESHTRACE_CONSOLE", "maybe", "true"),
        ("MESHTRACE_DISABLED", "maybe", "true"),
        ("MESHTRACE_MONITOR_URL", "gpu-host:9465", "http://host:port"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "ftp://user:secret@host", "http://host:port"),
    ],
)
def test_a_wrong_setting_is_named_with_what_it_accepts(monkeypatch, name, value, accepted):
    arguments = {name: value}
    if name.isupper():
        monkeypatch.setenv(name, arguments.pop(name))
    with pytest.raises(ValueError, match=f"{name} must be .*{accepted}") as caught:
        meshtrace.init(**arguments)
    assert "secret" not in str(caught.value)


def test_an_unsupported_protocol_is_named():
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318", "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}
    with pytest.raises(ValueError, match="PROTOCOL must be grpc or http/protobuf"):
        settings.resolve(env=env)


def test_nothing_is_exported_without_an_endpoint_and_the_port_picks_the_protocol():
    assert settings.resolve(env={}).traces is None
    assert (
        settings.resolve(env={"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4317"}).traces.protocol
        == "grpc"
    )


def test_an_argument_wins_and_a_second_init_is_harmless(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHTRACE_BUNDLE", "from the environment")
    monkeypatch.setenv("MESHTRACE_JOURNAL", str(tmp_path / "journal"))
    meshtrace.init(bundle="first")
    meshtrace.init(bundle="second")
    meshtrace.request(lambda: None)()
    meshtrace.flush()
    assert [entry["bundle"] for entry in read_journal(tmp_path / "journal")] == ["first"]


def test_disabled_starts_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHTRACE_DISABLED", "1")
    before = set(threading.enumerate())
    meshtrace.init(journal=tmp_path / "journal")
    with meshtrace.request() as request:
        pass
    assert request.diagnosis is None
    assert set(threading.enumerate()) <= before and not (tmp_path / "journal").exists()
