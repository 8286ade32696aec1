"""/v1/readings between an app and a monitor, where one of the two is a release."""

import json
import time
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.released import offers
from tests.released.release import RECORDINGS, Release
from tests.support.traced import ROOT, calls

DAY_NS = 86_400 * 10**9
# A released app refuses the whole reply where one of these is null.
NEVER_NULL = (
    "schema received_ns sent_ns run_id samples engines ceilings ceilings.hbm_bytes_per_s "
    "ceilings.pcie_bytes_per_s engines[].key engines[].engine engines[].port engines[].facts.kv "
    "engines[].facts.kv[].bytes_per_token samples[].at_ns samples[].gpus samples[].gpus[].uuid "
    "samples[].loads samples[].processes samples[].processes.*.pids samples[].processes.*.cpu_s"
)


class Replay(dict):
    """A canned engine's pages, with a recorded monitor among them. Only its times and its port are new."""

    def __init__(self, reply, port):
        super().__init__()
        self.reply, self.queries = reply, []
        self.reply["engines"][0]["port"] = port

    def get(self, path):
        if urlsplit(path).path != "/v1/readings":
            return None
        self.queries.append(query := parse_qs(urlsplit(path).query))
        now_ns, back_ns = time.monotonic_ns() + DAY_NS, round(float(query["back_s"][0]) * 1e9)
        first, last = self.reply["samples"]
        samples = [first | {"at_ns": now_ns - back_ns}, last | {"at_ns": now_ns}]
        times = {"received_ns": now_ns, "sent_ns": now_ns, "samples": samples[bool(query.get("after")) :]}
        return json.dumps(self.reply | times).encode()


@pytest.mark.parametrize("recording", RECORDINGS, ids=lambda folder: folder.name)
def test_today_s_app_understands_a_released_monitor(recording, engine, tmp_path):
    reply = json.loads((recording / "readings.json").read_text())
    engine.pages = monitor = Replay(reply, engine.server_port)
    done = Release(ROOT, tmp_path).program("paired_app", engine.url, MESHTRACE_MONITOR_URL=engine.url)

    entry, (gpu,) = json.loads(done.stdout), reply["samples"][-1]["gpus"]
    readings = {one["name"]: one["value"] for one in entry["readings"] if one["device"] == gpu["uuid"]}
    assert readings["hbm_used"] == gpu["memory_used_bytes"]
    assert calls(entry)[0]["call"]["weight_bytes"] == reply["engines"][0]["facts"]["step_bytes"]
    run_id, _, at_ns = monitor.queries[-1]["after"][0].partition(".")
    assert run_id == reply["run_id"] and int(at_ns) > DAY_NS


@pytest.mark.parametrize("recording", RECORDINGS, ids=lambda folder: folder.name)
def test_today_s_monitor_gives_what_a_released_app_demands(recording, tmp_path):
    """test_offers has the keys, and the types of the figures that the recording host had."""
    with Release(ROOT, tmp_path).monitor() as monitor:
        lines = set(offers.shape("", offers.readings(monitor)))
    assert [key for key in NEVER_NULL.split() if f".{key}" not in lines or f".{key}: null" in lines] == []

    recorded = set(offers.shape("", json.loads((recording / "readings.json").read_text())))
    absent_then = [line.removesuffix(": null") for line in recorded if line.endswith(": null")]
    texts = ("throttle", "device", "architecture")
    for key in absent_then:
        allowed = ("null", "text") if key.endswith(texts) else ("null", "number", "boolean")
        assert key.endswith(("process_bytes", "process_busy")) or any(
            f"{key}: {kind}" in lines for kind in allowed
        ), key
