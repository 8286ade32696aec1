import gc
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

import meshtrace
from tests.support import clients
from tests.support.canned_engine import MESSAGES, Answer, recorded
from tests.support.gateway import Gateway
from tests.support.traced import calls, tree, verdict

TOOLS = [{"type": "function", "function": {"name": "search"}}]
CALL = {"name": "search", "arguments": {"name": "an argument"}}


@pytest.fixture
def store(engine):
    with Gateway(engine.url) as server:
        server.name = server.url.removeprefix("http://")
        yield server


@pytest.fixture
def client():
    with httpx.Client(verify=False) as made:
        yield made


def actions(entry):
    return {one["id"].partition(":")[0]: one["saves_s"] for one in entry["diagnosis"]["actions"]}


@pytest.mark.parametrize(
    "name", ["httpx", "httpx_async", "httpx2", "requests", "urllib3", "urllib", "http_client", "aiohttp"]
)
def test_an_unmarked_call_to_a_service_is_named_by_its_host_and_port(store, traced, name):
    with meshtrace.request("answer"):
        clients.ask(name, store.url, "/wait/1/collections/secret", stream=False)
    entry = traced.one()
    assert (verdict(entry), tree(entry)) == (("other", "none", "slow_dependency"), [(store.name, "answer")])
    assert entry["diagnosis"]["detail"].startswith(store.name) and "secret" not in json.dumps(entry)


def test_calls_one_after_another_could_run_at_once_and_those_that_do_are_left_alone(store, traced, client):
    with meshtrace.request(), meshtrace.prompt_prep():
        for _ in range(3):
            client.get(f"{store.url}/wait/0.3")
    with meshtrace.request(), meshtrace.prompt_prep(), ThreadPoolExecutor(3) as pool:
        list(pool.map(client.get, [f"{store.url}/wait/0.6"] * 3))
    in_turn, at_once = traced.all()
    assert verdict(in_turn) == verdict(at_once) == ("prompt_prep", "none", "slow_dependency")
    assert actions(in_turn)["parallel_dependency"] >= 0.6 and "parallel_dependency" not in actions(at_once)


def test_inside_a_tool_the_time_is_the_tool_s_and_the_service_is_named(store, traced, client):
    with meshtrace.request(), meshtrace.tool("search"):
        client.get(f"{store.url}/wait/0.5")
    entry = traced.one()
    assert verdict(entry)[2] == "slow_tool" and entry["diagnosis"]["detail"].endswith(store.name)


def test_an_embedding_call_is_a_dependency(engine, traced, client):
    engine.answers = [Answer(b'{"embeddings":[[0.1]]}', wait_s=0.5)]
    with meshtrace.request():
        client.post(f"{engine.url}/api/embed", json={"model": "mini", "input": "text"})
    entry = traced.one()
    assert verdict(entry)[2] == "slow_dependency" and "mini embeddings" in entry["diagnosis"]["detail"]


def test_another_service_on_a_path_like_an_engine_s_is_a_dependency(store, traced, client):
    with meshtrace.request("answer"):
        client.post(f"{store.url}/wait/0/embeddings", json={"ids": [1]})
    assert tree(traced.one()) == [(store.name, "answer")]


def test_a_subscription_does_not_hide_the_work_beside_it(engine, store, traced, client, monkeypatch):
    engine.pages["/events"] = b"data: 1\n\n" * 9
    with meshtrace.request(), client.stream("GET", f"{engine.url}/events") as events:
        client.get(f"{store.url}/wait/0.5")
        events.read()
    assert traced.one()["diagnosis"]["detail"].startswith(store.name)


def test_a_database_span_is_adopted_and_an_http_span_is_not_counted_twice(store, traced, client, clock):
    tracer = TracerProvider().get_tracer("app")

    def span(name, **attributes):
        attributes = {key.replace("_", "."): value for key, value in attributes.items()}
        return tracer.start_as_current_span(name, kind=trace.SpanKind.CLIENT, attributes=attributes)

    with meshtrace.request("answer"):
        with span("SELECT secret", db_system="postgresql", server_address="db", server_port=5432):
            clock.wait(2)
        with span("search", db_system="qdrant"), span("GET /secret", http_request_method="GET"):
            client.get(f"{store.url}/wait/0")
    entry = traced.one()
    assert tree(entry) == [("db:5432", "answer"), (store.name, "answer")]
    assert entry["diagnosis"]["detail"].startswith("db:5432 took 2") and "secret" not in json.dumps(entry)


def test_traffic_outside_a_request_runs_only_the_comparison(store, traced, client):
    ran = set()

    def note(frame, event, _):
        module = frame.f_globals["__name__"]
        if event == "call" and module.startswith("meshtrace.probe") and ".integrations" not in module:
            ran.add(frame.f_code.co_name)

    gc.collect()  # An earlier test's stream would be closed by its finaliser.
    sys.setprofile(note)
    try:
        client.get(f"{store.url}/wait/0")
        clients.requests.get(f"{store.url}/wait/0")
    finally:
        sys.setprofile(None)
    assert (ran, traced.all()) == (set(), [])


def events(*frames):
    return b"".join(b"data: %s\n\n" % json.dumps(frame).encode() for frame in frames)


def delta(**fields):
    return {"choices": [{"delta": fields}]}


RESULT = [*MESSAGES, {"role": "assistant"}, {"role": "tool", "content": "4"}]
TEXT = [delta(content="Let me see. ")] * 60
LOOPS = {
    "openai, whole": (
        "/v1/chat/completions",
        json.dumps({"choices": [{"message": {"tool_calls": [{"function": CALL}]}}]}).encode(),
        {"messages": RESULT},
    ),
    "openai, in the middle of a stream": (
        "/v1/chat/completions",
        events(
            *TEXT, delta(tool_calls=[{"function": CALL}]), *TEXT, {"choices": [{"finish_reason": "stop"}]}
        ),
        {"messages": RESULT},
    ),
    "ollama": (
        "/api/chat",
        json.dumps({"message": {"tool_calls": [{"function": CALL}]}, "done": True}).encode(),
        {"messages": RESULT},
    ),
    "anthropic": (
        "/v1/messages",
        events({"content_block": {"type": "tool_use", **CALL}}, {"delta": {"stop_reason": "tool_use"}}),
        {"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]},
    ),
    "responses": (
        "/v1/responses",
        json.dumps({"status": "completed", "output": [{"type": "function_call", **CALL}]}).encode(),
        {"input": [{"type": "function_call_output"}]},
    ),
}


def run_loop(engine, client, between, kind="ollama", tools=TOOLS, **second):
    path, reply, result = LOOPS[kind]
    engine.answers = [Answer(reply, spread_s=0)]
    body = {"model": "smol", "messages": MESSAGES, "tools": tools}
    with meshtrace.request("answer"):
        client.post(engine.url + path, json=body)
        between()
        client.post(engine.url + path, json=body | result | second)


@pytest.mark.parametrize("kind", LOOPS)
def test_a_hand_written_loop_s_tool_is_named_with_no_marker(engine, store, traced, client, kind):
    run_loop(engine, client, lambda: client.get(f"{store.url}/wait/0.8"), kind)
    entry = traced.one()
    assert verdict(entry) == ("tool", "none", "slow_tool")
    assert tree(entry)[1:3] == [("search", "answer"), (store.name, "search")]
    assert calls(entry)[0]["call"]["is_tool_call"]


def test_a_marked_tool_is_not_counted_twice(engine, traced, client):
    run_loop(engine, client, meshtrace.tool("mine")(lambda: None))
    assert [span["name"] for span in traced.one()["spans"] if span["kind"] == "tool"] == ["mine"]


def test_a_tool_call_that_is_never_answered_is_no_tool(engine, traced, client):
    run_loop(engine, client, lambda: None, messages=MESSAGES)
    assert "tool" not in traced.one()["phases_s"]


def test_a_name_that_the_model_made_up_is_not_recorded(engine, traced, client):
    run_loop(engine, client, lambda: None, tools=[])
    assert [span["name"] for span in traced.one()["spans"] if span["kind"] == "tool"] == ["unknown tool"]


def test_a_stream_with_no_tool_call_asks_for_none(engine, traced, client):
    engine.responder = lambda *_: Answer(recorded("ollama-chat.stream"))
    with meshtrace.request():
        for _ in range(2):
            client.post(f"{engine.url}/api/chat", json={"model": "smol", "messages": RESULT, "tools": TOOLS})
    assert "tool" not in traced.one()["phases_s"]
