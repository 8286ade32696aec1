import json

import pytest

from meshtrace.calls.analysis import analyse
from meshtrace.calls.exchange import Exchange, Surroundings
from meshtrace.calls.facts import read_facts
from meshtrace.calls.history import CallHistory
from meshtrace.calls.response import Response
from meshtrace.protocols.request_body import read_request_body
from meshtrace.protocols.routes import ROUTES
from meshtrace.units import to_ns
from tests.support.canned_engine import Answer
from tests.support.exchanges import stream

FRAMES, FIRST_S, STEP_S = 64, 0.04, 0.025
LAST_S = FIRST_S + (FRAMES - 1) * STEP_S
TIMINGS = {"prompt_n": 9, "prompt_ms": 40, "predicted_n": FRAMES, "predicted_ms": 1e3 * (LAST_S - FIRST_S)}
timed_or_not = pytest.mark.parametrize("timings", [TIMINGS, None], ids=["timed", "untimed"])


def received(timings, burst=1, busy_s=lambda _: 1e-4, frames=FRAMES):
    """The last `frames` of an answer. `busy_s` is the reader's time before each."""
    route, pieces = ROUTES["/chat/completions"], Answer(stream(frames, timings=timings)).pieces()
    response, now_s = Response(route, 200, "text/event-stream"), 10.001
    response.add([to_ns(10)], [to_ns(now_s)], [b""])
    for at, piece in enumerate(pieces):
        sent_with = FRAMES - frames + (at // burst + 1) * burst - 1
        asked_s = now_s + busy_s(at)
        now_s = max(asked_s + 1e-5, 10 + min(FIRST_S + sent_with * STEP_S, LAST_S))
        response.add([to_ns(asked_s)], [to_ns(now_s)], [piece])
    body = read_request_body(route, json.dumps({"model": "m", "messages": []}).encode())
    exchange = Exchange(route, "http://engine", to_ns(10), to_ns(now_s), body, response)
    return analyse(exchange, read_facts(exchange), CallHistory(), Surroundings()).call


@timed_or_not
@pytest.mark.parametrize("burst", [20, FRAMES])
def test_a_stream_in_bursts_is_buffered_by_about_the_time_of_one(timings, burst):
    call = received(timings, burst)
    assert call.buffered_s == pytest.approx(burst * STEP_S, rel=0.3)
    assert call.first_token_s == pytest.approx(FIRST_S + (burst - 1) * STEP_S, abs=0.01)


def test_the_pace_of_a_buffered_stream_is_not_taken_for_the_engine_s():
    call = received(None, 20)
    assert (call.decode_s, call.rhythm) == (None, None)


@timed_or_not
@pytest.mark.parametrize(
    "how",
    [
        {},
        {"burst": 4},
        {"busy_s": lambda _: 0.1},
        {"busy_s": lambda at: 3 if at == 0 else 1e-4},
        {"busy_s": lambda at: 3 if at == 1 else 1e-4},
        {"frames": 20},
    ],
    ids=["steady", "drafts", "slow reader", "late reader", "reader that pauses", "hidden reasoning"],
)
def test_other_uneven_streams_are_not_buffered(timings, how):
    assert received(timings, **how).buffered_s is None
