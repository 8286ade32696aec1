"""A request's exported spans must give the report that its journal line gives."""

import base64
import contextvars
import json
import threading
import time
import urllib.request

import pytest
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import meshtrace
from tests.support.canned_engine import MESSAGES
from tests.support.journals import write
from tests.support.otlp_sink import OtlpSink
from tests.support.real_engines import http
from tests.support.traced import Traced

CHAT = {"model": "smol", "messages": MESSAGES}
CHANGES = ("half the output tokens", "half the prompt tokens", "decode 4x faster", "tools 3x faster")


def a_call_in_a_tool(engine):
    with meshtrace.tool("rates"):
        time.sleep(0.1)
        http(f"{engine.url}/api/chat", CHAT)
        meshtrace.reject("schema")


def a_slow_reader_of_an_engine(engine):
    with urllib.request.urlopen(f"{engine.url}/api/chat", json.dumps(CHAT).encode()) as reply:
        for _ in reply:
            time.sleep(0.004)


def a_slow_reader_of_a_model_in_the_process(_):
    @meshtrace.model_call("local")
    def generate():
        for token in range(4):
            time.sleep(0.005)
            yield token

    for _ in generate():
        time.sleep(0.01)


def a_slow_reader_of_a_tool(_):
    @meshtrace.tool
    def pages():
        for page in range(3):
            time.sleep(0.005)
            yield page

    for _ in pages():
        time.sleep(0.01)


def a_call_split_by_markers(_):
    with meshtrace.model_call("local") as call:
        with meshtrace.prefill():
            time.sleep(0.01)
        with meshtrace.decode():
            for _ in range(4):
                call.token()
                time.sleep(0.005)
        time.sleep(0.01)


def work_that_nothing_waits_for(engine):
    began, release = threading.Event(), threading.Event()

    @meshtrace.tool
    def audit():
        began.set()
        release.wait(30)

    thread = threading.Thread(target=contextvars.copy_context().run, args=(audit,))
    thread.start()
    began.wait(30)
    http(f"{engine.url}/api/chat", CHAT)
    return lambda: (release.set(), thread.join())


def an_agent_in_an_agent(engine):
    with meshtrace.tool("expert"), meshtrace.request("inner"), meshtrace.prompt_prep():
        time.sleep(0.01)
        http(f"{engine.url}/api/chat", CHAT)


def as_a_collector_writes(body):
    exported = MessageToDict(ExportTraceServiceRequest.FromString(body))
    for span in exported["resourceSpans"][0]["scopeSpans"][0]["spans"]:  # OTLP's JSON has ids in hexadecimal.
        span |= {key: base64.b64decode(value).hex() for key, value in span.items() if key.endswith("Id")}
    return exported


def estimates_s(agent):
    return {one["change"]: one["latency_s"]["p50"] for one in agent["what_if"]}


@pytest.mark.parametrize(
    "work",
    [
        a_call_in_a_tool,
        a_slow_reader_of_an_engine,
        a_slow_reader_of_a_model_in_the_process,
        a_slow_reader_of_a_tool,
        a_call_split_by_markers,
        work_that_nothing_waits_for,
        an_agent_in_an_agent,
    ],
)
def test_spans_give_what_the_journal_gives(as_json, engine, tmp_path, monkeypatch, work):
    with OtlpSink() as sink:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{sink.port}")
        traced = Traced(tmp_path / "journal", bundle="v7")
        with meshtrace.request("answer"):
            afterwards = work(engine)
        if afterwards:
            afterwards()
        assert meshtrace.flush(30)
        meshtrace.shutdown()
    spans = write(tmp_path / "otlp", map(as_a_collector_writes, sink.received["traces"]))
    flags = [word for change in CHANGES for word in ("--what-if", change)]
    (from_spans,) = as_json("report", spans, *flags)["agents"]
    (from_journal,) = as_json("report", traced.path, *flags)["agents"]
    for key in ("name", "outcomes", "typical", "phases", "breakdown", "levers", "warnings", "bundles"):
        assert from_spans[key] == from_journal[key]
    # Only the journal has the size of the KV cache, which a shorter context makes cheaper to read.
    assert estimates_s(from_spans) == pytest.approx(estimates_s(from_journal), rel=0.005)
