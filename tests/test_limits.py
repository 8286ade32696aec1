import time

import meshtrace
from meshtrace import faults, limits, probe
from meshtrace.analyser import explainer
from meshtrace.probe import lifecycle, reporter, spans
from tests.support.scrapes import until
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


def test_a_request_of_eighty_minutes_has_its_true_end(traced, clock):
    clock.wait(-80 * 60)
    with meshtrace.request("patient"):
        probe.active.survey()
        meshtrace.flush()
        clock.wait(80 * 60)
    assert (traced.one()["outcome"], round(traced.one()["duration_s"])) == ("accepted", 80 * 60)


def test_an_idle_probe_and_analyser_wake_for_the_next_request(monkeypatch, tmp_path):
    monkeypatch.setattr(explainer, "_TICK_S", 3600)
    monkeypatch.setattr(explainer, "_ACTIVE_S", 0.01)
    monkeypatch.setattr(reporter, "_STATUS_EVERY_S", 3600)
    traced, verdicts = Traced(tmp_path / "journal"), []
    lifecycle.subscribe(verdicts.append)
    for count in (1, 2):
        time.sleep(0.3)
        meshtrace.request(lambda: None)()
        until(lambda count=count: len(verdicts) == traced.path.read_text().count("\n") == count)


def test_open_requests_are_bounded(traced, monkeypatch):
    monkeypatch.setattr(limits, "OPEN_REQUESTS", 2)
    stream = meshtrace.request(lambda: (yield 1))
    streams = [stream() for _ in range(5)]
    assert [next(one) for one in streams] == [1] * 5
    assert (len(probe.active.open_requests), faults.dropped()) == (2, {"open_request_limit": 3})


def test_a_wall_clock_that_steps_changes_no_duration(traced, monkeypatch, clock):
    with meshtrace.request():
        monkeypatch.setattr(spans, "time_ns", lambda: 0)
        monkeypatch.setattr(time, "time_ns", lambda: 0)
        with meshtrace.tool("rates"):
            clock.wait(0.01)
    monkeypatch.undo()
    entry = traced.one()
    assert 0.01 <= entry["phases_s"]["tool"] <= entry["duration_s"] < 0.011
