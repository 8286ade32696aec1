"""A web service with conversations and objectives, which `top` watches. It prints what it saw."""

import contextlib
import json
import os
import subprocess
import sys
import threading

import meshtrace
from tests.support.canned_engine import MESSAGES, CannedEngine
from tests.support.real_engines import free_port, http
from tests.support.scrapes import scrape, until

port, slot = free_port(), threading.Lock()


def top(source):
    command = [sys.executable, "-m", "meshtrace", "top", source, "--once"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def web_app(_, start_response):
    start_response("200 OK", [])
    yield http(f"{engine.url}/api/chat", {"model": "smol", "messages": MESSAGES})


@meshtrace.request("waiter")
def wait_for_the_slot():
    with meshtrace.admit(slot):
        pass


def page_with_a_wait():
    page = scrape(port)
    return page.matching("meshtrace_longest_wait_seconds", waits_for="admission") and page.text


objectives = {"chat": {"duration": "30m", "first_useful": 600}, "*": {"duration": "1ms"}}
meshtrace.init("advisor", journal="service.jsonl", prometheus_port=port, objectives=objectives)
with CannedEngine() as engine:
    for _ in range(3):
        with meshtrace.request("chat", session="conversation-1"):
            http(f"{engine.url}/api/chat", {"model": "smol", "messages": MESSAGES})
    environ = {"REQUEST_METHOD": "PUT", "PATH_INFO": "/", "HTTP_TRACEPARENT": os.environ["TRACEPARENT"]}
    with contextlib.closing(meshtrace.WSGIMiddleware(web_app)(environ, lambda *_: None)) as body:
        list(body)
meshtrace.flush(30)

with slot:
    waiter = threading.Thread(target=wait_for_the_slot)
    waiter.start()
    seen = {"scrape": until(page_with_a_wait, 30), "an app's address": top(f"127.0.0.1:{port}")}
waiter.join()
meshtrace.shutdown(30)
print(json.dumps(seen | {"a journal": top("service.jsonl")}))
