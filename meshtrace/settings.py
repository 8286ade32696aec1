"""Arguments and environment variables, checked and merged. An argument wins."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from meshtrace import faults
from meshtrace.records.objectives import KINDS, Objective

DEFAULT_SAMPLE_INTERVAL_S = 0.25
DEFAULT_ANALYSIS = "process"
PROXY_PORT = 11435
PROXY_METRICS = "/meshtrace/metrics"
PRIVATE_MODE = 0o600  # Of a new file that holds conversation ids.
# These are written through the app's own descriptor: a socket cannot be opened again, and a file would get
# a second offset.
STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}
_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")
_GRPC_PORT = 4317
_GRPC_NAMES = ("dns:///", "unix:", "unix-abstract:", "ipv4:", "ipv6:")
_OBJECTIVE_FORMS = (
    'a mapping such as {"chat": {"duration": 10, "first_useful": 2}}, or text such as '
    '"chat: duration=10s, first_useful=500ms; *: duration=5m", with each agent once and times above zero'
)

UrlOrigin = tuple[str, str, int]
Signal = Literal["traces", "metrics"]


class SettingError(ValueError):
    def __init__(self, setting: str, accepted: str, value: object = None) -> None:
        got = "" if value is None else f", not {value!r}"
        super().__init__(f"meshtrace: {setting} must be {accepted}{got}")


@dataclass(frozen=True)
class OtlpTarget:
    """The exporter reads the other variables from its own environment."""

    signal: Signal
    endpoint: str = field(repr=False)  # It may hold credentials.
    protocol: str


@dataclass(frozen=True)
class MonitorAddress:
    url: str
    engine_url: str | None = None  # Only where the engine is called under another host name.


@dataclass(frozen=True)
class EngineKeys:
    """Each key goes only to the scheme, host and port that it was given for."""

    by_origin: Mapping[UrlOrigin, str] = field(default_factory=dict, repr=False)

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
    stacks: bool = True  # Whether the probe samples stacks and watches event loops.
    analysis: str = DEFAULT_ANALYSIS  # Or "thread".
    memory_counters: bool = False  # Whether to open perf counters, as the proxy does.
    monitors: tuple[MonitorAddress, ...] = ()
    monitor_token: str | None = field(default=None, repr=False)
    engine_keys: EngineKeys = field(default_factory=EngineKeys)
    engine_urls: tuple[tuple[UrlOrigin, str], ...] = ()  # What the app calls, and an engine behind it.
    propagate: tuple[str, ...] = ()  # Patterns for the hosts and ports that are sent `traceparent`.
    traces: OtlpTarget | None = None
    metrics: OtlpTarget | None = None
    objectives: Mapping[str, Objective] = field(default_factory=dict)


def is_disabled(env: Mapping[str, str] = os.environ) -> bool:
    return bool(_flag(*_variable("MESHTRACE_DISABLED", env)))


def may_calibrate() -> bool:
    return _flag(*_variable("MESHTRACE_CALIBRATE", os.environ)) is not False


def resolve(
    integrations: Collection[str] = (),
    env: Mapping[str, str] = os.environ,
    *,
    service_name: object = None,
    journal: object = None,
    prometheus_port: object = None,
    console: object = None,
    bundle: object = None,
    instrument: object = None,
    sample_interval: object = None,
    objectives: object = None,
) -> Settings:
    return Settings(
        service_name=_service_name(service_name, env),
        journal=_journal(*_choose("journal", journal, "MESHTRACE_JOURNAL", env)),
        prometheus_port=_port(*_choose("prometheus_port", prometheus_port, "MESHTRACE_PROMETHEUS_PORT", env)),
        prometheus_host=env.get("OTEL_EXPORTER_PROMETHEUS_HOST", "").strip() or "127.0.0.1",
        console=_console(console, env),
        bundle=_text(*_choose("bundle", bundle, "MESHTRACE_BUNDLE", env)),
        instrument=_integrations(
            *_choose("instrument", instrument, "MESHTRACE_INSTRUMENT", env), integrations
        ),
        sample_interval_s=_interval(
            *_choose("sample_interval", sample_interval, "MESHTRACE_SAMPLE_INTERVAL", env)
        ),
        stacks=_flag(*_variable("MESHTRACE_STACKS", env)) is not False,
        analysis=_analysis(*_variable("MESHTRACE_ANALYSIS", env)),
        monitors=tuple(map(_monitor, _entries("MESHTRACE_MONITOR_URL", env))),
        monitor_token=monitor_token(env),
        engine_keys=engine_keys(env),
        engine_urls=tuple(map(_engine_url, _entries("MESHTRACE_ENGINE_URL", env))),
        propagate=tuple(map(_server_pattern, _entries("MESHTRACE_PROPAGATE", env))),
        traces=_otlp("traces", env),
        metrics=_otlp("metrics", env),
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


def origin(url: str) -> UrlOrigin:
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


def _engine_url(entry: str) -> tuple[UrlOrigin, str]:
    setting = "MESHTRACE_ENGINE_URL"
    called, _, behind = entry.partition("=")
    if not behind:
        raise SettingError(
            setting, "the URL called and its engine's, as in http://proxy=http://127.0.0.1:8000"
        )
    return origin(http_url(setting, called)), http_url(setting, behind)


def _server_pattern(entry: str) -> str:
    found = re.fullmatch(r"((?:\*\.)?[\w-][\w.-]*|\[[0-9a-f:.]+\])(?::([1-9]\d{0,4}))?", entry.lower())
    if not found or entry.lower() in ("1", "0", "true", "false", "on", "off", "yes", "no", "all"):
        accepted = "the hosts of your own services, such as search,10.0.0.5:8000,*.svc.cluster.local"
        raise SettingError("MESHTRACE_PROPAGATE", accepted, None if "@" in entry else entry)
    return f"{found[1].replace('[', '[[]')}:{found[2] or '*'}"


def _monitor(entry: str) -> MonitorAddress:
    engine_url, _, url = entry.rpartition("=")
    setting = "MESHTRACE_MONITOR_URL"
    return MonitorAddress(http_url(setting, url), http_url(setting, engine_url) if engine_url else None)


def _choose(argument: str, value: object, variable: str, env: Mapping[str, str]) -> tuple[str, object]:
    return _variable(variable, env) if value is None else (argument, value)


def _variable(variable: str, env: Mapping[str, str]) -> tuple[str, object]:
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
        if str(path) not in STREAMS:
            path.parent.mkdir(parents=True, exist_ok=True)
            os.close(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, PRIVATE_MODE))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise SettingError(setting, f"a file that can be appended to ({reason})", str(value)) from None
    return path


def _interval(setting: str, value: object) -> float:
    if value is None:
        return DEFAULT_SAMPLE_INTERVAL_S
    seconds = _seconds(value) if setting.isupper() else value
    if (
        isinstance(seconds, int | float)
        and not isinstance(seconds, bool)
        and (seconds == 0 or 0.01 <= seconds <= 60)
    ):
        return float(seconds)
    raise SettingError(setting, "0.01 to 60 seconds, or 0 for no sampling", value)


def _analysis(setting: str, value: object) -> str:
    if (mode := str(value or DEFAULT_ANALYSIS).lower()) not in ("process", "thread"):
        raise SettingError(setting, "process or thread", value)
    return mode


def _integrations(setting: str, value: object, known: Collection[str]) -> frozenset[str]:
    """A name after a minus sign is left out."""
    names: list[object] = (
        [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    )
    if setting.isupper() and isinstance(value, str):
        names = [*value.lower().replace(",", " ").split()]
        if value.lower() in (*_TRUE, *_FALSE, "all", "none"):
            value = value.lower() in (*_TRUE, "all")
    if isinstance(value, bool) or value is None or not known:
        return frozenset(() if value is False else known)
    if not all(isinstance(name, str) and name.removeprefix("-") in known for name in names):
        accepted = f"True, False, or some of {', '.join(known)}, each with a - before it to leave it out"
        raise SettingError(setting, accepted, value)
    left_out = {name[1:] for name in map(str, names) if name.startswith("-")}
    named = {name for name in map(str, names) if not name.startswith("-")}
    return frozenset(named if named or not left_out else known) - left_out


def ignore(variable: str, accepted: str, instead: str) -> None:
    """For OpenTelemetry's variables: they are the app's too, and its specification forbids raising."""
    faults.warn_once(variable, f"{variable} is ignored, because it is not {accepted}. {instead}.")


def otlp_variable(signal: Signal, suffix: str, env: Mapping[str, str] = os.environ) -> tuple[str, str]:
    """The name and value of the signal's own variable, or else of the general one."""
    specific = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{suffix}"
    name = specific if env.get(specific, "").strip() else f"OTEL_EXPORTER_OTLP_{suffix}"
    return name, env.get(name, "").strip()


def _sdk_is_disabled(env: Mapping[str, str]) -> bool:
    return env.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


def _console(value: object, env: Mapping[str, str]) -> bool | None:
    wanted = _flag(*_choose("console", value, "MESHTRACE_CONSOLE", env))
    return False if wanted is None and _sdk_is_disabled(env) else wanted


def _service_name(value: object, env: Mapping[str, str]) -> str | None:
    setting, name = _choose("service_name", value, "OTEL_SERVICE_NAME", env)
    if value is None and not str(name).isprintable():
        ignore(setting, "printable text", "Using unknown_service")
        return "unknown_service"
    return _text(setting, name)


def _otlp(signal: Signal, env: Mapping[str, str]) -> OtlpTarget | None:
    variable, endpoint = otlp_variable(signal, "ENDPOINT", env)
    exporters = env.get(f"OTEL_{signal.upper()}_EXPORTER", "").strip().lower() or "otlp"
    if not endpoint or "otlp" not in exporters or _sdk_is_disabled(env):
        return None
    protocol = _otlp_protocol(signal, endpoint, env)
    if protocol == "grpc" and ("://" not in endpoint or endpoint.startswith(_GRPC_NAMES)):
        return OtlpTarget(signal, endpoint, protocol)
    try:
        base = http_url(variable, endpoint)
    except SettingError:
        ignore(variable, "a URL such as http://host:port or https://host:port", "Nothing is sent there")
        return None
    is_whole = protocol == "grpc" or signal.upper() in variable
    return OtlpTarget(signal, endpoint if is_whole else f"{base}/v1/{signal}", protocol)


def _otlp_protocol(signal: Signal, endpoint: str, env: Mapping[str, str]) -> str:
    variable, protocol = otlp_variable(signal, "PROTOCOL", env)
    if protocol.lower() in ("grpc", "http/protobuf"):
        return protocol.lower()
    is_grpc = endpoint.startswith(_GRPC_NAMES) or endpoint.rstrip("/").endswith(f":{_GRPC_PORT}")
    default = "grpc" if is_grpc else "http/protobuf"
    if protocol:
        ignore(variable, "grpc or http/protobuf", f"Using {default}")
    return default
