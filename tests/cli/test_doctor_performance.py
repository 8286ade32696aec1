"""What `meshtrace doctor URL` says of an engine's settings and its load."""

import json
import re
from dataclasses import replace

import pytest

from meshtrace.cli.doctor import endpoint
from meshtrace.cli.doctor.engine_settings import settings_checks
from meshtrace.discovery import ports
from meshtrace.engines import ENGINES, options
from meshtrace.records.hardware import ProcessReading
from meshtrace.records.model import ModelFacts
from tests.support.canned_engine import REPLIES

PAGE = (REPLIES / "vllm-metrics-after.txt").read_text()


def page(rank=0, **values):
    text = PAGE.replace('engine="0"', f'engine="{rank}"')
    for series, value in values.items():
        text, count = re.subn(rf"^(vllm:\S*\b{series}\b\S*) \S+$", rf"\1 {value}", text, flags=re.MULTILINE)
        assert count == 1
    return text


@pytest.fixture
def vllm(engine, monkeypatch):
    monkeypatch.setattr(ports, "engine_ports", lambda *_, **__: [])
    monkeypatch.setattr(endpoint, "_LASTING_S", 0)
    engine.pages = {
        "/version": b'{"version": "0.32.0"}',
        "/v1/models": (REPLIES / "vllm-models.json").read_bytes(),
    }
    return engine


@pytest.fixture
def examine(command, vllm):
    def run(text):
        vllm.pages["/metrics"] = text.encode()
        found = json.loads(command("doctor", vllm.url, "--json"))
        assert not vllm.received
        return {row["subject"]: row for row in found["checks"] if row["section"] == "Performance"}

    return run


def test_a_full_kv_cache_is_the_next_step_with_a_size_that_holds_every_call(command, vllm, examine):
    rows = examine(page(kv_cache_usage_perc=0.99, num_requests_running=37, num_requests_waiting=192))
    setting = rows["KV cache"]["setting"]
    assert (setting["name"], setting["current"]) == ("--kv-cache-memory-bytes", str(2**30))
    assert 229 / 37 <= int(setting["proposed"].removesuffix("M")) / 1024 <= 8
    assert "add 6 replicas" in rows["KV cache"]["remedy"] and "Queue" not in rows
    assert "Next step: set --kv-cache-memory-bytes" in command("doctor", vllm.url)


def test_a_healthy_engine_has_nothing_that_is_slow(examine):
    rows = examine(page(num_requests_running=3, kv_cache_usage_perc=0.2, prefix_cache_hits_total=900))
    assert {row["state"] for subject, row in rows.items() if subject != "Settings"} == {"ok"}


@pytest.mark.parametrize(
    ("values", "subject", "words"),
    [
        ({"num_requests_running": 8, "num_requests_waiting": 9}, "Queue", "8 running and 9 waiting"),
        ({"num_preemptions_total": 12}, "Preemptions", "evicted 12 sequences"),
        ({"error": 6}, "Errors", "30% of its 20 calls"),
        ({"abort": 14}, "Aborts", "50% of its 28 calls"),
        ({}, "Prefix cache", "22%"),
        ({"request_queue_time_seconds_sum": 140}, "Latency", "waited 10 s"),
    ],
)
def test_each_fault_on_the_metrics_page_is_named(examine, values, subject, words):
    row = examine(page(**values))[subject]
    assert row["state"] != "ok" and words in row["finding"] and row["remedy"]


def test_an_uneven_load_names_the_replicas(examine):
    rows = examine(page(0, num_requests_running=30) + page(1, num_requests_running=2))
    assert rows["Replicas"]["state"] == "slow" and "replica 0 has 30 calls" in rows["Replicas"]["finding"]


def test_threads_are_judged_against_the_cores_and_only_on_a_cpu():
    llama = ENGINES["llama.cpp"]
    facts = ModelFacts(settings=options.read(llama.options.values(), ["llama-server", "-t", "8"], {}))
    process = ProcessReading((1,), 0, usable_cores=2, physical_cores=2, accelerated=False)
    (check,) = settings_checks(llama, {"": facts}, process, ())
    assert (check.state, check.remedy) == ("slow", "set --threads 2 (now 8)")
    (check,) = settings_checks(llama, {"": facts}, replace(process, accelerated=True), ())
    assert check.state == "ok"


@pytest.mark.parametrize("running", [0, 1])
def test_replicas_are_counted_only_from_an_engine_that_is_at_a_limit(examine, running):
    row = examine(page(num_requests_running=running, num_requests_waiting=192))["Queue"]
    assert row["state"] == "slow" and not re.search(r"\d", row["remedy"])


def test_replicas_that_differ_by_chance_are_even(examine):
    rows = examine(page(0, num_requests_running=4) + page(1, num_requests_running=2))
    assert rows["Replicas"]["state"] == "ok"


def test_an_engine_that_has_just_started_is_not_judged_by_its_first_calls(examine):
    rows = examine(page(stop=0, length=1, abort=1, prefix_cache_hits_total=0, kv_cache_usage_perc="NaN"))
    assert not {"Aborts", "Prefix cache"} & rows.keys() and rows["Load"]["state"] == "ok"


def test_the_older_names_of_vllm_s_series_are_read(examine):
    text = page(kv_cache_usage_perc=0.99, num_requests_running=5).replace("vllm:kv_cache_", "vllm:gpu_cache_")
    rows = examine(text.replace("vllm:prefix_cache_", "vllm:gpu_prefix_cache_"))
    assert "99% full" in rows["KV cache"]["finding"] and "22%" in rows["Prefix cache"]["finding"]
