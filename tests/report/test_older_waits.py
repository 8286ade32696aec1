import json
from dataclasses import replace

import pytest

from meshtrace.diagnosis import assess, waits
from meshtrace.records.journal import Entry, Line, to_json
from meshtrace.records.timeline import EngineCpu, ModelCall, Span, Timeline, Wait
from meshtrace.report import formats
from meshtrace.report.older_waits import corrected
from tests.support.scenes import ENDPOINT, S

IDLE_FOR_A_SECOND = Wait(S, 5 * S, "timings", waits.REVISION - 1, engine_cpu=EngineCpu(S // 4, idle_ns=S))


def line(wait, *stages):
    """Of a request of 8 s whose call is followed by a tool with a marker inside."""
    call = ModelCall("llama.cpp", "chat", "m", ENDPOINT, "engine", waits=(wait,))
    spans = [
        Span("agent", "request", "other", 0, 8 * S),
        Span("chat m", "model_call", "other", S, 6 * S, 0, call=call),
        *(Span(phase, "stage", phase, start, end, 1) for phase, start, end in stages),
        Span("decode", "stage", "decode", 5 * S, 6 * S, 1),
        Span("search", "tool", "tool", 6 * S, 8 * S, 0),
    ]
    spans.append(Span("render", "marker", "assembly", 7 * S, 8 * S, len(spans) - 1))
    return json.loads(json.dumps(to_json(Entry(assess(Timeline(tuple(spans)), {}), "advisor"))))


def test_a_report_judges_the_waits_of_an_older_rule_again(tmp_path):
    path, read = tmp_path / "journal.jsonl", []
    path.write_text(json.dumps(line(IDLE_FOR_A_SECOND, ("model_load", S, 5 * S))) + "\n")
    formats.read([str(path)], lambda found, _: read.append(found))
    (found,) = read
    others = {"decode": 1, "tool": 1, "assembly": 1, "other": 1}
    assert found.header.phases_s == {"transport": 1.25, "engine_queue": 2.75, **others}
    assert (found.header.service, found.header.diagnosis.phase) == ("advisor", "engine_queue")
    spans = found.entry().assessment.timeline.spans
    assert (spans[-1].name, spans[spans[-1].parent].name) == ("render", "search")


@pytest.mark.parametrize("later", [0, 1], ids=["today's rule", "a later release's"])
def test_a_line_that_no_correction_concerns_is_left_as_it_is(later):
    wait = replace(IDLE_FOR_A_SECOND, revision=waits.REVISION + later)
    assert corrected(Line(line(wait, ("model_load", S, 5 * S)))) is None


@pytest.mark.parametrize(
    "wait",
    [
        IDLE_FOR_A_SECOND,
        replace(IDLE_FOR_A_SECOND, found_by="engine_total"),
        replace(IDLE_FOR_A_SECOND, contended=True, child_started_ns=3 * S, peer_ended_ns=3 * S),
        replace(IDLE_FOR_A_SECOND, other_load_ended_ns=5 * S - 1000),
    ],
)
def test_the_journal_keeps_all_that_is_needed_to_reach_the_same_verdict(wait):
    stored = line(wait, *waits.divide(wait))
    assert json.loads(json.dumps(corrected(Line(stored)).to_json())) == stored


def test_a_line_with_damaged_spans_keeps_its_verdict():
    stored = line(IDLE_FOR_A_SECOND, ("model_load", S, 5 * S))
    stored["spans"][2]["parent"] = 99
    assert corrected(Line(stored)) is None
