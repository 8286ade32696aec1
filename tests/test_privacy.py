import asyncio
import contextlib
import http.client
import json
import logging
import re
import threading
import time
from urllib.parse import urlsplit

import aiohttp
import httpx
import pytest
import requests
from opentelemetry import trace

import meshtrace
from meshtrace import faults
from tests.support import real_engines
from tests.support.canaries import CANARY, Canaries
from tests.support.canned_engine import Answer, recorded
from tests.support.otlp_sink import OtlpSink
from tests.support.proxied import proxy
from tests.support.scrapes import scrape, until
from tests.support.traced import Traced, calls

CASES = 30


def with_httpx(url, case):
    httpx.post(url, content=case.body, headers=case.headers, verify=False)


def with_requests(url, case):
    requests.post(url, case.body, headers=case.headers)


def with_aiohttp(url, case):
    async def main():
        headers = {name: value for name, value in case.headers.items() if name != "Authorization"}
        async with aiohttp.request("POST", url, data=case.body, headers=headers) as reply:
            await reply.read()

    asyncio.run(main())


def with_http_client(url, case):
    """In pieces, as a file or a generator is sent."""
    pieces = (case.body[at : at + 100_000] for at in range(0, len(case.body), 100_000))
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", urlsplit(url).port)) as connection:
        connection.request("POST", case.target, pieces, case.headers | {"Content-Length": len(case.body)})
        connection.getresponse().read()


def send_cases(canaries, engine, url, send):
    for number in range(CASES):
        case = canaries.case(huge=number % 15 == 7)
        engine.responder = lambda *_, answer=case.answer: answer
        send(url.replace("//", f"//{case.userinfo}@") + case.target, case)
        yield


def assert_none_in(**outputs):
    assert all("smol" in text for text in outputs.values())
    assert {name: re.findall(f".{{0,40}}{CANARY}.{{0,40}}", text)[:3] for name, text in outputs.items()} == {
        name: [] for name in outputs
    }


@pytest.fixture
def sink(monkeypatch):
    with OtlpSink() as receiver:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{receiver.port}")
        yield receiver
        meshtrace.shutdown()


@pytest.mark.filterwarnings("ignore:Sending a large body")
@pytest.mark.parametrize("send", [with_httpx, with_requests, with_aiohttp, with_http_client])
def test_no_string_of_a_request_or_a_reply_reaches_an_app_s_outputs(
    engine, sink, tmp_path, capfd, caplog, send
):
    traced, canaries = Traced(tmp_path / "journal", console=True), Canaries(send.__name__)
    sending = send_cases(canaries, engine, engine.url, send)

    def route(environ, start_response):
        next(sending), next(sending)
        requests.get(
            f"{engine.url}/{canaries.text('path')}?{canaries.text('query')}", headers=canaries.headers()
        )
        start_response(f"200 {canaries.text('reason')}", list(canaries.headers().items()))
        return [canaries.text("page").encode()]

    for _ in range(CASES // 3):
        environ = {key: canaries.text(key) for key in ("REQUEST_METHOD", "PATH_INFO", "QUERY_STRING")}
        for header in (*canaries.headers(), "host", "user_agent", "traceparent", "x_request_start"):
            environ[f"HTTP_{header.upper()}"] = canaries.text(header)
        meshtrace.WSGIMiddleware(route)(environ, lambda *_: None)
        next(sending)  # Outside any request, a call names one.

    assert sum(len(calls(entry)) for entry in traced.all()) > CASES * 2 // 3  # Some are no model calls.
    assert_none_in(
        journal=traced.path.read_text(),
        console=capfd.readouterr().err + caplog.text,
        metrics=scrape().text,
        spans=repr(sink.received["traces"]),
        pushed_metrics=repr(sink.received["metrics"]),
    )


def test_no_string_of_a_request_or_a_reply_reaches_the_proxy_s_outputs(engine, sink, tmp_path):
    with proxy(engine.url, tmp_path / "journal") as running:
        list(send_cases(Canaries("proxy"), engine, running.url, with_httpx))
        running.entries(1)
        pages = [
            real_engines.http(f"{running.url}/meshtrace/{page}").decode() for page in ("metrics", "live")
        ]
        running.process.terminate()
        running.process.wait()
    assert_none_in(journal=running.journal.read_text(), pages="".join(pages), pushed=repr(sink.received))


def test_a_call_in_flight_is_not_named_after_a_tool_s_argument(engine, traced):
    used = {"role": "assistant", "content": [{"type": "tool_use", "input": {"model": CANARY}}]}
    engine.answers = [Answer(recorded("llama-v1-messages.stream"), hold=(hold := threading.Event()))]
    body = {"messages": [used], "model": "smol", "stream": True}
    caller = threading.Thread(target=requests.post, args=[f"{engine.url}/v1/messages"], kwargs={"json": body})
    caller.start()
    (waiting,) = until(
        lambda: [one for one in scrape().matching("meshtrace_requests_in_flight") if one.value]
    )
    hold.set()
    caller.join()
    assert waiting.labels["agent"] == traced.one()["name"] == "chat smol"


@pytest.mark.parametrize("own_bug", [False, True])
def test_no_argument_local_or_error_message_reaches_an_output(
    engine, tmp_path, monkeypatch, capsys, caplog, own_bug
):
    caplog.set_level(logging.DEBUG, "meshtrace")
    asked = {"name": CANARY, "arguments": {"name": CANARY}}
    engine.answers = [
        Answer(recorded("ollama-chat.stream").replace(b"Ban", CANARY.encode())),
        Answer(json.dumps({"message": {"tool_calls": [{"function": asked}]}, "done": True}).encode()),
        Answer(b'{"error":"%s"}' % CANARY.encode(), status=500),
    ]
    if own_bug:
        monkeypatch.setattr(faults, "strict", False)
        monkeypatch.setattr("meshtrace.protocols.request_body.parse_value", int)

    @meshtrace.tool
    def look_up(secret):
        trace.get_current_span().record_exception(KeyError(secret))
        raise ValueError(secret)

    def think(secret):
        local = [secret]
        time.sleep(0.6)
        return local

    with OtlpSink() as sink:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{sink.port}")
        traced = Traced(tmp_path / "journal", console=True)
        url = f"{engine.url.replace('//', f'//user:{CANARY}@')}/{CANARY}/api/chat?key={CANARY}"
        with contextlib.suppress(ValueError), meshtrace.request():
            for _ in range(3):
                body = {"model": "smol", "messages": [{"role": "tool", "content": CANARY}]}
                httpx.post(url, json=body, headers={"X-Api-Key": CANARY}, verify=False)
            httpx.get(f"{engine.url}/{CANARY}?q={CANARY}", verify=False)
            think(CANARY)
            look_up(CANARY)
        meshtrace.flush()
    ours = [record.getMessage() for record in caplog.records if record.name == "meshtrace"]
    outputs = [
        scrape().text,
        repr(sink.received),
        *([*ours] if own_bug else [traced.path.read_text(), capsys.readouterr().err]),
    ]
    assert len(outputs) >= 3 and all(outputs)
    assert own_bug or ("think (" in outputs[2] and "unknown tool" in outputs[2])
    assert CANARY not in "".join(outputs)
