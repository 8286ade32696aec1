"""Another process calls a llama-server with default flags. No verdict is judged, so any host will do."""

import contextlib
import json
import subprocess
import sys

import httpx
import pytest

import meshtrace
from meshtrace.records.timeline import UNTRACED
from tests.support import real_engines
from tests.support.scrapes import until
from tests.support.traced import calls

_RIVAL = """
import sys, urllib.request
print(flush=True)
request = urllib.request.Request(sys.argv[1], sys.stdin.buffer.read(), {"Content-Type": "application/json"})
urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()
"""


@pytest.fixture(scope="module")
def server():
    # One thread, because ggml's threads spin, and several on a busy host hold each other up.
    with real_engines.llama_server("--threads", "1", default_flags=True) as started:
        yield started


def body(prompt, tokens):
    messages = [{"role": "user", "content": prompt}]
    return {"model": "smol", "messages": messages, "max_tokens": tokens, "ignore_eos": True, "stream": True}


@contextlib.contextmanager
def rival(server):
    """Gives a function that makes it call."""
    command = [sys.executable, "-c", _RIVAL, f"{server.url}/v1/chat/completions"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        try:
            yield lambda *asked: (json.dump(body(*asked), process.stdin), process.stdin.close())
        finally:
            process.kill()


def busy_slots(server):
    return sum(slot["is_processing"] for slot in json.loads(real_engines.http(f"{server.url}/slots")))


def chat(server, tokens, after_the_eighth=lambda: None):
    client = httpx.Client(trust_env=False, timeout=300)
    with (
        client,
        meshtrace.request("chat") as request,
        client.stream("POST", f"{server.url}/v1/chat/completions", json=body("Count.", tokens)) as reply,
    ):
        for number, _ in enumerate(filter(None, reply.iter_lines())):
            if number == 8:
                after_the_eighth()
    return request.diagnosis


def details(diagnosis):
    return {part.cause: part.detail for part in diagnosis.breakdown}


def test_a_lone_call_blames_nobody(server, traced):
    assert not {"batching", "prefill_interference", "overload"} & details(chat(server, 64)).keys()
    assert "sharing" not in calls(traced.one())[0]["call"]


def test_another_process_s_long_prompt_is_seen(server, traced):
    with rival(server) as call:
        found = chat(server, 96, lambda: call(" ".join(map(str, range(1000, 1080))), 1))
    assert "not traced" in details(found).get("prefill_interference", ""), traced.one()
    assert [one.agent for one in found.delays] == [UNTRACED]


def test_another_process_s_call_in_the_batch_is_seen(server, traced):
    with rival(server) as call:
        call("Go on.", 4000)
        until(lambda: busy_slots(server))
        found = chat(server, 64)
    assert "not traced" in details(found)["batching"]
