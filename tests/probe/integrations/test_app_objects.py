"""The app's own objects hold nothing of ours, and are shared between requests as they are without us."""

import asyncio
import copy
import http.client
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import httpx
import pytest
import requests
from fastapi import FastAPI

import meshtrace
from tests.support.traced import calls

BODY = {"model": "smol", "stream": False}


def twins(value):
    return [copy.deepcopy(value), pickle.loads(pickle.dumps(value))]


def ours_in(value):
    return [name for name, held in vars(value).items() if "meshtrace" in f"{name} {type(held)} {held!r}"]


@pytest.mark.parametrize("kind", ["http", "websocket"])
def test_an_asgi_scope_is_unchanged(traced, kind):
    seen, scope = [], {"type": kind, "method": "GET", "path": "/", "headers": []}

    async def app(scope, receive, send):
        seen.extend(twins(scope))

    asyncio.run(meshtrace.ASGIMiddleware(meshtrace.ASGIMiddleware(app))(dict(scope), None, None))
    assert seen == [scope, scope]


def test_a_wsgi_environ_is_unchanged(traced):
    environ = {"REQUEST_METHOD": "GET", "PATH_INFO": "/"}
    app = meshtrace.WSGIMiddleware(lambda environ, _: twins(environ))
    assert app(dict(environ), None) == [environ, environ]


@pytest.mark.parametrize("change", [dict, lambda scope: scope.update(raw_path=b"/other") or scope])
def test_a_scope_that_middleware_copies_or_rewrites_is_one_request(traced, change):
    app = FastAPI()
    app.get("/ask/{topic}")(meshtrace.tool("rates")(lambda topic: topic))
    server = meshtrace.ASGIMiddleware(lambda scope, receive, send: app(change(scope), receive, send))

    async def main():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(server), base_url="http://app") as client:
            return [(await client.get("/ask/tax")).json() for _ in range(2)]

    assert asyncio.run(main()) == ["tax"] * 2
    assert [entry["name"] for entry in traced.all()] == ["/ask/{topic}"] * 2


def test_an_app_that_a_route_calls_in_its_own_process_has_its_own_request(traced):
    app = FastAPI()
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app")
    app.get("/inner")(meshtrace.tool("of inner")(lambda: 1))

    @app.get("/outer")
    async def outer():
        await client.get("/inner")
        meshtrace.tool("of outer")(lambda: 1)()

    asyncio.run(client.get("/outer"))
    tools = {
        one["name"]: [span["name"] for span in one["spans"] if span["kind"] == "tool"] for one in traced.all()
    }
    assert tools == {"/inner": ["of inner"], "/outer": ["of outer"]}


def test_threads_and_futures_hold_nothing_of_ours(traced):
    seen = []
    with meshtrace.request(), ThreadPoolExecutor(1) as pool:
        thread = threading.Thread(target=lambda: seen.append(ours_in(threading.current_thread())))
        thread.start()
        thread.join()
        future = pool.submit(lambda: ours_in(threading.current_thread()))
        assert [*seen, future.result(), ours_in(future), ours_in(pool)] == [[]] * 4
    assert "run" not in vars(thread)


def test_a_thread_that_cannot_start_is_left_as_it_was(traced, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("can't start new thread")

    with meshtrace.request(), monkeypatch.context() as patch:
        for starter in ("_start_new_thread", "_start_joinable_thread"):  # By Python's version.
            patch.setattr(threading, starter, refuse, raising=False)
        thread = threading.Thread()
        with pytest.raises(RuntimeError):
            thread.start()
    assert "run" not in vars(thread)


def test_a_thread_whose_run_was_replaced_still_works_for_its_request(traced):
    thread = threading.Thread()
    thread.run = own = meshtrace.tool("job")(lambda: None)
    with meshtrace.request():
        thread.start()
        thread.join()
    assert thread.run is own and [span["name"] for span in traced.one()["spans"][1:]] == ["job"]


def test_requests_and_responses_can_be_copied_and_pickled(engine, traced):
    with meshtrace.request():
        for post in (requests.post, httpx.post):
            response = post(f"{engine.url}/api/chat", json=BODY)
            assert [twin.json() for twin in twins(response)] == [response.json()] * 2
            assert [twin.url for twin in twins(response.request)] == [response.request.url] * 2
    assert len(calls(traced.one())) == 2


def test_a_connection_holds_nothing_of_ours_while_it_sends(engine, traced):
    connection = http.client.HTTPConnection("127.0.0.1", engine.server_port)
    with meshtrace.request():
        connection.putrequest("POST", "/api/chat")
        assert ours_in(connection) == [] and copy.deepcopy(connection).port == engine.server_port
        connection.close()


def test_aiohttp_s_response_holds_nothing_of_ours(engine, traced):
    async def main():
        async with (
            aiohttp.ClientSession() as session,
            session.post(f"{engine.url}/api/chat", json=BODY) as reply,
        ):
            await reply.read()
            return ours_in(reply)

    assert asyncio.run(main()) == [] and len(calls(traced.one())) == 1


def test_threads_of_several_requests_that_share_a_session_lose_no_call(engine, traced):
    all_open = threading.Barrier(6)

    def ask():
        for _ in range(3):
            session.post(f"{engine.url}/api/chat", json=BODY)
            all_open.wait(30)  # Every connection is back in the pool, for any thread to take.

    @meshtrace.request("answer")
    def answer(_):
        thread = threading.Thread(target=ask)
        thread.start()
        thread.join()

    with requests.Session() as session, ThreadPoolExecutor(6) as server:
        list(server.map(answer, range(6)))
    assert [(entry["name"], len(calls(entry))) for entry in traced.all()] == [("answer", 3)] * 6
