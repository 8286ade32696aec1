"""Calls a model of its own as often as it is told, so that its speed becomes a baseline."""

import sys
import time

import meshtrace

meshtrace.init("advisor", journal="own_model.jsonl")
for _ in range(int(sys.argv[1])):
    with meshtrace.request("answer"), meshtrace.model_call("own", weight_bytes=1e6, device="cpu") as call:
        for _ in range(20):
            time.sleep(0.02)
            call.token()
    meshtrace.flush(30)
meshtrace.shutdown(30)
