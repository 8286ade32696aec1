import pytest

from meshtrace.calls import way
from meshtrace.calls.layout import Layout
from meshtrace.engines.observed import Observed
from meshtrace.protocols.reply import Reply
from meshtrace.protocols.request_body import RequestBody
from meshtrace.records.hardware import ProcessReading

TICK_NS = 250_000_000


def samples(cores):
    """One figure for each tick of the call."""
    return [(at * TICK_NS, ProcessReading((1,), cpu_s=sum(cores[:at]) / 4)) for at in range(len(cores) + 1)]


@pytest.mark.parametrize(
    ("cores", "wait_ticks", "phases"),
    [
        ([0, 0, 0, 2, 2], 3, ["transport"]),
        ([0, 1, 2, 1, 0], 3, ["transport"]),  # Half of the delay is on the way back.
        ([2, 2, 2, 2, 2], 3, ["engine_queue"]),
        ([0.1, 0.1, 0.1, 0.1, 0.1], 3, ["engine_queue"]),  # Held to a quota.
        ([0, 2, 2, 2, 2, 2, 2, 2], 6, ["transport", "engine_queue"]),
        ([1, 2, 2], 1, ["model_unsplit"]),  # Too short for any tick to tell.
    ],
)
def test_a_wait_is_a_queue_only_while_the_engine_works(cores, wait_ticks, phases):
    layout = Layout("engine", [("engine_queue", 0, wait_ticks * TICK_NS)])
    way.check_the_queue(layout, Observed(0, len(cores) * TICK_NS, Reply(), RequestBody()), samples(cores))
    assert [phase for phase, _, _ in layout.stages] == phases


def test_with_no_timings_the_time_before_the_engine_began_is_outside_it():
    seen = Observed(0, 5 * TICK_NS, Reply(), RequestBody())
    assert way.outside_ns(seen, 0, samples([0, 0, 0, 2, 2])) == 3 * TICK_NS
    assert way.outside_ns(seen, 0, samples([0, 0, 0, 0, 0])) == 0  # It was another process that served it.
