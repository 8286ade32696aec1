import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshtrace.records.codec import DecodeError
from meshtrace.records.conditions import Baseline, Conditions, CpuConditions, ModelRun, Usual
from meshtrace.records.journal import Entry, Line, to_json, unexplained_to_json
from meshtrace.records.model import KvLayers, ModelFacts
from meshtrace.records.objectives import Objective
from meshtrace.records.prompts import PromptReuse
from meshtrace.records.timeline import ModelCall, Rhythm, Sharing, Span, Timeline
from meshtrace.records.verdict import Action, Assessment, Diagnosis, Evidence, Part, Usage
from tests.support.journals import NOON_NS, S
from tests.support.json_values import places
from tests.support.traced import ROOT, read_journal

T = 98_765_432_123_456_789  # A monotonic clock after three years.
RELEASED = ROOT / "tests/released/de08d33/journal.jsonl"
CALL = ModelCall(
    "vllm",
    "chat",
    "m",
    "http://gpu:8000",
    "engine",
    900,
    output_tokens=200,
    callers_ahead=2,
    reuse=PromptReuse(0.9, 0.1),
    rhythm=Rhythm(0.02, ((T + 2 * S, T + 3 * S),)),
    sharing=Sharing(1.5, prompts=((T + 2 * S, T + 3 * S),)),
)
RUN = ModelRun(
    ModelFacts(8 * 10**9, kv=(KvLayers(1000),)),
    {"decode": Conditions("sampled", "cpu", cpu=CpuConditions(3.5))},
    Baseline(Usual(0.02, 1e-6, 0.1, 10, 900, 12)),
)
DIAGNOSIS = Diagnosis(
    "decode",
    0.8,
    "dram",
    "saturated",
    "a summary",
    "a detail",
    (Evidence("phase_time", 4, "s", "measured"),),
    ("Do this",),
    ("output_capped",),
    (Part("decode", "dram", "saturated", 4, "why"),),
    (Action("this", "Do this"),),
)
SPANS = (
    Span("answer", "request", "other", T, T + 5 * S + 1, outcome="rejected"),
    Span("rates", "tool", "tool", T + 7, T + S, 0, ((T + 100, T + 301),), repeated=True, cpu_ns=9),
    Span("chat m", "model_call", "decode", T + S, T + 5 * S, 0, call=CALL),
)


def entry(spans=SPANS, runs=None):
    timeline = Timeline(spans, NOON_NS, T + 2 * S, "schema", 3, {"decode": 17})
    usage = (Usage("ram_used", "host", 5, "By", "measured"),)
    phases_ns, critical_ns = {"tool": S + 1, "decode": 4 * S}, tuple(range(len(spans)))
    assessment = Assessment(timeline, critical_ns, phases_ns, DIAGNOSIS, usage, runs or {CALL.key: RUN})
    return Entry(assessment, "advisor", "v7", "ab" * 16)


def stored(written):
    return json.loads(json.dumps(to_json(written)))


def test_an_entry_comes_back_to_the_nanosecond():
    assert Line(stored(entry())).entry() == entry()


def test_an_unexplained_line_has_the_facts_of_a_full_one_and_nothing_to_diagnose():
    written = replace(entry(), objective=Objective(10, 2))
    facts = written.assessment.timeline, written.service, written.bundle, written.trace_id, written.objective
    short, full = Line(json.loads(json.dumps(unexplained_to_json(*facts)))), Line(stored(written))
    assert short.header == replace(full.header, diagnosis=None, phases_s={}, unexplained=True)
    assert short.tokens() == full.tokens() and short.tool_names() == {"rates"}
    assert full.to_json().keys() - short.to_json().keys() == {"diagnosis", "phases_s", "readings", "models"}
    with pytest.raises(DecodeError, match="fallen behind"):
        short.entry()


def test_an_action_without_an_estimate_has_null_figures():
    (action,) = stored(entry())["diagnosis"]["actions"]
    figures = dict.fromkeys(("saves_s", "low_s", "high_s"))
    assert action.items() >= {"id": "this", "text": "Do this", "basis": "none", **figures}.items()


def test_endpoints_lose_their_paths_and_stay_apart():
    calls = [replace(CALL, endpoint=f"http://gpu:8000/secret-{number}") for number in (1, 2)]
    runs = {call.key: ModelRun(ModelFacts(size)) for call, size in zip(calls, (5, 6), strict=True)}
    line = stored(entry((SPANS[0], *(replace(SPANS[2], call=call) for call in calls)), runs))
    assert "secret" not in json.dumps(line)
    read = Line(line).entry().assessment
    assert [read.runs[span.call.key].facts.step_bytes for span in read.timeline.spans[1:]] == [5, 6]


def test_a_stream_keeps_its_longest_pauses_and_the_sum_of_all():
    pauses = tuple((T + 1000 * number, T + 1001 * number) for number in range(1, 101))
    written = replace(SPANS[1], pauses=pauses)
    span = Line(stored(entry((SPANS[0], written)))).entry().assessment.timeline.spans[1]
    assert (span.pauses, span.paused_s) == (pauses[-32:], written.paused_s)


def test_every_field_of_the_first_release_comes_back():
    for line in read_journal(RELEASED):
        again = stored(Line(line).entry())
        for old, new in zip(line.pop("spans"), again["spans"], strict=True):
            assert new.get("call", {}).items() >= old.pop("call", {}).items() and new.items() >= old.items()
        assert again["diagnosis"].items() >= line.pop("diagnosis").items() and again.items() >= line.items()


def test_the_first_release_s_readings_become_the_conditions_of_decode():
    line = next(one for one in read_journal(RELEASED) if one["name"] == "chat on-ollama")
    line["readings"] = [
        {"name": "hbm_bandwidth", "device": "GPU-1", "value": 2e11, "unit": "By/s", "source": "derived"},
        {"name": "hbm_ceiling", "device": "GPU-1", "value": 3e11, "unit": "By/s", "source": "spec"},
    ]
    (run,) = Line(line).entry().assessment.runs.values()
    gpu = run.conditions["decode"].gpu
    assert (run.facts.step_bytes, gpu.peak_bytes_per_s, gpu.hbm_bytes_per_s) == (269100288, 3e11, None)


@settings(max_examples=300)
@given(st.booleans(), st.integers(0, 10**6), st.sampled_from([None, "x", -1, 0, 1e19, True, [], [3], {}]))
def test_a_damaged_line_is_read_or_refused_by_the_name_of_a_field(released, place, value):
    line = read_journal(RELEASED)[2] if released else stored(entry())
    every = list(places(line))
    holder, key = every[place % len(every)]
    holder[key] = value
    try:
        assert Line(line).entry().assessment.timeline.spans
    except DecodeError as error:
        assert error.path.lstrip(".").startswith(tuple(line))
