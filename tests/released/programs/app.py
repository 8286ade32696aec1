"""An app, set up by its environment, that gives each metric and attribute a value. It prints a scrape.

With the argument `gpu`, its process has a stand-in GPU.
"""

import asyncio
import contextlib
import json
import os
import sys
import threading
import time

import meshtrace
from tests.support.canned_engine import MESSAGES, Answer, CannedEngine, recorded
from tests.support.nvml_stand_in import Driver
from tests.support.real_engines import http
from tests.support.scrapes import Page, until

REPLY = {
    "choices": [{"message": {}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 20, "completion_tokens": 8},
}
VLLM_METRICS = {"queue_time_ms": 10, "time_to_first_token_ms": 10, "generation_time_ms": 20}
# For each model, the route that it is called on and its engine's answer.
CALLS = {
    "on-ollama": ("/api/chat", recorded("ollama-chat.json")),
    "on-llama-server": ("/v1/chat/completions", recorded("llama-v1-chat.stream")),
    "on-vllm": ("/v1/chat/completions", json.dumps(REPLY | {"metrics": VLLM_METRICS}).encode()),
    "on-any-other": ("/v1/chat/completions", json.dumps(REPLY).encode()),
    "embedder": ("/v1/embeddings", b'{"data": [], "usage": {"prompt_tokens": 3}}'),
}


def call(model, route, body, status=200):
    with CannedEngine() as engine:
        engine.answers = [Answer(body, status)]
        asked = {"model": model, "messages": MESSAGES, "stream": body.startswith(b"data:")}
        http(engine.url + route, {"model": model, "input": "a"} if "embed" in route else asked)
        meshtrace.flush(30)


def every_marker():
    with meshtrace.request("markers") as request:
        with meshtrace.admit(threading.Lock()):
            time.sleep(0.001)
        for marker in ("admission", "prompt_prep", "model_load", "prefill", "decode", "tool", "assembly"):
            with getattr(meshtrace, marker)(f"a {marker}"):
                time.sleep(0.001)
        with meshtrace.request("inner"), meshtrace.model_call("own", weight_bytes=1e6, device="cpu") as model:
            for _ in range(6):
                time.sleep(0.02)
                model.token()
        with meshtrace.model_call("marked"), meshtrace.decode():
            time.sleep(0.001)
        meshtrace.useful()
    return request.diagnosis


@meshtrace.request("stream")
def stream():
    yield from words()


@meshtrace.assembly
def words():
    yield from ("one", "two")


async def leave_a_tool_running():
    with meshtrace.request("unfinished"):
        task = asyncio.create_task(meshtrace.tool("forgotten")(asyncio.sleep)(60))
        await asyncio.sleep(0)
    meshtrace.flush(30)
    task.cancel()


def every_outcome():
    with meshtrace.request("outcomes"):
        meshtrace.reject("schema")
    for error in (KeyError, TimeoutError, asyncio.CancelledError):
        with contextlib.suppress(error), meshtrace.request("outcomes"), meshtrace.tool("failing"):
            raise error
    with contextlib.suppress(OSError):
        call("refusing", "/api/chat", b'{"error": "no"}', status=500)


def public_attributes(record):
    return [name for name in dir(record) if not name.startswith("_")]


def scrape():
    address = "{OTEL_EXPORTER_PROMETHEUS_HOST}:{MESHTRACE_PROMETHEUS_PORT}".format_map(os.environ)
    return http(f"http://{address}/metrics").decode()


def drops_after_a_call(engine):
    http(f"{engine.url}/api/chat", {"model": "unmonitored", "messages": MESSAGES})
    meshtrace.flush(30)
    return Page(scrape()).matching("meshtrace_dropped_total")


if has_gpu := "gpu" in sys.argv:
    Driver().add("H100", used=4e10, hbm_bytes_per_s=2e12, rx_bytes_per_s=1e9)
awaited = ("bandwidth_bytes_per_second", "hbm") if has_gpu else ("memory_used_bytes", "dram")
with CannedEngine() as no_monitor:  # Readings that do not come are counted as dropped.
    os.environ["MESHTRACE_MONITOR_URL"] = f"{no_monitor.url}={no_monitor.url}"
    meshtrace.init(sample_interval=0.02)
    with meshtrace.request("first"):  # A GPU's bandwidth takes two samples.
        until(lambda: Page(scrape()).matching(f"meshtrace_{awaited[0]}", domain=awaited[1]))
    until(lambda: drops_after_a_call(no_monitor), 30)

diagnosis = every_marker()
for model, (route, body) in CALLS.items():
    call(model, route, body)
for _ in stream():
    time.sleep(0.002)
asyncio.run(leave_a_tool_running())
every_outcome()
meshtrace.flush(30)
attributes = [f"diagnosis.{name}" for name in public_attributes(diagnosis)]
attributes += [f"evidence.{name}" for one in diagnosis.evidence for name in public_attributes(one)]
print(json.dumps({"attributes": attributes, "scrape": scrape()}))
meshtrace.shutdown(30)
