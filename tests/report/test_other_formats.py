import base64
import json

import pytest

from tests.support.canned_engine import REPLIES, recorded
from tests.support.journals import NOON_NS, S, write


def phases(agent):
    return {one["phase"]: one["mean_s"] for one in agent["phases"]}


def export(span_id, parent, name, start_s, end_s, attributes):
    values = [
        {"key": key, "value": {"stringValue" if isinstance(value, str) else "doubleValue": value}}
        for key, value in attributes.items()
    ]
    times = {"startTimeUnixNano": str(NOON_NS + start_s * S), "endTimeUnixNano": str(NOON_NS + end_s * S)}
    span = {
        "traceId": "ab" * 16,
        "spanId": span_id,
        "parentSpanId": parent,
        "name": name,
        "attributes": values,
        **times,
    }
    return {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}


@pytest.mark.parametrize(
    ("tool", "model", "expected"),
    [
        (
            {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "rates"},
            {"gen_ai.operation.name": "chat", "gen_ai.response.time_to_first_chunk": 1},
            {"tool": 6, "prefill": 1, "decode": 2, "other": 1},
        ),
        (
            {"openinference.span.kind": "TOOL", "tool.name": "rates"},
            {"openinference.span.kind": "LLM"},
            {"tool": 6, "model_unsplit": 3, "other": 1},
        ),
    ],
    ids=["GenAI", "OpenInference"],
)
def test_others_spans_on_separate_lines(as_json, tmp_path, tool, model, expected):
    lines = [
        export("2", "1", "t", 0, 6, tool),
        export("4", "3", "m", 6, 9, model),
        export("3", "1", "chain", 6, 10, {}),
    ]
    path = write(
        tmp_path / "otlp", [*lines, {"resourceMetrics": []}, lines[0], export("1", "", "advisor", 0, 10, {})]
    )
    (agent,) = as_json("report", path, "--what-if", "tool rates twice as fast")["agents"]
    assert (agent["name"], agent["attempts"], phases(agent)) == ("advisor", 1, expected)
    assert agent["what_if"][0]["latency_s"]["p50"] == 7


VLLM = {
    f"gen_ai.latency.{name}": seconds
    for name, seconds in {"e2e": 10, "time_in_queue": 7, "time_to_first_token": 8}.items()
} | {"gen_ai.usage.prompt_tokens": 6, "gen_ai.usage.completion_tokens": 10}


@pytest.mark.parametrize(
    ("own_times", "expected"),
    [
        ({"prefill": 0.5, "decode": 2}, {"engine_queue": 7, "prefill": 0.5, "decode": 2, "other": 0.5}),
        ({}, {"engine_queue": 7, "prefill": 1, "decode": 2}),
    ],
    ids=["0.32", "older"],
)
def test_vllm_s_own_spans_give_its_queue(as_json, tmp_path, own_times, expected):
    attributes = VLLM | {f"gen_ai.latency.time_in_model_{phase}": one for phase, one in own_times.items()}
    spans = [export("1", "", "Load model", 0, 60, {}), export("2", "", "llm_request", 60, 70, attributes)]
    (agent,) = as_json("report", write(tmp_path / "otlp", spans))["agents"]
    assert (agent["attempts"], phases(agent), agent["typical"]["cause"]) == (1, expected, "overload")
    assert agent["tokens"].items() >= {"input": 6, "output": 10}.items()


def test_vllm_s_span_splits_its_caller_s_call_even_on_a_clock_that_is_off(as_json, tmp_path):
    spans = [
        export(
            "1",
            "",
            "chat",
            0,
            11,
            {"gen_ai.operation.name": "chat", "gen_ai.response.time_to_first_chunk": 9},
        ),
        export("2", "1", "POST", 0, 11, {}),
        export("3", "2", "llm_request", 300, 310, VLLM),
    ]
    (agent,) = as_json("report", write(tmp_path / "otlp", spans))["agents"]
    assert phases(agent) == {"engine_queue": 7, "prefill": 1, "decode": 2, "other": 1}
    assert agent["tokens"]["calls"] == 1


def as_tempo(exports):
    """With the older names, numbers for times, and an id in base64."""
    spans = [one["resourceSpans"][0]["scopeSpans"][0]["spans"][0] for one in exports]
    for span in spans:
        span |= {key: int(span[key]) for key in ("startTimeUnixNano", "endTimeUnixNano")}
        span["traceId"] = base64.b64encode(bytes.fromhex(span["traceId"])).decode()
    return {"batches": [{"instrumentationLibrarySpans": [{"spans": spans}]}]}


def as_jaeger(exports):
    spans = [
        {
            "traceID": span["traceId"],
            "spanID": span["spanId"],
            "operationName": span["name"],
            "references": [{"refType": "CHILD_OF", "spanID": span["parentSpanId"]}]
            * bool(span["parentSpanId"]),
            "startTime": int(span["startTimeUnixNano"]) // 1000,
            "duration": (int(span["endTimeUnixNano"]) - int(span["startTimeUnixNano"])) // 1000,
            "tags": [{"key": one["key"], "value": one["value"]["stringValue"]} for one in span["attributes"]],
        }
        for span in (one["resourceSpans"][0]["scopeSpans"][0]["spans"][0] for one in exports)
    ]
    return {"data": [{"traceID": "ab" * 16, "spans": spans}]}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("form", [as_tempo, as_jaeger])
def test_a_trace_store_s_own_export_is_read(as_json, tmp_path, form, indent):
    exports = [
        export("1", "", "advisor", 0, 10, {}),
        export("2", "1", "t", 0, 6, {"gen_ai.operation.name": "execute_tool"}),
        export("3", "1", "m", 6, 9, {"llm.request.type": "chat"}),
    ]
    (tmp_path / "export").write_text(json.dumps(form(exports), indent=indent))
    (agent,) = as_json("report", tmp_path / "export", "--trace-id", "abab")["agents"]
    assert (agent["name"], phases(agent)) == ("advisor", {"tool": 6, "model_unsplit": 3, "other": 1})


def test_failures_without_a_latency_are_attempts(as_json, command, tmp_path):
    good, failed = {"latency_ms": 900, "error": None}, {"error": "timed out"}
    before = write(tmp_path / "a", [good] * 40)
    after = write(tmp_path / "b", [failed, good, failed | {"latency_ms": None}, good] * 10)
    (agent,) = as_json("report", after)["agents"]
    assert (agent["attempts"], agent["outcomes"]["error"]["share"]) == (40, 0.5)
    assert agent["latency_s"]["all_attempts"].items() >= {"n": 20, "p50": 0.9}.items()
    assert "acceptance rate fell" in command("compare", before, after, "--max-regression", "10%", status=1)
    assert "no field 'latncy'" in command("report", after, "--field", "latncy", status=2)

    down = write(tmp_path / "c", [failed] * 40)
    assert "40 error (100%)" in command("report", down, "--what-if", "no queue", "--html", tmp_path / "page")
    assert "acceptance rate fell" in command("compare", before, down, "--max-regression", "10%", status=1)


def test_a_latency_with_its_unit_beside_it(as_json, tmp_path):
    metrics = {
        "request_latency": {"value": 250, "unit": "ms"},
        "inter_token_latency": {"value": 5, "unit": "ms"},
    }
    path = write(tmp_path / "log", [{"metrics": metrics}])
    for options in ([], ["--field", "metrics.request_latency"]):
        assert as_json("report", path, *options)["agents"][0]["latency_s"]["accepted"]["p50"] == 0.25


def test_saved_ollama_replies(as_json, tmp_path):
    saved = [(REPLIES / name).read_bytes().strip() for name in ("ollama-cold.json", "ollama-chat.stream")]
    queued = recorded("ollama-chat.json", total_duration=5 * S)
    (tmp_path / "replies").write_bytes(b"\n".join([*saved, queued]))
    report = as_json("report", tmp_path / "replies")
    (agent,) = report["agents"]
    assert (
        agent["name"],
        agent["attempts"],
        agent["latency_s"]["cold"]["n"],
        report["skipped"]["count"],
    ) == ("chat smol", 3, 1, 0)
    assert {one["phase"] for one in agent["verdicts"]} == {"model_load", "decode", "engine_queue"}


def test_one_indented_reply_in_json_is_not_called_overloaded(as_json, tmp_path):
    reply = json.loads(recorded("ollama-chat.json", total_duration=S // 4)) | {
        "message": {"content": '{"a": 1}'}
    }
    (tmp_path / "reply").write_text(json.dumps(reply, indent=2))
    assert as_json("report", tmp_path / "reply")["agents"][0]["typical"]["phase"] == "decode"
