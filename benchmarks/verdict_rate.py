"""One step of `make pressure`: streams at a given rate, under whichever meshtrace is on the path.

Each is told of as a tap tells of it, in 300 reads, so that no client library limits the rate.
It prints the verdicts a second in the second half of the run, and the share of requests that got one.
"""

import importlib
import json
import sys
import time

import meshtrace

CHUNKS = 300
journal, port, rate, duration_s = sys.argv[1], *map(int, sys.argv[2:])
wire = importlib.import_module(
    "meshtrace.integrations.wire" if meshtrace.__version__ == "0.1.0" else "meshtrace.probe.integrations.wire"
)
COMMON = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "smol"}
TOKEN = COMMON | {"choices": [{"index": 0, "delta": {"content": " word"}}]}
LAST = COMMON | {
    "choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 300, "completion_tokens": CHUNKS},
    "timings": {"prompt_n": 300, "prompt_ms": 0.01, "predicted_n": CHUNKS, "predicted_ms": 0.05},
}
FRAMES = [
    f"data: {text}\n\n".encode() for text in (*[json.dumps(TOKEN)] * CHUNKS, json.dumps(LAST), "[DONE]")
]


def stream(number):
    messages = [{"role": "user", "content": f"Project INR {number} for five years at 6%. " * 20}]
    body = json.dumps({"model": "smol", "messages": messages, "stream": True}).encode()
    with meshtrace.request("answer"):
        call = wire.start_call("POST", "http", "127.0.0.1", port, "/v1/chat/completions", body)
        call.responded(200, "text/event-stream", "")
        for frame in FRAMES:
            call.asking()
            call.received(frame[:-1] + b"\n")  # A new object, as from a socket.
        call.close(body_ended=True)


meshtrace.init(journal=journal)
began_ns, made = time.monotonic_ns(), 0
while (passed_s := (time.monotonic_ns() - began_ns) / 1e9) < duration_s + 3:  # No flush decides for the last.
    time.sleep(max(made / rate - passed_s, 0))
    stream(made)
    made += 1
meshtrace.shutdown(60)
with open(journal) as lines:
    starts_s = [(one["clock_ns"] - began_ns) / 1e9 for one in map(json.loads, lines) if "diagnosis" in one]
per_s = sum(duration_s / 2 <= at_s < duration_s for at_s in starts_s) / (duration_s / 2)
print(json.dumps([per_s, per_s / rate]))
