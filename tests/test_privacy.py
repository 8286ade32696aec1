import contextlib
import json
import logging
import time

import httpx
import pytest
from opentelemetry import trace

import meshtrace
from meshtrace import faults
from tests.support.canned_engine import Answer, recorded
from tests.support.otlp_sink import OtlpSink
from tests.support.scrapes import scrape
from tests.support.traced import Traced

CANARY = "canary-7f3a"


@pytest.mark.parametrize("own_bug", [False, True])
def test_a_canary_reaches_no_output(engine, tmp_path, monkeypatch, capsys, caplog, own_bug):
    caplog.set_level(logging.DEBUG, "meshtrace")
    asked = {"name": CANARY, "arguments": {"name": CANARY}}
    engine.answers = [
        Answer(recorded("ollama-chat.stream").replace(b"Ban", CANARY.encode())),
        Answer(json.dumps({"message": {"tool_calls": [{"function": asked}]}, "done": True}).encode()),
        Answer(b'{"error":"%s"}' % CANARY.encode(), status=500),
    ]
    if own_bug:
        monkeypatch.setattr(faults, "strict", False)
        monkeypatch.setattr("meshtrace.calls.analysis.read_request_body", lambda _, body: int(body))

    @meshtrace.tool
    def look_up(secret):
        trace.get_current_span().record_exception(KeyError(secret))
        raise ValueError(secret)

    def think(secret):
        local = [secret]
        time.sleep(0.6)
        return local

    with OtlpSink() as sink:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{sink.port}")
        traced = Traced(tmp_path / "journal", console=True)
        url = f"{engine.url.replace('//', f'//user:{CANARY}@')}/{CANARY}/api/chat?key={CANARY}"
        with contextlib.suppress(ValueError), meshtrace.request():
            for _ in range(3):
                body = {"model": "smol", "messages": [{"role": "tool", "content": CANARY}]}
                httpx.post(url, json=body, headers={"X-Api-Key": CANARY}, verify=False)
            httpx.get(f"{engine.url}/{CANARY}?q={CANARY}", verify=False)
            think(CANARY)
            look_up(CANARY)
        meshtrace.flush()
    ours = [record.getMessage() for record in caplog.records if record.name == "meshtrace"]
    outputs = [
        scrape().text,
        repr(sink.received),
        *([*ours] if own_bug else [traced.path.read_text(), capsys.readouterr().err]),
    ]
    assert len(outputs) >= 3 and all(outputs)
    assert own_bug or ("think (" in outputs[2] and "unknown tool" in outputs[2])
    assert CANARY not in "".join(outputs)
