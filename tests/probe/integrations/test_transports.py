"""An httpx client with a transport of the app's own."""

import asyncio
import time

import httpx
import httpx2
import pytest

import meshtrace
from tests.support.canned_engine import MESSAGES, recorded
from tests.support.real_engines import http
from tests.support.traced import calls

BODY = {"model": "smol", "messages": MESSAGES}

pytestmark = pytest.mark.parametrize("library", [httpx, httpx2], ids=["httpx", "httpx2"])


def transport(library, handle):
    async def handle_async(_, request):
        return handle(request)

    methods = {"handle_request": lambda _, request: handle(request), "handle_async_request": handle_async}
    return type("Own", (library.BaseTransport, library.AsyncBaseTransport), methods)()


def post(library, own, url, asynchronous=False):
    async def send():
        return await library.AsyncClient(transport=own).post(url, json=BODY)

    return asyncio.run(send()) if asynchronous else library.Client(transport=own).post(url, json=BODY)


@pytest.fixture
def url(engine):
    return f"{engine.url}/api/chat"


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("read_already", [False, True])
def test_each_call_is_recorded_from_its_start(traced, library, url, read_already, asynchronous):
    reply = recorded("ollama-chat.json")

    def handle(_):
        time.sleep(0.05)
        return library.Response(
            200, **{"content": reply} if read_already else {"stream": library.ByteStream(reply)}
        )

    own = transport(library, handle)
    assert [post(library, own, url, asynchronous).content for _ in range(2)] == [reply] * 2
    entries = traced.all()
    assert [calls(entry)[0]["call"]["split"] for entry in entries] == ["engine"] * 2
    assert all(entry["duration_s"] >= 0.05 for entry in entries)


def test_its_error_reaches_the_app_and_is_recorded(traced, library, url):
    def refuse(_):
        raise library.ConnectError("no")

    own = transport(library, refuse)
    for _ in range(2):
        with pytest.raises(library.ConnectError):
            post(library, own, url)
    assert [entry["outcome"] for entry in traced.all()] == ["error"] * 2


def test_one_that_sends_through_a_tapped_library_makes_one_call(traced, library, url):
    own = transport(library, lambda _: library.Response(200, content=http(url, BODY)))
    with meshtrace.request():
        for _ in range(2):
            post(library, own, url)
    assert len(calls(traced.one())) == 2


def test_one_that_only_sometimes_sends_makes_one_call_each_time(traced, library, url):
    sends = iter([False, True, True, False])
    cached = recorded("ollama-chat.json")
    own = transport(
        library, lambda _: library.Response(200, content=http(url, BODY) if next(sends) else cached)
    )
    with meshtrace.request():
        for _ in range(4):
            post(library, own, url)
    assert len(calls(traced.one())) == 4
