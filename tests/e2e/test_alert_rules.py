"""The generated files, and `promtool test rules` on services that are sick, healthy, idle and restarting."""

import json
import re

import pytest
import yaml

from collector import programs
from meshtrace.diagnosis.causes import CAUSES
from meshtrace.export import names
from tests.support import real_engines
from tests.support.monitoring_files import all_queries, grafana_rules, prometheus_rules
from tests.support.traced import ROOT

MINUTES = 420
RULES = {rule["alert"].removeprefix("Meshtrace"): rule for rule in prometheus_rules()}
CAUSE_ALERTS = {name: re.search(r'cause="(\w+)"', rule["expr"]) for name, rule in RULES.items()}
CAUSE_ALERTS = {name: found[1] for name, found in CAUSE_ALERTS.items() if found}


def series(name, per_minute, start=0, end=MINUTES, restart_every=None, **labels):
    """A counter that is born with its first count, as a real one is."""
    totals = (int(per_minute * (minute % (restart_every or 10**6) + 1)) for minute in range(end - start + 1))
    values = ["_"] * start + [str(total or ("0" if restart_every else "_")) for total in totals]
    labels = {"service_name": "advisor", "instance": "a", **labels}
    selector = ",".join(f'{key}="{value}"' for key, value in labels.items())
    return {"series": f"meshtrace_{name}{{{selector}}}", "values": " ".join(values)}


def gauge(name, value, end=MINUTES, **labels):
    return series(name, 0, **labels) | {"values": f"{value}x{end}"}


def traffic(
    per_minute=6, phase="decode", cause="saturated", seconds=4, outcome="accepted", le="10.0", **when
):
    verdict = {
        "agent": "answer",
        "phase": phase,
        "domain": "none",
        "cause": cause,
        "instance": cause + outcome,
        **when,
    }
    attempt = {"agent": "answer", "outcome": outcome, "instance": cause + outcome, **when}
    within = series("request_duration_seconds_bucket", per_minute, le=le, **attempt)
    if seconds > 10:
        within["values"] = re.sub(r"\d+", "0", within["values"])
    return [
        series("bottleneck_requests_total", per_minute, **verdict),
        series("bottleneck_seconds_total", per_minute * seconds, **verdict),
        series("requests_total", per_minute, **attempt),
        series("request_duration_seconds_count", per_minute, **attempt),
        within,
    ]


UP = [gauge("info", 1), gauge("sampler_up", 1, sampler="nvml")]
LATE = MINUTES - 8
FIRING = {
    **{
        name: [
            *traffic(),
            *traffic(12, cause=cause, seconds=12 if CAUSES[cause].alert.only_when_slow else 3, start=LATE),
        ]
        for name, cause in CAUSE_ALERTS.items()
    },
    "BindingPhaseChanged": [
        *traffic(end=MINUTES - 40),
        *traffic(phase="prefill", cause="compute", start=MINUTES - 40),
    ],
    "HbmNearlyFull": [series("warnings_total", 1, LATE, agent="answer", warning="hbm_nearly_full")],
    # Born at 3, and then still: `increase` would see nothing.
    "PromptsTruncated": [
        series("warnings_total", 0, agent="answer", warning="prompt_truncated") | {"values": f"_x{LATE} 3x8"}
    ],
    "LatencyBurnsFast": [*traffic(le="10"), *traffic(20, cause="compute", seconds=30, le="10", start=LATE)],
    "LatencyBurnsSlowly": [*traffic(10), *traffic(1, cause="compute", seconds=30)],
    "Failures": [*traffic(), *traffic(2, outcome="timeout", start=LATE)],
    "Rejections": [*traffic(), *traffic(6, outcome="rejected", start=LATE)],
    "Drops": [series("dropped_total", 5, MINUTES - 20, reason="otlp_span")],
    "SamplerDown": [gauge("sampler_up", 0, sampler="nvml")],
    "Silent": [gauge("info", 1, end=MINUTES - 20)],
}
QUIET = {
    "healthy and decode-bound": [*UP, *traffic(60)],
    "healthy and tool-bound": [*UP, *traffic(60, "tool", "slow_tool")],
    "healthy and batching": [*UP, *traffic(60, cause="batching")],
    "brief waits": [*UP, *traffic(60, "admission", "overload", seconds=0.2)],
    "idle, with a bad past": [
        *UP,
        gauge("info", 1, instance="overloaderror"),
        *(
            one | {"values": f"50x{MINUTES}"}
            for one in traffic(cause="overload", seconds=30, outcome="error")
        ),
    ],
    "never called": UP,
    "low traffic, all of it bad": [*UP, *traffic(1 / 120, "admission", "overload", 30, "error")],
    "restarting": [
        *UP,
        *traffic(30, restart_every=7),
        *traffic(0.2, "model_load", "cold_load", restart_every=7),
    ],
    "replaced by a new instance": [
        gauge("info", 1, end=200),
        gauge("info", 1, instance="b") | {"values": f"_x203 1x{MINUTES - 203}"},
        *traffic(end=200),
        *traffic(start=203, instance="b"),
    ],
    "a script that ran once": [gauge("info", 1, end=3), *traffic(end=3)],
    "one burst of drops": [*UP, gauge("dropped_total", 9, reason="span_limit")],
}


@pytest.fixture
def promtool(shell, tmp_path):
    def check(rules, inputs, query, expected):
        (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "shipped", "rules": rules}]}))
        expression = {"expr": query, "eval_time": f"{MINUTES}m", "exp_samples": expected}
        test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [expression]}
        plan = {
            "rule_files": ["rules.yaml"],
            "evaluation_interval": "1m",
            "tests": [test],
        }
        (tmp_path / "test.yaml").write_text(json.dumps(plan))
        shell(programs.packaged("promtool"), "test", "rules", tmp_path / "test.yaml")

    return check


@pytest.mark.parametrize("name", RULES)
def test_each_alert_fires(promtool, name):
    firing = f'count(ALERTS{{alertname="Meshtrace{name}", alertstate="firing"}})'
    promtool([RULES[name]], FIRING[name], firing, [{"labels": "{}", "value": 1}])


@pytest.mark.parametrize("service", QUIET)
def test_no_alert_ever_fires(promtool, service):
    promtool(
        list(RULES.values()), QUIET[service], f'max_over_time(ALERTS{{alertstate="firing"}}[{MINUTES}m])', []
    )


def test_no_generated_file_is_stale(shell):
    shell("python", "-m", "dashboards.generate", "--check")


def test_every_query_names_only_series_and_labels_that_the_code_emits():
    suffixes = {"histogram": ("_bucket", "_sum", "_count")}
    emitted = {
        one.prometheus_name + end: one for one in names.METRICS for end in suffixes.get(one.kind, ("",))
    }
    for query in all_queries():
        found = re.findall(r"\b((?:meshtrace|gen_ai)_\w+)(?:\{([^}]*)\})?", query)
        assert found, query
        for name, selector in found:
            known = {"service_name", "le", *map(names.prometheus_label, emitted[name].labels)}
            assert set(re.findall(r"(\w+)(?:=~|!=|=)", selector)) <= known, query


def test_grafana_s_rules_are_the_same_alerts_and_survive_its_expansion_of_variables():
    rules = grafana_rules()
    assert [rule["title"] for rule in rules] == [f"Meshtrace{name}" for name in RULES]
    runbook = (ROOT / "docs/runbook.md").read_text()
    sources = yaml.safe_load((ROOT / "dashboards/provisioning/datasources/meshtrace.yaml").read_text())[
        "datasources"
    ]
    for rule in rules:
        *queries, condition = rule["data"]
        assert "$" not in json.dumps(rule | {"data": None}) and len(rule["uid"]) <= 40
        assert (rule["condition"], rule["noDataState"]) == (condition["refId"], "OK")
        assert re.findall(r"\$(\w)", condition["model"]["expression"]) == [
            query["refId"] for query in queries
        ]
        assert {query["datasourceUid"] for query in queries} == {sources[0]["uid"]}
        assert f"## {rule['title']}\n" in runbook


def test_compose_accepts_the_file_and_it_binds_only_to_loopback(shell):
    compose = real_engines.conda_program("compose", "docker-compose", "docker-compose")
    done = shell(
        compose, "--file", "collector/compose.yaml", "--profile", "demo", "config", "--format", "json"
    )
    services = json.loads(done.stdout)["services"].values()
    assert {port["host_ip"] for service in services for port in service.get("ports", ())} == {"127.0.0.1"}
    assert all(
        re.search(r":v?\d+\.\d+\.\d+$", service["image"]) for service in services if "build" not in service
    )
