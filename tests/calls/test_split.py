"""Ollama and llama-server report no wait for a slot. These are the ways in which it is told from the rest."""

import pytest

from meshtrace.calls.split import split
from meshtrace.engines import ENGINES
from meshtrace.engines.observed import Observed
from meshtrace.protocols.reply import Reply
from meshtrace.protocols.request_body import RequestBody
from tests.support.scenes import S


def stages(
    total_s, reply, engine="ollama", served_s=None, constrained=False, first_s=None, peers_s=(), runner_s=None
):
    def at(time_s):
        return None if time_s is None else round((100 + time_s) * S)

    seen = Observed(
        at(0),
        at(total_s),
        reply,
        RequestBody(constrained=constrained),
        at(first_s),
        first_s and at(total_s),
        reply.output_tokens or 100,
        len(peers_s),
        [at(end_s) for end_s in peers_s],
        at(runner_s),
        at(served_s),
    )
    layout = split(seen, ENGINES[engine], {})
    return {phase: round((end - start) / S, 2) for phase, start, end in layout.stages}


def ollama(total_s, load_s=0.06, **figures):
    return Reply(
        total_s=total_s,
        load_s=load_s,
        **{"prefill_s": 0.2, "decode_s": 2, "output_tokens": 100, **figures},
    )


@pytest.mark.parametrize("load_s", [0.025, 0.13])
def test_a_warm_call_s_load_duration_is_no_load(load_s):
    assert stages(2.25 + load_s, ollama(2.25 + load_s, load_s)) == {"prefill": 0.2, "decode": 2}


def test_a_real_load():
    assert stages(3.05, ollama(3.05, load_s=0.8)) == {"model_load": 0.8, "prefill": 0.2, "decode": 2}


def test_a_slow_warm_call_is_no_load_while_the_runner_is_the_same():
    assert "model_load" not in stages(2.85, ollama(2.85, load_s=0.6), served_s=-1, runner_s=-50)


def test_what_remains_of_the_total_is_the_queue():
    assert stages(6.26, ollama(6.26)) == {"engine_queue": 4, "prefill": 0.2, "decode": 2}


@pytest.mark.parametrize("first_s", [None, 0.27])
def test_constrained_sampling_is_decode_and_a_lone_caller_is_not_overloaded(first_s):
    assert stages(3.12, ollama(3.12), constrained=True, first_s=first_s) == {"prefill": 0.2, "decode": 2.86}


@pytest.mark.parametrize("first_s", [None, 3.26])
def test_a_queue_and_constrained_sampling_together(first_s):
    found = stages(6.12, ollama(6.12), constrained=True, first_s=first_s, peers_s=[3.06])
    assert found == {"engine_queue": 3, "prefill": 0.2, "decode": 2.86}


def test_a_long_remainder_under_a_grammar_is_left_unsplit():
    found = stages(30, ollama(30), constrained=True)
    assert "engine_queue" not in found and max(found, key=found.get) == "model_unsplit"


def test_llama_server_s_wait_is_not_prefill():
    reply = Reply(prefill_s=0.2, decode_s=2)
    assert stages(5.2, reply, "llama.cpp") == {"engine_queue": 3, "prefill": 0.2, "decode": 2}
    assert stages(2.22, reply, "llama.cpp") == {"prefill": 0.2, "decode": 2}


def test_a_missing_figure_is_not_taken_for_a_queue():
    assert stages(2.3, ollama(2.3, decode_s=None)).keys() == {"model_unsplit", "prefill"}


def test_figures_longer_than_the_call_are_not_believed():
    assert stages(0.1, ollama(2.3)) == {}
