"""Arguments and environment variables, checked and merged. An argument wins."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from meshtrace.records.objectives import KINDS, Objective

DEFAULT_SAMPLE_INTERVAL_S = 0.25
PROXY_PORT = 11435
_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")
_GRPC_PORT = 4317
_OBJECTIVE_FORMS = (
    'a mapping such as {"chat": {"duration": 10, "first_useful": 2}}, or text such as '
    '"chat: duration=10s, first_useful=500ms; *: duration=5m", with each agent once and times above zero'
)

Origin = tuple[str, str, int]


class SettingError(ValueError):
    def __init__(self, setting: str, accepted: str, value: object = None) -> None:
        got = "" if value is None else f", not {value!r}"
        super().__init__(f"meshtrace: {setting} must be {accepted}{got}")


@dataclass(frozen=True)
class OtlpTarget:
    endpoint: str = field(repr=False)  # It may hold credentials.
    protocol: str
    interval_s: float
    timeout_s: float = 10
    compression: str = ""
    headers: str = field(default="", repr=False)
    insecure: bool = False  # gRPC without TLS.
    certificate: str | None = None
    client_certificate: str | None = None
    client_key: str | None = None


@dataclass(frozen=True)
class MonitorAddress:
    url: str
    engine_url: str | None = None  # Only where the engine is called under another host name.


@dataclass(frozen=True)
class EngineKeys:
    """Each key goes only to the scheme, host and port that it was given for."""

    by_origin: Mapping[Origin, str] = field(default_factory=dict, repr=False)

    def for_url(self, url: str) -> str | None:
        return self.by_origin.get(origin(url))


@dataclass(frozen=True)
class Settings:
    service_name: str | None = None
    journal: Path | None = None
    prometheus_port: int | None = None
    prometheus_host: str = "127.0.0.1"
    console: bool | None = None  # None: only where there is no other output.
    bundle: str | None = None
    instrument: frozenset[str] = frozenset()
    sample_interval_s: float = DEFAULT_SAMPLE_INTERVAL_S
    monitors: tuple[MonitorAddress, ...] = ()
    monitor_token: str | None = field(default=None, repr=False)
    engine_keys: EngineKeys = field(default_factory=EngineKeys)
    engine_urls: tuple[tuple[Origin, str], ...] = ()  # What the app calls, and an engine behind it.
    traces: OtlpTarget | None = None
    metrics: OtlpTarget | None = None
    objectives: Mapping[str, Objective] = field(default_factory=dict)


def is_disabled(env: Mapping[str, str] = os.environ) -> bool:
    return bool(_flag(*_choose("", None, "MESHTRACE_DISABLED", env)))


def may_calibrate(env: Mapping[str, str] = os.environ) -> bool:
    return _flag(*_choose("", None, "MESHTRACE_CALIBRATE", env)) is not False


def resolve(
    integrations: Collection[str] = (),
    env: Mapping[str, str] = os.environ,
    *,
    service_name: object = None,
    journal: object = None,
    prometheus_port: object = None,
    console: object = None,
    bundle: object = None,
    instrument: object = True,
    sample_interval: object = None,
    objectives: object = None,
) -> Settings:
    return Settings(
        service_name=_text(*_choose("service_name", service_name, "OTEL_SERVICE_NAME", env)),
        journal=_journal(*_choose("journal", journal, "MESHTRACE_JOURNAL", env)),
        prometheus_port=_port(*_choose("prometheus_port", prometheus_port, "MESHTRACE_PROMETHEUS_PORT", env)),
        prometheus_host=env.get("OTEL_EXPORTER_PROMETHEUS_HOST", "").strip() or "127.0.0.1",
        console=_flag(*_choose("console", console, "MESHTRACE_CONSOLE", env)),
        bundle=_text(*_choose("bundle", bundle, "MESHTRACE_BUNDLE", env)),
        instrument=_integrations(instrument, integrations),
        sample_interval_s=_interval(sample_interval),
        monitors=tuple(map(_monitor, _entries("MESHTRACE_MONITOR_URL", env))),
        monitor_token=monitor_token(env),
        engine_keys=engine_keys(env),
        engine_urls=tuple(map(_engine_url, _entries("MESHTRACE_ENGINE_URL", env))),
        traces=_otlp("TRACES", "OTEL_BSP_SCHEDULE_DELAY", 5_000, env),
        metrics=_otlp("METRICS", "OTEL_METRIC_EXPORT_INTERVAL", 60_000, env),
        objectives=read_objectives(*_choose("objectives", objectives, "MESHTRACE_OBJECTIVES", env)),
    )


def read_objectives(setting: str, value: object) -> dict[str, Objective]:
    wrong = SettingError(setting, _OBJECTIVE_FORMS, value)
    if isinstance(value, str):
        entries = [entry.rpartition(":") for entry in value.split(";") if entry.strip()]
        value = {
            agent.strip(): dict(pair.replace(" ", "").partition("=")[::2] for pair in limits.split(","))
            for agent, _, limits in entries
        }
        if len(value) < len(entries):
            raise wrong
    if not isinstance(value, Mapping | None):
        raise wrong
    found = {}
    for agent, limits in (value or {}).items():
        if not (agent and isinstance(agent, str) and isinstance(limits, Mapping) and limits):
            raise wrong
        seconds = {kind: _seconds(limit) for kind, limit in limits.items()}
        if not all(kind in KINDS and limit_s for kind, limit_s in seconds.items()):
            raise wrong
        found[agent] = Objective(*map(seconds.get, KINDS))
    return found


def _seconds(value: object) -> float | None:
    found = re.fullmatch(r"(\d*\.?\d+) ?(ms|s|m|h|)", str(value))
    return float(found[1]) * {"ms": 0.001, "m": 60, "h": 3600}.get(found[2], 1) if found else None


def monitor_token(env: Mapping[str, str]) -> str | None:
    token = env.get("MESHTRACE_MONITOR_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise SettingError("MESHTRACE_MONITOR_TOKEN", "printable ASCII")
    return token or None


def engine_keys(env: Mapping[str, str]) -> EngineKeys:
    setting, keys = "MESHTRACE_ENGINE_API_KEY", {}
    for entry in _entries(setting, env):
        url, _, key = entry.partition("=")
        if not (key and key.isascii() and key.isprintable() and "://" in url):
            raise SettingError(setting, "an engine's URL and its key, as in http://host:8000=KEY")
        keys[origin(http_url(setting, url))] = key
    return EngineKeys(keys)


def origin(url: str) -> Origin:
    parts = urlsplit(url)
    host = "127.0.0.1" if parts.hostname == "localhost" else parts.hostname or ""
    return parts.scheme, host, parts.port or (443 if parts.scheme == "https" else 80)


def http_url(setting: str, url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:  # The value is not echoed: it may hold credentials.
        raise SettingError(setting, "a URL such as http://host:port or https://host:port")
    return url.rstrip("/")


def _entries(setting: str, env: Mapping[str, str]) -> list[str]:
    return env.get(setting, "").replace(",", " ").split()


def _engine_url(entry: str) -> tuple[Origin, str]:
    setting = "MESHTRACE_ENGINE_URL"
    called, _, behind = entry.partition("=")
    if not behind:
        raise SettingError(
            setting, "the URL called and its engine's, as in http://proxy=http://127.0.0.1:8000"
        )
    return origin(http_url(setting, called)), http_url(setting, behind)


def _monitor(entry: str) -> MonitorAddress:
    engine_url, _, url = entry.rpartition("=")
    setting = "MESHTRACE_MONITOR_URL"
    return MonitorAddress(http_url(setting, url), http_url(setting, engine_url) if engine_url else None)


def _choose(argument: str, value: object, variable: str, env: Mapping[str, str]) -> tuple[str, object]:
    if value is not None:
        return argument, value
    return variable, env.get(variable, "").strip() or None


def _text(setting: str, value: object) -> str | None:
    if value is None or (isinstance(value, str) and value.strip() and value.isprintable()):
        return value
    raise SettingError(setting, "a printable, non-empty string", value)


def _flag(setting: str, value: object) -> bool | None:
    if value is None:
        return None
    if str(value).lower() not in _TRUE + _FALSE:
        raise SettingError(setting, f"one of {', '.join(_TRUE + _FALSE)}", value)
    return str(value).lower() in _TRUE


def _port(setting: str, value: object) -> int | None:
    if value is None:
        return None
    if not (str(value).isdecimal() and 1 <= int(str(value)) <= 65535):
        raise SettingError(setting, "a port number from 1 to 65535", value)
    return int(str(value))


def _journal(setting: str, value: object) -> Path | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise SettingError(setting, "the path of a file", value)
    try:
        path = Path(value).expanduser().absolute()  # Absolute, since the app may change folder later.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise SettingError(setting, f"a file that can be appended to ({reason})", str(value)) from None
    return path


def _interval(value: object) -> float:
    if value is None:
        return DEFAULT_SAMPLE_INTERVAL_S
    if isinstance(value, int | float) and not isinstance(value, bool) and (value == 0 or 0.01 <= value <= 60):
        return float(value)
    raise SettingError("sample_interval", "0.01 to 60 seconds, or 0 for no sampling", value)


def _integrations(value: object, known: Collection[str]) -> frozenset[str]:
    if isinstance(value, bool) or value is None:
        return frozenset(() if value is False else known)
    names = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not all(isinstance(name, str) and name in known for name in names):
        raise SettingError("instrument", f"True, False, or some of {', '.join(known)}", value)
    return frozenset(map(str, names))


def _otlp(signal: str, interval_variable: str, default_ms: int, env: Mapping[str, str]) -> OtlpTarget | None:
    def lookup(suffix: str) -> tuple[str, str]:
        specific, general = f"OTEL_EXPORTER_OTLP_{signal}_{suffix}", f"OTEL_EXPORTER_OTLP_{suffix}"
        name = specific if env.get(specific, "").strip() else general
        return name, env.get(name, "").strip()

    endpoint_name, endpoint = lookup("ENDPOINT")
    exporters = (env.get(f"OTEL_{signal}_EXPORTER") or "otlp").lower()
    if not endpoint or "otlp" not in exporters or env.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None

    protocol_name, protocol = lookup("PROTOCOL")
    if not protocol:
        protocol = "grpc" if endpoint.rstrip("/").endswith(f":{_GRPC_PORT}") else "http/protobuf"
    if protocol not in ("grpc", "http/protobuf"):
        raise SettingError(protocol_name, "grpc or http/protobuf", protocol)
    if protocol != "grpc" or "://" in endpoint:  # gRPC also takes a bare host:port.
        http_url(endpoint_name, endpoint)

    compression_name, compression = lookup("COMPRESSION")
    if compression.lower() not in ("", "none", "gzip", "deflate"):
        raise SettingError(compression_name, "none, gzip or deflate", compression)
    timeout_name, timeout = lookup("TIMEOUT")
    interval_ms = _positive(interval_variable, env.get(interval_variable, "").strip() or str(default_ms))
    if protocol != "grpc" and signal not in endpoint_name:
        endpoint = f"{endpoint.removesuffix('/')}/v1/{signal.lower()}"
    insecure = lookup("INSECURE")[1].lower()
    return OtlpTarget(
        endpoint,
        protocol,
        interval_ms / 1000,
        _positive(timeout_name, timeout or "10"),  # In seconds, as the Python SDK reads it.
        compression.lower(),
        lookup("HEADERS")[1],
        not endpoint.startswith("https:")
        and (insecure == "true" if insecure else endpoint.startswith("http:")),
        lookup("CERTIFICATE")[1] or (env.get("REQUESTS_CA_BUNDLE") if protocol != "grpc" else None) or None,
        lookup("CLIENT_CERTIFICATE")[1] or None,
        lookup("CLIENT_KEY")[1] or None,
    )


def _positive(setting: str, text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise SettingError(setting, "a positive number", text)
    return float(text)
