"""What a real engine's errors, a real proxy's buffer and a real grammar make of a verdict."""

import contextlib
import shutil

import httpx
import pytest

from tests.support import real_engines
from tests.support.real_engines import MODEL
from tests.support.traced import Traced

CHAT = "/v1/chat/completions"
STORY = {
    "model": MODEL,
    "messages": [{"role": "user", "content": "Write a very long story."}],
    "stream": True,
}
# The buffer holds a whole answer, so that its tokens come late however fast the machine is.
NGINX = """
daemon off; pid nginx.pid; error_log stderr; events {{}}
http {{
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp;
    fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    proxy_buffer_size 32k; proxy_buffers 8 32k; proxy_buffering {buffering};
    server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {upstream}; }} }}
}}
"""


@contextlib.contextmanager
def behind_nginx(server, folder, buffering):
    port, config = real_engines.free_port(), folder / "nginx.conf"
    config.write_text(NGINX.format(port=port, upstream=server.url, buffering=buffering))
    command = [shutil.which("nginx") or "/usr/sbin/nginx", "-p", folder, "-c", config]
    with real_engines.serving(command, f"http://127.0.0.1:{port}/api/version"):
        yield f"http://127.0.0.1:{port}"


@pytest.mark.parametrize("buffering", ["on", "off"])
def test_nginx_s_buffer_is_named_with_or_without_the_engine_s_timings(ollama, tmp_path, buffering):
    traced = Traced(tmp_path / "journal")
    with behind_nginx(ollama, tmp_path, buffering) as url:
        httpx.post(f"{url}/api/chat", json=STORY | {"options": {"num_predict": 64, "seed": 1}}, timeout=120)
        httpx.post(url + CHAT, json=STORY | {"max_tokens": 64, "seed": 1}, timeout=120)
        native, compatible = (entry["diagnosis"] for entry in traced.all())
    for found in (native, compatible):
        advised = any("proxy_buffering off" in lever for lever in found["levers"])
        assert ("stream_buffered" in found["warnings"], advised) == (buffering == "on",) * 2


def test_a_stream_that_the_app_leaves_has_not_failed(ollama, tmp_path):
    real_engines.http(f"{ollama.url}/api/chat", {"model": MODEL, "messages": []})
    traced = Traced(tmp_path / "journal")
    with httpx.stream("POST", f"{ollama.url}/api/chat", json=STORY, timeout=120) as response:
        next(response.iter_lines())
    entry = traced.one()
    assert entry["outcome"] == "cancelled" and entry["diagnosis"]["levers"][0].startswith("Nothing to fix")


def test_the_context_that_is_advised_holds_the_prompt_that_was_refused(tmp_path):
    body = {"model": MODEL, "messages": [{"role": "user", "content": "word " * 300}], "max_tokens": 1}
    with real_engines.llama_server("-c", "256") as server:
        traced = Traced(tmp_path / "journal")
        assert httpx.post(server.url + CHAT, json=body).status_code == 400
        found = traced.one()["diagnosis"]
    setting = found["actions"][0]["setting"]
    assert (found["cause"], setting["name"], setting["current"]) == ("call_failed", "--ctx-size", "256")
    with real_engines.llama_server(setting["name"], setting["proposed"]) as server:
        assert httpx.post(server.url + CHAT, json=body, timeout=120).status_code == 200
