"""The slower checks against earlier releases. They need the repository's history."""

import json

import pytest

from tests.released import offers
from tests.released.release import RECORDINGS, TOKEN, Release
from tests.support.traced import ROOT, calls

# For each area, a public name to take away, and a line that is then missed.
RENAMED = {
    offers.api: ("MESHTRACE_BUNDLE", "init checks MESHTRACE_BUNDLE"),
    offers.flags: ("--trace-id", "report --trace-id takes one value"),
    offers.telemetry: ("meshtrace.paused_s", "span attribute meshtrace.paused_s: number"),
    offers.json_output: ("slowest_5_percent", "report.agents[].slowest_5_percent"),
    offers.monitor: ("pcie_tx_bytes_per_s", "readings.samples[].gpus[].pcie_tx_bytes_per_s: number"),
    offers.service: ("gen_ai.conversation.id", "span attribute gen_ai.conversation.id: text"),
    offers.proxy: ("x-title", "named by X-Title has 1 calls and 0 tools"),
    offers.stack: ("pages/", "stack writes pages/runbook.html"),
}


@pytest.mark.parametrize(
    ("commit", "older"), [("6ceba5b", "app"), *((folder.name, "monitor") for folder in RECORDINGS)]
)
def test_an_app_gets_the_readings_of_a_monitor_of_another_release(commit, older, tmp_path):
    released, today = Release.of_commit(commit, tmp_path), Release(ROOT, tmp_path)
    app, monitor = (released, today) if older == "app" else (today, released)
    with monitor.monitor() as running:
        env = {"MESHTRACE_MONITOR_URL": running.url, "MESHTRACE_MONITOR_TOKEN": TOKEN}
        entry = json.loads(app.program("paired_app", running.engine_url, **env).stdout)
    readings = {one["name"]: one["value"] for one in entry["readings"]}
    assert (readings["hbm_used"], readings["pcie_rx"]) == pytest.approx((4e10, 1e9), rel=0.05)
    assert calls(entry)[0]["call"]["weight_bytes"] == 4096 * 4096 * 2


@pytest.mark.parametrize("area", RENAMED, ids=lambda area: area.__name__)
def test_a_renamed_name_is_missed(area, tmp_path):
    copy, (name, line) = Release.copy_of_today(tmp_path), RENAMED[area]
    for source in copy.tree.rglob("*.py"):
        if name in (text := source.read_text()):
            source.write_text(text.replace(name, f"{name}_"))
    assert line in offers.no_longer_offered(copy, area, RECORDINGS[0])
