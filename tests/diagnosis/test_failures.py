import contextlib
import json

import httpx
import pytest

import meshtrace
from meshtrace.diagnosis import assess
from meshtrace.protocols.errors import read_error
from meshtrace.records.conditions import ModelRun
from meshtrace.records.failures import Failure
from meshtrace.records.model import ModelFacts, SettingChange
from meshtrace.records.timeline import ModelCall, Span, Timeline
from tests.engines.test_settings import served
from tests.support.canned_engine import Answer
from tests.support.real_engines import free_port
from tests.support.record_errors import CHAT, recorded
from tests.support.scenes import ENDPOINT, S

BODY = {"model": "m", "messages": [{"role": "user", "content": "word " * 400}]}
# By the first word of a recording's name: words of the verdict's detail, and of its first action.
EXPECTED = {
    "key": ("API key was refused", "Send the API key"),
    "model": ("does not exist", "serves a model named m"),
    "tools": ("lacks a feature", "Check that m supports"),
    "queue": ("overloaded", "fewer calls at once"),
    "memory": ("out of memory", "Make m fit"),
    "context": ("context", "context"),
    "temperature": ("400, BadRequestError", "Correct the request"),
}
RECORDINGS = {
    f"{engine} {name}": one
    for engine in ("ollama", "llama", "vllm")
    for name, one in recorded(engine).items()
}


def failed(outcome="error", error="400", duration_s=1, facts=None, before_s=0, **call):
    call = ModelCall(
        **{"engine": "llama.cpp", "operation": "chat", "model": "m", "endpoint": ENDPOINT, **call}
    )
    start_ns, end_ns = round(before_s * S), round((before_s + duration_s) * S)
    ending = {"outcome": outcome, "error_type": error}
    spans = (
        Span("agent", "request", "other", 0, end_ns, **ending),
        *(Span("search", "tool", "tool", at * S, (at + 1) * S, 0) for at in range(before_s)),
        Span("chat m", "model_call", "model_unsplit", start_ns, end_ns, 0, call=call, **ending),
    )
    return assess(Timeline(spans), {call.key: ModelRun(facts or ModelFacts())}).diagnosis


@pytest.mark.parametrize("name", RECORDINGS)
def test_each_real_error_is_named_and_gets_advice_that_fits(name):
    error = RECORDINGS[name]
    found = failed(error=str(error["status"]), failure=read_error(json.loads(error["body"]), 2000))
    detail, advice = EXPECTED[name.split()[1].partition("-")[0]]
    assert found.cause == "call_failed" and str(error["status"]) in found.detail
    assert detail in found.detail and advice in found.levers[0]
    assert ("max_tokens" in found.levers[0]) == (name == "vllm context-limit")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama context", Failure("exceed_context_size_error", "context", 431, 256)),
        ("vllm context", Failure("BadRequestError", "context", 500, 256, is_estimated=True)),
        ("ollama context", Failure(None, "context", 500, None, is_estimated=True)),
    ],
)
def test_the_sizes_are_the_engine_s_own_where_it_counted_them(name, expected):
    assert read_error(json.loads(RECORDINGS[name]["body"]), 2000) == expected


@pytest.mark.parametrize(
    "frame",
    [
        {"error": {"type": "SECRET", "code": "SECRET", "message": "SECRET"}},
        {"error": "invalid input: the input length exceeds the context length"},
        {"error": {"type": ["server_error"], "message": 5, "n_ctx": "SECRET"}},
        {"error": {"param": {"type": "server_error"}}},
        {"error": None},
    ],
)
def test_nothing_is_taken_from_an_error_that_is_not_known(frame):
    assert read_error(frame, 100) is None


@pytest.mark.parametrize(("trained", "proposed"), [(8192, "1024"), (512, "512"), (256, None)])
def test_a_context_that_is_too_small_is_raised_as_far_as_the_model_allows(trained, proposed):
    facts = ModelFacts(trained_tokens=trained, slots=1, settings={"--ctx-size": "256", "--parallel": "1"})
    first = failed(facts=facts, context_tokens=256, failure=Failure(None, "context", 431, 256)).actions[0]
    assert first.setting == (proposed and SettingChange("--ctx-size", "256", proposed))
    assert proposed or "cannot hold more than 256 tokens" in first.text


def test_a_prompt_that_the_model_cannot_hold_is_not_given_a_larger_context():
    facts = ModelFacts(trained_tokens=400, slots=1)
    found = failed(facts=facts, context_tokens=256, failure=Failure(None, "context", 431, 256))
    assert found.levers[0] == "Shorten the prompt: the model cannot hold more than 400 tokens"


def test_a_failure_that_took_no_time_still_comes_first():
    found = failed(error="429", duration_s=0.002, before_s=4)
    assert found.cause == "slow_tool"
    assert [one.id for one in found.actions] == ["fix_failure", "parallel_tool:search"]


def test_a_call_that_the_client_cancelled_has_nothing_to_fix():
    found = failed("cancelled", None)
    assert found.levers == ("Nothing to fix: the client cancelled the call",) and not found.warnings


@pytest.mark.parametrize(("outcome", "error"), [("cancelled", None), ("timeout", "ReadTimeout")])
def test_a_client_that_gave_up_after_a_long_silence_is_not_told_that_all_is_well(outcome, error):
    found = failed(outcome, error, 60)
    assert (found.cause, found.actions[0].id) == ("unknown", "get_evidence") and "client" in found.detail


def test_the_journal_has_the_type_and_the_sizes_and_no_word_of_the_message(traced, engine):
    body = RECORDINGS["llama context"]["body"].replace("try increasing it", "SECRET")
    engine.answers = [Answer(body.encode(), 400)]
    httpx.post(engine.url + CHAT, json=BODY)
    entry = traced.one()
    expected = "(400, exceed_context_size_error): the prompt has 431 tokens, and the context holds 256"
    assert entry["diagnosis"]["detail"].endswith(expected) and "SECRET" not in json.dumps(entry)


def test_an_error_in_a_stream_is_read_too(traced, engine):
    error = b'data: {"error":{"code":500,"message":"Context size has been exceeded.","type":"server_error"}}'
    engine.answers = [Answer(b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n%s\n\n' % error)]
    httpx.post(engine.url + CHAT, json=BODY)
    assert "server_error): the calls in progress filled the context" in traced.one()["diagnosis"]["detail"]


def test_a_refused_connection_says_to_check_that_the_engine_runs(traced):
    with contextlib.suppress(httpx.ConnectError):
        httpx.post(f"http://127.0.0.1:{free_port()}{CHAT}", json=BODY)
    found = traced.one()["diagnosis"]
    assert found["cause"] == "call_failed" and found["levers"][0].startswith(
        "Check that the engine is running"
    )


def test_attempts_that_fail_get_the_advice_of_their_error(traced, engine):
    engine.answers = [Answer(b"{}", 401)] * 2
    with meshtrace.request():
        for _ in range(2):
            httpx.post(engine.url + CHAT, json=BODY)
    assert traced.one()["diagnosis"]["levers"][0].startswith("Send the API key")


def test_a_model_in_the_process_that_runs_out_of_memory_is_named():
    found = failed(error="OutOfMemoryError", endpoint="process")
    assert found.detail == "the call to model m failed (OutOfMemoryError): the engine ran out of memory"


@pytest.mark.parametrize(
    ("engine", "typed", "message", "expected"),
    [
        (
            "vllm",
            "",
            '"auto" tool choice requires --enable-auto-tool-choice and',
            "with --enable-auto-tool-choice",
        ),
        (
            "llama.cpp",
            "",
            "input (738 tokens) is too large to process. increase the physical batch size",
            "Set --ubatch-size 1024 (now 512)",
        ),
        ("llama.cpp", "-c 4096", "Context size has been exceeded.", "Set --ctx-size 8192 (now 4096)"),
        (
            "vllm",
            "--max-model-len 4096",
            "This model's maximum context length is 4096 tokens. However, you requested 4000 output tokens "
            "and your prompt contains 5000 input tokens, for a total of 9000 tokens.",
            "Set --max-model-len 16384 (now 4096)",
        ),
    ],
)
def test_an_error_that_a_setting_mends_gets_that_setting(engine, typed, message, expected):
    failure = read_error({"error": {"message": message}}, 2000)
    first = failed(facts=served(engine, typed, slots=4), failure=failure, engine=engine).actions[0]
    assert first.kind == "setting" and expected in first.text
