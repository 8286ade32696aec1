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
from tests.support.monitoring_files import all_queries, grafana_rules, grafana_targets, prometheus_rules
from tests.support.traced import ROOT

MINUTES = 420
RULES = {rule["alert"].removeprefix("Meshtrace"): rule for rule in prometheus_rules()}
CAUSE_ALERTS = {cause.alert.name: name for name, cause in CAUSES.items() if cause.alert}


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
    labels = {"server_address": "gpu1", "server_port": "8000"} | labels
    found = [gauge("engine_silence_seconds", 0, **labels) | {"values": silence}]
    return found + [gauge("engine_usual_silence_seconds", usual, **labels)] * bool(usual)


def model_calls(per_minute, **labels):
    where = {"server_address": "gpu1", "server_port": "8000", "gen_ai_request_model": "smol"}
    return series("gen_ai_client_operation_duration_seconds_count", per_minute, **where | labels)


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


def only_counted(per_minute, **how):
    """Requests that the analyser did not explain."""
    counted = [one for one in traffic(per_minute, cause="", **how) if "bottleneck" not in one["series"]]
    return [*counted, series("dropped_total", per_minute, how.get("start", 0), reason="verdict")]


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
    "StreamsBuffered": [series("warnings_total", 1, LATE, agent="answer", warning="stream_buffered")],
    "LatencyBurnsFast": [*traffic(le="10"), *traffic(20, cause="compute", seconds=30, le="10", start=LATE)],
    "LatencyBurnsSlowly": [*traffic(10), *traffic(1, cause="compute", seconds=30)],
    "Failures": [*traffic(), *traffic(2, outcome="timeout", start=LATE)],
    "Rejections": [*traffic(), *traffic(6, outcome="rejected", start=LATE)],
    "Unexplained": [*traffic(), *only_counted(60, start=LATE)],
    "Drops": [series("dropped_total", 5, MINUTES - 20, reason="analyser_lost")],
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
    "a few requests with no explanation, all day": [*UP, *traffic(60), *only_counted(3)],
    "one burst of drops": [*UP, gauge("dropped_total", 9, reason="span_limit")],
}


@pytest.fixture
def promtool(shell, tmp_path):
    def check(rules, inputs, query, expected, **more):
        (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "shipped", "rules": rules}]}))
        expression = {"expr": query, "eval_time": f"{MINUTES}m", "exp_samples": expected}
        test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [expression], **more}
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
    # The alert of a cause that has no series selects nothing, and evaluating it takes most of the time.
    inputs = "".join(one["series"] for one in QUIET[service])
    idle = {name for name, cause in CAUSE_ALERTS.items() if f'cause="{cause}"' not in inputs}
    rules = [rule for name, rule in RULES.items() if name not in idle]
    promtool(rules, QUIET[service], f'max_over_time(ALERTS{{alertstate="firing"}}[{MINUTES}m])', [])


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("ModelCallsFail", [model_calls(0, error_type="503") | {"values": f"_x{MINUTES - 3} 12x3"}]),
        ("Overload", [*traffic(6, "admission", "overload", start=LATE), *only_counted(600, start=LATE)]),
        ("Failures", [*traffic(), *only_counted(6, outcome="error", start=LATE)]),
        ("LatencyBurnsFast", [*traffic(), *only_counted(20, seconds=30, start=LATE)]),
    ],
    ids=["calls fail in a request that is still open", "few are explained", "failures", "slow requests"],
)
def test_an_alert_needs_no_explanation_of_every_request(promtool, name, inputs):
    promtool(
        [RULES[name]], [*UP, *inputs], 'count(ALERTS{alertstate="firing"})', [{"labels": "{}", "value": 1}]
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


def test_the_cache_s_alert_carries_the_commonest_fix_and_its_own_agent_s_tokens(promtool):
    who = {"agent": "answer", "cause": "prefix_cache_miss"}
    fix = "Set --cache-ram 4096 (now 0)"
    inputs = [
        *FIRING["CacheMisses"],
        series("fix_requests_total", 10, LATE, kind="setting", fix=fix, **who),
        series("fix_requests_total", 2, LATE, kind="code", fix="Move the clock", **who),
        series("fix_requests_total", 11, LATE, kind="tradeoff", fix="Halve the prompt", **who),
        series("cause_seconds_total", 30, LATE, **who),
        series("cause_seconds_total", 10, LATE, agent="answer", cause="compute"),
        *(
            series("prompt_tokens_total", rate, LATE, agent=agent, cache=kind)
            for agent in ("answer", "other")
            for kind, rate in (("hit", 10), ("miss", 800), ("new", 100))
        ),
    ]
    rule = RULES["CacheMisses"]
    rule = rule | {
        "annotations": {name: rule["annotations"][name] for name in ("summary", "description", "lever")}
    }
    said = {
        "summary": f"advisor, agent answer: {CAUSES['prefix_cache_miss'].meaning}. {fix}",
        "description": "This was the main cause in over 30% of the requests that were explained in the last "
        "10 minutes. On average, each spent 3.0 s in decode. "
        "In all, this cause took 75% of the agent's time. The cache had 90 prompt tokens (hit). "
        "7200 had been sent before and were evaluated again (miss). 900 were new.",
        "lever": fix,
    }
    labels = {"service_name": "advisor", "phase": "decode", "domain": "none", "severity": "warning", **who}
    alert = {"exp_labels": labels | {"kind": "setting", "fix": fix}, "exp_annotations": said}
    expected = {"eval_time": f"{MINUTES}m", "alertname": rule["alert"], "exp_alerts": [alert]}
    promtool([rule], inputs, "count(ALERTS)", [{"labels": "{}", "value": 1}], alert_rule_test=[expected])


@pytest.mark.parametrize(
    ("sick", "name"),
    [
        ({"instance": "10.0.0.2:11435", "pod": "vllm-1"}, "vllm-1"),
        ({"instance": "gpu2:7177564a-a80d"}, "gpu2"),
        ({"instance": "named-by-the-user"}, "named-by-the-user"),
        ({"instance": "gpu1:11436", "server_port": "8001"}, "gpu1"),
    ],
    ids=["a pod", "OTLP", "no host", "the same host"],
)
def test_a_healthy_replica_does_not_hide_a_sick_one_behind_the_same_loopback_address(promtool, sick, name):
    healthy, sick = ({"server_address": "127.0.0.1", **one} for one in ({"instance": "gpu1:11435"}, sick))
    inputs = [
        *engine(f"0.5x{MINUTES}", usual=8, **healthy),
        *engine(f"0.5x{MINUTES - 3} 60 120 180", usual=8, **sick),
        model_calls(60, **healthy),
        model_calls(6, start=LATE, error_type="503", **sick),
    ]
    firing = 'count by (server_address) (ALERTS{alertstate="firing"})'
    rules = [RULES["EngineHung"], RULES["ModelCallsFail"]]
    promtool(rules, inputs, firing, [{"labels": f'{{server_address="{name}"}}', "value": 2}])


@pytest.mark.parametrize(("per_minute", "labels"), [(2, '{fix="Set num_ctx=8192"}'), (0.2, "{}")])
def test_failures_carry_the_fix_of_a_refused_call_if_that_is_common_among_them(promtool, per_minute, labels):
    fix = {"agent": "answer", "cause": "call_failed", "kind": "setting", "fix": "Set num_ctx=8192"}
    inputs = [*FIRING["Failures"], series("fix_requests_total", per_minute, LATE, **fix)]
    promtool([RULES["Failures"]], inputs, "count by (fix) (ALERTS)", [{"labels": labels, "value": 1}])


def test_a_service_that_only_a_traced_service_calls_does_not_page_a_second_time(promtool):
    inner = series("inner_requests_total", 6, agent="answer")
    promtool([RULES["LatencyBurnsFast"]], [*traffic(seconds=30), inner], "ALERTS", [])


def panel_query(title):
    (query,) = (
        one["expr"]
        for panel, one in grafana_targets()
        if panel.get("title") == title and "bundle" not in one["expr"]
    )
    variables = {"$service": ".*", "$agent": ".*", "$__rate_interval": "5m", "$__range": "1h"}
    return re.sub(r"\$[a-z_]+", lambda found: variables[found[0]], query)


def test_the_dashboard_tells_sidecars_apart_and_shares_each_engine_among_its_agents(promtool):
    where = [
        {"server_address": "127.0.0.1", "server_port": "8000", "instance": f"{host}:11435"} for host in "ab"
    ]
    inputs = [
        *(series("engine_seconds_total", 15, agent="chat", **one) for one in where),
        series("engine_seconds_total", 45, agent="batch", **where[0]),
        *(
            series("gen_ai_client_operation_duration_seconds_sum", rate, gen_ai_request_model="m", **one)
            for rate, one in zip((90, 30), where, strict=True)
        ),
    ]
    for title, shares in {
        "Each agent's share of each engine": {("a", "chat"): 0.25, ("a", "batch"): 0.75, ("b", "chat"): 1},
        "Each replica's share of its model's load": {("a", ""): 0.75, ("b", ""): 0.25},
    }.items():
        expected = [
            {
                "labels": f'{{server_address="{host}"' + f', agent="{agent}"' * bool(agent) + "}",
                "value": share,
            }
            for (host, agent), share in shares.items()
        ]
        promtool([], inputs, f"round(sum by (server_address, agent) ({panel_query(title)}), 0.25)", expected)


def test_the_dashboard_s_phases_and_causes_are_those_of_the_explained_requests(promtool):
    phases = series("phase_duration_seconds_sum", 6 * 4, agent="answer", phase="decode")
    for title, expected in {"Explained": 0.25, "Time by phase": 4}.items():
        query = panel_query(title)
        inputs = [*traffic(), phases, *only_counted(18)]
        promtool([], inputs, f"round(sum({query}), 0.25)", [{"labels": "{}", "value": expected}])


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
    (tmp_path / "token").touch()
    shell("meshtrace", "stack", tmp_path, "--token-file", tmp_path / "token")
    compose = real_engines.conda_program("compose", "docker-compose", "docker-compose")
    done = shell(
        compose, "--file", tmp_path / "compose.yaml", "--profile", "demo", "config", "--format", "json"
    )
    services = json.loads(done.stdout)["services"].values()
    assert {port["host_ip"] for service in services for port in service.get("ports", ())} == {"127.0.0.1"}
    mounts = (one for service in services for one in service.get("volumes", ()) if one["type"] == "bind")
    assert all(
        Path(one["source"]).is_relative_to(tmp_path) and Path(one["source"]).exists() for one in mounts
    )
    assert all(
        re.search(r":v?\d+\.\d+\.\d+$", service["image"]) for service in services if "build" not in service
    )
