import threading

import pytest

from meshtrace.runtime import ticks
from meshtrace.units import NS_PER_S

MS = NS_PER_S // 1000


@pytest.mark.parametrize(
    ("wakeups", "kept"),
    [
        pytest.param(200, True, id="once in each switch interval"),
        pytest.param(80, True, id="on a busy machine"),
        pytest.param(5000, False, id="the GIL was let go and taken back"),
        pytest.param(2, False, id="the process was frozen"),
        pytest.param(0, None, id="the system does not count"),
    ],
)
def test_wakeups_tell_whether_the_gil_was_kept_for_a_second(wakeups, kept):
    assert ticks.was_kept(NS_PER_S, wakeups) is kept


class Thread(threading.Event):
    """Stands in for the watcher's clocks and its sleep."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.now_ns = self.wakeups = 0
        monkeypatch.setattr(ticks, "monotonic_ns", lambda: self.now_ns)
        monkeypatch.setattr(ticks, "thread_time_ns", lambda: 0)
        monkeypatch.setattr(ticks, "_wakeups", lambda: self.wakeups)

    def wait(self, timeout):
        self.now_ns += round(timeout * NS_PER_S)
        return False


def test_a_hold_between_two_sleeps_is_reported_without_another_sleep(monkeypatch):
    thread = Thread(monkeypatch)
    ticker = ticks.Ticker(thread)
    assert ticker.wait().gil_was_kept is False
    thread.now_ns += 400 * MS
    thread.wakeups += 80
    tick = ticker.wait()
    assert tick.gil_was_kept and tick.late_ns == tick.length_ns == 400 * MS
