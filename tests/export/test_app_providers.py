"""With providers that the app has set, and spans that others make."""

import time

import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import meshtrace
from tests.support.canned_engine import MESSAGES
from tests.support.otlp_sink import OtlpSink
from tests.support.real_engines import http
from tests.support.traced import run_python, tree

OPERATION = "gen_ai.operation.name"
DIALECTS = {
    "GenAI": (
        {OPERATION: "invoke_agent"},
        {OPERATION: "execute_tool", "gen_ai.tool.name": "rates"},
        {OPERATION: "chat"},
    ),
    "OpenInference": (
        {"openinference.span.kind": "AGENT"},
        {"openinference.span.kind": "TOOL", "tool.name": "rates"},
        {"openinference.span.kind": "LLM"},
    ),
    "OpenLLMetry": (
        {"traceloop.span.kind": "workflow"},
        {"traceloop.span.kind": "tool", "traceloop.entity.name": "rates"},
        {"llm.request.type": "chat"},
    ),
}


class App:
    def __init__(self, monkeypatch):
        self._exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
        self.reader = InMemoryMetricReader()
        meters = MeterProvider([self.reader], shutdown_on_exit=False)
        monkeypatch.setattr(metrics, "get_meter_provider", lambda: meters)
        self.span = provider.get_tracer("app").start_as_current_span

    def spans(self):
        meshtrace.flush()
        return self._exporter.get_finished_spans()

    def parents(self):
        spans = self.spans()
        assert len({span.context.trace_id for span in spans}) == 1
        names = {span.context.span_id: span.name for span in spans}
        return sorted(
            (span.name, span.parent and names[span.parent.span_id])
            for span in spans
            if span.name != "advisor"
        )

    def metric_names(self):
        (resource,) = self.reader.get_metrics_data().resource_metrics
        return {metric.name for scope in resource.scope_metrics for metric in scope.metrics}


@pytest.fixture
def app(monkeypatch):
    return App(monkeypatch)


def chat(engine):
    http(f"{engine.url}/api/chat", {"model": "smol", "messages": MESSAGES})


def test_the_app_s_spans_and_ours_are_each_other_s_parents(app, traced):
    with app.span("handler"), meshtrace.request("answer"), meshtrace.tool("rates"):
        trace.get_current_span().set_attribute("bank", "north")
        with app.span("query"), meshtrace.assembly():
            pass
    assert app.parents() == [
        ("answer", "handler"),
        ("assembly", "query"),
        ("execute_tool rates", "answer"),
        ("handler", None),
        ("query", "execute_tool rates"),
    ]
    assert [span.attributes["bank"] for span in app.spans() if "rates" in span.name] == ["north"]
    assert "meshtrace.requests" in app.metric_names()


@pytest.mark.parametrize("dialect", DIALECTS)
def test_another_instrumentation_s_agent_becomes_one_request(app, traced, engine, dialect):
    agent, tool, model = DIALECTS[dialect]
    with app.span("advisor") as run:
        run.set_attributes(agent)
        with app.span("their tool") as span:
            time.sleep(0.02)
            with app.span("their call", attributes=model):
                chat(engine)
            span.set_attributes(tool)  # Some say what a span is only at its end.
    entry = traced.one()
    assert (entry["name"], tree(entry)) == ("advisor", [("rates", "advisor"), ("chat smol", "rates")])
    assert 0.02 <= entry["phases_s"]["tool"] <= entry["duration_s"] - 0.05
    assert [pair for pair in app.parents() if pair[0] != "engine_queue"] == [
        ("decode", "their call"),
        ("prefill", "their call"),
        ("their call", "their tool"),
        ("their tool", "advisor"),
    ]
    (ours,) = (span for span in app.spans() if "meshtrace.bottleneck.cause" in span.attributes)
    assert OPERATION not in ours.attributes
    assert ("gen_ai.client.token.usage" in app.metric_names()) == (dialect == "OpenInference")


def test_a_tool_that_both_mark_is_counted_once(app, traced):
    with (
        meshtrace.request("answer"),
        meshtrace.tool("rates"),
        app.span("their tool", attributes=DIALECTS["GenAI"][1]),
    ):
        pass
    assert tree(traced.one()) == [("rates", "answer")]
    assert sum(span.attributes.get(OPERATION) == "execute_tool" for span in app.spans()) == 1


def test_a_call_that_only_another_instrumentation_sees_is_unsplit(app, traced, clock):
    with meshtrace.request(), app.span("their call", attributes=DIALECTS["GenAI"][2]):
        clock.wait(2)
    assert traced.one()["diagnosis"]["phase"] == "model_unsplit"


@pytest.mark.parametrize("order", ["init(); own()", "own(); init()"])
def test_the_app_may_set_its_provider_before_or_after_init(order):
    with OtlpSink() as sink:
        done = run_python(
            f"""
            from opentelemetry import trace
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.trace import TracerProvider, export
            from meshtrace import init, request

            def own():
                trace.set_tracer_provider(TracerProvider())
                trace.get_tracer_provider().add_span_processor(export.BatchSpanProcessor(OTLPSpanExporter()))

            {order}
            with request("answer"), trace.get_tracer("app").start_as_current_span("query"):
                pass
            """,
            **sink.env,
        )
    answer, query = sorted(sink.spans(), key=lambda span: span.name)
    assert (query.trace_id, query.parent_span_id, done.stderr) == (answer.trace_id, answer.span_id, "")
