import json

from meshtrace.diagnosis import assess
from meshtrace.records.journal import Entry, Line, to_json
from meshtrace.records.timeline import Blocked, Profile, Span, Timeline
from tests.support.scenes import S, seconds, verdict


def judged(*spans, **fields):
    root = Span("agent", "request", "other", 0, max(span.end_ns for span in spans) + 1)
    return assess(Timeline((root, *spans), **fields), {}).diagnosis


def tool(name, start_s, end_s, repeated=False):
    return Span(name, "tool", "tool", start_s * S, end_s * S, 0, repeated=repeated)


def test_the_slowest_tool_is_named():
    found = judged(tool("rates", 0, 1), tool("search", 1, 5))
    assert verdict(found) == ("tool", "none", "slow_tool")
    assert found.detail == "search took 4 s"


def test_the_same_call_again_is_redundant():
    found = judged(*(tool("rates", at, at + 1, repeated=at > 0) for at in range(3)))
    assert found.cause == "redundant_calls"
    assert (found.actions[0].id, found.actions[0].saves_s) == ("cache_tool:rates", 2)


def test_overload_names_what_binds_the_requests_ahead():
    found = judged(
        Span("admission", "marker", "admission", 0, 4 * S, 0), ahead_ns={"tool": 3 * S, "decode": S}
    )
    assert verdict(found) == ("admission", "none", "overload")
    assert "the requests ahead spent 75% of their time in tool" in found.detail


def test_the_app_s_own_work_is_named():
    found = judged(Span("rank", "marker", "prompt_prep", 0, S, 0, cpu_ns=S))
    assert verdict(found) == ("prompt_prep", "none", "app_code")
    assert "rank" in found.levers[0]


def test_a_bare_decode_marker_gets_its_phase_but_no_cause():
    assert verdict(judged(Span("decode", "marker", "decode", 0, S, 0))) == ("decode", "unknown", "unknown")


def test_a_stored_span_with_the_gil_figures_of_an_earlier_release_is_judged_as_before():
    spans = (
        Span("agent", "request", "other", 0, S),
        Span("rank", "marker", "prompt_prep", 0, S, 0, cpu_ns=S, profile=Profile(), blocked=Blocked(0.75)),
    )
    stored = json.loads(json.dumps(to_json(Entry(assess(Timeline(spans), {})))))
    stored["spans"][1]["profile"] |= {"gil_s": 0.2, "gc_s": 0.1}
    stored["spans"][1]["blocked"] |= {"gil_kept_by": "call"}
    found = assess(Line(stored).entry().assessment.timeline, {}).diagnosis
    assert seconds(found) == {"event_loop_blocked": 0.75, "app_code": 0.25}
