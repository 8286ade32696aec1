"""Steps are not tokens."""

import json

import pytest

from meshtrace.engines import ENGINES
from tests.support.canned_engine import REPLIES
from tests.support.exchanges import Client, stages, stream, whole

THOUGHTS, WORDS = [{"reasoning_content": "Hm"}], [{"content": "Hi"}]


def recorded(name, path, **asked):
    return Client().call((REPLIES / name).read_bytes(), 60, asked=asked, path=path).call


def test_llama_server_s_accepted_drafts_are_no_steps():
    call = recorded("llama-v1-drafted.json", "/v1/completions", prompt="")
    assert (call.output_tokens, call.drafted, call.decode_steps) == (32, True, 4)


def test_llama_server_s_figures_are_of_one_choice():
    call = recorded("llama-v1-choices.json", "/v1/chat/completions", n=3)
    assert (call.sequences, call.decode_steps) == (3, 7)


def test_choices_of_unknown_lengths_have_no_count_of_steps():
    call = Client(ENGINES["vllm"]).call(stream(30), 3, 1, {"n": 3}).call
    assert (call.sequences, call.decode_steps) == (3, None)


def test_an_engine_that_ignores_n_has_one_sequence():
    call = Client(ENGINES["ollama"]).call(stream(30), 3, 1, {"n": 3}).call
    assert (call.sequences, call.decode_steps) == (1, 29)


def test_bunched_tokens_of_an_engine_that_may_draft_have_no_count_of_steps():
    assert (
        Client(ENGINES["sglang"]).call(stream(30, {"completion_tokens": 90}), 3, 1).call.decode_steps is None
    )


def test_reasoning_that_the_count_leaves_out_is_steps_too():
    call = Client().call(stream(THOUGHTS * 80 + WORDS * 20, {"completion_tokens": 20}), 3, 1).call
    assert (call.decode_steps, call.reasoning_tokens) == (99, 80)


def test_a_whole_reply_with_uncounted_reasoning_has_no_count_of_steps():
    reply = {"message": {"thinking": "Hmm " * 300, "content": "{}"}, "done": True, "eval_count": 2}
    reply |= {"prompt_eval_duration": 1e8, "eval_duration": 1e8}
    assert Client().call(json.dumps(reply).encode(), 9, path="/api/chat").call.decode_steps is None


def test_hidden_reasoning_is_not_prefill():
    usage = {"completion_tokens": 100, "completion_tokens_details": {"reasoning_tokens": 60}}
    found = Client().call(stream(40, usage), 5, 3)
    assert (stages(found), found.call.decode_steps) == ({"model_unsplit": 3, "decode": 2}, None)


@pytest.mark.parametrize(
    ("reply", "first_s", "reasoning_tokens"),
    [
        (whole(9, 100, usage={"completion_tokens_details": {"reasoning_tokens": 75}}), None, 75),
        (whole(9, 100, {"reasoning": "abc" * 75, "content": "abc" * 25}), None, 75),
        (stream(THOUGHTS * 30 + WORDS * 10, {"completion_tokens": 44}), 1, 33),
        (stream(40), 1, None),
    ],
    ids=["usage", "characters", "frames", "none"],
)
def test_reasoning_tokens(reply, first_s, reasoning_tokens):
    assert Client().call(reply, 3, first_s).call.reasoning_tokens == reasoning_tokens
