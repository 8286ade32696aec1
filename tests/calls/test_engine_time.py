"""Each call's part of an engine's time, through the ledger, with and without explanations."""

import random
from types import SimpleNamespace
from unittest import mock

import pytest

from meshtrace.analyser.call_analyser import CallAnalyser
from meshtrace.analyser.ledger import Ledger, Ledgers
from meshtrace.performance.intervals import merged
from meshtrace.protocols.routes import ROUTES
from meshtrace.records.events import CallEnding, CallUpdate, ResponseHead, WireEnding
from meshtrace.records.model import ModelFacts

MS = 10**6
ROUTE = next(
    name for name, route in ROUTES.items() if (route.protocol, route.operation) == ("openai", "chat")
)
BODY = b'{"model":"m","messages":[{"role":"user","content":"hi"}]}'


def engine_seconds(calls, slots, *, timed):
    """Each call has its arrival, the start of its service and its end, in ms. None is explained."""
    ledgers, opened = Ledgers(), []
    for arrived_ms, served_ms, end_ms in calls:
        timings = f',"timings":{{"prompt_ms":1,"predicted_ms":{end_ms - served_ms - 1}}}' * timed
        reply = f'{{"choices":[{{"message":{{"content":"a"}},"finish_reason":"stop"}}]{timings}}}'.encode()
        start_ns, end_ns = (1000 + arrived_ms) * MS, (1000 + end_ms) * MS
        ending = CallEnding(end_ns, "accepted", None, False, False), WireEnding(True, (), (), True)
        head, reads = ResponseHead(200, "application/json", "", None), [end_ns, end_ns, reply]
        news = CallUpdate(
            1, 1, "http://e:1", ROUTE, False, start_ns, start_ns, BODY, 60, False, head, 0, reads, ending
        )
        opened.append(ledgers.open(news))
        opened[-1].update(news, ledgers.digests)
    analyser = CallAnalyser(SimpleNamespace(known_facts=lambda *_: ModelFacts(slots=slots)), None)
    for call in sorted(opened, key=lambda one: one.end_ns):
        analyser.settle(call, explain=False)
    return [(call.analysed or call.facts).call.engine_s for call in opened]


@pytest.mark.parametrize("timed", [True, False])
def test_a_call_takes_none_of_the_engine_while_it_waits(timed):
    calls = [(0, 0, 3000), (10, 3000, 4000), (20, 4000, 4500)]
    assert engine_seconds(calls, 1, timed=timed) == pytest.approx([3, 1, 0.5])


@pytest.mark.parametrize("timed", [True, False])
def test_calls_that_are_served_together_share_the_time(timed):
    calls = [(0, 0, 4000), (1000, 1000, 2000), (1500, 2000, 3000)]
    assert engine_seconds(calls, 2, timed=timed) == pytest.approx([3, 0.5, 0.5])


@pytest.mark.parametrize("slots", [None, 1, 3])
@pytest.mark.parametrize("timed", [True, False])
def test_the_parts_never_exceed_the_busy_time_whatever_the_engine_s_order(slots, timed):
    chance = random.Random(7)
    for _ in range(20):
        starts = [(at := chance.randrange(20_000), at + chance.choice((0, 900))) for _ in range(20)]
        calls = [(at, served, served + chance.randrange(10, 3000)) for at, served in starts]
        busy_ms = sum(end - start for start, end in merged((at, end) for at, _, end in calls))
        assert 0 < sum(engine_seconds(calls, slots, timed=timed)) <= busy_ms / 1000 + 1e-6


@pytest.mark.parametrize(("gap_s", "at_s", "demand"), [(0, 2, 1), (1, 28, 0.95), (1, 120, 2)])
def test_the_demand_is_the_last_minute_s_work_over_a_minute(gap_s, at_s, demand):
    """One slot serves a call in 2 s. There is a burst of 30 calls, or one comes every second."""
    ledger = Ledger()
    for number in range(150 if gap_s else 30):
        call = mock.Mock(generates=True)
        ledger.move(call, (1000 + gap_s * number) * 1000 * MS)
        ledger.end(call, (1002 + 2 * number) * 1000 * MS)
    assert ledger.demand((1000 + at_s) * 1000 * MS) == pytest.approx(demand, abs=0.05)
