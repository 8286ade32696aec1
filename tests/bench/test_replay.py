import json
import random
from dataclasses import replace
from itertools import takewhile
from operator import eq

import httpx
import pytest

import meshtrace
from meshtrace.bench import figures
from meshtrace.bench.replay import Player
from meshtrace.bench.targets import Server
from meshtrace.bench.tasks import filler
from meshtrace.bench.traffic import Call, Request, Traffic, TrafficReader, _conversations
from meshtrace.cli.bench.replay import read_traffic
from tests.support.canned_engine import Answer, recorded
from tests.support.traced import ROOT

SYSTEM = filler(300, random.Random(1))


class Counting:
    """An engine that counts a word as a token, and notes how much of each prompt it has seen before."""

    def __init__(self, engine):
        engine.pages["/v1/models"] = b'{"data": [{"id": "smol:latest"}]}'
        engine.pages["/api/version"] = b'{"version": "0.20.7"}'
        engine.responder, self.url = self.answer, engine.url
        self.asked, self._prompts, self.sizes = [], [], []

    def answer(self, _, asked):
        words = [word for one in asked["messages"] for word in (one["role"], *one["content"].split())]
        shared = max((len(list(takewhile(bool, map(eq, words, one)))) for one in self._prompts), default=0)
        self._prompts.append(words)
        if len(words) > 200:  # Not one that only measures how tokens are counted.
            self.asked.append(asked)
            self.sizes.append((len(words), shared))
        return Answer(recorded("ollama-chat.json", prompt_eval_count=len(words)), wait_s=0)


@pytest.fixture
def counting(engine):
    return Counting(engine)


@pytest.fixture
def record(counting, tmp_path):
    def run(system=lambda turn: SYSTEM, options=None):
        draw, histories = random.Random(2), [[], []]
        meshtrace.init(journal=tmp_path / "journal.jsonl")
        for turn in range(3):
            for number, history in enumerate(histories):
                history.append({"role": "user", "content": filler(150, draw)})
                messages = [{"role": "system", "content": system(turn)}, *history]
                body = {"model": "smol", "messages": messages, "stream": False, "options": options or {}}
                with meshtrace.request("chat", session=number):
                    history.append(httpx.post(f"{counting.url}/api/chat", json=body).json()["message"])
        meshtrace.shutdown()
        sizes, counting.sizes, counting.asked = counting.sizes, [], []
        return sizes

    return run


@pytest.fixture
def replay(command, counting, tmp_path):
    def run(*flags, journal=tmp_path / "journal.jsonl", status=0):
        given = "--replay", journal, "--url", counting.url, "--output", tmp_path / "out"
        return command("bench", *given, *flags, status=status)

    return run


@pytest.mark.parametrize(
    "system", [lambda _: SYSTEM, lambda turn: f"It is 10:0{turn}. {SYSTEM}"], ids=["steady", "with a clock"]
)
def test_its_prompts_have_the_recorded_lengths_and_prefixes(record, replay, counting, system):
    sizes = record(system)
    assert "recorded" in replay()
    for (length, _), (replayed, _) in zip(sorted(sizes), sorted(counting.sizes), strict=True):
        assert replayed == pytest.approx(length, rel=0.05)
    hit_share = sum(shared for _, shared in sizes) / sum(length for length, _ in sizes)
    replayed_share = sum(shared for _, shared in counting.sizes) / sum(length for length, _ in counting.sizes)
    assert replayed_share == pytest.approx(hit_share, abs=0.05)
    assert SYSTEM[:60] not in json.dumps(counting.asked)


def test_a_load_multiplies_the_conversations_and_keeps_the_requests_options(
    record, replay, counting, tmp_path
):
    record(options={"num_ctx": 8192, "num_thread": 2})
    replay("--load", "2.5x")
    (run,) = json.loads((tmp_path / "out" / "replay.json").read_text())["runs"]
    assert (run["load"], run["requests"], run["failed"]) == (2.5, 15, 0)
    assert {(one["options"]["num_ctx"], one["options"]["num_thread"]) for one in counting.asked} == {
        (8192, 2)
    }
    assert len({one["messages"][-1]["content"] for one in counting.asked}) == 15


def test_further_users_share_the_system_prompt_and_nothing_else(record, replay, counting):
    first, second, *_ = record()
    replay("--load", "3x")
    shared = sorted(shared for length, shared in counting.sizes if length < 1.1 * first[0])
    assert shared[0] < 10
    assert shared[1:] == pytest.approx([second[1]] * 5, rel=0.1)


def test_a_further_user_has_a_history_of_their_own_from_before_the_period(record, counting, tmp_path):
    sizes = record()
    whole = read_traffic(str(tmp_path / "journal.jsonl"), 300)
    last_turns = replace(whole, conversations=[one[-1:] for one in whole.conversations])
    player = Player(last_turns, Server(counting.url, allow_remote=False), {"smol": "smol:latest"}, 60)
    player.play(tmp_path / "replayed.jsonl", 2, None, lambda: None)
    histories, turns = counting.sizes[:4], counting.sizes[4:]
    assert [shared for _, shared in histories[1:]] == pytest.approx([sizes[1][1]] * 3, rel=0.1)
    assert [shared for _, shared in turns] == pytest.approx([sizes[-1][1]] * 4, rel=0.1)


def test_calls_that_failed_are_replayed_at_their_length(record, replay, counting, engine, tmp_path):
    record()
    engine.responder = lambda *_: Answer(b'{"error": "busy"}', status=503, wait_s=0)
    meshtrace.init(journal=tmp_path / "journal.jsonl")
    body = {"model": "smol", "messages": [{"role": "user", "content": "word " * 5000}]}
    assert httpx.post(f"{counting.url}/api/chat", json=body).status_code == 503
    meshtrace.shutdown()
    engine.responder = counting.answer
    assert "1 of the recorded calls had failed" in " ".join(replay().split())
    assert max(counting.sizes)[0] > 5000
    assert len({one["options"]["num_predict"] for one in counting.asked}) == 1


def test_a_replay_in_which_every_request_fails_is_a_failure(record, replay, counting, engine):
    record()

    def refuses_long_prompts(path, asked):
        is_long = len(json.dumps(asked)) > 2000
        return Answer(b'{"error": "no"}', status=400, wait_s=0) if is_long else counting.answer(path, asked)

    engine.responder = refuses_long_prompts
    assert "1x: 6 failed" in replay(status=1)


def test_a_replay_says_which_load_it_sent_and_that_replicas_were_joined(record, replay, counting, tmp_path):
    record()
    lines = (journal := tmp_path / "journal.jsonl").read_text().splitlines(keepends=True)
    journal.write_text("".join([lines[0].replace(counting.url, "http://127.0.0.1:1"), *lines[1:]]))
    shown = " ".join(replay("--load", "0.1x").split())
    assert "0.5x" in shown and "0.1x" not in shown and "went to 2 endpoints" in shown


def test_an_earlier_release_s_journal_replays_without_its_prefixes_and_says_so(record, replay, tmp_path):
    record()
    journal = tmp_path / "journal.jsonl"
    journal.write_text(journal.read_text().replace('"number":', '"unknown":'))
    assert "did not record which prompts share a prefix" in " ".join(replay().split())


def test_a_journal_that_cannot_be_replayed_is_named_with_the_reason(record, replay, counting, tmp_path):
    (empty := tmp_path / "empty.jsonl").touch()
    assert "is empty" in replay(journal=empty, status=2)
    meshtrace.init(journal=(toolless := tmp_path / "no-calls.jsonl"))
    with meshtrace.request("chat"):
        pass
    meshtrace.shutdown()
    assert "has no model call" in replay(journal=toolless, status=2)
    record()
    other = tmp_path / "other.jsonl"
    other.write_text((tmp_path / "journal.jsonl").read_text().replace('"smol"', '"large"'))
    assert "is for the model 'large', and the engine has smol:latest" in replay(journal=other, status=2)
    assert not counting.asked
    replay("--model", "smol", journal=other)
    assert len(counting.asked) == 6


def test_a_search_keeps_its_runs_when_the_engine_dies(record, replay, counting, engine, tmp_path):
    record()
    engine.responder = lambda *asked: (
        counting.answer(*asked) if len(counting.asked) < 8 else Answer(b"{}", wait_s=0)
    )
    assert "The search ended early" in replay("--slo", "60s", status=1)
    assert json.loads((tmp_path / "out" / "replay.json").read_text())["capacity"]["load"] == 1


def test_a_search_does_not_wait_for_a_run_that_has_fallen_behind(record, replay, monkeypatch, tmp_path):
    record()
    monkeypatch.setattr("meshtrace.cli.bench.replay._MOST_PERIODS", 0)
    monkeypatch.setattr("meshtrace.cli.bench.replay._LEAST_PATIENCE_S", 0)
    replay("--slo", "0.001ms")
    assert [
        one["requests"] for one in json.loads((tmp_path / "out" / "replay.json").read_text())["runs"]
    ] == [1, 2]


def test_an_objective_that_the_recorded_waits_miss_is_not_laid_to_the_engine():
    call = Call("smol", 0, 1, 9, 9)
    traffic = Traffic([[Request("chat", 0, 10, [call])]], has_prefixes=True, recorded_requests=1)
    run = {"load": 1, "failed": 0, "output_tokens": 9, "errors": {}, "missed": ["late"], "waits_share": 0.9}
    assert "90% of the requests' time was the recorded waits" in next(figures.warnings(traffic, [run]))
    assert not list(figures.warnings(traffic, [run | {"missed": []}]))


def test_a_request_that_paused_for_hours_is_cut_short_and_a_warning_says_so():
    reader = TrafficReader()
    reader._requests = [Request("chat", 0, 9001, [Call("smol", at, at + 1, 9, 9) for at in (0, 5, 9000)])]
    traffic = reader.busiest("journal", 60)
    assert (traffic.duration_s, len(traffic.calls)) == (300, 2)
    assert "Only the beginning of 1 of the requests" in next(figures.warnings(traffic, []))


def test_prompts_are_not_made_for_the_whole_journal_before_the_period():
    reader, starts_s = TrafficReader(), [*range(0, 10_000, 10), 10_001, 10_002, 10_003]
    for number, at in enumerate(starts_s):
        reader._by_number[number] = call = Call("smol", at, at + 0.5, 9, 9)
        reader._follows[call] = number - 1
        reader._requests.append(Request("chat", at, at + 0.5, [call]))
    call, chain = reader.busiest("journal", 60).calls[-1], 0
    while call := call.earlier:
        chain += 1
    assert 7 < chain < 20


def test_a_search_among_many_conversations_ends_before_the_load_is_nothing():
    loads = []
    figures.search(loads.append, 6400)
    assert (len(loads), loads[-1]) == (7, 0.0156)


def test_a_released_journal_can_be_read_for_a_replay():
    for journal in (ROOT / "tests" / "released").glob("*/journal.jsonl"):
        assert read_traffic(str(journal), 300).calls


def test_a_loop_with_no_conversation_is_one_caller_and_overlapping_turns_are_two():
    loop = [Request("batch", start, start + 1, []) for start in (0, 1.01, 2.02, 9)]
    turns = [Request("chat", start, start + 2, [], "a") for start in (0.5, 1.5, 8)]
    found = list(_conversations(sorted([*loop, *turns], key=lambda one: one.start_s)))
    assert [[one.start_s for one in each] for each in found] == [[0, 1.01, 2.02], [0.5], [1.5, 8], [9]]


@pytest.mark.parametrize("most", [0, 0.5, 1, 1.75, 5, 11])
def test_the_search_ends_close_to_the_highest_load_that_passes(most):
    runs = []

    def meets(load):
        runs.append(
            {"load": load, "conversations": 4 * load, "missed": ["late"] * (load > most), "breakdown": []}
        )
        return load <= most

    figures.search(meets, 4)
    found = figures.capacity(runs)
    assert most / 1.2 <= (found["load"] or 0) <= most < found["beyond"]["load"] and len(runs) <= 8
