import contextlib
import threading

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import meshtrace
from meshtrace.records.objectives import Objective
from tests.support.canned_engine import Answer, recorded
from tests.support.otlp_sink import OtlpSink, attributes
from tests.support.real_engines import free_port, http
from tests.support.scrapes import Page, scrape, until
from tests.support.traced import Traced, run_python


def fresh_page():
    meshtrace.flush()
    return scrape()


@contextlib.contextmanager
def stuck(engine, ask):
    engine.answers = [Answer(recorded("ollama-chat.stream"), hold=(hold := threading.Event()))]
    (thread := threading.Thread(target=ask)).start()
    try:
        until(lambda: engine.received)
        yield
    finally:
        hold.set()
        thread.join()


@pytest.mark.parametrize("agent", ["answer", "chat smol", "/ask/{topic}"])
def test_a_stuck_request_shows_by_both_routes_and_says_where(engine, monkeypatch, agent):
    def call():
        http(f"{engine.url}/api/chat", {"model": "smol"})

    app = FastAPI()
    app.get("/ask/{topic}")(call)
    ask = {"answer": meshtrace.request("answer")(call), "chat smol": call}
    with OtlpSink() as sink:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{sink.port}")
        meshtrace.init()
        with stuck(engine, ask.get(agent, lambda: TestClient(app).get("/ask/tax"))):
            until(lambda: fresh_page().value("meshtrace_engine_silence_seconds") > 0.3)
            page = fresh_page()
            assert page.value("meshtrace_requests_in_flight", agent=agent) == 1
            assert page.value("meshtrace_oldest_request_age_seconds", agent=agent) > 0.3
            server = engine.url.removeprefix("http://")
            assert page.value("meshtrace_longest_wait_seconds", waits_for="model_call", target=server) > 0.3
            (pushed,) = sink.points("meshtrace.requests_in_flight")
            assert (pushed.as_int, attributes(pushed)["agent"]) == (1, agent)
        page = fresh_page()
    assert [page.value(f"meshtrace_{name}") for name in ("requests_in_flight", "engine_silence_seconds")] == [
        0,
        0,
    ]
    assert 0 < page.value("meshtrace_engine_usual_silence_seconds") < 60
    assert page.value("gen_ai_client_operation_time_to_first_chunk_seconds_count") == 1


def test_a_scrape_adds_up_the_workers_open_requests_and_forgets_a_dead_worker_s():
    done = run_python(
        """
        import os, sys, time, meshtrace
        from tests.support.scrapes import scrape, until
        meshtrace.init(prometheus_port=int(sys.argv[1]))
        if not (child := os.fork()):
            with meshtrace.request("answer"), meshtrace.tool("rates"):
                time.sleep(60)
        with meshtrace.request("answer"):
            until(lambda: scrape(sys.argv[1]).value("meshtrace_requests_in_flight") == 2)
            print(scrape(sys.argv[1]).text)
            os.kill(child, 9)
            until(lambda: scrape(sys.argv[1]).value("meshtrace_requests_in_flight") == 1)
        """,
        free_port(),
    )
    page = Page(done.stdout)
    assert len(page.matching("meshtrace_oldest_request_age_seconds")) == 1
    assert page.value("meshtrace_longest_wait_seconds", waits_for="tool", target="rates") > 0


@pytest.mark.parametrize(
    ("outcome", "duration_s", "useful_s", "judged"),
    [
        ("accepted", 9, 3, {"duration": True, "first_useful": False}),
        ("accepted", 11, 1, {"duration": False, "first_useful": True}),
        ("error", 0.1, None, {"duration": False, "first_useful": False}),
        ("rejected", 0.1, None, {}),
        ("cancelled", 5, 1, {"first_useful": True}),
        ("cancelled", 12, None, {"duration": False, "first_useful": False}),
    ],
)
def test_a_failure_misses_and_a_quick_refusal_does_not_count(outcome, duration_s, useful_s, judged):
    assert dict(Objective(10, 2).judge(outcome, duration_s, useful_s)) == judged


def serve(clock, times_s):
    for name in ("chat", "batch"):
        for took_s in times_s:
            with meshtrace.request(name):
                clock.wait(took_s)


@pytest.mark.parametrize("as_text", [False, True])
def test_each_agent_is_counted_against_its_own_objective(
    tmp_path, monkeypatch, clock, as_json, command, as_text
):
    if as_text:
        monkeypatch.setenv("MESHTRACE_OBJECTIVES", "chat: duration=1700ms, first_useful=2; *: duration=5m")
    given = None if as_text else {"chat": {"duration": 1.7, "first_useful": "2s"}, "*": {"duration": 300}}
    traced = Traced(tmp_path / "journal", objectives=given)
    serve(clock, (1.6, 1.8, 2.1))
    page = fresh_page()

    def counted(agent, objective):
        labels = {"agent": agent, "objective": objective}
        return [
            page.value("meshtrace_objective_requests_total", met=met, **labels) for met in ("true", "false")
        ]

    assert [counted("chat", "duration"), counted("chat", "first_useful"), counted("batch", "duration")] == [
        [1, 2],
        [2, 1],
        [3, 0],
    ]
    (chat,) = as_json("report", traced.path, "--agent", "chat")["agents"]
    assert chat["objectives"][0] == {
        "objective": "duration",
        "limit_s": 1.7,
        "met": 1,
        "of": 3,
        "share": 1 / 3,
    }
    assert "duration within 1.7" in command("report", traced.path)
    (chat,) = as_json("report", traced.path, "--agent", "chat", "--objectives", "chat: duration=2")["agents"]
    assert [one["met"] for one in chat["objectives"]] == [2]


def test_compare_fails_a_release_that_meets_its_objective_less_often(tmp_path, clock, command):
    for name, took_s in (("a", 0.99), ("b", 1.01)):
        Traced(tmp_path / name, objectives="chat: duration=1")
        serve(clock, [took_s] * 30)
        meshtrace.shutdown()
    said = command("compare", tmp_path / "a", tmp_path / "b", "--max-regression", "10%", status=1)
    assert said.count("Failed: fewer requests met the duration objective") == 1


@pytest.mark.parametrize(
    "wrong",
    [
        10,
        {"chat": 10},
        {"chat": {}},
        {"chat": {"latency": 1}},
        {"chat": {"duration": 0}},
        {"chat": {"duration": True}},
        "chat=10",
        "a: duration=1; a: duration=2",
    ],
)
def test_a_wrong_objective_fails_at_init_and_names_the_accepted_forms(wrong):
    with pytest.raises(
        ValueError, match=r'objectives must be a mapping such as .*"duration": 10.*or text such as'
    ):
        meshtrace.init(objectives=wrong)
