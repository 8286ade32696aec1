"""Facts are never shed: whatever the analyser has time to explain, and wherever it runs, the counts agree."""

import json
import random
import threading

import httpx
import pytest

import meshtrace
from meshtrace import faults, probe
from meshtrace.analyser import explainer
from meshtrace.probe import channel
from meshtrace.probe.integrations import wire
from tests.support.canned_engine import MESSAGES, Answer, recorded
from tests.support.clock import Clock
from tests.support.real_engines import free_port
from tests.support.scrapes import scrape, until
from tests.support.traced import Traced

BODY = json.dumps({"model": "smol", "messages": MESSAGES}).encode()
FACTS = ("meshtrace_request", "meshtrace_first_useful", "meshtrace_objective", "meshtrace_tool", "gen_ai_")
STREAM = Answer(recorded("llama-v1-chat.stream")).pieces()
ERROR_FRAME = b'data: {"error": {"message": "out of memory", "code": 500}}\n\n'
ENDINGS = ("whole", "whole", "whole", "error frame", "503", "left", "cut off", "timeout")


def call(clock, chance, port):
    """As a tap tells of it."""
    ending, live = (
        chance.choice(ENDINGS),
        wire.start_call("POST", "http", "127.0.0.1", port, "/v1/chat/completions", BODY),
    )
    clock.wait(chance.randint(1, 1500) / 1000 + 1e-5)
    if ending == "timeout":
        return live.close(TimeoutError())
    live.responded(503 if ending == "503" else 200, "text/event-stream", "")
    for piece in {"whole": STREAM, "503": [b"{}"], "error frame": [*STREAM[:4], ERROR_FRAME]}.get(
        ending, STREAM[:4]
    ):
        live.asking()
        clock.wait(chance.randint(1, 100) / 1000)
        live.received(piece)
    return live.close(body_ended=ending != "left")


def traffic(clock, seed, port):
    chance = random.Random(seed)
    for number in range(60):
        if chance.random() < 0.3:
            call(clock, chance, port)
            continue
        with meshtrace.request(chance.choice(("chat", "search"))):
            for _ in range(chance.randrange(4)):
                call(clock, chance, port)
                with meshtrace.tool("rates"):
                    clock.wait(chance.randint(1, 500) / 1000 + 1e-5)
            if chance.random() < 0.1:
                meshtrace.reject("schema")
        if number % 3 == 0:
            meshtrace.flush()


def counted(folder, seed, port, analysis, shed_share, as_json):
    with pytest.MonkeyPatch.context() as patched:
        chance, journal = random.Random(seed), folder / f"{analysis}-{shed_share}"
        patched.setenv("MESHTRACE_ANALYSIS", analysis)
        patched.setattr(explainer.Explainer, "_is_behind", lambda *_: chance.random() < shed_share)
        if analysis == "process":  # There the probe sheds, as it does while its outbox is half full.
            patched.setattr(channel.Channel, "is_congested", bool(shed_share))
            patched.setattr(f"{__name__}.BODY", BODY[:-1] + b', "padding": "%s"}' % (b"x" * 5000))
        traced = Traced(journal, objectives="*: duration=2s, first_useful=1s", sample_interval=0)
        traffic(Clock(patched), seed, port)
        lines, page = traced.all(), scrape()
        meshtrace.shutdown()
    series = {
        (one.name, *sorted(one.labels.items())): one.value
        for one in page.samples
        if one.name.startswith(FACTS) and "in_flight" not in one.name
    }
    facts = [[line[key] for key in ("name", "outcome", "duration_s", "first_useful_s")] for line in lines]
    unexplained = sum("unexplained" in line for line in lines)
    assert page.value("meshtrace_dropped_total", reason="verdict") == (unexplained or None)
    return series, facts, figures(as_json("report", journal)), unexplained


def rounded(found):
    """The scripted clock moves by a nanosecond whenever the probe's own thread reads it."""
    if isinstance(found, dict):
        return {key: rounded(one) for key, one in found.items()}
    return (
        list(map(rounded, found))
        if isinstance(found, list)
        else round(found, 3)
        if type(found) is float
        else found
    )


def figures(report, keys=("p50", "p9", "outcome", "objective", "accepted")):
    if isinstance(report, dict):
        found = {
            key: one if any(map(key.__contains__, keys)) else figures(one) for key, one in report.items()
        }
        return {key: one for key, one in found.items() if one and key not in ("phases", "causes", "models")}
    return [found for one in report if (found := figures(one))] if isinstance(report, list) else None


@pytest.mark.parametrize("seed", range(2))
def test_the_counts_are_the_same_on_both_transports_at_any_degree_of_shedding(tmp_path, as_json, seed):
    port = free_port()
    *expected, none = counted(tmp_path, seed, port, "thread", 0, as_json)
    assert none == 0 and len({outcome for _, outcome, _, _ in expected[1]}) >= 4 and expected[2]
    for analysis, shed_share in (("thread", 0.5), ("thread", 1), ("process", 0), ("process", 1)):
        faults.reset()
        *found, unexplained = counted(tmp_path, seed, port, analysis, shed_share, as_json)
        assert rounded(found) == rounded(expected), (analysis, shed_share)
        assert bool(unexplained) == bool(shed_share), (analysis, shed_share)


def test_an_analyser_that_falls_behind_stops_explaining_until_it_has_caught_up(traced, monkeypatch):
    monkeypatch.setattr(explainer, "MOST_LAG_S", 0)
    resume, work = threading.Event(), explainer.Explainer._work
    monkeypatch.setattr(explainer.Explainer, "_work", lambda self: resume.wait() and work(self))
    for _ in range(2000):
        meshtrace.request("answer")(lambda: None)()
    until(lambda: not probe.running.reporter.channel.is_waiting)
    resume.set()
    until(lambda: scrape().value("meshtrace_requests_total") == 2000)
    explained = ["unexplained" not in line for line in traced.all()]
    assert len(explained) == 2000 and not explained[0] and explained[-1]
    assert faults.dropped() == {"verdict": explained.count(False)}


def test_calls_are_counted_as_each_ends_while_their_request_goes_on(engine, traced):
    engine.responder = lambda *_: Answer(b"{}", 503, wait_s=0)
    with httpx.Client(verify=False) as client, meshtrace.request("patient"):
        for _ in range(25):
            client.post(f"{engine.url}/api/chat", json={"model": "smol"})
        until(
            lambda: scrape().value("gen_ai_client_operation_duration_seconds_count", error_type="503") == 25
        )
        assert scrape().value("meshtrace_requests_total") is None
    meshtrace.flush()
    assert scrape().value("gen_ai_client_operation_duration_seconds_count") == 25


def test_the_end_of_a_long_call_reaches_the_reader_of_its_engine_s_totals_at_once(
    engine, traced, monkeypatch
):
    ended = threading.Event()
    monkeypatch.setattr("meshtrace.discovery.service.Discovery.call_ended", lambda _: ended.set())
    monkeypatch.setattr("meshtrace.probe.reporter.Reporter._look_and_send", lambda _: False)
    engine.answers = [Answer(recorded("ollama-chat.json"), wait_s=0.2)]
    with httpx.Client(verify=False) as client, meshtrace.request():
        client.post(f"{engine.url}/api/chat", json={"model": "smol"})
        assert ended.wait(20)
