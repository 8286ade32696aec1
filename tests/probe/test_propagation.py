import asyncio
import json
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import httpx
import pytest
import requests
import urllib3
from opentelemetry import propagate
from opentelemetry.sdk.trace import TracerProvider

import meshtrace
from meshtrace.settings import SettingError
from tests.support import clients
from tests.support.real_engines import free_port, serving
from tests.support.scrapes import until
from tests.support.traced import ROOT, Traced, calls, read_journal

THEIRS = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


async def with_aiohttp(url, headers):
    async with aiohttp.ClientSession() as session, session.get(url, headers=headers) as reply:
        await reply.read()


async def with_httpx(url, headers):
    async with httpx.AsyncClient(verify=False, follow_redirects=True) as client:
        await client.get(url, headers=headers)


def with_urllib(url, headers):
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers)) as reply:
        reply.read()


def with_urllib3(url, headers):
    with urllib3.PoolManager() as pool:
        pool.request("GET", url, headers=headers)


GETS = {
    "httpx": lambda url, headers: httpx.get(url, headers=headers, follow_redirects=True, verify=False),
    "httpx_async": lambda *asked: asyncio.run(with_httpx(*asked)),
    "aiohttp": lambda *asked: asyncio.run(with_aiohttp(*asked)),
    "requests": lambda url, headers: requests.get(url, headers=headers),
    "urllib3": with_urllib3,
    "urllib": with_urllib,
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append({one: self.headers.get_all(one) for one in ("traceparent", "tracestate")})
        self.send_response_only(302 if self.server.redirect else 200)
        self.send_header("Location", self.server.redirect or "/")
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.fixture
def services():
    started = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    for server in started:
        server.seen, server.redirect, server.name = [], None, f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
    yield started
    for server in started:
        server.shutdown()
        server.server_close()


@pytest.fixture
def propagating(monkeypatch, tmp_path):
    def start(hosts):
        monkeypatch.setenv("MESHTRACE_PROPAGATE", hosts)
        return Traced(tmp_path / "outer.jsonl")

    return start


def sent_ids(entry):
    return [span.get("sent_span_id") for span in entry["spans"] if span["kind"] == "dependency"]


@pytest.mark.parametrize("client", GETS)
def test_a_named_host_gets_the_trace_and_the_host_that_it_redirects_to_does_not(
    services, propagating, client
):
    ours, other = services
    ours.redirect, traced, headers = f"http://{other.name}/", propagating(ours.name), {"Accept": "*/*"}
    with meshtrace.request():
        GETS[client](f"http://{ours.name}/", headers)
    entry = traced.one()
    span_id, after_the_redirect = sent_ids(entry)
    expected = {"traceparent": [f"00-{entry['trace_id']}-{span_id}-01"], "tracestate": ["meshtrace=1"]}
    assert (ours.seen, other.seen) == ([expected], [{"traceparent": None, "tracestate": None}])
    assert (after_the_redirect, headers) == (None, {"Accept": "*/*"})


@pytest.mark.parametrize("client", GETS)
def test_headers_that_are_there_stay_and_their_span_is_recorded(services, propagating, client):
    traced = propagating("127.0.0.1")
    with meshtrace.request():
        GETS[client](f"http://{services[0].name}/", {"TraceParent": THEIRS, "TraceState": "a=b"})
    assert services[0].seen == [{"traceparent": [THEIRS], "tracestate": ["a=b"]}]
    assert sent_ids(traced.one()) == ["b7ad6b7169203331"]


@pytest.mark.parametrize("client", ["httpx", "httpx2", "requests", "http_client", "aiohttp", "openai"])
def test_a_service_that_speaks_a_model_s_api_gets_the_trace_too(engine, propagating, client):
    traced = propagating("127.0.0.1")
    clients.ask(client, engine.url, clients.COMPATIBLE, stream=False)
    entry = traced.one()
    header = f"00-{entry['trace_id']}-{calls(entry)[0]['sent_span_id']}-01"
    assert ("traceparent", header) in engine.received[0][1]


@pytest.mark.parametrize(
    ("hosts", "is_sent"),
    [("", False), ("LocalHost", True), ("a, localhost", True), ("localhost:1", False), ("*.localhost", False),
     ("local", False), ("127.0.0.1", False), ("[::1]:80", False)],
)  # fmt: skip
def test_a_host_is_matched_as_the_url_has_it(services, propagating, hosts, is_sent):
    propagating(hosts)
    with meshtrace.request():
        with_urllib(f"http://localhost:{services[0].server_port}/", {})
    assert bool(services[0].seen[0]["traceparent"]) == is_sent


@pytest.mark.parametrize("hosts", ["*", "true", "http://search:8000", "search:http", "me:secret@search"])
def test_what_is_no_host_is_refused(propagating, hosts):
    with pytest.raises(SettingError, match="MESHTRACE_PROPAGATE must be the hosts") as refusal:
        propagating(hosts)
    assert "secret" not in str(refusal.value)


def test_the_called_service_continues_the_trace_and_counts_a_route_that_calls_no_model(propagating, tmp_path):
    source = """if True:
        import sys, meshtrace, wsgiref.simple_server
        meshtrace.init(journal=sys.argv[2])
        def app(environ, start_response):
            start_response("200 OK", [])
            return [b"{}"]
        traced = meshtrace.WSGIMiddleware(app)
        wsgiref.simple_server.make_server("127.0.0.1", int(sys.argv[1]), traced).serve_forever()
    """
    port, journal = free_port(), tmp_path / "inner.jsonl"
    url = f"http://127.0.0.1:{port}/"
    with serving(
        [sys.executable, "-c", source, port, journal], url, {"MESHTRACE_ANALYSIS": "thread"}, cwd=ROOT
    ):
        with_urllib(url, {"traceparent": THEIRS})  # A gateway's health check.
        traced = propagating(f"127.0.0.1:{port}")
        with meshtrace.request("chat"), meshtrace.tool("search"):
            with_urllib(url, {})
        (inner,) = until(lambda: journal.read_text().endswith("\n") and read_journal(journal), 30)
    outer = traced.one()
    assert (inner["trace_id"], [inner["parent_span_id"]]) == (outer["trace_id"], sent_ids(outer))
    assert inner["has_traced_caller"] and "has_traced_caller" not in json.dumps(outer)


def test_under_another_server_s_instrumentation_the_caller_s_span_is_recorded(traced):
    tracer = TracerProvider().get_tracer("a server")
    with tracer.start_as_current_span("POST", propagate.extract({"traceparent": THEIRS})):  # noqa: SIM117
        with tracer.start_as_current_span("handler"), meshtrace.request():
            pass
    entry = traced.one()
    assert f"00-{entry['trace_id']}-{entry['parent_span_id']}-01" == THEIRS


def test_a_framework_s_run_in_a_tool_is_a_sub_agent_and_its_inner_runs_are_not(traced):
    from meshtrace.probe.integrations import frameworks

    def run(name, work):
        return frameworks.run(lambda *_: name)(work, None, (), {})

    def ask():
        with meshtrace.tool("ask"):
            run("researcher", lambda: run("a chain", lambda: None))

    run("lead", ask)
    spans = [(span["name"], span["kind"], span["parent"]) for span in traced.one()["spans"]]
    assert spans == [("lead", "request", None), ("ask", "tool", 0), ("researcher", "request", 1)]
