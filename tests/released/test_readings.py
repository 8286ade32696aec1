"""/v1/readings from a released monitor. The end-to-end tests also have a released app."""

import json
import time
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.released.release import RECORDINGS, Release
from tests.support.traced import ROOT, calls

DAY_NS = 86_400 * 10**9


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
