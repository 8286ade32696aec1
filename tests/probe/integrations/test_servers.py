import asyncio
import time

import pytest
from fastapi import APIRouter, BackgroundTasks, FastAPI, HTTPException
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient

import meshtrace
from meshtrace import probe
from tests.support.traced import Traced, calls, tree, verdict

TRACE_ID = "0af7651916cd43dd8448eb211c80319c"


@meshtrace.model_call("tiny")
def tokens():
    for word in ("a", "b", "c"):
        time.sleep(0.01)
        yield word


@pytest.fixture
def client():
    app, router = FastAPI(), APIRouter()

    @router.get("/ask/{topic}")
    def ask(topic: str):
        if topic in ("busy", "broken"):
            raise HTTPException(429 if topic == "busy" else 500)
        return StreamingResponse(tokens())

    @app.get("/health")
    async def health():
        return "ok"

    @app.get("/later")
    async def later(tasks: BackgroundTasks):
        tasks.add_task(lambda: list(tokens()))

    @app.get("/own")
    async def own():
        async with meshtrace.request("advisor") as request, meshtrace.tool("rates"):
            await asyncio.sleep(0.2)
        return request.diagnosis.cause

    app.include_router(router, prefix="/v2")
    return TestClient(app)


def test_a_streamed_response_is_one_request_under_its_route_s_template(client, traced):
    assert (
        client.get("/v2/ask/tax", headers={"traceparent": f"00-{TRACE_ID}-b7ad6b7169203331-01"}).text == "abc"
    )
    entry = traced.one()
    assert (entry["name"], entry["trace_id"], entry["outcome"]) == ("/v2/ask/{topic}", TRACE_ID, "accepted")
    assert calls(entry)[0]["call"]["output_tokens"] == 3
    assert entry["first_useful_s"] <= entry["duration_s"] - 0.02


def test_routes_that_call_no_model_are_left_out(client, traced):
    assert [client.get(path).status_code for path in ("/health", "/missing", "/later")] == [200, 404, 200]
    assert [entry["name"] for entry in traced.all()] == ["text_completion tiny"]  # The background task's own.


def test_health_checks_never_reach_the_queue(client, traced):
    client.get("/health", headers={"X-Request-Start": f"t={time.time() - 1}"})
    assert probe.running.reporter.channel.requests_sent == 0


def test_a_model_route_s_refusals_count(client, traced):
    for topic in ("tax", "busy", "broken"):
        client.get(f"/v2/ask/{topic}")
    assert [entry["outcome"] for entry in traced.all()] == ["accepted", "rejected", "error"]


@pytest.mark.parametrize("stamp", ["t={0:.3f}", "{1:.0f}", "t={2:.0f}"])
def test_a_gateway_s_stamp_is_admission(client, traced, stamp):
    began = time.time() - 3
    client.get("/v2/ask/tax", headers={"X-Request-Start": stamp.format(began, began * 1e3, began * 1e6)})
    entry = traced.one()
    assert verdict(entry) == ("admission", "none", "overload")
    assert 2.99 <= entry["phases_s"]["admission"] <= time.time() - began


@pytest.mark.parametrize("stamp", ["soon", "t=nan", "0", "-1", "1e400", "t=9999999999"])
def test_a_stamp_that_cannot_be_right_is_ignored(client, traced, stamp):
    client.get("/v2/ask/tax", headers={"X-Request-Start": stamp})
    assert "admission" not in traced.one()["phases_s"]


def test_the_app_s_own_marker_names_the_request_and_has_its_diagnosis(client, traced):
    assert client.get("/own").json() == "slow_tool"
    entry = traced.one()
    assert (entry["name"], tree(entry)[-1]) == ("advisor", ("rates", "advisor"))


def test_asgi_middleware_by_hand_and_a_client_that_hangs_up(tmp_path):
    traced = Traced(tmp_path / "journal", instrument=False)

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": next(tokens()).encode(), "more_body": True})
        await receive()

    async def hang_up(*_):
        return {"type": "http.disconnect"}

    asyncio.run(
        meshtrace.ASGIMiddleware(app)({"type": "http", "method": "POST", "headers": []}, hang_up, hang_up)
    )
    entry = traced.one()
    assert (entry["name"], entry["outcome"]) == ("POST", "cancelled")


@pytest.mark.parametrize(("read", "outcome"), [(list, "accepted"), (next, "cancelled")])
def test_wsgi_middleware(traced, read, outcome):
    closed = []

    def app(environ, start_response):
        start_response("200 OK", [])
        try:
            yield from map(str.encode, tokens())
        finally:
            closed.append(True)

    environ = {"REQUEST_METHOD": "POST", "HTTP_TRACEPARENT": f"00-{TRACE_ID}-b7ad6b7169203331-01"}
    body = meshtrace.WSGIMiddleware(app)(environ, lambda *_: None)
    read(iter(body))
    with meshtrace.request("next"):
        pass
    body.close()
    entries = {entry["name"]: entry for entry in traced.all()}
    assert (entries["POST"]["outcome"], entries["POST"]["trace_id"], closed) == (outcome, TRACE_ID, [True])
    assert (len(calls(entries["POST"])), tree(entries["next"])) == (1, [])
