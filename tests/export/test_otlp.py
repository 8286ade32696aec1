import random
import time

import pytest

import meshtrace
from meshtrace import faults
from meshtrace.export import names
from meshtrace.export.otlp import traces
from tests.support.canned_engine import MESSAGES
from tests.support.otlp_sink import OtlpSink, attributes
from tests.support.real_engines import free_port, http
from tests.support.scrapes import scrape
from tests.support.traced import Traced, run_python


def point_at(monkeypatch, sink, **more):
    for name, value in (sink.env | more).items():
        monkeypatch.setenv(name, value)


def answer(engine):
    with meshtrace.request("answer"):
        with meshtrace.tool("rates"):
            time.sleep(0.6)
        http(f"{engine.url}/api/chat", {"model": "smol", "messages": MESSAGES})


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_the_span_tree_and_the_verdict_arrive(engine, tmp_path, monkeypatch, protocol):
    with OtlpSink(protocol) as sink:
        point_at(monkeypatch, sink)
        traced = Traced(tmp_path / "journal", bundle="v7")
        answer(engine)
        assert meshtrace.shutdown()
    entry = traced.one()
    spans = {span.name: span for span in sink.spans()}
    names_by_id = {span.span_id: name for name, span in spans.items()}
    assert {name: names_by_id.get(span.parent_span_id) for name, span in spans.items()} == {
        "answer": None,
        "execute_tool rates": "answer",
        "chat smol": "answer",
        "prefill": "chat smol",
        "decode": "chat smol",
    }
    assert {span.trace_id.hex() for span in spans.values()} == {entry["trace_id"]}
    assert sink.resources()[0].items() >= {"service.name": "test", "meshtrace.bundle": "v7"}.items()

    root = attributes(spans["answer"])
    found = [root[f"meshtrace.bottleneck.{key}"] for key in ("phase", "domain", "cause", "summary")]
    assert found == ["tool", "none", "slow_tool", entry["diagnosis"]["summary"]]
    assert root["meshtrace.evidence.tool_time"] == entry["phases_s"]["tool"]
    call = {"gen_ai.provider.name": "ollama", "gen_ai.usage.output_tokens": 8, "meshtrace.split": "engine"}
    assert attributes(spans["chat smol"]).items() >= call.items()
    assert spans["decode"].end_time_unix_nano - spans["decode"].start_time_unix_nano == 40_000_000

    (bound,) = sink.points("meshtrace.bottleneck.requests")
    assert (bound.as_int, attributes(bound)["cause"]) == (1, "slow_tool")
    (duration,) = sink.points("meshtrace.request.duration")
    assert duration.explicit_bounds[-1] == 600
    assert duration.exemplars[0].trace_id.hex() == entry["trace_id"]


def test_both_routes_give_the_same_series(engine, monkeypatch):
    with OtlpSink() as sink:
        point_at(monkeypatch, sink)
        meshtrace.init()
        answer(engine)
        meshtrace.flush()
        page = scrape()
    compared = 0
    for metric in names.METRICS:
        suffix = "_count" if metric.kind == "histogram" else ""
        scraped = [sorted(one.labels.items()) for one in page.matching(metric.prometheus_name + suffix)]
        pushed = [
            sorted((names.prometheus_label(key), str(value)) for key, value in attributes(point).items())
            for point in sink.points(metric.name)
        ]
        assert sorted(scraped) == sorted(pushed)
        compared += len(pushed)
    assert compared > 15


def test_metrics_and_the_journal_cover_what_traces_leave_out(tmp_path, monkeypatch):
    with OtlpSink() as sink:
        point_at(monkeypatch, sink, OTEL_TRACES_SAMPLER="always_off")
        traced = Traced(tmp_path / "journal")
        with meshtrace.request():
            pass
        assert len(traced.all()) == 1
    assert not sink.spans()
    assert not sink.points("meshtrace.request.duration")[0].exemplars


def test_a_refusing_collector_s_drops_are_counted_and_export_resumes(monkeypatch, caplog):
    with OtlpSink() as sink:
        point_at(monkeypatch, sink)
        meshtrace.init()
        sink.status = 403
        for _ in range(2):
            with meshtrace.request("lost"):
                pass
            assert not meshtrace.flush()
        sink.status = 200
        with meshtrace.request("kept"):
            pass
        assert meshtrace.flush()
    assert [span.name for span in sink.spans()] == ["kept"]
    assert sum(point.as_int for point in sink.points("meshtrace.requests")) == 3
    assert scrape().value("meshtrace_dropped_total", reason="otlp_span") == 2
    assert [record.name for record in caplog.records if record.levelno > 20] == ["meshtrace"] * 2


def test_export_resumes_when_the_collector_restarts(monkeypatch):
    with OtlpSink() as first:
        point_at(monkeypatch, first)
        meshtrace.init()
    with meshtrace.request("during"):
        pass
    assert not meshtrace.flush(0.2)
    with OtlpSink(port=first.port) as second:
        meshtrace.request("after")(lambda: None)()
        assert meshtrace.flush(10)
    # Whether the first is retried depends on the exporter's version. If not, it is counted.
    arrived = [span.name for span in second.spans()]
    assert "after" in arrived and len(arrived) + faults.dropped().get("otlp_span", 0) == 2


def test_a_stalled_collector_holds_up_no_request_and_the_queue_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(traces, "QUEUED_SPANS", 10)
    with OtlpSink() as sink:
        sink.delay_s = 30
        point_at(monkeypatch, sink)
        meshtrace.init()
        with meshtrace.request():
            pass
        assert not meshtrace.flush(0.2)
        for _ in range(50):
            with meshtrace.request() as request:
                pass
        assert request.diagnosis is not None
        assert faults.dropped()["otlp_span"] == 41  # The one that is being sent has its place in the queue.
        assert not meshtrace.shutdown(0.05)


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_the_process_exits_without_waiting_for_a_collector_that_is_down(protocol):
    # Left to the SDK, the exit would wait out this timeout, and the run would be killed first.
    done = run_python(
        "import meshtrace; meshtrace.init(); meshtrace.request(lambda: 0)()",
        timeout=20,
        OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{free_port()}",
        OTEL_EXPORTER_OTLP_PROTOCOL=protocol,
        OTEL_EXPORTER_OTLP_TIMEOUT=120,
    )
    assert "Traceback" not in done.stderr


def test_the_app_s_random_is_neither_used_nor_disturbed(monkeypatch):
    with OtlpSink() as sink:
        point_at(monkeypatch, sink, MESHTRACE_ANALYSIS="process")
        meshtrace.init()
        for _ in range(2):
            random.seed(7)
            with meshtrace.request(), meshtrace.tool("rates"):
                pass
            meshtrace.flush(30)
            assert random.random() == random.Random(7).random()
    assert len({span.trace_id for span in sink.spans()}) == 2
