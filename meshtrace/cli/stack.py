"""`meshtrace stack`"""

from __future__ import annotations

import argparse
import re
import shlex
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path

from meshtrace import units
from meshtrace.cli.errors import CommandError
from meshtrace.export.console import printable
from meshtrace.stack import folder
from meshtrace.stack.site import Site, files

_DEFAULT = Site()


def _matching(pattern: str, example: str) -> Callable[[str], str]:
    """A value goes into YAML and into templates, so it may hold nothing that either would read as its own."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise argparse.ArgumentTypeError(f"{text!r} is not like {example}")
        return text.rstrip("/")

    return check


_URL = _matching(r"https?://[\w.\[\]:@%-]*[\w\]](/[\w./~%?&=+@-]*)?", "https://host:port/path")
_ADDRESS = _matching(r"[\w.\[\]:-]+:\d+", "host:port")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER")
    add("--overwrite", action="store_true", help="also replace files that you have edited")
    for name, title in (("grafana", "Grafana"), ("jaeger", "Jaeger"), ("prometheus", "Prometheus")):
        default = getattr(_DEFAULT, f"{name}_url")
        add(
            f"--{name}-url",
            type=_URL,
            metavar="URL",
            help=f"{title} as a browser reaches it, for links; default: {default}",
        )
    add(
        "--runbook-url",
        type=_URL,
        metavar="URL",
        help="where you publish the runbook; default: Prometheus serves it",
    )
    add("--webhook-url", type=_URL, metavar="URL", help="where Alertmanager sends alerts")
    add("--remote-write-url", type=_URL, metavar="URL", help="your own store for metrics")
    add(
        "--trace-store",
        type=_ADDRESS,
        metavar="HOST:PORT",
        help="your own Tempo or Jaeger, by OTLP over gRPC",
    )
    add(
        "--target",
        dest="targets",
        action="append",
        type=_ADDRESS,
        metavar="HOST:PORT",
        help="an app or a monitor to scrape",
    )
    add(
        "--datasource-uid",
        type=_matching(r"[a-zA-Z][\w-]{0,39}", "my-prometheus"),
        metavar="UID",
        help="for Grafana's rules",
    )
    add(
        "--image",
        type=_matching(r"\w[\w./:@-]*\w", "registry/meshtrace:1"),
        metavar="NAME",
        help=f"the monitor's; default: {_DEFAULT.image}",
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
        raise CommandError(f"cannot write {error.filename}: {error.strerror}") from error
    print(
        f"Wrote {units.plural(len(written), 'file')} in {place}."
        if written
        else f"Nothing to write in {place}."
    )
    if kept:
        print(f"These have been edited, and were left as they are: {', '.join(kept)}.")
        print("To replace them, add --overwrite.")
        return 1
    print(f"With Docker:     cd {place} && docker compose up")
    print("                 Then give each app OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318.")
    print(f"With Kubernetes: docker build --tag {site.image} {place}")
    print("                 Push that image, and follow the first lines of kubernetes/monitor.yaml.")
    return 0
