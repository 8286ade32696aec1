"""Makes each function of meshtrace fail in turn, under an app that uses all of it."""

import asyncio
import contextlib
import http.client
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import httpx
import pytest
from opentelemetry import context

import meshtrace
from meshtrace import faults
from tests.support.canned_engine import Answer, recorded
from tests.support.scrapes import scrape
from tests.support.traced import Traced

PACKAGE = str(Path(meshtrace.__file__).parent)
BODY = b'{"model": "smol"}'
# These files hold the app's own call, so nothing can stand above them. They hand all work to guarded code.
PASSAGES = (
    "markers",
    "wrappers",
    "admit",
    "wsgi",
    "threads",
    "dns_hook",
    "httpx_tap",
    "http_client_tap",
    "aiohttp_tap",
)
# These only store or fetch a value, for each token or chunk, where a guard would double the cost.
STAMPS = (("calls", "token"), ("http_calls", "asking"), ("steps", "__init__"), ("patches", "argument"))
STAMPS += (("notes", "get"), ("notes", "set"), ("notes", "pop"))

# Putting the context back is the first thing that these do. A planted failure comes even before that.
RESTORERS = (("context", "leave"), ("steps", "suspend"), ("steps", "finish"))


class BugError(Exception):
    pass


@meshtrace.tool
def rates(years):
    threading.Event().wait(0.001)
    return years


@meshtrace.model_call("tiny")
def tokens():
    yield from "ab"


def app(engine, client):
    def stream():
        with meshtrace.assembly():
            yield 1

    async def fetch():
        async with (
            aiohttp.ClientSession() as session,
            session.post(f"{engine.url}/api/chat", data=BODY) as response,
        ):
            return await response.read()

    def serve(environ, start_response):
        start_response("200 OK", [])
        yield from map(str.encode, tokens())

    results = [list(meshtrace.WSGIMiddleware(serve)({"HTTP_X_REQUEST_START": "1"}, lambda *_: None))]
    with meshtrace.request(), meshtrace.admit(threading.Lock()), ThreadPoolExecutor(1) as pool:
        results += [rates(5), pool.submit(int, "3").result(), list(stream()), asyncio.run(fetch())]
        with (
            contextlib.suppress(KeyError),
            meshtrace.model_call("tiny", weight_bytes=1, device="cpu") as call,
        ):
            call.token()
            raise KeyError
        results.append(client.post(f"{engine.url}/api/chat", content=BODY).content)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", engine.server_port)) as connection:
            connection.request("POST", "/api/chat", BODY)
            results.append(connection.getresponse().read())
        meshtrace.useful()
        meshtrace.reject("schema")
    return results


@contextlib.contextmanager
def watching(on_call):
    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            on_call(frame)

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def does_work(frame):
    code, file = frame.f_code, Path(frame.f_code.co_filename).stem
    is_guard = "contain" in code.co_names or file == "faults"
    return not (is_guard or file in PASSAGES or (file, code.co_name) in STAMPS)


def test_a_failure_in_any_function_never_reaches_the_app(engine, traced, monkeypatch, caplog):
    monkeypatch.setattr(faults, "strict", False)
    engine.responder = lambda *_: Answer(recorded("ollama-chat.json"), wait_s=0)
    client, seen, escaped, leaked = httpx.Client(verify=False), {}, [], []
    with watching(lambda frame: does_work(frame) and seen.setdefault(frame.f_code)):
        expected = app(engine, client)
    assert len(seen) > 40

    for code in seen:

        def fail(frame, code=code):
            if frame.f_code is code:
                raise BugError

        place = Path(code.co_filename).stem, code.co_name
        try:
            with watching(fail):
                assert app(engine, client) == expected
        except BugError:
            escaped.append(place)
        if context.get_current():  # The thread's later requests would all join that span's trace.
            leaked.append(place)
            context.attach(context.Context())
    assert escaped == []
    assert [place for place in leaked if place not in RESTORERS] == []
    assert faults.dropped()["internal_error"] > 40
    ours = [record.getMessage() for record in caplog.records if record.name == "meshtrace"]
    assert len(ours) == len(set(ours))


@pytest.mark.parametrize(
    "target",
    [
        "analyser.explainer.conclude",
        "discovery.service.Discovery.catch_up",
        "export.journal.Journal._line",
        "export.console.lines",
    ],
)
def test_a_failure_in_the_analyser_is_counted_and_logged_once_and_it_goes_on(
    tmp_path, monkeypatch, caplog, target
):
    monkeypatch.setattr(faults, "strict", False)
    traced = Traced(tmp_path / "journal", console=True)
    with monkeypatch.context() as broken:
        broken.setattr(f"meshtrace.{target}", None)
        for _ in range(2):
            meshtrace.request("broken")(lambda: None)()
            meshtrace.flush()
    meshtrace.request("mended")(lambda: None)()
    assert traced.all()[-1]["name"] == "mended"
    assert (scrape().value("meshtrace_requests_total"), len(caplog.records)) == (3, 1)
    assert scrape().value("meshtrace_dropped_total", reason="internal_error") == 2


def test_in_the_tests_the_same_guard_raises():
    with pytest.raises(ZeroDivisionError):
        faults.guarded(lambda: 1 / 0)()
    faults.reset()
