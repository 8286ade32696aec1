"""The alerts as Prometheus rules, as Grafana-managed rules, and as the runbook."""

import html
import re
from itertools import starmap
from urllib.parse import quote

from grafana_foundation_sdk.builders import alerting, expr, prometheus
from grafana_foundation_sdk.models.alerting import RelativeTimeRange

from dashboards.generate.alerts import Condition
from dashboards.generate.queries import AGENT
from dashboards.generate.sdk import plain

_REFERENCES = "ABCDEFGH"
_CONDITION = "FIRE"
_SERVICE = "{{ .Labels.service_name | urlquery }}"


def _annotations(alert, value, figures, site):
    """With `.Labels`, never `$labels`: some versions of Grafana expand `$NAME` here, and others do not."""
    decimals = 1 if "VALUE s" in alert.evidence or "VALUE%" in alert.evidence else 0
    annotations = {
        "summary": alert.summary,
        "description": alert.evidence.replace("VALUE", f'{{{{ printf "%.{decimals}f" {value} }}}}')
        + "".join(figures),
        "lever": f"{{{{ with .Labels.fix }}}}{{{{ . }}}}{{{{ else }}}}{alert.lever}{{{{ end }}}}"
        if alert.has_a_fix
        else alert.lever,
        "runbook_url": f"{site.runbook_url}#meshtrace{alert.name.lower()}",
        "dashboard_url": f"{site.grafana_url}/d/{alert.dashboard}?var-service={_SERVICE}",
    }
    if alert.trace_tags:
        annotations["traces_url"] = (
            f"{site.jaeger_url}/search?service={_SERVICE}&tags={quote(alert.trace_tags)}"
        )
    return annotations


def _said(sentence, value):
    return " " + sentence.replace("VALUE", f'{{{{ printf "%.0f" {value} }}}}')


def for_prometheus(alerts, site):
    def figure(sentence, query):
        is_ours = "and (eq .Labels.service_name $labels.service_name) (eq .Labels.agent $labels.agent)"
        return f"{{{{ range query `{query}` }}}}{{{{ if {is_ours} }}}}{_said(sentence, '.Value')}{{{{ end }}}}{{{{ end }}}}"

    def rule(alert):
        first, *rest = alert.conditions
        terms = [
            f"({first.query}) {first.test}",
            *(f"and on ({one.labels}) (({one.query}) {one.test})" for one in rest),
        ]
        return {
            "alert": f"Meshtrace{alert.name}",
            "expr": "\n".join(terms),
            "for": alert.pending,
            "labels": {"severity": alert.severity},
            "annotations": _annotations(alert, ".Value", starmap(figure, alert.figures), site),
        }

    return {"groups": [{"name": "meshtrace", "rules": list(map(rule, alerts))}]}


def for_grafana(alerts, site):
    def query(reference, datasource_uid, model):
        step = alerting.Query(reference).datasource_uid(datasource_uid).model(model.ref_id(reference))
        return step.relative_time_range(RelativeTimeRange(600, 0))

    def rule(alert):
        # A template sees only what the condition names, and a query with no data would silence the rule.
        absent = f"group by ({AGENT}) (meshtrace_requests_total) * -1"
        always = [Condition(f"({query}) or {absent}", ">= -1") for _, query in alert.figures]
        named = list(zip(_REFERENCES, (*alert.conditions, *always), strict=False))
        figures = [
            f"{{{{ if ge .Values.{name}.Value 0.0 }}}}{_said(sentence, f'.Values.{name}.Value')}{{{{ end }}}}"
            for name, (sentence, _) in zip(_REFERENCES[len(alert.conditions) :], alert.figures, strict=False)
        ]
        steps = [
            query(name, site.datasource_uid, prometheus.Dataquery().expr(one.query).instant())
            for name, one in named
        ]
        # A query's model is taken as it stands, so `$A` is safe there.
        test = expr.TypeMath().expression(" && ".join(f"${name} {one.test}" for name, one in named))
        built = (
            alerting.Rule(f"Meshtrace{alert.name}")
            .uid("meshtrace" + re.sub("[A-Z]", lambda capital: f"-{capital[0].lower()}", alert.name))
            .queries([*steps, query(_CONDITION, "__expr__", test)])
            .condition(_CONDITION)
            .for_val(alert.pending)
            .no_data_state("OK")  # No series means no such verdict. MeshtraceSilent covers a lost service.
            .exec_err_state("Error")
            .labels({"severity": alert.severity})
            .annotations(_annotations(alert, ".Values.A.Value", figures, site))
        )
        # The SDK writes the HTTP API's form. In a file, the group holds these.
        return {
            key: value
            for key, value in plain(built).items()
            if key not in ("folderUID", "orgID", "ruleGroup")
        }

    group = {
        "orgId": 1,
        "name": "meshtrace",
        "folder": "meshtrace",
        "interval": "1m",
        "rules": list(map(rule, alerts)),
    }
    return {"apiVersion": 1, "groups": [group]}


def _what_to_do(alert):
    return f"What its `fix` label says. In general: {alert.lever}" if alert.has_a_fix else alert.lever


def runbook(alerts):
    lines = ["# Runbook", "", "Written by `make generate` from `dashboards/generate/alerts.py`."]
    for alert in alerts:
        lines += ["", f"## Meshtrace{alert.name}", ""]
        lines += [f"- **Fires** ({alert.severity}, after {alert.pending}): {alert.fires_when}."]
        lines += [f"- **Look:** {alert.check}", f"- **Do:** {_what_to_do(alert)}"]
    return "\n".join(lines) + "\n"


def runbook_page(alerts):
    """For Prometheus to serve, so that an alert's link opens with nothing else set up."""

    def marked_up(text):
        return re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text, quote=False))

    lines = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>meshtrace runbook</title>',
        '<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">',
        "<style>body{font:16px/1.5 system-ui;max-width:46rem;margin:auto;padding:1rem}h2{margin:2rem 0 0}:target{color:#d55e00}p{margin:.4rem 0}</style>",
        "<h1>meshtrace runbook</h1>",
    ]
    for alert in alerts:
        lines += [
            f'<h2 id="meshtrace{alert.name.lower()}">Meshtrace{alert.name}</h2>',
            f"<p><b>Fires</b> ({alert.severity}, after {alert.pending}): {marked_up(alert.fires_when)}.</p>",
            f"<p><b>Look:</b> {marked_up(alert.check)}</p><p><b>Do:</b> {marked_up(_what_to_do(alert))}</p>",
        ]
    return "\n".join(lines) + "\n"
