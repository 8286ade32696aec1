"""What the proxy takes for a request, an agent and a conversation."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import ollama
import pytest

from meshtrace.server.proxy import callers, tool_loop
from meshtrace.server.proxy.request_reader import RequestReader
from tests.support import clients
from tests.support.canned_engine import MESSAGES, Answer
from tests.support.proxied import proxy
from tests.support.real_engines import http
from tests.support.traced import calls

ID = "0199a213-81c0-7800-8aa1-bbab2a035a53"
USER = {"role": "user", "content": "And now?"}


def head(target="/v1/messages", headers=None):
    reader = RequestReader()
    fields = "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items())
    reader.unread += f"POST {target} HTTP/1.1\r\n{fields}\r\n".encode()
    return reader.read_head()


def step(protocol, tool="search"):
    """The model's call of a tool, and its result."""
    function = {"name": tool, "arguments": "{}"}
    return {
        "openai": [
            {"role": "assistant", "tool_calls": [{"id": "call_7", "function": function}]},
            {"role": "tool", "tool_call_id": "call_7", "content": "6%"},
        ],
        "anthropic": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "call_7", "name": tool}]},
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "call_7"},
                    {"type": "text", "text": "<system-reminder>Note</system-reminder>"},
                ],
            },
        ],
        "responses": [
            {"type": "function_call", "call_id": "call_7", **function},
            {"type": "function_call_output", "call_id": "call_7", "output": "6%"},
        ],
    }[protocol]


@pytest.fixture
def before(engine, tmp_path):
    with proxy(engine.url, tmp_path / "proxy.jsonl") as running:
        yield running


@pytest.mark.parametrize(
    ("headers", "body", "expected"),
    [
        ({"User-Agent": "claude-cli/2.1.92 (cli)", "X-Claude-Code-Session-Id": ID}, {}, "claude-cli"),
        ({}, {"metadata": {"user_id": f"user_9f86d0_account__session_{ID}"}}, "client"),
        ({}, {"metadata": {"user_id": json.dumps({"device_id": "9f86d0", "session_id": ID})}}, "client"),
        ({"User-Agent": "codex_cli_rs/0.72.0 (Linux)", "session_id": ID}, {}, "codex_cli_rs"),
        ({"session-id": ID, "x-openai-subagent": "review"}, {}, "client/subagent"),
        ({"User-Agent": "opencode/1.4.0", "x-session-affinity": ID}, {}, "opencode"),
        ({"X-OpenWebUI-Chat-Id": ID, "X-Title": "Open WebUI"}, {}, "Open WebUI"),
        ({"x-litellm-session-id": ID}, {}, "client"),
        ({}, {"litellm_session_id": ID}, "client"),
        ({}, {"metadata": {"session_id": ID}}, "client"),
    ],
)  # fmt: skip
def test_the_conversation_ids_of_common_clients_are_known(headers, body, expected):
    assert callers.identify(head(headers=headers), json.dumps(body).encode()) == (expected, ID)


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [{"content": [{"input": {"metadata": {"session_id": "SECRET"}}}]}]},
        {"metadata": {"user_id": "ann@example.com_session_SECRET"}},
        {"metadata": {"session_id": ["SECRET"]}},
        {"metadata": "session_id", "litellm_session_id": 7},
        ["session_id"],
    ],
)
def test_nothing_else_in_a_body_is_taken_for_a_conversation_s_id(body):
    assert callers.identify(head(), json.dumps(body).encode()).session is None


@pytest.mark.parametrize(
    ("target", "passed_on", "caller"),
    [
        ("/meshtrace/agent/aider/v1/models?a=/b", "/v1/models?a=/b", ("aider", None)),
        ("/meshtrace/agent/aider", "/", ("aider", None)),
        ("/meshtrace/agent/aider//api/chat", "/api/chat", ("aider", None)),
        ("/meshtrace/agent/caf%C3%A9%1B%20bot/session/42/api/chat", "/api/chat", ("café bot", "42")),
        ("/agent/daily/activity", "/agent/daily/activity", ("Cline", None)),
    ],
)
def test_a_prefix_names_the_caller_and_is_not_passed_on(target, passed_on, caller):
    read = head(target, {"X-Title": "Cline"})
    assert (read.target.decode(), callers.identify(read, b"")) == (passed_on, caller)


@pytest.mark.parametrize("protocol", ["openai", "anthropic", "responses"])
def test_the_end_of_a_prompt_shows_whether_a_tool_loop_goes_on(protocol):
    def body(*later):
        return json.dumps({"input" if protocol == "responses" else "messages": [*MESSAGES, *later]}).encode()

    assert tool_loop.results_in(body(*step(protocol))) == ([b"call_7", *tool_loop.key_of(body())], False)
    assert tool_loop.results_in(body(*step(protocol), {"role": "system"})).may_be_a_person is False
    assert tool_loop.results_in(body(*step(protocol), USER)).may_be_a_person
    assert tool_loop.results_in(body(*step(protocol, "AskUserQuestion"))).may_be_a_person
    assert tool_loop.results_in(body(*step(protocol), {"role": "assistant", "content": "6%"}, USER)) is None


def test_words_beside_a_tool_s_result_may_be_a_person_s():
    asked, result = step("anthropic")
    result["content"][-1]["text"] = "No, use make."
    assert tool_loop.results_in(json.dumps({"messages": [*MESSAGES, asked, result]}).encode()).may_be_a_person


def test_a_tool_s_result_goes_to_the_turn_that_was_regenerated(engine, before):
    asked = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "search"}}]}
    engine.responder = lambda *_: Answer(json.dumps({"message": asked, "done": True}).encode())
    loop = [*MESSAGES, asked, {"role": "tool", "content": "6%"}]
    for agent, messages in ("abandoned", MESSAGES), ("again", MESSAGES), ("again", loop):
        body = {"model": "smol", "messages": messages, "stream": False, "tools": asked["tool_calls"]}
        http(f"{before.url}/meshtrace/agent/{agent}{clients.NATIVE}", body)
    before.process.terminate()
    assert {one["name"]: len(calls(one)) for one in before.entries(2)} == {"abandoned": 1, "again": 2}


def test_each_sdk_is_told_apart_by_its_base_url_on_every_route(engine, before):
    routes = {"ollama": clients.NATIVE, "openai": clients.COMPATIBLE, "anthropic": clients.ANTHROPIC}
    for sdk, route in routes.items():
        assert clients.ask(sdk, f"{before.url}/meshtrace/agent/my-{sdk}", route, stream=True)
    assert ollama.Client(f"{before.url}/meshtrace/agent/other").ps().models
    assert [line.split()[1] for line, _, _ in engine.received] == list(routes.values())
    assert sorted(entry["name"] for entry in before.entries(3)) == sorted(f"my-{sdk}" for sdk in routes)


def test_a_person_s_pause_is_no_latency_and_a_tool_s_time_is(engine, before):
    """Each case is two calls of one conversation, with a pause between them."""
    cases = {
        "next turn": (None, [{"role": "assistant", "content": "Plums."}, USER]),
        "tool loop": ("search", step("openai")),
        "interrupted": ("search", [*step("openai"), USER]),
        "question": ("question", step("openai", "question")),
    }

    def reply(_, asked):
        tools = [tool["function"]["name"] for tool in asked["tools"] if len(asked["messages"]) == 1]
        message = step("openai", *tools)[0] if tools else {"content": "Plums."}
        return Answer(json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode())

    def converse(name):
        tool, later = cases[name]
        body = {"model": "smol", "tools": [{"function": {"name": tool}}] * bool(tool)}
        for messages, pause_s in ((MESSAGES, 3.5), ([*MESSAGES, *later], 0)):
            http(
                before.url + clients.COMPATIBLE, body | {"messages": messages}, {"X-OpenWebUI-Chat-Id": name}
            )
            time.sleep(pause_s)

    engine.responder = reply
    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(converse, cases))
    entries = before.entries(7)
    found = {name: [len(calls(one)) for one in entries if one["session"] == name] for name in cases}
    assert found == {"next turn": [1, 1], "tool loop": [2], "interrupted": [1, 1], "question": [1, 1]}
