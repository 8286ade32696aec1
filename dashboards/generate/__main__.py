"""Writes the dashboards, the alert rules, the runbook, and all that comes from the registry of causes."""

import argparse
import json
import sys
from pathlib import Path

import yaml

from dashboards.generate import boards, causes, rules
from dashboards.generate.alerts import alerts
from dashboards.generate.sdk import plain
from meshtrace.export.names import REQUEST_DURATION

ROOT = Path(__file__).parents[2]


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag, value, style=None):
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def _yaml(document):
    text = yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=sys.maxsize)
    return f"# Written by `make generate`. Change dashboards/generate instead.\n{text}"


def files(site):
    defined = list(alerts(site.objective, site.target / 100))
    for_prometheus = rules.for_prometheus(defined, site)
    resource = {
        "apiVersion": "monitoring.coreos.com/v1",
        "kind": "PrometheusRule",
        "metadata": {"name": "meshtrace", "labels": {"release": "kube-prometheus-stack"}},
    }
    drawn = {
        "what-is-slow": boards.what_is_slow(site.objective),
        "four-domains": boards.four_domains(),
        "engines": boards.engines(),
        "releases": boards.releases(),
    }
    return {
        "collector/rules.yaml": _yaml(for_prometheus),
        "collector/kubernetes/rules.yaml": _yaml(resource | {"spec": for_prometheus}),
        "dashboards/provisioning/alerting/meshtrace.yaml": _yaml(rules.for_grafana(defined, site)),
        "collector/collector.yaml": causes.with_sampled_verdicts(
            (ROOT / "collector/collector.yaml").read_text()
        ),
        "docs/causes.md": causes.page(),
        "docs/runbook.md": rules.runbook(defined),
        "collector/pages/runbook.html": rules.runbook_page(defined),
        **{
            f"dashboards/json/{name}.json": json.dumps(plain(one), indent=1) + "\n"
            for name, one in drawn.items()
        },
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file is stale")
    parser.add_argument("--output", type=Path, default=ROOT, help="the folder to write under")
    parser.add_argument(
        "--objective",
        type=float,
        default=10,
        choices=REQUEST_DURATION.buckets,
        help="seconds, for agents that set no objective; a histogram's bound",
    )
    parser.add_argument(
        "--target", type=float, default=99, help="the percentage of requests within the objective"
    )
    parser.add_argument("--datasource-uid", default="meshtrace-prometheus", help="for Grafana's rules")
    parser.add_argument("--grafana-url", default="http://127.0.0.1:3000", help="for links")
    parser.add_argument("--jaeger-url", default="http://127.0.0.1:16686", help="for links")
    parser.add_argument(
        "--runbook-url", default="http://127.0.0.1:9090/user/runbook.html", help="where you publish it"
    )
    site = parser.parse_args()
    if not 0 < site.target < 100:
        parser.error("--target must be a percentage above 0 and below 100")
    stale = []
    for name, text in files(site).items():
        path = site.output / name
        if not path.exists() or path.read_text() != text:
            stale.append(name)
            if not site.check:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)
    return f"Stale; run `make generate`: {', '.join(stale)}" if stale and site.check else 0


if __name__ == "__main__":
    sys.exit(main())
