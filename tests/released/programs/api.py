"""Prints the functions, arguments and settings that the package offers, one a line."""

import inspect
import os
import re
import sys
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import meshtrace

WRONG_VALUES = {
    "MESHTRACE_BUNDLE": "a\tb",
    "MESHTRACE_CONSOLE": "perhaps",
    "MESHTRACE_DISABLED": "perhaps",
    "MESHTRACE_JOURNAL": ".",
    "MESHTRACE_MONITOR_TOKEN": "a\tb",
    "MESHTRACE_MONITOR_URL": "no-scheme",
    "MESHTRACE_PROMETHEUS_PORT": "http",
    "OTEL_BSP_SCHEDULE_DELAY": "soon",
    "OTEL_EXPORTER_OTLP_COMPRESSION": "rar",
    "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": "no-scheme",
    "OTEL_EXPORTER_OTLP_PROTOCOL": "smoke",
    "OTEL_EXPORTER_OTLP_TIMEOUT": "soon",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "no-scheme",
    "OTEL_METRIC_EXPORT_INTERVAL": "soon",
    "OTEL_SERVICE_NAME": "a\tb",
}


def functions():
    for name in (*meshtrace.__all__, "__version__"):
        if not hasattr(meshtrace, name):
            continue
        yield f"meshtrace.{name}"
        if not callable(function := getattr(meshtrace, name)):
            continue
        parameters = inspect.signature(function).parameters.values()
        named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        yield f"{name} requires ({', '.join(one.name for one in named if one.default is one.empty)})"
        for position, one in enumerate(named, 1):
            if one.kind != one.KEYWORD_ONLY:
                yield f"{name} takes {one.name} in position {position}"
            if one.kind != one.POSITIONAL_ONLY:
                yield f"{name} takes {one.name}=" + ("" if one.default is one.empty else repr(one.default))


def refusal(**arguments):
    try:
        meshtrace.init(sample_interval=0, **arguments)
    except ValueError as error:
        return str(error)
    finally:
        meshtrace.shutdown()
    return ""


def integrations():
    """The refusal of a wrong name lists the right ones."""
    for word in re.findall(r"\w+(?:\.\w+)*", refusal(instrument=["?"])):
        if not refusal(instrument=[word]):
            yield f"instrument=[{word!r}]"


def diagnosis():
    with meshtrace.request("answer") as request:
        pass
    return request.diagnosis


def variables(otlp_endpoint):
    for name, value in WRONG_VALUES.items():
        with mock.patch.dict(os.environ, {"OTEL_EXPORTER_OTLP_ENDPOINT": otlp_endpoint, name: value}):
            if name in refusal():
                yield f"init checks {name}"
    with mock.patch.dict(os.environ, MESHTRACE_DISABLED="1"):
        meshtrace.init()
        if diagnosis() is None:
            yield "MESHTRACE_DISABLED turns tracing off"
        meshtrace.shutdown()


def entry_points():
    project = Path(meshtrace.__file__).parents[1].joinpath("pyproject.toml").read_text()

    def load(table):
        found = re.search(rf'^\[{table}]\n(?:.+\n)*?meshtrace = "(.+)"', project, re.MULTILINE)
        return found and resolve_name(found[1])

    if callable(load("project.scripts")):
        yield "the meshtrace program"
    if kind := load("project.entry-points.opentelemetry_instrumentor"):
        instrumentor = kind()
        assert not instrumentor.instrumentation_dependencies()
        instrumentor.instrument(skip_dep_check=True)
        traced = diagnosis()
        instrumentor.uninstrument()
        if traced and diagnosis() is None:
            yield "the opentelemetry_instrumentor entry point starts and stops tracing"


print(*functions(), *integrations(), *variables(sys.argv[1]), *entry_points(), sep="\n")
