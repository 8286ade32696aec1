"""`meshtrace stack`"""

from __future__ import annotations

import argparse
import re
import shlex
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path

from meshtrace import units
from meshtrace.errors import InputError
from meshtrace.export.console import printable
from meshtrace.settings import PROXY_METRICS, PROXY_PORT
from meshtrace.stack import folder
from meshtrace.stack.site import Site, files


def _matching(pattern: str, example: str) -> Callable[[str], str]:
    """A value goes into YAML and into templates, so it may hold nothing that either would read as its own."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise argparse.ArgumentTypeError(f"{text!r} is not like {example}")
        return text.rstrip("/")

    return check


_URL = _matching(r"https?://[\w.\[\]:@%-]*[\w\]](/[\w./~%?&=+@-]*)?", "https://host:port/path")
_ADDRESS = _matching(r"[\w.\[\]:-]+:\d+", "host:port")
_UID = _matching(r"[a-zA-Z][\w-]{0,39}", "my-prometheus")
_IMAGE = _matching(r"\w[\w./:@-]*\w", "registry/meshtrace:1")


def _token_file(text: str) -> str:
    path = Path(text).absolute()
    if not path.is_file():  # The text is not repeated, since it may be the token itself.
        raise argparse.ArgumentTypeError("there is no such file")
    return _matching(r"[\w ./@+~-]+", "/etc/meshtrace/token")(str(path))


_FOR_LINKS = "as a browser reaches it, for links; default:"
# Each sets the field of `Site` that has its name.
_OPTIONS = (
    ("--grafana-url", _URL, "URL", f"Grafana {_FOR_LINKS} {Site.grafana_url}"),
    ("--jaeger-url", _URL, "URL", f"Jaeger {_FOR_LINKS} {Site.jaeger_url}"),
    ("--prometheus-url", _URL, "URL", f"Prometheus {_FOR_LINKS} {Site.prometheus_url}"),
    ("--runbook-url", _URL, "URL", "where you publish the runbook; default: Prometheus serves it"),
    ("--webhook-url", _URL, "URL", "where Alertmanager sends alerts"),
    ("--remote-write-url", _URL, "URL", "your own store for metrics"),
    ("--trace-store", _ADDRESS, "HOST:PORT", "your own Tempo or Jaeger, by OTLP over gRPC"),
    ("--datasource-uid", _UID, "UID", "for Grafana's rules"),
    ("--image", _IMAGE, "NAME", f"the monitor's; default: {Site.image}"),
    ("--token-file", _token_file, "FILE", "holds the targets' MESHTRACE_MONITOR_TOKEN"),
)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER")
    add("--overwrite", action="store_true", help="also replace files that you have edited")
    for option, check, metavar, meaning in _OPTIONS:
        add(option, type=check, metavar=metavar, help=meaning)
    add(
        "--target",
        dest="targets",
        action="append",
        type=_matching(r"[\w.\[\]:-]+:\d+(/[\w./-]*)?", "host:port or host:port/path"),
        metavar="HOST:PORT[/PATH]",
        help=f"an app, a monitor or a proxy to scrape; a proxy on another port than {PROXY_PORT} "
        f"needs {PROXY_METRICS}",
    )
    add(
        "--label",
        dest="labels",
        action="append",
        type=_matching(r"[\w./-]+=[\w.-]*", "release=monitoring"),
        metavar="KEY=VALUE",
        help="for the Prometheus Operator's selectors; default: release=kube-prometheus-stack",
    )
    add(
        "--no-grafana",
        dest="without_pages",
        action="store_true",
        help="link to Prometheus and to Jaeger's API instead",
    )


def run(arguments: argparse.Namespace) -> int:
    given = {one.name: value for one in fields(Site) if (value := getattr(arguments, one.name))}
    if "labels" in given:
        given["labels"] = dict(label.split("=") for label in given["labels"])
    site, place = Site(**given), printable(shlex.quote(str(arguments.folder)))
    try:
        written, kept = folder.write(arguments.folder, files(site), overwrite=arguments.overwrite)
    except OSError as error:
        raise InputError(f"cannot write {error.filename}: {error.strerror}") from error
    done = f"Wrote {units.plural(len(written), 'file')}" if written else "Nothing to write"
    print(f"{done} in {place}.")
    if site.targets and not site.token_file:
        print(
            "No token will be sent to the targets. For a monitor or a proxy that has one, add --token-file."
        )
    if kept:
        print(f"These have been edited, and were left as they are: {', '.join(kept)}.")
        print("To replace them, add --overwrite.")
        return 1
    print(f"With Docker:     cd {place} && docker compose up")
    print("                 Then give each app OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318.")
    print(f"With Kubernetes: docker build --tag {site.image} {place}")
    print("                 Push that image, and follow the first lines of kubernetes/proxy.yaml.")
    return 0
