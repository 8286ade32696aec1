import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshtrace.calls.analysis import read_reply
from meshtrace.calls.history import ModelHistory
from meshtrace.discovery.engine_load import parse_load
from meshtrace.protocols import routes
from meshtrace.protocols.frames import Frames
from meshtrace.protocols.request_body import read_request_body
from meshtrace.records.hardware import EngineLoad
from tests.support.canned_engine import REPLIES, Answer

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
}


def follow(path, body, cuts=()):
    frames = Frames(routes.match(path)[0], Answer(body).content_type)
    edges = [0, *sorted(cuts), len(body)]
    for at, (start, end) in enumerate(zip(edges, edges[1:], strict=False)):  # noqa: RUF007
        frames.feed(body[start:end], at + 1)
    return *read_reply(routes.match(path)[0], frames), frames


def read(path, body, cuts=()):
    return follow(path, body, cuts)[1:]


def events(*frames):
    return b"".join(b"data: %s\n\n" % json.dumps(frame).encode() for frame in frames) + b"data: [DONE]\n\n"


@pytest.mark.parametrize("form", ["json", "stream"])
@pytest.mark.parametrize("name", RECORDED)
def test_real_replies(name, form):
    path, engine, timed = RECORDED[name]
    sender, reply, frames = follow(path, (REPLIES / f"{name}.{form}").read_bytes())
    assert (sender.name, reply.complete, reply.failed, reply.output_tokens) == (engine, True, False, 8)
    assert reply.input_tokens and bool(reply.prefill_s and reply.decode_s) == timed
    assert frames.streamed == (form == "stream")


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
        running=0, waiting=0, prompt_tokens=51, prefill_s=0.49, decode_s=1.11, output_tokens=64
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


def test_a_changed_start_is_told_from_a_changed_end():
    manual = "".join(f"Rule {number} applies to savings of every kind. " for number in range(40))

    def reuse(*prompts):
        known, route = ModelHistory(), routes.match("/api/generate")[0]
        bodies = (json.dumps({"model": "m", "prompt": prompt}).encode() for prompt in prompts)
        found = [known.compare_prompt(read_request_body(route, body).pieces) for body in bodies][-1]
        return round(found.repeated_share, 1), round(found.prefix_share, 1)

    assert reuse(f"At 1. {manual}", f"At 2. {manual}") == (1, 0)
    assert reuse(f"{manual} At 1.", f"{manual} At 2.") == (1, 1)
    assert reuse(manual, manual.replace("Rule", "Law")) == (0, 0)


@pytest.mark.parametrize("name", ["ollama-chat", "llama-v1-chat"])
@pytest.mark.parametrize("failing", [False, True])
def test_a_long_stream_in_one_piece_is_counted_like_one_in_many(name, failing):
    first, second, *rest = Answer((REPLIES / f"{name}.stream").read_bytes()).pieces()
    error = second[: second.index(b"{")] + b'{"error":"out of memory"}\n'
    body = b"".join([first, *[second] * 100, error * failing, *[second] * 100, *rest])
    results = [read(RECORDED[name][0], body, cuts) for cuts in ([900], range(0, len(body), 100))]
    assert results[0][0] == results[1][0] and results[0][0].failed == failing
    assert results[0][1].token_frames == results[1][1].token_frames > 200
