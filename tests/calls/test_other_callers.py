"""Whose calls were at the engine: traced agents' by the ledger, and others' by the engine's slots."""

import json
import os
import socket
import subprocess
import sys
import threading

import pytest

import meshtrace
from meshtrace.analyser.call_analyser import _traced_prompts
from meshtrace.analyser.ledger import Ledger
from meshtrace.calls.sharing import Peer, sharing
from meshtrace.calls.untraced import NewPrompts, PromptCount, untraced_prompts
from meshtrace.discovery.listeners import foreign_connections
from meshtrace.discovery.slots import parse_slots, prompts_between
from meshtrace.records.timeline import Rhythm
from tests.support.canned_engine import MESSAGES, Answer, recorded
from tests.support.real_engines import http
from tests.support.scrapes import until

MS = 10**6
CALL = Peer(1000 * MS, 9000 * MS, 20, (1000 * MS, 1100 * MS), (1100 * MS, 9000 * MS), 0.08, "chat", "a")


def page(*slots):
    """Each slot has its task, whether it works, and the tokens decoded."""
    return parse_slots(
        json.dumps(
            [{"id_task": a, "is_processing": b, "next_token": [{"n_decoded": c}]} for a, b, c in slots]
        )
    )


def prompts_ms(rhythm, *readings_ms, peers=()):
    readings = [NewPrompts(PromptCount(1, 0), *(at * MS for at in one)) for one in readings_ms]
    return [(one.start_ns // MS, one.end_ns // MS) for one in untraced_prompts(CALL, rhythm, peers, readings)]


def test_a_call_that_came_and_went_between_two_readings_still_shows():
    assert prompts_between(page((2, True, 5), (3, False, 1)), page((2, True, 9), (40, False, 1))) == (1, 0)


def test_a_first_reading_shows_the_calls_that_began_after_the_oldest_running_one():
    assert prompts_between(None, page((2, False, 5), (30, True, 9), (40, False, 1))) == (2, 0)


def test_a_prompt_of_several_batches_shows_in_each():
    assert prompts_between(page((2, True, 0)), page((2, True, 0))) == (0, 1)
    assert prompts_between(page((2, True, 1)), page((2, True, 7))) == (0, 0)


@pytest.mark.parametrize(("after_ms", "is_untraced"), [(1100, True), (1010, False)])
def test_a_prompt_that_begins_once_our_own_is_done_is_not_taken_for_it(after_ms, is_untraced):
    """The page is answered between two steps, so often just as a prefill ends."""
    reading = NewPrompts(PromptCount(1, 0), after_ms * MS, 1600 * MS, 3000 * MS)
    assert reading.prompts.exceeds(_traced_prompts(reading, Ledger(), CALL, [])) == is_untraced


@pytest.mark.parametrize("text", ["", "[]", "{}", "[1]", '[{"state": 1}]', '[{"is_processing": "no"}]'])
def test_another_server_s_page_is_not_taken_for_slots(text):
    assert parse_slots(text) is None


def test_a_stream_s_gap_is_a_prompt_only_where_a_slot_took_a_new_call():
    rhythm = Rhythm(0.02, ((2000 * MS, 7000 * MS), (8000 * MS, 8500 * MS)))
    assert prompts_ms(rhythm, (1800, 2300, 7000)) == [(2000, 7000)]


def test_for_a_whole_reply_the_engine_s_silence_gives_the_prompt_s_time():
    assert prompts_ms(None, (1800, 2300, 7000)) == [(2050, 7000)]
    assert prompts_ms(None, (1800, 2300, 2330)) == []


def test_silence_during_a_traced_prompt_is_not_blamed_on_others():
    traced = Peer(2000 * MS, 8000 * MS, 900, (2000 * MS, 7000 * MS))
    assert prompts_ms(None, (1800, 2300, 7000), peers=[traced]) == []


def test_an_agent_is_ahead_only_while_its_calls_are_served():
    call = CALL._replace(served_ns=5000 * MS)
    title = Peer(0, 4000 * MS, 9, agent="title", session="a", served_ns=1)
    batch = Peer(500 * MS, 5000 * MS, 9, agent="batch", served_ns=4000 * MS)
    behind = Peer(2000 * MS, 9500 * MS, 9, agent="batch")
    found = {
        one.agent: (one.ahead_s, one.same_conversation)
        for one in sharing(call, [title, batch, behind]).rivals
    }
    assert found == {"title": (3, True), "batch": (1, False)}


def test_a_call_for_another_process_of_the_engine_held_no_slot_of_this_one():
    title = Peer(0, 4000 * MS, 9, agent="title", served_ns=1, is_elsewhere=True)
    (rival,) = sharing(CALL._replace(served_ns=5000 * MS), [title]).rivals
    assert (rival.ahead_s, rival.is_elsewhere) == (0, True)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_an_agent_whose_call_is_still_in_flight_is_named_however_it_spells_the_host(engine, traced, host):
    hold, body = threading.Event(), {"model": "m", "messages": MESSAGES}
    engine.answers = [Answer(recorded("llama-v1-chat.stream"), hold=hold)]
    ask = meshtrace.request("batch")(
        lambda: http(f"{engine.url.replace('127.0.0.1', host)}/v1/chat/completions", body | {"stream": True})
    )
    rival = threading.Thread(target=ask)
    rival.start()
    until(lambda: engine.received and not engine.answers)
    with meshtrace.request("chat"):
        http(f"{engine.url}/v1/chat/completions", body)
    entry = traced.one()
    hold.set()
    rival.join()
    (call,) = (span["call"] for span in entry["spans"] if "call" in span)
    assert [one["agent"] for one in call["sharing"]["rivals"]] == ["batch"]


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_only_other_processes_connections_are_counted():
    program = (
        "import socket, sys; held = socket.create_connection(('127.0.0.1', sys.argv[1])); sys.stdin.read()"
    )
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        pid, port = os.getpid(), server.getsockname()[1]
        assert foreign_connections(pid, port, {pid}) == 0
        with subprocess.Popen([sys.executable, "-c", program, str(port)], stdin=subprocess.PIPE):
            until(lambda: foreign_connections(pid, port, {pid}) == 1)
