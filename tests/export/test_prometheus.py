import socket
import time

import prometheus_client
import pytest

import meshtrace
from meshtrace.export.measurements import MOST_LABEL_VALUES
from meshtrace.hardware import calibration
from meshtrace.records.hardware import Ceilings
from tests.support.otlp_sink import OtlpSink
from tests.support.real_engines import free_port, http
from tests.support.scrapes import Page, scrape, until
from tests.support.traced import Traced


def test_the_page_has_the_table_s_series(tmp_path):
    calibration.save(Ceilings(900e9))
    port = free_port()
    traced = Traced(tmp_path / "journal", prometheus_port=port, bundle="v7")
    with meshtrace.request("answer"):
        with meshtrace.tool("rates"):
            time.sleep(0.3)
        with meshtrace.model_call("tiny", weight_bytes=1e8, device="cpu") as call:
            [(time.sleep(0.002), call.token()) for _ in range(6)]
        meshtrace.reject("schema")
    entry, page = traced.one(), scrape(port)

    verdict = {"agent": "answer", "phase": "tool", "domain": "none", "cause": "slow_tool"}
    assert (
        page.value("meshtrace_requests_total", agent="answer", outcome="rejected", service_name="test") == 1
    )
    assert page.value("meshtrace_request_duration_seconds_bucket", le="600.0") == 1
    assert page.value("meshtrace_cause_seconds_total", **verdict) == pytest.approx(entry["phases_s"]["tool"])
    assert page.value("meshtrace_bottleneck_requests_total", **verdict) == 1
    assert page.value("meshtrace_bottleneck_seconds_total", **verdict) == entry["phases_s"]["tool"]
    assert page.value("meshtrace_phase_duration_seconds_sum") == pytest.approx(entry["duration_s"])
    assert page.value("meshtrace_tool_duration_seconds_count", tool="rates") == 1
    assert page.value("gen_ai_client_token_usage_sum", gen_ai_token_type="output") == 6
    assert page.value("meshtrace_info", version=meshtrace.__version__, bundle="v7") == 1
    assert (
        page.value("meshtrace_bandwidth_ceiling_bytes_per_second", domain="dram", source="measured") == 900e9
    )
    assert 0 < page.value("meshtrace_bandwidth_bytes_per_second", domain="dram", source="derived") <= 5e10
    assert 0 < page.value("meshtrace_memory_used_bytes") < page.value("meshtrace_memory_limit_bytes")
    assert page.value("meshtrace_first_useful_seconds_count") is None  # Nobody could use a rejected answer.
    assert scrape().value("meshtrace_requests_total") is None


def test_exemplars_come_with_openmetrics(tmp_path, monkeypatch):
    port = free_port()
    with OtlpSink() as sink:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"http://127.0.0.1:{sink.port}/v1/traces")
        traced = Traced(tmp_path / "journal", prometheus_port=port)
        meshtrace.request(lambda: None)()
        trace_id = traced.one()["trace_id"]
    page = http(
        f"http://127.0.0.1:{port}/metrics", headers={"Accept": "application/openmetrics-text; version=1.0.0"}
    )
    assert f'# {{trace_id="{trace_id}"}}'.encode() in page


def test_without_a_port_they_join_the_default_registry_until_shutdown(traced):
    meshtrace.request("answer")(lambda: None)()
    meshtrace.flush()
    assert scrape().value("meshtrace_requests_total", agent="answer") == 1
    meshtrace.shutdown()
    assert "meshtrace" not in prometheus_client.generate_latest().decode()


def test_names_stay_text(traced):
    name = 'a"b\\c\n{d} é \udcff'
    meshtrace.request(name)(lambda: None)()
    meshtrace.flush()
    (sample,) = Page(scrape().text).matching("meshtrace_requests_total")
    assert sample.labels["agent"] == name.replace("\udcff", "\\udcff")


def test_label_values_are_bounded(traced):
    with meshtrace.request():
        for number in range(MOST_LABEL_VALUES + 50):
            with meshtrace.tool(f"tool {number}"), meshtrace.model_call(f"model {number}"):
                pass
    meshtrace.flush()
    page = scrape()
    assert len(page.matching("meshtrace_tool_duration_seconds_count")) == MOST_LABEL_VALUES + 1
    assert len(page.matching("gen_ai_client_operation_duration_seconds_count")) == MOST_LABEL_VALUES + 1
    assert page.value("meshtrace_tool_duration_seconds_count", tool="_other") == 50
    assert page.value("meshtrace_dropped_total", reason="label_limit") == 100


def test_a_taken_port_is_named_once_and_taken_when_it_is_free(caplog):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        meshtrace.init(prometheus_port=port)
        meshtrace.request(lambda: None)()
        meshtrace.flush()
    assert [str(port) in record.getMessage() for record in caplog.records] == [True]
    meshtrace.flush()
    assert until(lambda: scrape(port)).value("meshtrace_requests_total") == 1
    meshtrace.shutdown()
    socket.create_server(("127.0.0.1", port)).close()
