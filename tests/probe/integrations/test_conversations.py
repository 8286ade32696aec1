import asyncio
import uuid

import pytest
from fastapi import FastAPI, WebSocket
from fastapi.testclient import TestClient

import meshtrace
from tests.support.canned_engine import Answer, recorded
from tests.support.otlp_sink import OtlpSink
from tests.support.real_engines import http
from tests.support.scrapes import scrape, until
from tests.support.traced import Traced, calls


def test_a_session_is_on_the_span_and_in_the_journal_and_is_never_a_label(tmp_path, monkeypatch):
    session = uuid.uuid4()
    with OtlpSink() as sink:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{sink.port}")
        traced = Traced(tmp_path / "journal")
        with meshtrace.request("answer", session=session):
            pass
        meshtrace.request("answer", session="second")(lambda: None)()
        assert [entry["session"] for entry in traced.all()] == [str(session), "second"]
    assert "gen_ai.conversation.id" in repr(sink.spans()[0]) and str(session) in repr(sink.spans()[0])
    assert str(session) not in scrape().text


async def answer(socket):
    for _ in range(3):
        with meshtrace.model_call("tiny") as call:
            await asyncio.sleep(0.01)
            call.token()
    await socket.send_text("done")


async def in_the_reader(socket):
    async for text in socket.iter_text():
        await (socket.send_text("pong") if text == "ping" else answer(socket))


async def in_a_task_of_its_own(socket):
    tasks = []
    async for text in socket.iter_text():
        tasks.append(asyncio.create_task(socket.send_text("pong") if text == "ping" else answer(socket)))


async def through_a_queue(socket):
    queue = asyncio.Queue()

    async def work():
        while True:
            await (socket.send_text("pong") if await queue.get() == "ping" else answer(socket))

    worker = asyncio.create_task(work())
    async for text in socket.iter_text():
        queue.put_nowait(text)
    worker.cancel()


def chat(handler):
    app = FastAPI()

    @app.websocket("/chat/{room}")
    async def serve(socket: WebSocket):
        await socket.accept()
        await handler(socket)

    return TestClient(app).websocket_connect("/chat/7")


@pytest.mark.parametrize("handler", [in_the_reader, in_a_task_of_its_own, through_a_queue])
def test_a_websocket_turn_is_one_request_and_a_ping_is_none(traced, handler):
    with chat(handler) as socket:
        for text in ("ping", "first", "ping", "second"):
            socket.send_text(text)
            socket.receive_text()
    entries = until(lambda: len(found := traced.all()) >= 2 and found)
    assert [(one["name"], one["outcome"], len(calls(one))) for one in entries] == [
        ("/chat/{room}", "accepted", 3)
    ] * 2
    assert len({entry["connection"] for entry in entries}) == 1


def test_the_app_s_own_marker_names_a_turn_and_gives_its_session(traced):
    async def marked(socket):
        async for _ in socket.iter_text():
            with meshtrace.request("advisor", session="s1"):
                await answer(socket)

    with chat(marked) as socket:
        socket.send_text("first")
        socket.receive_text()
    assert [(one["name"], one["session"]) for one in traced.all()] == [("advisor", "s1")]


def test_the_report_shows_turns_tokens_and_the_slowest_requests(engine, traced, clock, as_json, command):
    for turn in range(1, 7):
        for session in ("a", "b"):
            engine.answers = [Answer(recorded("ollama-chat.json", prompt_eval_count=100 * turn))]
            with meshtrace.request("answer", session=session):
                http(f"{engine.url}/api/chat", {"model": "smol"})
                clock.wait(turn)
    slowest = traced.all()[-1]["trace_id"]
    (agent,) = as_json("report", traced.path)["agents"]
    rows = [
        (one["last_turn"], one["requests"], round(one["p50_s"]), one["p50_prompt_tokens"])
        for one in agent["turns"]
    ]
    assert rows == [(1, 2, 1, 100), (2, 2, 2, 200), (3, 2, 3, 300), (4, 2, 4, 400), (8, 4, 5, 500)]
    assert (agent["tokens"]["input"], agent["tokens"]["calls"]) == (4200, 12)
    assert slowest in [one["trace_id"] for one in agent["slowest"][:2]]
    output = command("report", traced.path, "--html", traced.path.with_suffix(".html"))
    for shown in (output, traced.path.with_suffix(".html").read_text()):
        assert slowest in shown and "5 to 8" in shown and "Tokens: 4,200 in" in shown
