import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshtrace.calls.facts import read_reply
from meshtrace.discovery.engine_load import parse_load
from meshtrace.protocols import routes
from meshtrace.protocols.frames import Frames
from meshtrace.records.hardware import EngineLoad
from meshtrace.records.wire import split_route
from tests.support.canned_engine import REPLIES, Answer
from tests.support.exchanges import events

RECORDED = {
    "ollama-chat": ("/api/chat", "ollama", True),
    "ollama-generate": ("/api/generate", "ollama", True),
    "ollama-v1-chat": ("/v1/chat/completions", "ollama", False),
    "ollama-v1-completions": ("/v1/completions", "ollama", False),
    "ollama-v1-responses": ("/v1/responses", "unknown", False),
    "llama-v1-chat": ("/v1/chat/completions", "llama.cpp", True),
    "llama-v1-completions": ("/v1/completions", "llama.cpp", True),
    "llama-v1-responses": ("/v1/responses", "unknown", False),
    "llama-completion": ("/completion", "llama.cpp", True),
    "llama-v1-messages": ("/v1/messages", "unknown", False),
    "ollama-0.24-chat": ("/api/chat", "ollama", True),
    "ollama-0.24-v1-chat": ("/v1/chat/completions", "ollama", False),
    "ollama-0.24-v1-messages": ("/v1/messages", "unknown", False),
    "vllm-v1-responses": ("/v1/responses", "unknown", False),
    "vllm-v1-messages": ("/v1/messages", "unknown", False),
}
WITHOUT_USAGE = {
    "vllm": "vllm",
    "mlx-lm": "mlx-lm",
    "llama-cpp-python": "unknown",
    "transformers": "unknown",
}


def follow(path, body, cuts=()):
    frames = Frames(routes.ROUTES[split_route(path)[1]], Answer(body).content_type)
    edges = [0, *sorted(cuts), len(body)]
    for at, (start, end) in enumerate(zip(edges, edges[1:], strict=False)):  # noqa: RUF007
        frames.feed(body[start:end], at + 1)
    return *read_reply(routes.ROUTES[split_route(path)[1]], frames)[:2], frames


def read(path, body, cuts=()):
    return follow(path, body, cuts)[1:]


@pytest.mark.parametrize("form", ["json", "stream"])
@pytest.mark.parametrize("name", RECORDED)
def test_real_replies(name, form):
    path, engine, timed = RECORDED[name]
    sender, reply, frames = follow(path, (REPLIES / f"{name}.{form}").read_bytes())
    assert (sender.name, reply.complete, reply.failed, reply.output_tokens) == (engine, True, False, 8)
    assert reply.input_tokens and bool(reply.prefill_s and reply.decode_s) == timed
    assert frames.streamed == (form == "stream")


@pytest.mark.parametrize("name", WITHOUT_USAGE)
def test_a_real_stream_without_usage_has_a_frame_for_each_token(name):
    whole, stream = (
        follow("/v1/chat/completions", (REPLIES / f"{name}-v1-chat.{form}").read_bytes())
        for form in ("json", "stream")
    )
    assert whole[0].name == stream[0].name == WITHOUT_USAGE[name]
    assert (whole[1].output_tokens, stream[1].complete, stream[2].token_frames) == (8, True, 8)


@pytest.mark.parametrize("engine", ["llama", "vllm"])
def test_the_events_that_repeat_a_response_s_text_are_no_tokens(engine):
    assert (
        read("/v1/responses", (REPLIES / f"{engine}-v1-responses.stream").read_bytes())[1].token_frames == 8
    )


def test_anthropic_s_input_tokens_include_the_cached_ones():
    reply, frames = read("/v1/messages", (REPLIES / "llama-v1-messages.stream").read_bytes())
    assert (reply.input_tokens, reply.cached_tokens, reply.finish_reason) == (41, 40, "length")
    assert frames.token_frames == 8


def test_a_cached_count_of_zero_on_the_responses_route_is_not_believed():
    assert read("/v1/responses", (REPLIES / "ollama-v1-responses.json").read_bytes())[0].cached_tokens is None


@given(st.sampled_from(sorted(RECORDED)), st.sets(st.integers(0, 900), max_size=40), st.booleans())
def test_a_stream_may_be_split_anywhere_and_use_crlf_and_comments(name, cuts, reworded):
    body = (REPLIES / f"{name}.stream").read_bytes()
    expected, whole = read(RECORDED[name][0], body)
    if reworded:
        body = body.replace(b"\n\n", b"\n\n: keep-alive\n\n").replace(b"\n", b"\r\n")
    reply, frames = read(RECORDED[name][0], body, cuts)
    assert (reply, frames.token_frames) == (expected, whole.token_frames)


def test_an_indented_reply():
    body = (REPLIES / "llama-v1-chat.json").read_bytes()
    indented = json.dumps(json.loads(body), indent=2).encode()
    assert read("/v1/chat/completions", indented, [70])[0] == read("/v1/chat/completions", body)[0]


def test_one_token_has_no_decode():
    reply, _ = read("/api/chat", (REPLIES / "ollama-one-token.json").read_bytes())
    assert (reply.output_tokens, reply.decode_s) == (1, 0)


@pytest.mark.parametrize("figure", ['"9"', "-1", "1e400", "NaN", "true", "[]", "null"])
def test_a_figure_of_the_wrong_kind_is_absent(figure):
    reply, _ = read("/api/chat", b'{"done":true,"eval_duration":%s,"eval_count":5}' % figure.encode())
    assert (reply.decode_s, reply.output_tokens) == (None, 5)


@pytest.mark.parametrize("delta", [{"reasoning_content": "Hm"}, {"tool_calls": [{"index": 0}]}])
def test_reasoning_and_tool_calls_are_tokens_but_not_text(delta):
    deltas = ({"role": "assistant", "content": ""}, delta, {"content": "Hi"})
    body = events(*({"choices": [{"delta": one}]} for one in deltas))
    _, frames = read(
        "/v1/chat/completions", body, [at + 2 for at in range(len(body)) if body[at : at + 2] == b"\n\n"]
    )
    assert (frames.first_token_ns, frames.first_text_ns, frames.token_frames) == (2, 3, 2)


def test_vllm_s_metrics_on_the_usage_chunk():
    metrics = {"queue_time_ms": 500.0, "time_to_first_token_ms": 100.0, "generation_time_ms": 2000.0}
    usage = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 40}, "metrics": metrics}
    sender, reply, _ = follow(
        "/v1/chat/completions", events({"choices": [{"delta": {"content": "a b"}}]}, usage)
    )
    assert (sender.name, reply.queue_s, reply.prefill_s, reply.decode_s) == ("vllm", 0.5, 0.1, 2)


def test_engines_own_metrics():
    assert parse_load((REPLIES / "llama-metrics.txt").read_text()) == EngineLoad(
        running=0, waiting=0, prompt_tokens=51
    )
    page = """
vllm:num_requests_running{engine="0",model_name="m"} 3.0
vllm:num_requests_running{engine="1",model_name="m"} 4.0
vllm:num_requests_waiting{engine="0"} 2.0
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 2.0
vllm:kv_cache_usage_perc{engine="0"} 0.5
vllm:kv_cache_usage_perc{engine="1"} 0.9
vllm:num_preemptions_total{engine="0"} 6.0
"""
    assert parse_load(page) == EngineLoad(7, 2, 0.9, 6)
    assert parse_load("<html>") is None


@pytest.mark.parametrize("name", ["ollama-chat", "llama-v1-chat"])
@pytest.mark.parametrize("failing", [False, True])
def test_a_long_stream_in_one_piece_is_counted_like_one_in_many(name, failing):
    first, second, *rest = Answer((REPLIES / f"{name}.stream").read_bytes()).pieces()
    error = second[: second.index(b"{")] + b'{"error":"out of memory"}\n'
    body = b"".join([first, *[second] * 100, error * failing, *[second] * 100, *rest])
    results = [read(RECORDED[name][0], body, cuts) for cuts in ([900], range(0, len(body), 100))]
    assert results[0][0] == results[1][0] and results[0][0].failed == failing
    assert results[0][1].token_frames == results[1][1].token_frames > 200
