"""An app and a monitor of different releases, each a real process. It needs the repository's history."""

import json

import pytest

from tests.released.release import RECORDINGS, TOKEN, Release
from tests.support.traced import ROOT, calls


@pytest.mark.parametrize("older", ["app", "monitor"])
@pytest.mark.parametrize("commit", [folder.name for folder in RECORDINGS])
def test_an_app_gets_the_readings_of_a_monitor_of_another_release(commit, older, tmp_path):
    released, today = Release.of_commit(commit, tmp_path), Release(ROOT, tmp_path)
    app, monitor = (released, today) if older == "app" else (today, released)
    with monitor.monitor() as running:
        env = {"MESHTRACE_MONITOR_URL": running.url, "MESHTRACE_MONITOR_TOKEN": TOKEN}
        entry = json.loads(app.program("paired_app", running.engine_url, **env).stdout)
    readings = {one["name"]: one["value"] for one in entry["readings"]}
    assert (readings["hbm_used"], readings["pcie_rx"]) == pytest.approx((4e10, 1e9), rel=0.05)
    assert calls(entry)[0]["call"]["weight_bytes"] == 4096 * 4096 * 2
