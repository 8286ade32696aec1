"""The shipped files, with a site's own addresses and labels in place of the defaults."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from meshtrace.settings import PROXY_METRICS, PROXY_PORT
from meshtrace.stack import wheel
from meshtrace.version import __version__

_PACKAGED = Path(__file__).with_name("files")
_SOURCES = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2]  # Or a checkout's own.
_FOLDERS = {
    "collector": "",
    "collector/kubernetes": "kubernetes/",
    "collector/kubernetes/sidecar": "kubernetes/sidecar/",
    "collector/pages": "pages/",
    "dashboards/json": "dashboards/json/",
    **{
        f"dashboards/provisioning/{kind}": f"dashboards/provisioning/{kind}/"
        for kind in ("alerting", "dashboards", "datasources")
    },
}
_LEFT_OUT = ("builder.yaml",)  # For building a Collector from its source.
_SERVICE = "{{ .Labels.service_name | urlquery }}"
_CAUSES = quote('sum by (agent, cause) (rate(meshtrace_cause_seconds_total{service_name="SERVICE"}[5m]))')


@dataclass(frozen=True)
class Site:
    grafana_url: str = "http://127.0.0.1:3000"
    jaeger_url: str = "http://127.0.0.1:16686"
    prometheus_url: str = "http://127.0.0.1:9090"
    runbook_url: str | None = None  # Prometheus serves it unless the site does.
    trace_store: str | None = None
    remote_write_url: str | None = None
    webhook_url: str | None = None
    datasource_uid: str = "meshtrace-prometheus"
    image: str = f"meshtrace:{__version__}"
    labels: Mapping[str, str] = field(default_factory=lambda: {"release": "kube-prometheus-stack"})
    targets: Sequence[str] = ()
    token_file: str | None = None
    without_pages: bool = False  # No Grafana, and only Jaeger's API.


def files(site: Site) -> dict[str, bytes]:
    found = {f"{folder}{path.name}": path for source, folder in _FOLDERS.items() for path in _shipped(source)}
    found["runbook.md"] = _SOURCES / "docs/runbook.md"
    written = {}
    for name, path in found.items():
        text = path.read_text(encoding="utf-8")
        for default, own in _replacements(site):
            text = text.replace(default, own)
        written[name] = text.encode()
    return written | {f"image/{wheel.NAME}": wheel.of_this_installation()}


def _shipped(source: str) -> Iterator[Path]:
    for path in sorted((_SOURCES / source).iterdir()):
        if path.name == "Dockerfile" or (
            path.suffix in (".yaml", ".json", ".html") and path.name not in _LEFT_OUT
        ):
            yield path


def _replacements(site: Site) -> Iterator[tuple[str, str]]:
    """Each default becomes a mark first, so that one site's address is never taken for another default."""
    pairs = list(_pairs(site))
    yield from ((default, f"\0{number}\0") for number, (default, _) in enumerate(pairs))
    yield from ((f"\0{number}\0", own) for number, (_, own) in enumerate(pairs))


def _pairs(site: Site) -> Iterator[tuple[str, str]]:
    yield "Written by `make generate`. Change dashboards/generate instead.", "Written by `meshtrace stack`."
    yield "../dashboards/", "./dashboards/"
    yield (
        f"{Site.prometheus_url}/user/runbook.html",
        site.runbook_url or f"{site.prometheus_url}/user/runbook.html",
    )
    if site.without_pages:
        graph = f"{site.prometheus_url}/graph?g0.tab=0&g0.expr={_CAUSES.replace('SERVICE', _SERVICE)}"
        yield f"{Site.grafana_url}/d/meshtrace-slow?var-service={_SERVICE}", graph
        yield f"{Site.jaeger_url}/search?", f"{site.jaeger_url}/api/traces?"
    yield Site.grafana_url, site.grafana_url
    yield Site.jaeger_url, site.jaeger_url
    yield Site.datasource_uid, site.datasource_uid
    yield "image: meshtrace:latest", f"image: {site.image}"
    yield "  labels:\n    release: kube-prometheus-stack\n", f"  labels: {json.dumps(site.labels)}\n"
    if site.targets:
        yield '"advisor:9464"]}]\n[]', '"advisor:9464"]}]' + "".join(map(_target, site.targets))
    if site.token_file:
        path, mount = json.dumps(site.token_file), json.dumps(f"{site.token_file}:{site.token_file}:ro")
        yield "# authorization: {credentials_file: FILE}", f"authorization: {{credentials_file: {path}}}"
        yield "prometheus:/prometheus]", f"prometheus:/prometheus, {mount}]"
    if site.webhook_url:
        yield (
            '# webhook_configs: [{url: "http://HOST/alerts"}]',
            f"webhook_configs: [{{url: {json.dumps(site.webhook_url)}}}]",
        )
    if site.remote_write_url:
        yield "${env:MESHTRACE_PROMETHEUS:-http://127.0.0.1:9090}/api/v1/write", site.remote_write_url
    if site.trace_store:
        yield "${env:MESHTRACE_TRACE_STORE:-127.0.0.1:14317}", json.dumps(site.trace_store)


def _target(text: str) -> str:
    address, _, path = text.partition("/")
    path = f"/{path}" if path else PROXY_METRICS if address.endswith(f":{PROXY_PORT}") else "/metrics"
    return "\n- " + json.dumps({"targets": [address], "labels": {"__metrics_path__": path}})
