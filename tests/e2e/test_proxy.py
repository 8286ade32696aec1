"""The proxy in front of a real Ollama."""

import json
import socket
import time
import urllib.error

import pytest

from tests.support.proxied import proxy
from tests.support.real_engines import http
from tests.support.traced import calls


def ask(port, tokens, stream):
    prompt = "Count the words. " * (1 + tokens // 10)  # The model may stop early, but not in its prefill.
    body = {"model": "smol", "prompt": prompt, "raw": True, "stream": stream}
    data = json.dumps(body | {"options": {"num_predict": tokens, "temperature": 0}}).encode()
    client = socket.create_connection(("127.0.0.1", port), timeout=60)
    head = (
        "POST /api/generate?q=é HTTP/1.1\r\nHost: localhost\r\nUser-Agent: curl\r\nContent-Length: %d\r\n\r\n"
    )
    client.sendall(head.encode() % len(data) + data)
    return client


def test_beyond_loopback_a_client_may_call_ollama_by_a_dns_name(ollama, tmp_path):
    by_name = {"Host": "gpu.example:11435"}
    with pytest.raises(urllib.error.HTTPError, match="403"):
        http(f"{ollama.url}/api/tags", headers=by_name)
    with proxy(ollama.url, tmp_path / "j", "--host", "0.0.0.0") as before:
        assert json.loads(http(f"{before.url}/api/tags", headers=by_name))["models"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("after_s", [0, 0.2])
def test_a_client_that_leaves_at_any_moment_is_a_cancelled_call_and_no_error(
    ollama, tmp_path, stream, after_s
):
    with proxy(ollama.url, tmp_path / "j") as before:
        with ask(before.port, 1, stream=False) as client:
            assert client.recv(12) == b"HTTP/1.1 200"
            before.entries(1)
        with ask(before.port, 2000, stream):
            time.sleep(after_s)
        entry = before.entries(2)[1]
    assert (entry["outcome"], calls(entry)[0]["outcome"]) == ("cancelled", "cancelled")
