"""Replies without timings. The engine here evaluates 400 prompt tokens a second, and takes 20 ms a step."""

import random
from statistics import median

import pytest

from meshtrace.engines import ENGINES
from meshtrace.records.conditions import Baseline, Usual
from tests.support.exchanges import Client, new_text, stages, stream, whole

BOTH_FORMS = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
USUAL = [(40, 30), (400, 10), (80, 120), (800, 40), (200, 60)]


def ask(client, streamed, tokens=(200, 51), wait_s=0, text=None, cached=0, slowdown=1, **known):
    input_tokens, output_tokens = tokens
    first_s = (wait_s or client.known["engine"].fixed_cost_s) + slowdown * (input_tokens - cached) / 400
    end_s = first_s + slowdown * (output_tokens - 1) * 0.02
    asked = {"messages": [{"role": "user", "content": text or new_text(input_tokens)}]}
    reply = stream(output_tokens) if streamed else whole(input_tokens, output_tokens)
    return client.call(reply, end_s, first_s if streamed else None, asked, **known)


def experienced(streamed, engine="ollama", slots=None):
    client = Client(ENGINES[engine], slots)
    for tokens in USUAL:
        ask(client, streamed, tokens)
    return client


def near(**seconds):
    return pytest.approx(seconds, rel=0.15)


@BOTH_FORMS
def test_a_first_call_to_an_unseen_engine_is_not_estimated(streamed):
    found = ask(Client(ENGINES["ollama"]), streamed, wait_s=3)
    assert found.call.split == ("arrival" if streamed else "none")


@BOTH_FORMS
def test_a_few_calls_give_both_speeds(streamed):
    found = ask(experienced(streamed), streamed, (600, 51))
    assert (found.call.split, stages(found)) == ("estimated", near(prefill=1.5, decode=1))
    assert found.call.decode_steps == 50


def test_with_noisy_calls_the_median_error_is_small():
    chance, client, errors = random.Random(1), Client(ENGINES["ollama"]), []
    for number in range(60):
        tokens, slowdown = (
            (chance.randrange(100, 1500), chance.randrange(10, 200)),
            chance.lognormvariate(0, 0.1),
        )
        found = stages(ask(client, False, tokens, slowdown=slowdown))
        if number >= 5:
            errors.append(abs(found.get("prefill", 0) / (slowdown * tokens[0] / 400) - 1))
    assert median(errors) < 0.15


@pytest.mark.parametrize(("tokens", "phase"), [((2000, 9), "prefill"), ((24, 400), "decode")])
def test_a_lopsided_call_to_an_idle_engine_needs_no_history(tokens, phase):
    found = stages(ask(Client(ENGINES["ollama"]), False, tokens, cores_before=0, child_s=-60))
    assert found[phase] > 0.9 * sum(found.values())


def test_calls_that_are_all_alike_and_balanced_cannot_be_split():
    client = Client(ENGINES["ollama"])
    found = [ask(client, False, (400, 61), cores_before=0, child_s=-60) for _ in range(6)]
    assert {one.call.split for one in found} == {"none"}


def test_a_rough_decode_gives_no_speed():
    found = ask(Client(ENGINES["ollama"]), False, (2000, 9), cores_before=0, child_s=-60)
    assert "decode" in stages(found) and found.call.decode_s is None


def test_a_stored_baseline_splits_the_first_call():
    baseline = Baseline(Usual(0.02, 0, 0.05, 100, 900, 20), Usual(1 / 400, 0, 0.05, 100, 900, 20))
    found = ask(Client(ENGINES["llama.cpp"]), False, (400, 61), baseline=lambda: baseline)
    assert stages(found) == near(prefill=1, decode=1.2)


@BOTH_FORMS
def test_a_process_started_during_the_call_is_a_load(streamed):
    found = ask(experienced(streamed), streamed, wait_s=3, child_s=0.1)
    assert stages(found) == near(model_load=3, prefill=0.5, decode=1)


def test_a_cold_stream_with_a_short_prompt_needs_no_history():
    found = stages(ask(Client(ENGINES["ollama"]), True, (32, 20), wait_s=3, child_s=0.1, cores_before=0))
    assert found["model_load"] == pytest.approx(3, rel=0.1)


@BOTH_FORMS
def test_a_call_that_is_served_in_turn_waits_until_the_last_peer_ends(streamed):
    found = ask(experienced(streamed), streamed, wait_s=3, peers_s=[1.5, 3])
    assert stages(found) == near(engine_queue=3, prefill=0.5, decode=1)


@BOTH_FORMS
def test_an_engine_that_was_busy_with_others_has_a_queue(streamed):
    found = ask(experienced(streamed), streamed, wait_s=4, cores_before=2, child_s=-60)
    assert stages(found) == near(engine_queue=4, prefill=0.5, decode=1)
    assert not found.call.queue_reported


@BOTH_FORMS
def test_a_long_wait_with_no_evidence_is_not_explained(streamed):
    assert ask(experienced(streamed), streamed, wait_s=4).call.split == ("arrival" if streamed else "none")


@BOTH_FORMS
def test_a_slow_call_to_an_idle_engine_holds_no_wait(streamed):
    found = ask(experienced(streamed), streamed, slowdown=4, cores_before=0, child_s=-60)
    assert stages(found).keys() == {"prefill", "decode"} and found.call.split == "estimated"


def test_a_constant_wait_is_not_learnt_as_prefill():
    client = Client(ENGINES["ollama"])
    assert {ask(client, True, (32, 40), wait_s=3).call.split for _ in range(8)} == {"arrival"}


@pytest.mark.parametrize("slots", [None, 4])
def test_calls_that_share_a_batch_did_not_queue(slots):
    found = ask(experienced(False, slots=slots), False, slowdown=3, peers_s=[4.48, 4.49])
    assert "engine_queue" not in stages(found)


def test_a_batching_engine_with_one_slot_has_a_queue():
    found = ask(experienced(False, "llama.cpp"), False, wait_s=3, peers_s=[1.5, 3])
    assert stages(found) == near(engine_queue=3, prefill=0.5, decode=1)


@pytest.mark.parametrize(("cached", "prefill_s"), [(1000, 0.5), (0, 3)], ids=["hit", "miss"])
def test_the_duration_tells_a_cache_hit_from_a_miss(cached, prefill_s):
    client, manual = experienced(False), new_text(1000)
    ask(client, False, (1200, 51), text=manual + new_text(200))
    found = ask(client, False, (1200, 51), text=manual + new_text(200), cached=cached)
    assert stages(found) == near(prefill=prefill_s, decode=1)


def test_a_stream_without_usage_gets_an_estimate_of_its_prompt():
    call = ask(Client(ENGINES["vllm"]), True, (800, 10)).call
    assert (call.input_tokens, call.estimated_input_tokens) == (None, 800)


def test_a_stream_that_a_proxy_held_back_is_split_like_a_whole_reply():
    asked = {"messages": [{"role": "user", "content": new_text(200)}]}
    assert stages(experienced(True).call(stream(51), 1.5, asked=asked)) == near(prefill=0.5, decode=1)
