import threading

import pytest

from meshtrace import gil

START_NS = 10**12


class App(threading.Event):
    """Stands in for the clock, and for an app that holds the GIL until a given time."""

    def __init__(self):
        super().__init__()
        self.now_ns = self.busy_until_ns = START_NS
        self.waits = 0

    def wait(self, timeout):
        self.waits += 1
        if not self.is_set():
            self.now_ns += round(timeout * 1e9) + 10**6 * (self.now_ns < self.busy_until_ns)
        return self.is_set()


@pytest.fixture
def app(monkeypatch):
    app = App()
    monkeypatch.setattr(gil, "monotonic_ns", lambda: app.now_ns)
    return app


@pytest.mark.parametrize(("busy_ms", "waited_ms"), [(0, 0), (40, 40), (10_000, 300)])
def test_work_waits_for_a_busy_app_but_not_for_ever(app, busy_ms, waited_ms):
    app.busy_until_ns += busy_ms * 10**6
    with gil.patiently(START_NS, app):
        for _ in range(10):
            gil.give_way()
    assert waited_ms <= (app.now_ns - START_NS) / 1e6 <= waited_ms + 30


def test_it_looks_again_only_when_its_slice_is_over(app):
    with gil.patiently(START_NS, app):
        for _ in range(10):
            gil.give_way()
            app.now_ns += 100_000
    assert app.waits == 2


def test_a_flush_ends_the_wait(app):
    app.busy_until_ns += 10**10
    app.set()
    with gil.patiently(START_NS, app):
        gil.give_way()
    assert app.now_ns == START_NS


def test_the_app_s_own_threads_never_wait(app):
    with gil.patiently(START_NS, app):
        (thread := threading.Thread(target=gil.give_way)).start()
        thread.join()
    assert app.waits == 0
