"""Stands in for the processes around an engine. It is copied to a file with the name that it is to have.

engine PORT MODEL   works on a core for each call, and answers as llama-server
relay PORT PORT...  forwards each call to the next of the other ports
swap PORT PROGRAM MODEL   starts a new engine for each call, as llama-swap and llama-server's router do
"""

import itertools
import json
import subprocess
import sys
import time

from tests.support.canned_engine import Answer, CannedEngine, recorded
from tests.support.real_engines import free_port, http
from tests.support.scrapes import until

WORK_CPU_S = 0.6
role, port, *arguments = sys.argv[1:]
server = CannedEngine(int(port))
turns, children = itertools.cycle(arguments), []


def work(*_):
    began, began_cpu = time.monotonic(), time.process_time()
    while time.process_time() - began_cpu < WORK_CPU_S:
        pass
    return Answer(recorded("llama-v1-chat.json", predicted_ms=(time.monotonic() - began) * 1000), wait_s=0)


def relay(path, body, to=None):
    return Answer(http(f"http://127.0.0.1:{to or next(turns)}{path}", body), wait_s=0)


def swap(path, body):
    while children:
        children[0].kill()
        children.pop().wait()
    child_port = free_port()
    children.append(subprocess.Popen([sys.executable, arguments[0], "engine", str(child_port), arguments[1]]))
    until(lambda: http(f"http://127.0.0.1:{child_port}/health"))
    return relay(path, body, child_port)


props = json.loads(server.pages["/props"]) | {"model_path": arguments[-1]}
server.pages = {"/health": b"{}"}
if role == "engine":
    server.pages |= {"/props": json.dumps(props).encode(), "/metrics": b"llamacpp:requests_processing 1\n"}
server.responder = {"engine": work, "relay": relay, "swap": swap}[role]
server.serve_forever()
