from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from meshtrace.diagnosis import assess
from meshtrace.performance.critical_path import critical_path
from meshtrace.records.timeline import PHASES, Span, Timeline

times = st.integers(-5, 105)


@st.composite
def timelines(draw):
    """Any tree: children may overlap, outlive their parents, pause, be empty or be unfinished."""
    spans = [Span("agent", "request", "other", 0, draw(st.integers(0, 100)))]
    for index in range(1, draw(st.integers(1, 14))):
        start, end = sorted(draw(st.tuples(times, times)))
        cuts = sorted(draw(st.sets(st.integers(start, end), max_size=4)))
        pauses = tuple(zip(cuts[::2], cuts[1::2], strict=False))
        phase, parent = draw(st.sampled_from(PHASES)), draw(st.integers(0, index - 1))
        kind = "tool" if phase == "tool" else "marker"
        spans.append(Span(f"span{index}", kind, phase, start, end, parent, pauses, draw(st.booleans())))
    return Timeline(tuple(spans))


@settings(max_examples=250)
@given(timelines())
def test_the_phases_sum_to_wall_time_for_any_tree(timeline):
    assessment = assess(timeline, {})
    assert sum(assessment.phases_ns.values()) == timeline.root.end_ns
    assert all(
        before.end_ns == after.start_ns
        for before, after in pairwise(critical_path(assessment.timeline.spans))
    )
    for segment in critical_path(assessment.timeline.spans):
        owner = timeline.spans[segment.span]
        assert owner.start_ns <= segment.start_ns < segment.end_ns <= owner.end_ns
        assert not any(start < segment.end_ns and segment.start_ns < end for start, end in owner.pauses)
    assert assessment.phases_ns.get(assessment.diagnosis.phase, 0) == max(
        assessment.phases_ns.values(), default=0
    )


def phases(end, *children):
    spans = [Span(phase, "marker", phase, *rest) for phase, *rest in children]
    return assess(Timeline((Span("agent", "request", "other", 0, end), *spans)), {}).phases_ns


def test_three_tools_at_once_count_once():
    assert phases(12, *[("tool", 1, 11, 0)] * 3) == {"tool": 10, "other": 2}


def test_nested_work_belongs_to_the_innermost_span():
    assert phases(10, ("tool", 0, 10, 0), ("decode", 2, 9, 1)) == {"decode": 7, "tool": 3}


def test_the_branch_that_ends_last_is_the_one_waited_for():
    assert phases(10, ("tool", 0, 10, 0), ("decode", 0, 8, 0)) == {"tool": 10}


def test_a_consumer_s_time_is_not_the_stream_s():
    assert phases(10, ("decode", 0, 10, 0, ((2, 8),)), ("assembly", 3, 7, 0)) == {
        "decode": 4,
        "assembly": 4,
        "other": 2,
    }


def test_work_that_was_never_awaited_does_not_hide_the_rest():
    assert phases(10, ("tool", 0, 10, 0, (), True), ("decode", 1, 10, 0)) == {"decode": 9, "tool": 1}
