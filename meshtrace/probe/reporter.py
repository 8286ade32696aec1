"""Sends what the recorder sees to the analyser, and passes its replies on.

A request is sent by the thread that ends it, so a worker that is killed right afterwards loses nothing.
All else happens in ticks, on one thread of our own.
"""

from __future__ import annotations

import _thread
import itertools
import os
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterable
from time import monotonic, monotonic_ns
from typing import Any
from weakref import WeakValueDictionary

from meshtrace import faults, limits, stderr
from meshtrace.probe import app_providers, background, foreign, loops, status
from meshtrace.probe.calls import LiveCall
from meshtrace.probe.channel import Channel
from meshtrace.probe.identifiers import Identifiers
from meshtrace.probe.recorder import Recorder
from meshtrace.probe.snapshot import snapshot
from meshtrace.probe.spans import LiveRequest
from meshtrace.probe.watcher import Watcher
from meshtrace.records import replies
from meshtrace.records.events import CALLS_EVERY_S, Ask, Event, Flush, Status, Wants
from meshtrace.settings import Settings

_DIAGNOSIS_WAIT_S = 5.0
_STATUS_EVERY_S = 1.0
_LINGER_S = 0.1  # Other instrumentations give a span its attributes as it ends, which may be after ours.
_BUSY_TICK_S = 0.002
_FIRST_POLL_S, _LAST_POLL_S = 0.0005, 0.01
_CUDA_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
_UNPRINTED_CHARS = 8 * 2**20


class Reporter:
    def __init__(self, settings: Settings, open_channel: Callable[[], Channel]) -> None:
        self.recorder = Recorder(Identifiers(bool(settings.traces)), self, settings.propagate)
        self.providers = app_providers.AppProviders(lambda: self.ask(lambda at: Ask(at, "gauges"), 1))
        self.channel: Channel | None = None
        self.subscribers: list[Callable[[Any], object]] = []
        self.on_new_provider: Callable[[], object] = lambda: None
        self.on_unseen_fork: Callable[[], object] = lambda: None
        self._settings, self._open_channel = settings, open_channel
        self._pid = os.getpid()
        self._is_closed = False
        self._is_dozing = True
        self._has_news = False  # A request has begun since the last tick, though it may not be listed yet.
        self._thread: background.Background | None = None
        self._watcher: Watcher | None = None
        self._sending, self._replying = _thread.allocate_lock(), _thread.allocate_lock()
        self._ended: deque[LiveRequest] = deque()
        self._lingering: deque[tuple[float, LiveRequest]] = deque()
        self._questions: deque[Event] = deque()
        self._answers: dict[int, list[Any]] = {}
        self._ask_ids = itertools.count(1)
        self._awaiting_diagnosis: WeakValueDictionary[int, LiveRequest] = WeakValueDictionary()
        self._unprinted: deque[str] = deque()
        self._unprinted_chars = 0
        self._status_at = self._looked_at = self._sent_at = self._woken_at = 0.0

    def start(self, *, with_thread: bool = True) -> None:
        """Connects to the analyser. Most forked children only exec, so they wait for a request."""
        if self._thread is None and not self._sending.locked() and not self._is_closed:
            with self._sending:
                self.channel = self.channel or self._open_channel()
                if with_thread and self._thread is None:
                    # A greenlet runs only while the code that it would watch does not.
                    loops.are_watched = self._settings.stacks and not background.are_greenlets()
                    if loops.are_watched:
                        self._watcher = Watcher(self.recorder)
                    self._thread = background.Background(self._tick)
                    self._thread.start()
            self._send()

    def close(self) -> None:
        """It takes no lock, since a forked child calls it too."""
        self._is_closed = True
        self.providers.close(wake=self._pid == os.getpid())
        if self._thread and self._pid == os.getpid():
            self._thread.stop()
        elif self._thread:
            self._thread.is_running = False
        if self.channel:
            self.channel.close()

    # The recorder's listener

    def request_began(self) -> None:
        if self._pid != os.getpid():  # A server written in C, such as uWSGI, runs no fork hooks.
            self.on_unseen_fork()
            return
        self._has_news = True
        if self._is_dozing:
            faults.guarded(self.start)()
            self._is_dozing, self._woken_at = False, monotonic()
            if self._thread:
                self._thread.wake()

    def request_ended(self, request: LiveRequest) -> None:
        if self._is_closed:
            return
        if self.unsent_requests >= limits.OPEN_REQUESTS // 10:  # No channel could be opened.
            faults.drop("analyser_lost")
            self.recorder.unreported_calls.clear()
            return
        around = request.outer and foreign.current_in(request.outer)
        if not request.aside and any(one and not one.end_ns for one in (around, *(request.foreign or ()))):
            self._lingering.append((monotonic() + _LINGER_S, request))
        else:
            self._ended.append(request)
            self._send()

    def report_now(self, call: LiveCall) -> None:
        self._send([call])

    def diagnosis_of(self, request: LiveRequest) -> Any:
        if not request.number or request.number in self._awaiting_diagnosis:
            self.ask(lambda at: Flush(at, _DIAGNOSIS_WAIT_S, "verdicts"), _DIAGNOSIS_WAIT_S)
        if isinstance(request.diagnosis, bytes):
            request.diagnosis = pickle.loads(request.diagnosis)
        return request.diagnosis

    # Waiting for the analyser

    def ask(self, question: Callable[[int], Event], timeout_s: float) -> Any:
        """It follows all that has happened so far. None where no answer came in time."""
        channel = self.channel
        if channel is None or self._is_closed:
            return None
        ask_id, losses = next(self._ask_ids), channel.losses
        answers = self._answers[ask_id] = []
        try:
            self._questions.append(question(ask_id))
            self.wait_until(lambda: bool(answers) or channel.losses != losses, timeout_s)
            return answers[0] if answers else None
        finally:
            del self._answers[ask_id]

    def wait_until(self, is_done: Callable[[], bool], timeout_s: float) -> bool:
        """By polling, which works under gevent, in a signal's handler and at the interpreter's exit."""
        deadline, poll_s = monotonic() + timeout_s, _FIRST_POLL_S
        while not self._is_closed:
            self._send(reads=True)
            self._pass_replies_on()
            if is_done() or (left_s := deadline - monotonic()) <= 0:
                break
            time.sleep(min(poll_s, left_s))
            poll_s = min(1.25 * poll_s, _LAST_POLL_S)
        return is_done()

    @property
    def unsent_requests(self) -> int:
        return len(self._ended)

    @property
    def has_printed_all(self) -> bool:
        return not self._unprinted

    # Events

    def _tick(self) -> float:
        """Gives the time to sleep."""
        is_busy = self._look_and_send()
        if self.channel and self.channel.is_waiting and self.channel.welcome:
            return _BUSY_TICK_S
        if is_busy is not False:
            return max(self._looked_at + loops.TICK_S - monotonic(), _BUSY_TICK_S)
        if self._watcher:
            self._watcher.rest()
        return _STATUS_EVERY_S

    @faults.guarded
    def _look_and_send(self) -> bool:
        """Gives whether there is more to wait for."""
        recorder, channel, now = self.recorder, self.channel, monotonic()
        assert channel
        if now - self._looked_at >= loops.TICK_S:
            self._looked_at = now
            if self._watcher:
                self._watcher.look()
        if status_is_due := now - self._status_at >= _STATUS_EVERY_S:
            self._status_at = now
            recorder.survey()
        # After a quiet spell, the analyser must hear of a call at once, to find its engine in time.
        if status_is_due or now - self._sent_at >= CALLS_EVERY_S or now - self._woken_at < CALLS_EVERY_S:
            self._sent_at = now
            self._send(recorder.unreported_calls.copy().values(), reads=True, with_status=status_is_due)
            self._pass_replies_on()
        elif channel.is_waiting or self._ended or self._lingering:
            self._send(reads=True)
        self._is_dozing = True  # First, so that a request that begins meanwhile wakes it.
        has_news, self._has_news = self._has_news, False
        is_expecting = channel.uncounted_requests or not channel.welcome or self._unprinted
        if has_news or is_expecting or recorder.open_requests or self._lingering or self._ended:
            self._is_dozing = False
        return not self._is_dozing

    def _send(
        self, calls: Iterable[LiveCall] = (), *, reads: bool = False, with_status: bool = False
    ) -> None:
        # A finaliser may get here while its own thread holds the lock. The next tick sends what is left.
        channel = self.channel
        if channel is None or self._sending.locked() or self._is_closed:
            return
        try:
            with self._sending:
                self._tell_wants(channel)
                questions = len(self._questions)  # Those that come later wait for what came before them.
                self._add(channel, self.recorder.unreported_calls.copy().values() if questions else calls)
                while self._lingering and (questions or self._lingering[0][0] <= monotonic()):
                    self._ended.append(self._lingering.popleft()[1])
                while self._ended:
                    self._add_request(channel)
                if with_status or questions:
                    channel.add([self._status(), *(self._questions.popleft() for _ in range(questions))])
                channel.write()
                if reads:
                    channel.read()
                if with_status:
                    channel.count_a_second()
        except Exception:
            faults.contain("sending events")

    def _add(self, channel: Channel, calls: Iterable[Any], request: Event | None = None) -> None:
        congested = channel.is_congested
        found = [
            (one, news) for one in calls if not one.is_reported and (news := one.news(congested=congested))
        ]
        if found or request:
            channel.add([*(news for _, news in found), *filter(None, [request])])
        for call, news in found:
            call.mark_as_sent(news)
            if call.is_reported:
                self.recorder.unreported_calls.pop(call.call_id, None)

    def _add_request(self, channel: Channel) -> None:
        request, number = self._ended[0], channel.requests_sent + 1
        try:
            ended = snapshot(request, number, self.recorder.identifiers)
            if ended.wants_diagnosis:
                self._awaiting_diagnosis[number] = request
            if ended.trace.sampled and channel.wants.spans and not request.aside:
                self.providers.keep_what_the_app_added((request, *request.spans))
            self._add(channel, [span for span in request.spans if span.call_id], ended)
        except Exception:
            faults.contain("sending a request")  # It passes on what a signal's handler raised.
            del self._ended[0]
            return
        channel.requests_sent = request.number = number
        del self._ended[0]
        request.release()

    def _tell_wants(self, channel: Channel) -> None:
        settings = self._settings
        spans, points = (
            app_providers.tracer_provider() is not None,
            app_providers.meter_provider() is not None,
        )
        has_output = settings.journal or settings.prometheus_port or settings.traces or settings.metrics
        console = not (has_output or spans or points) if settings.console is None else settings.console
        own_readings = channel.wants.own_readings
        if own_readings is None and self.recorder.has_an_engine:
            own_readings = tuple((name, os.environ[name]) for name in _CUDA_VARIABLES if name in os.environ)
        if (wants := (console, spans, points, bool(self.subscribers), own_readings)) != channel.wants:
            channel.wants = Wants(*wants)
            channel.add([channel.wants])
            if spans or points:
                self.on_new_provider()
                self.providers.follow(channel.welcome)

    def _status(self) -> Status:
        recorder = self.recorder
        return Status(
            monotonic_ns(),
            list(status.open_records(recorder.open_requests.copy().values(), recorder.working_routes)),
            list(status.waiting_for_engines(recorder.unreported_calls.copy().values())),
            faults.take_new_drops(),
        )

    # Replies

    @faults.guarded
    def _pass_replies_on(self) -> None:
        channel = self.channel
        if channel and (channel.replies or self._unprinted) and not self._replying.locked():
            with self._replying:
                while channel.replies:
                    self._pass_on(channel.replies.popleft())
                self._print()

    def _pass_on(self, reply: replies.AnalyserReply) -> None:
        match reply:
            case replies.Answer(ask_id, value):
                self._print()
                self._answers.get(ask_id, []).append(value)
            case replies.Verdict(number, diagnosis):
                if request := self._awaiting_diagnosis.get(number):
                    request.diagnosis = diagnosis
                    del self._awaiting_diagnosis[number]
            case replies.ConsoleText(text) if self._unprinted_chars < _UNPRINTED_CHARS:
                self._unprinted_chars += len(text)
                self._unprinted.append(text)
            case replies.ConsoleText():
                faults.drop("console")
            case replies.Notice(topic, message):
                faults.warn_once(topic, message)
            case replies.RequestReport(finished):
                for subscriber in self.subscribers:
                    subscriber(finished)
            case replies.Welcome():
                self.providers.follow(reply)
            case replies.Spans() | replies.Points():
                self.providers.add(reply)

    def _print(self) -> None:
        while self._unprinted:
            text = self._unprinted.popleft()
            rest = stderr.write(text)
            self._unprinted_chars -= len(text) - len(rest)
            if rest:
                self._unprinted.appendleft(rest)
                return
