"""The two sinks, against local servers that answer as the OTLP specification allows."""

import base64
import logging
import os
import ssl
import subprocess

import grpc
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.resources import Resource

from meshtrace import faults, settings
from meshtrace.diagnosis import assess
from meshtrace.export import names
from meshtrace.export.otlp import sender
from meshtrace.export.otlp.metrics import OtlpMetrics
from meshtrace.export.otlp.traces import OtlpTraces
from meshtrace.export.totals import Totals
from meshtrace.records.events import Trace
from meshtrace.records.timeline import Span, Timeline
from meshtrace.records.verdict import FinishedRequest, SpanIdentity
from tests.support.otlp_sink import OtlpSink, attributes
from tests.support.traced import run_python

BOTH = pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
COUNTER = next(metric for metric in names.METRICS if metric.name == "meshtrace.requests")


def report(name="answer"):
    spans = (Span(name, "request", "other", 0, 10**9), Span("rates", "tool", "tool", 0, 10**9, 0))
    timeline = Timeline(spans)
    return FinishedRequest(
        timeline, assess(timeline, {}), Trace(7, True, (), False), (SpanIdentity(1, None), SpanIdentity(2, 1))
    )


def flush(sink, timeout_s=20):
    return sink.ask_to_flush()(timeout_s)


def count_one(totals):
    totals.add([(COUNTER, ("a",) * len(COUNTER.labels), 1)])


@pytest.fixture
def connect(monkeypatch):
    """Gives a sink for traces, or for these totals."""
    made = []

    def connect(collector, totals=None, **variables):
        for name, value in (collector.env | variables).items():
            monkeypatch.setenv(name, value)
        found, resource = settings.resolve(), Resource({"service.name": "test"})
        made.append(
            OtlpMetrics(found.metrics, resource, "test", totals, list)
            if totals
            else OtlpTraces(found.traces, resource, None)
        )
        return made[-1]

    yield connect
    for sink in made:
        sink.close()


def success(protocol, response):
    body = response.SerializeToString()
    return (lambda _: body) if protocol == "grpc" else (200, {}, body)


def throttle(protocol, seconds):
    def by_grpc(call):
        status = Status(code=grpc.StatusCode.RESOURCE_EXHAUSTED.value[0])
        status.details.add().Pack(RetryInfo(retry_delay={"seconds": seconds}))
        call.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
        call.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "")

    return by_grpc if protocol == "grpc" else (429, {"Retry-After": seconds}, b"")


@BOTH
def test_a_pause_that_the_collector_asks_for_is_kept_even_beyond_the_timeout(connect, protocol):
    with OtlpSink(protocol) as collector:
        collector.script = [throttle(protocol, 3)]
        sink = connect(collector, OTEL_EXPORTER_OTLP_TIMEOUT="2")
        sink.write([report()])
        assert flush(sink)
    (first_s, _), (second_s, _) = collector.attempts
    assert second_s - first_s >= 3 and len(collector.spans()) == 2 and not faults.dropped()


@BOTH
def test_a_collector_that_always_throttles_is_given_up_on(connect, protocol):
    with OtlpSink(protocol) as collector:
        collector.script = [throttle(protocol, 0)] * 20
        sink = connect(collector)
        sink.write([report()])
        assert not flush(sink)
    assert (len(collector.attempts), faults.dropped()) == (6, {"otlp_span": 2})


@BOTH
def test_the_rejected_part_is_counted_and_not_sent_again(connect, protocol, caplog):
    with OtlpSink(protocol) as collector:
        collector.script = [
            success(protocol, ExportTraceServiceResponse(partial_success={"rejected_spans": 1})),
            success(protocol, ExportMetricsServiceResponse(partial_success={"rejected_data_points": 1})),
            success(protocol, ExportTraceServiceResponse(partial_success={"error_message": "a mere hint"})),
        ]
        totals = Totals()
        traces, metrics = connect(collector), connect(collector, totals)
        traces.write([report()])
        count_one(totals)
        assert not flush(traces) and not flush(metrics)
        traces.write([report()])
        assert flush(traces)
    assert (len(collector.attempts), faults.dropped()) == (3, {"otlp_span": 1, "otlp_metric_export": 1})
    assert "rejected a part" in caplog.text


@pytest.mark.parametrize(
    ("protocol", "answer", "problem"),
    [
        ("http/protobuf", (302, {"Location": "/login"}, b""), "HTTP 302"),
        ("http/protobuf", (400, {"Retry-After": 1}, b""), "HTTP 400"),
        ("http/protobuf", (500, {}, b""), "HTTP 500"),
        ("grpc", lambda call: call.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, ""), "RESOURCE_EXHAUSTED"),
        ("grpc", lambda call: call.abort(grpc.StatusCode.UNAUTHENTICATED, ""), "UNAUTHENTICATED"),
    ],
)
def test_a_refusal_is_counted_and_named_and_not_retried(connect, caplog, protocol, answer, problem):
    with OtlpSink(protocol) as collector:
        collector.script = [answer]
        sink = connect(collector)
        sink.write([report()])
        assert not flush(sink)
    assert (len(collector.attempts), faults.dropped()) == (1, {"otlp_span": 2})
    assert [problem in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("protocol", "answer"),
    [
        ("http/protobuf", (503, {"Retry-After": "soon"}, b"")),
        ("grpc", lambda call: call.abort(grpc.StatusCode.UNAVAILABLE, "")),
    ],
)
def test_a_passing_failure_is_retried_in_silence_and_the_next_answer_is_read(
    connect, caplog, protocol, answer
):
    with OtlpSink(protocol) as collector:
        partial = ExportTraceServiceResponse(partial_success={"rejected_spans": 1})
        collector.script = [answer, success(protocol, partial)]
        sink = connect(collector)
        sink.write([report()])
        flush(sink)
    assert (len(collector.spans()), faults.dropped()) == (2, {"otlp_span": 1})
    logging.getLogger("opentelemetry.exporter.otlp.proto.http.trace_exporter").warning("the app's own")
    assert [record.name.split(".")[0] for record in caplog.records] == ["meshtrace", "opentelemetry"]


@pytest.mark.parametrize(("temporality", "values"), [("delta", [1, 1]), ("cumulative", [1, 2])])
def test_an_export_that_arrived_but_timed_out_does_not_count_twice(connect, temporality, values):
    with OtlpSink() as collector:
        totals, points = Totals(), []
        sink = connect(
            collector,
            totals,
            OTEL_EXPORTER_OTLP_TIMEOUT="1",
            OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE=temporality,
        )
        for collector.delay_s in (30, 0):
            count_one(totals)
            assert flush(sink) == (not collector.delay_s)
            points += collector.points(COUNTER.name)
    assert [point.as_int for point in points] == values and len(collector.attempts) == 2
    first, second = points
    begins_ns = first.time_unix_nano if temporality == "delta" else first.start_time_unix_nano
    assert second.start_time_unix_nano == begins_ns and faults.dropped() == {"otlp_metric_export": 1}


@BOTH
@pytest.mark.parametrize(
    ("name", "value", "warns"),
    [
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "zstd", True),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "none", False),
        ("OTEL_EXPORTER_OTLP_TRACES_COMPRESSION", "GZIP", False),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "10s", True),
        ("OTEL_EXPORTER_OTLP_METRICS_TIMEOUT", "9" * 30, True),
        ("OTEL_EXPORTER_OTLP_INSECURE", "", False),
        ("OTEL_BSP_SCHEDULE_DELAY", "0", True),
        ("OTEL_METRIC_EXPORT_INTERVAL", "-1", True),
    ],
)
def test_a_wrong_variable_gives_one_warning_and_the_default(connect, caplog, protocol, name, value, warns):
    with OtlpSink(protocol) as collector:
        totals = Totals()
        traces, metrics = connect(collector, **{name: value}), connect(collector, totals)
        traces.write([report()])
        count_one(totals)
        assert flush(traces) and flush(metrics)
    assert len(collector.spans()) == 2 and len(collector.points(COUNTER.name)) == 1
    assert [f"{name} is ignored" in message for message in caplog.messages] == [True] * warns


@BOTH
def test_a_collector_that_is_down_is_given_up_on_at_the_timeout(connect, protocol):
    with OtlpSink(protocol) as collector:
        sink = connect(collector, OTEL_EXPORTER_OTLP_TIMEOUT="0.5")
    sink.write([report()])
    assert not flush(sink) and faults.dropped() == {"otlp_span": 2} and not sink.undelivered()


def test_many_spans_go_out_in_batches_and_all_arrive(connect):
    with OtlpSink() as collector:
        sink = connect(collector)
        sink.write([report()] * 600)
        assert flush(sink)
    assert len(collector.spans()) == 1200 and 3 <= len(collector.attempts) <= 4


def test_a_wrong_limit_does_not_stop_the_import():
    source = "import os, meshtrace.export.otlp.traces; print(os.environ['OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT'])"
    done = run_python(source, OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT="many")
    assert done.stdout == "many\n" and "is ignored" in done.stderr


def test_a_grpc_name_is_an_endpoint(connect):
    with OtlpSink("grpc") as collector:
        collector.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"dns:///127.0.0.1:{collector.port}"}
        sink = connect(collector, OTEL_EXPORTER_OTLP_INSECURE="true")
        sink.write([report()])
        assert flush(sink)
    assert len(collector.spans()) == 2


def test_credentials_reach_the_collector_and_no_log(connect, caplog):
    with OtlpSink() as collector:
        collector.status = 401
        collector.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://me:s%65cret@127.0.0.1:{collector.port}"}
        sink = connect(collector, OTEL_EXPORTER_OTLP_HEADERS="x-team=a%20b,malformed secret")
        sink.write([report()])
        flush(sink)
    ((_, headers),) = collector.attempts
    assert (
        base64.b64decode(headers["Authorization"].split()[1]) == b"me:secret" and headers["x-team"] == "a b"
    )
    assert "HTTP 401" in caplog.text and "cret" not in caplog.text


def test_a_netrc_file_does_not_replace_the_token(connect, tmp_path):
    (tmp_path / "netrc").write_text("default login me password secret")
    with OtlpSink() as collector:
        sink = connect(collector, NETRC=str(tmp_path / "netrc"), OTEL_EXPORTER_OTLP_HEADERS="authorization=t")
        sink.write([report()])
        assert flush(sink)
    assert collector.attempts[0][1]["Authorization"] == "t"


@pytest.mark.parametrize(
    "variable", ["OTEL_EXPORTER_OTLP_CERTIFICATE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"]
)
def test_a_private_authority_is_trusted_once_it_is_named(monkeypatch, tmp_path, variable):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    with OtlpSink(tls=tls) as collector:
        target = settings.resolve(env=collector.env).traces
        assert sender.problem_with(target) == "SSLError"
        if variable.startswith("OTEL"):  # It comes before the other two.
            monkeypatch.setenv("REQUESTS_CA_BUNDLE", os.devnull)
        monkeypatch.setenv(variable, str(certificate))
        assert sender.problem_with(target) == ""


def test_one_request_s_bad_data_costs_no_other(connect, monkeypatch):
    monkeypatch.setattr(faults, "strict", False)
    with OtlpSink() as collector:
        sink = connect(collector)
        sink.write([report("caf\udce9"), report()._replace(identities=()), report("sound")])
        assert flush(sink)
    roots = [span for span in collector.spans() if not span.parent_span_id]
    assert [(span.name, attributes(span)[names.AGENT]) for span in roots] == [("caf?",) * 2, ("sound",) * 2]
