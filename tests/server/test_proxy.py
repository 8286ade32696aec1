import json
import re
import socket
import sys
import threading
import time
import urllib.error
from pathlib import Path

import httpx
import pytest

from tests.support.analysers import analysers
from tests.support.canned_engine import MESSAGES, Answer, recorded
from tests.support.proxied import proxy
from tests.support.real_engines import free_port, http, serving
from tests.support.scrapes import Page, until
from tests.support.traced import ROOT, calls, read_journal, run_python, tree, verdict

BODY = {"model": "smol", "messages": MESSAGES}
CURL = {"User-Agent": "curl/8.5.0"}
TRACE_ID = "0af7651916cd43dd8448eb211c80319c"


@pytest.fixture
def before(engine, tmp_path):
    with proxy(engine.url, tmp_path / "proxy.jsonl", "--gap", "2") as running:
        yield running


def test_the_calls_of_a_trace_are_one_request_and_those_of_a_session_are_not(engine, before):
    traceparent = {"traceparent": f"00-{TRACE_ID}-b7ad6b7169203331-01", "X-Agent-Name": "advisor"}
    session = {"X-Session-Id": "s1", "User-Agent": "OpenAI/JS 5.0", "Authorization": "Bearer canary"}
    for headers in (traceparent, session, CURL) * 2:
        assert http(f"{before.url}/api/chat?key=canary", BODY, headers) == recorded("ollama-chat.stream")
    entries = before.entries(5)
    found = sorted(
        (one["name"], len(calls(one)), one.get("session"), one["trace_id"] == TRACE_ID) for one in entries
    )
    assert found == [
        *[("OpenAI", 1, "s1", False)] * 2,
        ("advisor", 2, None, True),
        *[("curl", 1, None, False)] * 2,
    ]
    assert all("decode" in entry["phases_s"] and "app_code" not in json.dumps(entry) for entry in entries)
    assert ("Authorization", "Bearer canary") in engine.received[1][
        1
    ] and "canary" not in before.journal.read_text()
    assert Page(http(f"{before.url}/meshtrace/metrics").decode()).value("meshtrace_requests_total") == 5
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


def test_on_loopback_its_own_pages_refuse_a_foreign_host(before):
    for path in ("/meshtrace/metrics", "/meshtrace/live", "/v1/readings"):
        with pytest.raises(urllib.error.HTTPError, match="403"):
            http(before.url + path, headers={"Host": "other.example"})


@pytest.mark.parametrize("address", ["127.0.0.1", "0.0.0.0"])
def test_ollama_s_own_check_of_host_applies_only_while_the_proxy_is_on_loopback(engine, tmp_path, address):
    """On loopback, Ollama gives an empty 403 for a DNS name: see its `allowedHostsMiddleware`."""
    with proxy(engine.url, tmp_path / "j", "--host", address) as before:
        http(f"{before.url}/api/chat", BODY, {"Host": "gpu.example:11435"})
    expected = "gpu.example:11435" if address == "127.0.0.1" else engine.url.removeprefix("http://")
    assert ("Host", expected) in engine.received[0][1]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_engine_on_the_host_but_the_upstream_is_asked_anything(tmp_path):
    (program := tmp_path / "llama-server").write_text(
        "import json, sys\n"
        "from tests.support.canned_engine import CannedEngine\n"
        "engine = CannedEngine(int(sys.argv[1]))\n"
        "class Pages(dict):\n"
        "    def get(self, path):\n"
        "        asked = [one for one in engine.looked_up if one != '/asked']\n"
        "        return json.dumps(asked).encode() if path == '/asked' else super().get(path)\n"
        "engine.pages = Pages(engine.pages)\n"
        "engine.serve_forever()\n"
    )
    ports = free_port(), free_port()
    upstream, other = (f"http://127.0.0.1:{port}" for port in ports)
    with (
        serving([sys.executable, program, ports[0]], f"{upstream}/asked", {"PYTHONPATH": str(ROOT)}),
        serving([sys.executable, program, ports[1]], f"{other}/asked", {"PYTHONPATH": str(ROOT)}),
        proxy(upstream, tmp_path / "j") as before,
    ):
        http(f"{before.url}/v1/chat/completions", BODY, CURL)
        before.entries(1)
        seen = {one["port"] for one in json.loads(http(f"{before.url}/v1/readings"))["engines"]}
        assert seen == {ports[0]} and "/props" in json.loads(http(f"{upstream}/asked"))
        assert json.loads(http(f"{other}/asked")) == []


def ask(port, fields=b"", body=None):
    body = body or json.dumps(BODY).encode()
    client = socket.create_connection(("127.0.0.1", port), timeout=30)
    head = b"POST /api/chat HTTP/1.1\r\nUser-Agent: curl\r\nConnection: close\r\n%sContent-Length: %d\r\n\r\n"
    client.sendall(head % (fields, len(body)) + body)
    return client


def status_of(client):
    with client, client.makefile("rb") as reply:
        return int(reply.read()[9:12])


def test_a_half_close_is_an_ordinary_call_and_a_client_that_leaves_is_a_cancelled_one(engine, before):
    client = ask(before.port)
    client.shutdown(socket.SHUT_WR)
    assert status_of(client) == 200
    engine.answers = [Answer(recorded("ollama-chat.stream"), hold=threading.Event())]
    with ask(before.port) as client:
        client.recv(2**16)
    engine.answers = [Answer(recorded("ollama-chat.json"), wait_s=3)]  # It does not look at its connection.
    with ask(before.port):
        time.sleep(1.5)
    assert [entry["outcome"] for entry in before.entries(3)] == ["accepted", "cancelled", "cancelled"]


def test_every_call_that_the_proxy_fails_is_counted(tmp_path):
    with proxy(f"http://127.0.0.1:{free_port()}", tmp_path / "j") as before:
        long_body = json.dumps(BODY | {"padding": "x" * 2**20}).encode()
        asked = [
            {},
            {"body": long_body},
            {"fields": b"No colon\r\n"},
            {"fields": b"X: %s\r\n" % (b"a" * 2**17)},
        ]
        assert [status_of(ask(before.port, **one)) for one in asked] == [502, 502, 400, 431]
        entries = before.entries(4)
        assert [calls(entry)[0]["outcome"] for entry in entries] == ["error"] * 4
        assert [calls(entry)[0]["call"]["model"] for entry in entries[:2]] == ["smol"] * 2
        until(lambda: before.counted("gen_ai_client_operation_duration_seconds_count") == 4)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such limit")
def test_when_descriptors_run_out_a_call_gets_503_and_is_counted(engine, tmp_path):
    answer = threading.Event()
    engine.responder = lambda *_: answer.wait(60) and Answer(recorded("ollama-chat.json"), wait_s=0)
    with proxy(engine.url, tmp_path / "j", under=["sh", "-c", 'ulimit -n 128; exec "$@"', "sh"]) as before:
        clients = [ask(before.port) for _ in range(150)]
        statuses = [status_of(client) for client in clients[30:]]
        answer.set()
        statuses += [status_of(client) for client in clients[:30]]
        assert set(statuses) == {200, 503} and statuses.count(200) == len(engine.received)
        outcomes = [calls(entry)[0].get("outcome") for entry in before.entries(150)]
        assert outcomes.count("error") == statuses.count(503)
        assert status_of(ask(before.port)) == 200


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("arrival", ["together", "in turn"])
def test_200_waiting_prompts_of_3_5_mb_fit_in_512_mib_and_are_all_counted(engine, tmp_path, arrival):
    messages = [{"role": "user", "content": "Name three fruits. " * 184_000}]
    body = json.dumps({"model": "smol", "messages": messages, "tools": []}).encode()
    answer, arrived = threading.Event(), []

    def wait_for_all(handler):
        arrived.append(len(handler.rfile.read(int(handler.headers["Content-Length"]))))
        answer.wait(120)
        handler._send(Answer(recorded("ollama-chat.json"), wait_s=0))

    engine.RequestHandlerClass = type("Waiting", (engine.RequestHandlerClass,), {"do_POST": wait_for_all})
    with proxy(engine.url, tmp_path / "j") as before:
        head = b"POST /api/chat HTTP/1.1\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(body)
        clients = [socket.create_connection(("127.0.0.1", before.port), timeout=60) for _ in range(200)]
        for part in (head + body[:-1], body[-1:]) if arrival == "together" else (head + body,):
            for number, client in enumerate(clients):
                client.sendall(part)
                until(lambda number=number: arrival == "together" or len(arrived) > number, every_s=0.002)
        until(lambda: arrived.count(len(body)) == 200, 60)
        answer.set()
        assert [status_of(client) for client in clients] == [200] * 200
        until(lambda: before.counted() == 200, 60)
        processes = [before.process, *analysers()]
        assert len(processes) == 2
        assert sum(map(peak_bytes, processes)) < 512 * 2**20


def peak_bytes(process):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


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


def test_a_trace_s_failed_calls_are_counted_while_its_request_is_still_open(engine, tmp_path):
    engine.responder = lambda *_: Answer(b"{}", 503, wait_s=0)
    with proxy(engine.url, tmp_path / "j", "--gap", "600") as before:
        header = f"traceparent: 00-{TRACE_ID}-b7ad6b7169203331-01\r\n".encode()
        assert [status_of(ask(before.port, header)) for _ in range(12)] == [503] * 12
        until(
            lambda: before.counted("gen_ai_client_operation_duration_seconds_count", error_type="503") == 12
        )
        assert before.counted() == 0
