"""The generated files, and `promtool test rules` on services that are sick, healthy, idle and restarting."""

import json
import re
from pathlib import Path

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
    return {
        "series": f"{'' if name.startswith('gen_ai') else 'meshtrace_'}{name}{{{selector}}}",
        "values": " ".join(values),
    }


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


def objective(agent, met_per_minute, missed_per_minute, **when):
    labels = {"agent": agent, "objective": "duration", **when}
    missed = series("objective_requests_total", missed_per_minute, met="false", **labels)
    return [
        series("objective_requests_total", met_per_minute, met="true", **labels),
        missed | {"values": re.sub("_", "0", missed["values"])},
    ]


def engine(silence, usual=None, **labels):
    labels |= {"server_address": "gpu1", "server_port": "8000"}
    found = [gauge("engine_silence_seconds", 0, **labels) | {"values": silence}]
    return found + [gauge("engine_usual_silence_seconds", usual, **labels)] * bool(usual)


def model_calls(per_minute, **labels):
    where = {"server_address": "gpu1", "server_port": "8000", "gen_ai_request_model": "smol"}
    return series("gen_ai_client_operation_duration_seconds_count", per_minute, **where, **labels)


def release(bundle, seconds, start=0, end=MINUTES):
    labels = {"agent": "answer", "outcome": "accepted", "instance": bundle, "start": start, "end": end}
    return [
        gauge("info", 1, instance=bundle, bundle=bundle) | {"values": f"{'_ ' * start}1x{end - start}"},
        series("request_duration_seconds_count", 6, **labels),
        series("request_duration_seconds_sum", 6 * seconds, **labels),
    ]


def waiting(seconds):
    finished = [
        series("request_duration_seconds_bucket", 6, agent="answer", le=le) for le in ("10.0", "+Inf")
    ]
    return [
        *finished,
        gauge("longest_wait_seconds", seconds, agent="answer", waits_for="tool", target="rates"),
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
    "EngineHung": engine(f"0.5x{MINUTES - 3} 60 120 180", usual=8),
    "RequestsStuck": waiting(400),
    "ModelCallsFail": [*UP, model_calls(6, end=LATE), model_calls(6, start=LATE, error_type="ConnectError")],
    "ReleaseSlower": [*release("v1", 4, end=MINUTES - 60), *release("v2", 7, start=MINUTES - 60)],
    "ObjectiveBurnsFast": objective("chat", 6, 3),
    "ObjectiveBurnsSlowly": objective("chat", 10, 1),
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
    "healthy and decode-bound": [
        *UP,
        *traffic(60),
        *objective("answer", 60, 0.1),
        *engine(f"2x{MINUTES}", usual=3),
        *waiting(5)[1:],
        model_calls(60),
        model_calls(2, error_type="429"),
    ],
    "a batch job that is slow, and within its own objective": [
        *UP,
        *traffic(2, "tool", "slow_tool", seconds=200),
        *objective("answer", 2, 0),
        *engine("60 120 180 0 " * (MINUTES // 4), usual=200),
    ],
    "a release that is as fast": [
        *release("v1", 4, end=MINUTES - 60),
        *release("v2", 4.4, start=MINUTES - 60),
    ],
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
    "never called": [*UP, *engine(f"0x{MINUTES}"), gauge("requests_in_flight", 0, agent="answer")],
    "low traffic, all of it bad": [*UP, *traffic(1 / 120, "admission", "overload", 30, "error")],
    "restarting": [
        *UP,
        *traffic(30, restart_every=7),
        *objective("answer", 30, 0, restart_every=7),
        *engine("100 160 1 1 1 1 1 " * (MINUTES // 7)),  # Each first call waits for the model to load.
        model_calls(30, restart_every=7),
        model_calls(0.5, restart_every=7, error_type="ConnectError"),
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
        shell(programs.prometheus("promtool"), "test", "rules", tmp_path / "test.yaml")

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


def test_two_agents_with_the_same_latency_are_judged_by_their_own_objectives(promtool):
    def agent(name, *counts):
        same = [one | {"series": one["series"].replace("answer", name)} for one in traffic(seconds=30)]
        return [*same, *(objective(name, *counts) if counts else ())]

    firing = 'count by (alertname, agent) (ALERTS{alertname=~".*Fast", alertstate="firing"})'
    expected = {"chat": "ObjectiveBurnsFast", "unset": "LatencyBurnsFast"}
    promtool(
        [rule for name, rule in RULES.items() if "Burns" in name],
        [*agent("chat", 0, 6), *agent("batch", 6, 0), *agent("unset")],
        firing,
        [
            {"labels": f'{{agent="{name}", alertname="Meshtrace{alert}"}}', "value": 1}
            for name, alert in expected.items()
        ],
    )


def test_an_alert_names_the_tool_that_binds_most_requests(promtool):
    subjects = [
        series(
            "bottleneck_subject_requests_total", rate, LATE, agent="answer", cause="slow_tool", subject=name
        )
        for name, rate in (("search", 10), ("rates", 2))
    ]
    firing = 'count by (subject) (ALERTS{alertstate="firing"})'
    promtool(
        [RULES["SlowTool"]],
        [*FIRING["SlowTool"], *subjects],
        firing,
        [{"labels": '{subject="search"}', "value": 1}],
    )


def test_no_generated_file_is_stale(shell):
    shell("python", "-m", "dashboards.generate", "--check")


def test_every_query_names_only_series_and_labels_that_the_code_emits():
    suffixes = {"histogram": ("_bucket", "_sum", "_count")}
    emitted = {
        one.prometheus_name + end: one for one in names.METRICS for end in suffixes.get(one.kind, ("",))
    }
    for query in all_queries():
        found = re.findall(r"\b((?:meshtrace|gen_ai_client)_\w+)(?:\{([^}]*)\})?", query)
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


def test_compose_accepts_the_file_and_it_binds_only_to_loopback(shell, tmp_path):
    shell("meshtrace", "stack", tmp_path)
    compose = real_engines.conda_program("compose", "docker-compose", "docker-compose")
    done = shell(
        compose, "--file", tmp_path / "compose.yaml", "--profile", "demo", "config", "--format", "json"
    )
    services = json.loads(done.stdout)["services"].values()
    assert {port["host_ip"] for service in services for port in service.get("ports", ())} == {"127.0.0.1"}
    mounts = (one for service in services for one in service.get("volumes", ()) if one["type"] == "bind")
    assert all(
        Path(one["source"]).is_relative_to(tmp_path) and Path(one["source"]).is_dir() for one in mounts
    )
    assert all(
        re.search(r":v?\d+\.\d+\.\d+$", service["image"]) for service in services if "build" not in service
    )
