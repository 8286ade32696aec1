"""The shipped configuration on a real Collector, Prometheus, Alertmanager and Jaeger."""

import contextlib
import functools
import json
import math
import os
import re
import runpy
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

import meshtrace
from collector import programs
from collector.stack import PORTS, NativeStack
from meshtrace.diagnosis.causes import CAUSES
from tests.support import grafana_time, real_engines
from tests.support.canned_engine import Answer
from tests.support.monitoring_files import grafana_targets
from tests.support.real_engines import free_port, http
from tests.support.scrapes import until
from tests.support.traced import ROOT


class Stack(NativeStack):
    def prometheus(self, route, **query):
        return json.loads(http(f"http://{self.at['prometheus']}/api/v1/{route}?{urlencode(query)}"))["data"]

    def query(self, query):
        return self.prometheus("query", query=query)["result"]

    def traces(self, query):
        return json.loads(http(f"http://{self.at['jaeger']}/api/traces{query}"))["data"]

    @property
    def env(self):
        endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{self.at['otlp_http']}"}
        return endpoint | {"OTEL_METRIC_EXPORT_INTERVAL": "2000", "OTEL_BSP_SCHEDULE_DELAY": "200"}

    def hurry(self):
        """Shortens only the waits. test_alert_rules has the real ones, in simulated time."""
        for name, settings in {
            "prometheus.yaml": "scrape_interval|evaluation_interval",
            "rules.yaml": "for",
            "alertmanager.yaml": "group_wait|group_interval",
        }.items():
            path = self.folder / name
            text, count = re.subn(rf"(?m)^( +(?:{settings})): \w+$", r"\1: 2s", path.read_text())
            assert count
            path.write_text(text)


@pytest.fixture
def stack(tmp_path, monkeypatch):
    with Stack(tmp_path / "stack", {name: free_port() for name in PORTS}) as made:
        for name, value in made.env.items():
            monkeypatch.setenv(name, value)
        yield made


def paged(pager, name, status):
    alerts = (alert for _, _, body in pager.received for alert in json.loads(body)["alerts"])
    return next(
        (
            one
            for one in alerts
            if (one["labels"]["alertname"], one["status"]) == (f"Meshtrace{name}", status)
        ),
        None,
    )


APOLOGISING_APP = """
import sys, time, urllib.request, meshtrace
from concurrent.futures import ThreadPoolExecutor

@meshtrace.request
def answer():
    body = b'{"model": "smol", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}'
    try:
        return urllib.request.urlopen(sys.argv[1] + "/v1/chat/completions", body).read()
    except Exception:
        return "Sorry"

with ThreadPoolExecutor(100) as pool:
    while True:
        pool.submit(answer)
        time.sleep(0.5)
"""


def test_an_engine_that_is_stopped_and_then_killed_pages_twice_from_an_installed_wheel(
    shell, engine, tmp_path
):
    shell("python", "-m", "build", "--installer", "uv", "--outdir", tmp_path)
    shell("uv", "venv", tmp_path / "env")
    shell("uv", "pip", "install", "--python", tmp_path / "env", next(tmp_path.glob("*.whl")))
    installed, python = tmp_path / "env/bin/meshtrace", tmp_path / "env/bin/python"
    engine.responder = lambda *_: Answer(b"{}", wait_s=0)  # Stands for the operator's pager.
    ports = {name: free_port() for name in PORTS}
    with contextlib.ExitStack() as running:
        stack = Stack(tmp_path / "stack", ports, f"--webhook-url={engine.url}", command=[installed])
        running.enter_context(stack)
        stack.hurry()
        stack.edit("rules.yaml", ">= 45", ">= 5")
        stack.edit("rules.yaml", "[5m]", "[30s]")
        stack.start()
        llama = running.enter_context(real_engines.llama_server())
        command = [
            installed,
            "run",
            "--service-name",
            "advisor",
            "--",
            python,
            "-c",
            APOLOGISING_APP,
            llama.url,
        ]
        app = subprocess.Popen(command, cwd=tmp_path, env=os.environ | stack.env)
        running.callback(app.wait)
        running.callback(app.kill)
        until(lambda: stack.query("meshtrace_engine_usual_silence_seconds"), 120, 0.5)

        llama.process.send_signal(signal.SIGSTOP)
        hung = until(lambda: paged(engine, "EngineHung", "firing"), 180, 0.5)
        assert (
            hung["labels"]["severity"] == "critical" and f":{llama.port} " in hung["annotations"]["summary"]
        )
        assert float(stack.query("sum(meshtrace_requests_in_flight)")[0]["value"][1]) >= 5
        assert not paged(engine, "ModelCallsFail", "firing")

        llama.process.kill()
        failing = until(lambda: paged(engine, "ModelCallsFail", "firing"), 180, 0.5)
        assert failing["annotations"]["summary"].endswith(f":{llama.port} fails calls to smol")
        assert not stack.query('meshtrace_requests_total{outcome!="accepted"}')
        until(lambda: paged(engine, "EngineHung", "resolved"), 60, 0.5)
        links = {name: url for name, url in failing["annotations"].items() if name.endswith("_url")}
        assert b'id="meshtracemodelcallsfail"' in http(links["runbook_url"])
        assert links["runbook_url"].endswith("#meshtracemodelcallsfail")
        until(lambda: json.loads(http(links["traces_url"]))["data"], 60, 0.5)
        graph = urlsplit(links["dashboard_url"])
        assert stack.query(parse_qs(graph.query)["g0.expr"][0])
        assert programs.WANTS_PROMETHEUS_3 or http(links["dashboard_url"])  # Its Go module has no web pages.

        running.enter_context(real_engines.llama_server(port=llama.port))
        until(lambda: paged(engine, "ModelCallsFail", "resolved"), 180, 0.5)

    # What the image's one step installs.
    shell(
        "uv",
        "pip",
        "install",
        "--reinstall-package=meshtrace",
        "--python",
        python,
        next(stack.folder.glob("image/*.whl")),
    )
    shell(installed, "monitor", "--help", cwd=tmp_path)


def test_from_a_slow_request_to_an_alert_that_names_the_cause_and_resolves(stack, ollama, engine):
    engine.responder = lambda *_: Answer(b"{}", wait_s=0)  # Stands for the operator's pager.
    stack.edit(
        "alertmanager.yaml",
        '# webhook_configs: [{url: "http://HOST/alerts"}]',
        f'webhook_configs: [{{url: "{engine.url}"}}]',
    )
    stack.hurry()
    stack.start()

    notified = functools.partial(paged, engine, "Overload")

    example = runpy.run_path(str(ROOT / "examples/financial_agent.py"))
    advisor = example["Advisor"](ollama.url, "smol", slots=1)
    meshtrace.init("advisor")
    with ThreadPoolExecutor(12) as crowd:
        list(crowd.map(advisor.answer, [example["QUESTION"]] * 12))
    alert = until(lambda: notified("firing"), 300, 0.5)
    assert alert["labels"].items() >= {"agent": "answer", "phase": "admission", "cause": "overload"}.items()
    said, fix = alert["annotations"], alert["labels"]["fix"]
    assert said["summary"].startswith(f"advisor, agent answer: {CAUSES['overload'].meaning}")
    assert (
        " s in admission." in said["description"] and said["summary"].endswith(fix) and said["lever"] == fix
    )
    until(lambda: len(stack.traces(f"?{urlsplit(alert['annotations']['traces_url']).query}")) >= 5, 60, 0.5)

    found = stack.prometheus(
        "query_exemplars", query='meshtrace_phase_duration_seconds_bucket{phase="admission"}'
    )
    longest = max(
        (one for series in found for one in series["exemplars"]), key=lambda one: float(one["value"])
    )
    (opened,) = until(lambda: stack.traces(f"/{longest['labels']['trace_id']}"), 60, 0.5)
    assert {"answer", "admission", "chat smol", "decode"} <= {
        span["operationName"] for span in opened["spans"]
    }

    assert not notified("resolved")
    for _ in range(30):  # One caller at a time.
        advisor.answer("What is inflation?")
    assert until(lambda: notified("resolved"), 180, 0.5)


def test_what_a_killed_collector_had_accepted_arrives_and_the_counters_end_right(stack):
    stack.start_collector()  # With nothing behind it, so that all it accepts must wait on its disk.

    def serve(count):
        for _ in range(count):
            with meshtrace.request("answer"):
                meshtrace.reject("kept by the sampler")
            time.sleep(0.005)

    meshtrace.init("ended")
    serve(50)
    assert meshtrace.shutdown()  # This process will never send those again.
    meshtrace.init("running")
    load = threading.Thread(target=serve, args=[1000])
    load.start()
    time.sleep(1)
    stack.stop("collector", signal.SIGKILL)
    stack.start()
    load.join()
    assert meshtrace.flush(30)

    def counted():
        return {
            one["metric"]["service_name"]: int(one["value"][1])
            for one in stack.query("meshtrace_requests_total")
        }

    until(lambda: counted() == {"ended": 50, "running": 1000}, 60, 0.5)
    until(lambda: len(stack.traces("?service=ended&limit=2000")) == 50, 60, 0.5)
    # The sampler holds a batch in memory for an instant, between "accepted" and the disk.
    until(lambda: len(stack.traces("?service=running&limit=2000")) >= 950, 60, 0.5)


def test_sampling_keeps_a_slow_request_whose_root_comes_late_and_drops_a_dull_one(stack):
    stack.start_jaeger()
    stack.start_collector(MESHTRACE_KEEP_PERCENT="0")
    provider = TracerProvider(resource=Resource({"service.name": "app"}))
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))
    tracer = provider.get_tracer("app")
    tracer.start_span("dull").end()
    root = tracer.start_span("slow")
    tracer.start_span("early", trace.set_span_in_context(root)).end()
    time.sleep(35)  # Past the sampler's usual 30 s.
    root.end()
    (kept,) = until(lambda: stack.traces("?service=app"))
    assert {span["operationName"] for span in kept["spans"]} == {"slow", "early"}


def test_the_overlay_requires_tls_and_the_token(stack, shell, tmp_path):
    cert, key, token = (tmp_path / name for name in ("cert", "key", "token"))
    subject = ("-subj", "/CN=collector", "-addext", "subjectAltName=IP:127.0.0.1")
    shell("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", cert, *subject)
    token.write_text("secret")
    stack.start_collector(
        "secure.yaml", MESHTRACE_TLS_CERT=cert, MESHTRACE_TLS_KEY=key, MESHTRACE_TOKEN_FILE=token
    )
    for port, protocol in (("otlp_http", "http/protobuf"), ("otlp_grpc", "grpc")):
        env = {"ENDPOINT": f"https://{stack.at[port]}", "PROTOCOL": protocol, "CERTIFICATE": cert}
        env = {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in env.items()}
        shell("meshtrace", "doctor", status=1, **env)
        shell("meshtrace", "doctor", **env, OTEL_EXPORTER_OTLP_HEADERS="authorization=Bearer%20secret")


def test_every_query_returns_data_by_both_routes(stack):
    port = free_port()
    stack.edit("targets.yaml", "\n[]", f'\n[{{targets: ["127.0.0.1:{port}"]}}]')
    stack.hurry()
    stack.start()
    routes = {
        "scraped": {"MESHTRACE_PROMETHEUS_PORT": str(port), "OTEL_METRICS_EXPORTER": "none"},
        "pushed": {"OTEL_METRIC_EXPORT_INTERVAL": "60000"},  # The default, for which a rate needs minutes.
    }

    def without_data(service):
        for panel, target in grafana_targets():
            route, arguments = grafana_time.request(panel, target, int(time.time()))
            query = arguments["query"] = (
                arguments["query"].replace("$service", service).replace("$agent", ".*")
            )
            results = stack.prometheus(route, **arguments)["result"]
            own = (one for one in results if one["metric"].get("service_name", service) == service)
            if not any(
                math.isfinite(float(value)) for one in own for _, value in one.get("values") or [one["value"]]
            ):
                yield query

    with contextlib.ExitStack() as running:
        for service, env in routes.items():
            command = [sys.executable, "-m", "tests.e2e.apps.every_series"]
            app = subprocess.Popen(command, cwd=ROOT, env=os.environ | env | {"OTEL_SERVICE_NAME": service})
            running.callback(app.wait)
            running.callback(app.kill)
        with contextlib.suppress(AssertionError):
            until(lambda: not any(any(without_data(service)) for service in routes), 420, 5)
        assert [query for service in routes for query in without_data(service)] == []

        def shapes(service):
            found = stack.query(f'{{service_name="{service}", __name__=~"meshtrace.*|gen_ai.*"}}')
            return {(one["metric"]["__name__"], *sorted(one["metric"])) for one in found}

        with contextlib.suppress(AssertionError):
            until(lambda: shapes("scraped") == shapes("pushed"), 30, 1)
        assert shapes("scraped") == shapes("pushed")
