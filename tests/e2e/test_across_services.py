"""One traced service calls another, with and without OpenTelemetry's own instrumentations."""

import sys

import pytest

from tests.support.real_engines import free_port, serving
from tests.support.scrapes import until
from tests.support.traced import ROOT, read_journal, run_python

PROVIDER = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
trace.set_tracer_provider(TracerProvider())
"""
INNER = f"""{PROVIDER}
import sys, time, fastapi, uvicorn, meshtrace
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
meshtrace.init(service_name="research", journal=sys.argv[2])
app = fastapi.FastAPI()

@app.post("/ask")
@meshtrace.request("researcher")
def ask():
    with meshtrace.tool("query"):
        time.sleep(1)

app.get("/")(lambda: "ready")
FastAPIInstrumentor.instrument_app(app)
uvicorn.run(app, port=int(sys.argv[1]))
"""
INIT = """
import sys, httpx, meshtrace
meshtrace.init(service_name="chat", journal=sys.argv[2])
"""
OFFICIAL = f"""{PROVIDER}
from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor
HTTPXClientInstrumentor().instrument()
"""
ASK = """
with meshtrace.request("chat"), meshtrace.tool("ask_research"):
    httpx.post(sys.argv[1], timeout=60).raise_for_status()
"""


@pytest.fixture(scope="module")
def inner(tmp_path_factory):
    port, journal = free_port(), tmp_path_factory.mktemp("inner") / "journal.jsonl"
    with serving([sys.executable, "-c", INNER, port, journal], f"http://127.0.0.1:{port}/", cwd=ROOT):
        yield f"http://127.0.0.1:{port}/ask", journal


@pytest.mark.parametrize(
    ("start", "hosts"),
    [
        (INIT, "127.0.0.1"),
        (OFFICIAL + INIT, "127.0.0.1"),
        (INIT + OFFICIAL, "127.0.0.1"),
        (INIT + OFFICIAL, ""),
    ],
    ids=["the variable", "both, theirs first", "both, ours first", "theirs alone"],
)
def test_the_inner_verdict_explains_the_outer_wait(inner, tmp_path, as_json, start, hosts):
    (url, inner_journal), journal = inner, tmp_path / "journal.jsonl"
    run_python(start + ASK, url, journal, MESHTRACE_PROPAGATE=hosts)
    (outer,) = read_journal(journal)
    until(lambda: outer["trace_id"] in (text := inner_journal.read_text()) and text.endswith("\n"), 30)
    (served,) = (one for one in read_journal(inner_journal) if one["trace_id"] == outer["trace_id"])
    (call,) = (span for span in outer["spans"] if span["kind"] == "dependency")
    assert (served["parent_span_id"], "has_traced_caller" in served) == (call["sent_span_id"], bool(hosts))

    agents = {one["name"]: one for one in as_json("report", journal, inner_journal)["agents"]}
    (sub_agent,) = agents["chat"]["sub_agents"]
    assert (sub_agent["name"], sub_agent["service"]) == ("researcher", "research")
    assert "slow_tool" in str(sub_agent["verdict"])
