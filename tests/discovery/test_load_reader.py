"""An engine's metrics page, read by the app. The reader's clock is the test's."""

import json
import threading
from collections import Counter

import pytest

import meshtrace
from meshtrace.discovery import engine_load, ports
from meshtrace.discovery.load_reader import MOST_READS_PER_S, Activity, LoadReader
from meshtrace.engines import named
from meshtrace.engines.metadata import Metadata
from meshtrace.records.hardware import EngineLoad
from meshtrace.settings import SettingError, engine_keys
from tests.support.canned_engine import MESSAGES, Answer, CannedEngine
from tests.support.real_engines import http
from tests.support.scrapes import until
from tests.support.traced import Traced

S = 10**9


class Scene:
    """A reader, and an engine whose page the test writes."""

    def __init__(self):
        self.now_ns, self.activity, self.reads, self.meanwhile = 100 * S, Activity(), 0, lambda: None
        self.series = {"running": 1, "finished": 0}
        self.reader = LoadReader(self, lambda: self.activity, lambda: self.now_ns)

    def page(self, *_):
        self.reads += 1
        self.meanwhile()
        return "".join(f"{name} {value}\n" for name, value in self.series.items())

    def pass_time(self, seconds):
        for _ in range(round(seconds * 100)):
            self.now_ns += S // 100
            self.reader.read_if_due()

    def call(self, seconds, unread_s=0):
        start_ns, self.activity = self.now_ns, self.activity._replace(in_flight=True)
        self.pass_time(seconds)
        self.series["finished"] += 1
        self.pass_time(unread_s)
        self.now_ns += 1
        self.activity = Activity(False, self.now_ns)
        return start_ns, self.now_ns

    def finished_around(self, call):
        return [load.finished for load in self.reader.around(*call)]


@pytest.fixture
def scene(monkeypatch):
    monkeypatch.setattr(engine_load, "_FIELDS", {name: name for name in ("running", "finished")})
    return Scene()


def test_an_engine_is_read_only_while_it_is_called_and_once_after(scene):
    scene.pass_time(10)
    assert scene.reads == 0
    scene.call(2)
    assert scene.reads == 4
    scene.pass_time(10)
    assert scene.reads == 5


def test_a_flood_of_calls_does_not_raise_the_rate(scene):
    for _ in range(6000):
        scene.call(0.01)
    assert scene.reads <= 60 * MOST_READS_PER_S + 8


def test_calls_that_follow_each_other_at_once_are_each_bracketed_and_so_is_the_first(scene):
    calls = [scene.call(seconds) for seconds in (0.3, 0.1, 2, 0.1)]
    scene.pass_time(0.1)
    assert [scene.finished_around(call) for call in calls] == [[0, 1], [1, 2], [2, 3], [3, 4]]


def test_a_call_is_bracketed_though_the_app_read_its_end_late(scene):
    call = scene.call(1, unread_s=2)
    assert scene.reader.around(*call) is None
    scene.pass_time(0.1)
    assert scene.finished_around(call) == [0, 1]


def test_a_stale_reading_does_not_pass_for_a_fresh_one(scene):
    scene.call(1)
    scene.pass_time(0.1)
    assert scene.reader.current() == EngineLoad(running=1, finished=1)
    scene.pass_time(5)
    assert scene.reader.current() is None
    seen = []
    scene.meanwhile = lambda: seen.append(scene.reader.current())
    scene.call(0.1)
    assert seen == [None]


def test_while_a_page_is_late_only_its_running_totals_hold(scene):
    scene.call(0.1)
    seen = []

    def be_late():
        scene.now_ns += 3 * S
        seen.append(scene.reader.current())

    scene.meanwhile = be_late
    scene.pass_time(0.01)
    assert seen == [EngineLoad(finished=0)]


def test_totals_are_not_compared_across_a_restart_or_between_replicas(scene):
    scene.series["finished"] = 900
    scene.call(1)
    scene.series["finished"] = 5
    call = scene.call(1)
    scene.pass_time(0.1)
    assert scene.reader.around(*call) is None
    assert "replicas" in scene.reader.problem


@pytest.mark.parametrize(
    "series", [{}, {"running": "{"}, {"running": "NaN"}, {"running": "1\nrunning " * 10**5}]
)
def test_a_useless_page_is_asked_for_ever_more_seldom(scene, series):
    scene.series, scene.activity = series, Activity(in_flight=True)
    scene.pass_time(120)
    assert (scene.reads, scene.reader.current()) == (4, None)


def test_a_page_that_hangs_delays_no_verdict(engine, traced):
    asked, answered = threading.Event(), threading.Event()

    class Pages(dict):
        def get(self, path):
            if path == "/metrics":
                asked.set()
                answered.wait(30)

    engine.pages, engine.answers = Pages(), [Answer(b'{"choices":[{"message":{}}]}', wait_s=0)]
    http(f"{engine.url}/v1/chat/completions", {"model": "m", "messages": MESSAGES})
    meshtrace.flush()
    http(f"{engine.url}/v1/chat/completions", {"model": "m", "messages": MESSAGES})
    assert asked.wait(15)
    assert len(traced.all()) == 2
    answered.set()


def test_a_public_address_is_asked_nothing(engine, traced, monkeypatch):
    monkeypatch.setattr(ports, "addresses_of", lambda _: {"8.8.8.8"})
    engine.responder = lambda *_: Answer(b'{"choices":[{"message":{}}],"usage":{"completion_tokens":3}}')
    for _ in range(2):
        http(f"{engine.url}/v1/chat/completions", {"model": "m", "messages": MESSAGES})
        traced.all()
    assert not engine.looked_up


@pytest.mark.parametrize(("prefix", "path"), [("/upstream/big", "/metrics"), ("", "/props?model=big")])
def test_a_route_that_would_load_a_model_is_not_asked(engine, prefix, path):
    assert Metadata(engine.url + prefix).get(path) == {}
    assert not engine.looked_up


def test_an_api_key_goes_only_to_its_engine_and_is_not_recorded(engine, tmp_path, monkeypatch):
    sent = {}
    handler = engine.RequestHandlerClass
    answer = handler.do_GET

    def note_the_key(self):
        sent.setdefault(self.server.url, set()).add(self.headers["Authorization"])
        answer(self)

    monkeypatch.setattr(handler, "do_GET", note_the_key)
    monkeypatch.setenv("MESHTRACE_ENGINE_API_KEY", f"{engine.url}=s3cret==")
    traced = Traced(tmp_path / "journal")
    with CannedEngine() as other:
        for server in (engine, other):
            http(f"{server.url}/v1/chat/completions", {"model": "m", "messages": MESSAGES})
            traced.all()
            until(lambda server=server: {"/metrics", "/props"} <= set(server.looked_up))
    assert sent == {engine.url: {"Bearer s3cret=="}, other.url: {None}}
    assert "s3cret" not in json.dumps(traced.all())


@pytest.mark.parametrize("value", ["s3cret", "s3cret==", "http://host:1=", "ftp://host=s3cret"])
def test_a_key_without_its_engine_is_refused_and_not_echoed(value):
    with pytest.raises(SettingError, match="MESHTRACE_ENGINE_API_KEY") as caught:
        engine_keys({"MESHTRACE_ENGINE_API_KEY": value})
    assert "s3cret" not in str(caught.value)


def test_a_flood_of_calls_wakes_the_reader_only_when_it_can_read(scene):
    wakes = 0
    for _ in range(1000):
        scene.now_ns += S // 1000
        scene.activity = Activity(True, scene.now_ns)
        scene.reader.wake()
        wakes += scene.reader._wake.is_set()
        scene.reader._wake.clear()
        scene.reader.read_if_due()
    assert wakes == scene.reads <= MOST_READS_PER_S + 8


class DefaultLlamaServer(Scene):
    """Its metrics are off, and its second slot serves another process."""

    def __init__(self):
        super().__init__()
        self.asked, self.task = Counter(), 7
        self.reader.recognise(named("llama.cpp"))

    def page(self, path, _):
        self.asked[path] += 1
        if path != "/slots":
            raise OSError("it answers with status 501")
        self.meanwhile()
        decoding = {"is_processing": True, "next_token": [{"n_decoded": 3}]}
        return json.dumps([decoding | {"id_task": 1}, decoding | {"id_task": self.task}])


def test_a_default_llama_server_s_slots_give_its_batch_and_its_metrics_are_seldom_tried():
    scene = DefaultLlamaServer()
    scene.call(30)
    assert (scene.reader.current(), scene.reader.problem) == (EngineLoad(running=2), "")
    assert scene.asked == {"/slots": 60, "/metrics": 1}


def test_the_silence_before_a_slot_shows_a_new_call_is_kept():
    scene = DefaultLlamaServer()
    _, after_ns = scene.call(1)

    def evaluate_a_long_prompt():
        scene.now_ns, scene.task, scene.meanwhile = scene.now_ns + 40 * S, 90, lambda: None

    scene.meanwhile = evaluate_a_long_prompt
    (found,) = scene.reader.new_prompts(after_ns, scene.call(2)[1])
    assert (found.prompts, found.answered_ns - found.asked_ns) == ((1, 0), 40 * S)
