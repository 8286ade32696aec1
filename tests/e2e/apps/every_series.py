"""Keeps every series moving: each verdict, outcome and warning in turn, and a stand-in GPU's gauges."""

import contextlib
import itertools
import threading
import time
from dataclasses import replace

import meshtrace
from meshtrace import faults
from meshtrace.diagnosis.causes import CAUSES
from meshtrace.diagnosis.warnings import WARNINGS
from meshtrace.hardware.host.system import HostSource
from meshtrace.runtime import worker
from tests.support.canned_engine import Answer, CannedEngine, recorded
from tests.support.nvml_stand_in import Driver
from tests.support.real_engines import free_port, http

Driver().add("H100", used=4e10, hbm_bytes_per_s=2e12, rx_bytes_per_s=1e9)
causes, assess, read = itertools.cycle(CAUSES), worker.conclude, HostSource.read


def assess_as_told(*arguments):
    found = assess(*arguments)
    return replace(
        found,
        diagnosis=replace(found.diagnosis, cause=next(causes), subject="rates", warnings=tuple(WARNINGS)),
    )


worker.conclude = assess_as_told
# This host may have no network card, or one that states no speed.
NETWORK = {"network_rx_bytes": 0, "network_tx_bytes": 0, "network_link_bytes_per_s": 1.25e9}
HostSource.read = lambda source: read(source) | NETWORK
meshtrace.init(bundle="v7", console=False, objectives="chat: duration=1")


def call_engines():
    with CannedEngine() as engine:
        engine.answers = [Answer(recorded("ollama-chat.json"), wait_s=wait_s) for wait_s in (0.1, 3600)]
        for _ in range(2):  # The second is never answered.
            meshtrace.request("answer")(http)(f"{engine.url}/api/chat", {"model": "smol"})


threading.Thread(target=call_engines, daemon=True).start()
dead_engine = f"http://127.0.0.1:{free_port()}/api/chat"

for turn in itertools.count():
    with contextlib.suppress(OSError), meshtrace.request("chat"):
        http(dead_engine, {"model": "smol"})
    with contextlib.suppress(KeyError), meshtrace.request("answer"), meshtrace.tool("rates"):
        with meshtrace.model_call("tiny", weight_bytes=1e6, device="cpu") as call:
            for _ in range(6):
                time.sleep(0.02)
                call.token()
        faults.drop("span_limit")
        if turn % 5 == 1:
            meshtrace.reject("schema")
        if turn % 5 == 2:
            raise KeyError
