"""The engines, with the flags that they have by default, and the ways in which an app reaches one."""

import contextlib
import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tests.support import real_engines
from tests.support.other_host import FAR
from tests.support.real_engines import MODEL, free_port, http, serving
from tests.support.scrapes import Page, until

TOKEN = "for-the-benchmark"
NGINX = """
daemon off; pid nginx.pid; error_log stderr; events {{}}
http {{
    access_log off;
    client_body_buffer_size 1m;
    client_body_temp_path temp; proxy_temp_path temp;
    fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {upstream}; proxy_buffering off; }} }}
}}
"""


@dataclass(frozen=True)
class Timings:
    prompt_tokens: float
    prefill: float
    decode: float


@dataclass(frozen=True)
class EngineKind:
    start: Callable  # Takes the words that run a command on the engine's host.
    time_a_call: Callable  # Gives the engine's own figures for a prompt and a number of tokens.
    native_client: str
    slots: int | None  # None: too many to fill, so a call waits only behind a long prompt.
    loads_on_demand: bool = False


@contextlib.contextmanager
def start_llama_server(there):
    port, program = free_port(), real_engines.conda_program("llama.cpp", "llama-server")
    command = [*there, program, "-m", real_engines.gguf("Q8_0"), "--host", FAR, "--port", port]
    with serving(command, f"http://{FAR}:{port}/health") as process:
        yield real_engines.Server(f"http://{FAR}:{port}", process)


def chat(url, path, prompt, **more):
    return json.loads(
        http(url + path, {"model": MODEL, "messages": [{"role": "user", "content": prompt}], **more})
    )


def time_ollama(url, prompt, tokens):
    reply = chat(url, "/api/chat", prompt, stream=False, options={"num_predict": tokens, "temperature": 0})
    return Timings(
        reply["prompt_eval_count"], reply["prompt_eval_duration"] / 1e9, reply.get("eval_duration", 0) / 1e9
    )


def time_llama_server(url, prompt, tokens):
    timings = chat(url, "/v1/chat/completions", prompt, max_tokens=tokens, temperature=0)["timings"]
    return Timings(timings["prompt_n"], timings["prompt_ms"] / 1e3, timings["predicted_ms"] / 1e3)


def time_vllm(url, prompt, tokens):
    def totals():
        page = Page(http(f"{url}/metrics").decode())
        series = ("prompt_tokens", "prefill_time_seconds", "decode_time_seconds")
        return [page.value(f"vllm:request_{name}_sum") or 0 for name in series]

    before = totals()
    chat(url, "/v1/chat/completions", prompt, max_tokens=tokens, temperature=0)
    return Timings(*(last - first for first, last in zip(before, totals(), strict=True)))


ENGINES = {
    "ollama": EngineKind(
        lambda there: real_engines.ollama(host=FAR, launcher=there), time_ollama, "ollama", 1, True
    ),
    "llama-server": EngineKind(start_llama_server, time_llama_server, "/completion", 4),
    "vllm": EngineKind(
        lambda there: real_engines.vllm(host=FAR, launcher=there), time_vllm, "/v1/completions", None
    ),
}


@dataclass(frozen=True)
class Way:
    url: str
    launcher: Sequence[str]  # Empty where the app runs on another host than the engine.
    env: dict = field(default_factory=dict)


@contextlib.contextmanager
def direct(server, there, _):
    yield Way(server.url, there)


@contextlib.contextmanager
def relay(server, there, _):
    port = free_port()
    command = ["socat", f"TCP-LISTEN:{port},bind=127.0.0.1,fork,nodelay", f"TCP:{FAR}:{server.port},nodelay"]
    with listening(command, port, there):
        yield Way(f"http://127.0.0.1:{port}", there)


@contextlib.contextmanager
def nginx(server, there, folder):
    port, config = free_port(), folder / "nginx.conf"
    config.write_text(NGINX.format(port=port, upstream=server.url))
    with listening([shutil.which("nginx") or "/usr/sbin/nginx", "-p", folder, "-c", config], port, there):
        yield Way(f"http://127.0.0.1:{port}", there)


@contextlib.contextmanager
def monitor(server, there, folder):
    url, token = f"http://{FAR}:9465", {"MESHTRACE_MONITOR_TOKEN": TOKEN}
    command = [*there, sys.executable, "-m", "meshtrace", "monitor", "--host", FAR]
    env = token | {"XDG_CACHE_HOME": str(folder / "monitor-cache"), "MESHTRACE_CALIBRATE": ""}
    with serving(command, f"{url}/healthz", env):
        yield Way(server.url, [], token | {"MESHTRACE_MONITOR_URL": url})


WAYS = {"direct": direct, "relay": relay, "nginx": nginx, "monitor": monitor}


@contextlib.contextmanager
def listening(command, port, there):
    with subprocess.Popen([*there, *command]) as process:
        try:
            until(lambda: subprocess.check_output([*there, "ss", "-Hltn", f"sport = :{port}"]))
            yield
        finally:
            process.terminate()
