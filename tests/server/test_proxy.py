import json
import threading
import time
import urllib.error

import httpx
import pytest

from tests.support.canned_engine import MESSAGES, Answer, recorded
from tests.support.proxied import proxy
from tests.support.real_engines import http
from tests.support.scrapes import Page, until
from tests.support.traced import calls, read_journal, run_python, tree, verdict

BODY = {"model": "smol", "messages": MESSAGES}
CURL = {"User-Agent": "curl/8.5.0"}
TRACE_ID = "0af7651916cd43dd8448eb211c80319c"


@pytest.fixture
def before(engine, tmp_path):
    with proxy(engine.url, tmp_path / "proxy.jsonl", "--gap", "2") as running:
        yield running


def test_calls_form_requests_by_trace_and_by_session_under_the_client_s_name(engine, before):
    traceparent = {"traceparent": f"00-{TRACE_ID}-b7ad6b7169203331-01", "X-Agent-Name": "advisor"}
    session = {"X-Session-Id": "s1", "User-Agent": "OpenAI/JS 5.0", "Authorization": "Bearer canary"}
    for headers in (traceparent, session, CURL) * 2:
        assert http(f"{before.url}/api/chat?key=canary", BODY, headers) == recorded("ollama-chat.stream")
    entries = before.entries(4)
    found = sorted(
        (one["name"], len(calls(one)), one.get("session"), one["trace_id"] == TRACE_ID) for one in entries
    )
    assert found == [("OpenAI", 2, "s1", False), ("advisor", 2, None, True), *[("curl", 1, None, False)] * 2]
    assert all("decode" in entry["phases_s"] and "app_code" not in json.dumps(entry) for entry in entries)
    assert ("Authorization", "Bearer canary") in engine.received[1][
        1
    ] and "canary" not in before.journal.read_text()
    assert Page(http(f"{before.url}/meshtrace/metrics").decode()).value("meshtrace_requests_total") == 4
    engine.pages["/metrics"] = b"the engine's own"
    assert http(f"{before.url}/metrics") == b"the engine's own"
    assert json.loads(http(f"{before.url}/v1/readings"))["samples"]


@pytest.mark.parametrize("ids", [{"id": "call_7"}, {}])
def test_a_tool_s_result_joins_the_call_that_asked_for_it(engine, before, ids):
    asking = {"role": "assistant", "tool_calls": [{"function": {"name": "search"}, **ids}]}
    engine.answers = [Answer(json.dumps({"message": asking, "done": True}).encode())]
    body = BODY | {"tools": [{"function": {"name": "search"}}]}
    http(f"{before.url}/api/chat", body, CURL)
    http(
        f"{before.url}/api/chat", {"model": "smol", "messages": [{"role": "tool"}]}, CURL
    )  # Another client's.
    time.sleep(1)
    result = {"role": "tool", **({"tool_call_id": ids["id"]} if ids else {})}
    http(f"{before.url}/api/chat", body | {"messages": [*MESSAGES, asking, result]}, CURL)
    other, joined = before.entries(2)
    assert (len(calls(other)), [name for name, _ in tree(joined)]) == (
        1,
        ["chat smol", "search", "chat smol"],
    )
    assert verdict(joined) == ("tool", "none", "slow_tool")


def test_a_traced_app_s_request_is_counted_by_the_app_alone(before, tmp_path):
    source = f"""
        import sys, meshtrace
        from tests.support.real_engines import http
        meshtrace.init(journal=sys.argv[1])
        with meshtrace.request("mine"):
            http("{before.url}/api/chat", {{"model": "traced", "messages": [{{"content": "x" * 9000}}]}})
    """
    run_python(source, tmp_path / "app.jsonl")
    http(f"{before.url}/api/chat", BODY)  # From a Python that is not traced.
    assert [calls(entry)[0]["call"]["model"] for entry in before.entries(1)] == ["smol"]
    assert [entry["name"] for entry in read_journal(tmp_path / "app.jsonl")] == ["mine"]


def test_sigterm_lets_an_open_stream_finish(engine, before):
    engine.answers = [Answer(recorded("ollama-chat.stream"), hold=(hold := threading.Event()))]
    with httpx.stream("POST", f"{before.url}/api/chat", json=BODY, verify=False) as reply:
        (waiting,) = until(lambda: json.loads(http(f"{before.url}/meshtrace/live"))["open"])
        assert (waiting["name"], waiting["phase"]) == ("python-httpx", "decode")
        before.process.terminate()
        time.sleep(0.3)
        with pytest.raises(OSError):
            http(f"{before.url}/api/ps")
        hold.set()
        assert reply.read() == recorded("ollama-chat.stream")
    assert (before.process.wait(), before.entries(1)[0]["outcome"]) == (0, "accepted")


@pytest.mark.parametrize("token", ["", "secret"])
def test_beyond_loopback_its_readings_and_metrics_need_the_token(engine, tmp_path, token):
    with proxy(engine.url, tmp_path / "j", "--host", "0.0.0.0", MESHTRACE_MONITOR_TOKEN=token) as before:
        assert http(f"{before.url}/api/ps")
        for path in ("/meshtrace/metrics", "/meshtrace/live", "/v1/readings"):
            with pytest.raises(urllib.error.HTTPError, match="401"):
                http(before.url + path, headers={"Authorization": "Bearer "})
            assert not token or http(before.url + path, headers={"Authorization": f"Bearer {token}"})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["http://127.0.0.1:8000/v1"], "Clients give the path"),
        (["http://user:secret@127.0.0.1:8000"], "credentials"),
        (["ftp://host"], "must be a URL"),
        (["127.0.0.1:11435"], "own address"),
        (["127.0.0.1:1", "--gap", "soon"], "not a number of seconds"),
    ],
)
def test_bad_input_is_named(command, arguments, cause):
    said = command("proxy", *arguments, status=2)
    assert cause in said and "secret" not in said
