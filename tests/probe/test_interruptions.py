"""Ctrl-C, or a timeout's signal, at each point of a marker at which Python runs signal handlers."""

import gc
import itertools
import sys

import pytest

import meshtrace
from meshtrace import probe

pytestmark = pytest.mark.skipif(
    sys.version_info < (3, 11), reason="A handler can also run between a return and a `try`."
)


@pytest.fixture(autouse=True)
def no_collections():
    """A finalizer would swallow the interruption."""
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    yield
    gc.set_threshold(*thresholds)


def with_blocks():
    with meshtrace.request(), meshtrace.tool():
        pass


@meshtrace.request
@meshtrace.tool
def decorated():
    pass


def is_interrupted(work, point):
    """Raises as a function begins or a built-in returns. False if `work` has fewer such points."""
    passed = itertools.count()

    def interrupt(frame, event, _):
        if event in ("call", "c_return") and frame.f_globals is not globals() and next(passed) == point:
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def points_of(work):
    work()
    points = next(point for point in itertools.count() if not is_interrupted(work, point))
    assert points > 30
    return range(points)


@pytest.mark.parametrize("work", [with_blocks, decorated])
def test_an_interrupted_request_ends(traced, work):
    for point in points_of(work):
        is_interrupted(work, point)
        work()
        assert not probe.active.open_requests and probe.active.current() is None, point
    assert all(0 < entry["duration_s"] < 60 for entry in traced.all())


def test_a_request_ends_although_the_clean_up_after_one_interruption_is_interrupted_too(traced):
    recorder, left_open = probe.active, []
    for point in points_of(with_blocks):
        is_interrupted(with_blocks, point)
        left_open += [point] * bool(recorder.open_requests)
        with_blocks()
    assert left_open
    for first, second in itertools.product(left_open, points_of(with_blocks)):
        is_interrupted(with_blocks, first)
        is_interrupted(with_blocks, second)
        with_blocks()
        recorder.survey()
        assert not recorder.open_requests and recorder.current() is None, (first, second)
