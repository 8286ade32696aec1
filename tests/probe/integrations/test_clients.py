"""Every client library, against replies recorded from real engines."""

import pytest

import meshtrace
from tests.support import clients
from tests.support.canned_engine import DECODE_S, PREFILL_S, Answer, recorded
from tests.support.clients import ANTHROPIC, COMPATIBLE, NATIVE
from tests.support.exchanges import events
from tests.support.traced import Traced, calls

EVERY_WAY = [(name, path, stream) for path in (NATIVE, COMPATIBLE) for name, stream in clients.table(path)]
EVERY_TAP = ["httpx", "httpx2_async", "requests", "urllib", "aiohttp"]


def result_of(name, url, path=NATIVE, stream=True):
    try:
        return clients.ask(name, url, path, stream)
    except Exception as error:
        return type(error), str(error)


def stages(entry):
    return {span["phase"]: span["duration_s"] for span in entry["spans"] if span["kind"] == "stage"}


@pytest.mark.parametrize(("name", "path", "stream"), EVERY_WAY)
def test_every_client_gives_the_same_phases_and_notices_nothing(engine, tmp_path, name, path, stream):
    untraced = clients.ask(name, engine.url, path, stream)
    traced = Traced(tmp_path / "journal")
    with meshtrace.request():
        assert clients.ask(name, engine.url, path, stream) == untraced
    assert engine.received[1] == engine.received[0]

    entry = traced.one()
    (call,) = calls(entry)
    assert "outcome" not in call
    assert call["call"].items() >= {"model": "smol", "split": "engine", "output_tokens": 8}.items()
    assert (stages(entry)["prefill"], stages(entry)["decode"]) == pytest.approx((PREFILL_S, DECODE_S))
    assert sum(entry["phases_s"].values()) == pytest.approx(entry["duration_s"])


@pytest.mark.parametrize("name", EVERY_TAP)
@pytest.mark.parametrize(
    "form",
    [{"encoding": "gzip"}, {"encoding": "deflate", "piece_bytes": 50}, {"piece_bytes": 3}],
    ids=["gzip", "deflate", "inside characters"],
)
def test_compressed_and_finely_split_bodies_behind_a_gateway(engine, traced, name, form):
    engine.answers = [Answer(recorded("ollama-chat.stream"), **form)]
    clients.ask(name, f"{engine.url}/llm/team", NATIVE, True)
    assert calls(traced.one())[0]["call"]["output_tokens"] == 8


@pytest.mark.parametrize("name", EVERY_TAP)
@pytest.mark.parametrize(
    "answer",
    [
        Answer(recorded("ollama-chat.stream")[:500], cut_off=True),
        Answer(recorded("ollama-chat.stream")[:500]),
        Answer(recorded("ollama-chat.json")[:100], cut_off=True),
        Answer(b"\xff\x00 not JSON"),
        Answer(b'{"error":"model not found"}', status=404),
        Answer(
            b"".join(recorded("ollama-chat.stream").splitlines(True)[:2]) + b'{"error":"out of memory"}\n'
        ),
    ],
    ids=["connection lost", "no last frame", "short body", "garbage", "404", "error under 200"],
)
def test_a_bad_reply_reaches_the_app_unchanged_and_is_unsplit(engine, tmp_path, name, answer):
    engine.answers = [answer, answer]
    untraced = result_of(name, engine.url)
    traced = Traced(tmp_path / "journal")
    assert result_of(name, engine.url) == untraced
    entry = traced.one()
    assert (entry["outcome"], entry["phases_s"].keys() - {"other", "transport"}) == (
        "error",
        {"model_unsplit"},
    )


@pytest.mark.parametrize("name", EVERY_TAP)
def test_a_refused_connection_is_an_error(engine, traced, name):
    engine.__exit__()
    result_of(name, engine.url)
    assert traced.one()["outcome"] == "error"


@pytest.mark.parametrize("name", EVERY_TAP)
def test_past_the_cap_the_app_still_gets_every_byte(engine, tmp_path, monkeypatch, name):
    monkeypatch.setattr("meshtrace.protocols.frames.LARGEST_FRAME_BYTES", 100_000)
    engine.answers = [Answer(b'{"done":true,"response":"%s"}' % (b"x" * 600_000), wait_s=0)] * 2
    untraced = result_of(name, engine.url, stream=False)
    traced = Traced(tmp_path / "journal")
    assert result_of(name, engine.url, stream=False) == untraced
    assert traced.one()["outcome"] == "accepted"
    assert meshtrace.faults.dropped() == {"reply_too_large": 1}


@pytest.mark.parametrize(("name", "stream"), clients.table(ANTHROPIC))
def test_the_anthropic_sdk_makes_a_model_call_and_notices_nothing(engine, tmp_path, name, stream):
    untraced = clients.ask(name, engine.url, ANTHROPIC, stream)
    traced = Traced(tmp_path / "journal")
    assert clients.ask(name, engine.url, ANTHROPIC, stream) == untraced
    (call,) = calls(traced.one())
    assert "outcome" not in call
    assert call["call"].items() >= {"protocol": "anthropic", "input_tokens": 41, "output_tokens": 8}.items()


@pytest.mark.parametrize("name", EVERY_TAP)
@pytest.mark.parametrize(
    ("frame", "is_model_call"),
    [({"token": {"text": "Hi"}}, True), ({"progress": 5}, False)],
    ids=["tokens", "other"],
)
def test_an_unlisted_route_is_a_model_call_if_it_streams_tokens(engine, traced, name, frame, is_model_call):
    engine.answers = [Answer(events(*[frame] * 8))]
    clients.CLIENTS[name][0](f"{engine.url}/v2/predict", {"inputs": "word " * 2000, "stream": True})
    found = [(entry["outcome"], calls(entry)[0]["call"]["protocol"]) for entry in traced.all()]
    assert found == [("accepted", "unknown")] * is_model_call


@pytest.mark.parametrize("name", EVERY_TAP)
def test_other_traffic_is_left_alone(engine, traced, name):
    engine.answers = [Answer(b"{}", wait_s=0)] * 2
    clients.CLIENTS[name][0](f"{engine.url}/orders", {"stream": False})
    clients.CLIENTS[name][0](f"{engine.url}/api/chat", {"stream": False, "room": "lobby"})
    assert traced.all() == []
    assert not engine.looked_up
