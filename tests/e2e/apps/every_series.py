"""Keeps every series moving: each verdict, outcome and warning in turn, and a stand-in GPU's gauges."""

import contextlib
import itertools
import os
import threading
import time
from dataclasses import replace

import meshtrace
from meshtrace import faults
from meshtrace.analyser import explainer
from meshtrace.analyser.metrics import Metrics
from meshtrace.diagnosis.causes import CAUSES
from meshtrace.diagnosis.warnings import WARNINGS
from meshtrace.hardware.host.system import HostSource
from meshtrace.records.prompts import PromptCache
from meshtrace.records.verdict import Action, Delay
from tests.support.canned_engine import Answer, CannedEngine, recorded
from tests.support.nvml_stand_in import Driver
from tests.support.real_engines import free_port, http

NVLINK = {
    "nvlinks": 18,
    "nvlink_mb_per_s": 26562,
    "nvlink_rx_bytes_per_s": 8e10,
    "nvlink_tx_bytes_per_s": 2e9,
}
Driver().add("H100", used=4e10, hbm_bytes_per_s=2e12, rx_bytes_per_s=1e9, **NVLINK)
causes, assess, read = itertools.cycle(CAUSES), explainer.conclude, HostSource.read


def assess_as_told(*arguments):
    found = assess(*arguments)
    told = {"subject": "rates", "warnings": tuple(WARNINGS), "delays": (Delay("batch", ENGINE, 0.1),)}
    told["actions"] = (Action("limit_agent:batch", "Limit batch", kind="code"),)
    return replace(found, diagnosis=replace(found.diagnosis, cause=next(causes), **told))


def count_with_its_use(metrics, worker, call, *arguments, **more):
    count_call(metrics, worker, call, *arguments, **more)
    metrics.count_use(
        worker, "answer", replace(call, endpoint=ENGINE, engine_s=0.1, cache=PromptCache(5, 9, 3, "moved"))
    )


ENGINE, count_call = "http://127.0.0.1:8000", Metrics.count_call
explainer.conclude, Metrics.count_call = assess_as_told, count_with_its_use
# This host may have no network card, or one that states no speed.
NETWORK = {"network_rx_bytes": 0, "network_tx_bytes": 0, "network_link_bytes_per_s": 1.25e9}
HostSource.read = lambda source: read(source) | NETWORK
os.environ["MESHTRACE_ANALYSIS"] = "thread"  # Where the stand-ins above are.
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
        faults.drop("verdict")
        if turn % 5 == 1:
            meshtrace.reject("schema")
        if turn % 5 == 2:
            raise KeyError
