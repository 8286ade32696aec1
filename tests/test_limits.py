import threading
import time

import meshtrace
from meshtrace import faults, limits, tracing
from meshtrace.runtime import worker
from meshtrace.tracing import spans
from tests.support.scrapes import scrape, until
from tests.support.traced import Traced, verdict


def test_spans_beyond_the_limit_are_counted_and_the_verdict_says_so(traced, monkeypatch):
    monkeypatch.setattr(limits, "SPANS_PER_REQUEST", 100)
    tool = meshtrace.tool("rates")(lambda: None)
    with meshtrace.request():
        for _ in range(100_000):
            tool()
    entry = traced.one()
    assert (len(entry["spans"]), entry["dropped_spans"], faults.dropped()) == (
        101,
        99_900,
        {"span_limit": 99_900},
    )
    assert verdict(entry) == ("other", "unknown", "unknown")


def test_deep_nesting_needs_no_deep_recursion(traced):
    with meshtrace.request():
        scopes = [meshtrace.assembly() for _ in range(3000)]
        [scope.__enter__() for scope in scopes]
        [scope.__exit__(None, None, None) for scope in reversed(scopes)]
    assert len(traced.one()["spans"]) == 3001


def test_a_request_that_never_ends_times_out(traced, monkeypatch):
    monkeypatch.setattr(limits, "REQUEST_AGE_S", 0.01)
    monkeypatch.setattr(worker, "_TICK_S", 0)
    with meshtrace.request("stuck"):
        until(lambda: faults.dropped().get("request_age_limit"))
    assert traced.one()["outcome"] == "timeout"


def test_an_idle_worker_wakes_for_the_next_request(monkeypatch, tmp_path):
    monkeypatch.setattr(worker, "_TICK_S", 3600)
    traced = Traced(tmp_path / "journal")
    for count in (1, 2):
        time.sleep(0.15)
        meshtrace.request(lambda: None)()
        until(lambda count=count: traced.path.read_text().count("\n") == count)


def test_open_requests_are_bounded(traced, monkeypatch):
    monkeypatch.setattr(limits, "OPEN_REQUESTS", 2)
    stream = meshtrace.request(lambda: (yield 1))
    streams = [stream() for _ in range(5)]
    assert [next(one) for one in streams] == [1] * 5
    assert (len(tracing.active.open_requests), faults.dropped()) == (2, {"open_request_limit": 3})


def test_when_the_worker_falls_behind_every_request_is_still_counted(traced, monkeypatch):
    monkeypatch.setattr(limits, "MEMORY_BYTES", 6000)
    resume, process = threading.Event(), worker.Worker._process
    monkeypatch.setattr(worker.Worker, "_process", lambda *arguments: resume.wait() and process(*arguments))
    for _ in range(200):
        meshtrace.request("answer")(lambda: None)()
    resume.set()
    assert len(traced.all()) == 200 - faults.dropped()["queue_full"] <= 20
    assert scrape().value("meshtrace_requests_total") == 200


def test_a_wall_clock_that_steps_changes_no_duration(traced, monkeypatch, clock):
    with meshtrace.request():
        monkeypatch.setattr(spans, "time_ns", lambda: 0)
        monkeypatch.setattr(time, "time_ns", lambda: 0)
        with meshtrace.tool("rates"):
            clock.wait(0.01)
    monkeypatch.undo()
    entry = traced.one()
    assert 0.01 <= entry["phases_s"]["tool"] <= entry["duration_s"] < 0.011
