import threading

import pytest

import meshtrace
from meshtrace import settings
from tests.support.traced import read_journal, run_python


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
        ("MESHTRACE_MONITOR_URL", "ftp://user:secret@host", "http://host:port"),
    ],
)
def test_a_wrong_setting_is_named_with_what_it_accepts(monkeypatch, name, value, accepted):
    arguments = {name: value}
    if name.isupper():
        monkeypatch.setenv(name, arguments.pop(name))
    with pytest.raises(ValueError, match=f"{name} must be .*{accepted}") as caught:
        meshtrace.init(**arguments)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("endpoint", "protocol", "expected", "ignored"),
    [
        ("", "smoke", None, None),
        ("http://host:4317", "", ("http://host:4317", "grpc"), None),
        ("http://host:4318/", "", ("http://host:4318/v1/traces", "http/protobuf"), None),
        ("http://host:4318", "http/json", ("http://host:4318/v1/traces", "http/protobuf"), "PROTOCOL"),
        ("host:1", " GRPC", ("host:1", "grpc"), None),
        ("dns:///host:1", "", ("dns:///host:1", "grpc"), None),
        ("unix:///run/otlp", "grpc", ("unix:///run/otlp", "grpc"), None),
        ("dns:///host:4317", "http/protobuf", None, "ENDPOINT"),
        ("ftp://user:secret@host", "", None, "ENDPOINT"),
        ("http://[secret", "grpc", None, "ENDPOINT"),
    ],
)
def test_an_otlp_endpoint_and_protocol_are_understood_or_ignored_with_a_warning(
    caplog, endpoint, protocol, expected, ignored
):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}
    target = settings.resolve(env=env).traces
    assert (target and (target.endpoint, target.protocol)) == expected
    warned = [message.split()[1] for message in caplog.messages]
    assert warned == ([f"OTEL_EXPORTER_OTLP_{ignored}"] if ignored else []) and "secret" not in caplog.text


def test_an_unprintable_service_name_in_the_standard_variable_is_ignored(caplog):
    assert settings.resolve(env={"OTEL_SERVICE_NAME": "a\tb"}).service_name == "unknown_service"
    assert "OTEL_SERVICE_NAME is ignored" in caplog.text


def test_a_disabled_sdk_means_silence_unless_the_console_is_asked_for():
    env = {"OTEL_SDK_DISABLED": "TRUE", "OTEL_EXPORTER_OTLP_ENDPOINT": "nonsense"}
    done = run_python("import meshtrace; meshtrace.init(); meshtrace.request(lambda: 0)()", **env)
    assert done.stderr == ""
    assert settings.resolve(env=env, console=True).console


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
