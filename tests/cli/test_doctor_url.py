"""`meshtrace doctor URL`, in the set-ups that end in `unknown`."""

import os

import pytest

from meshtrace.cli.doctor.endpoint import called_url
from meshtrace.discovery import ports
from meshtrace.engines import ENGINES
from meshtrace.hardware import calibration
from meshtrace.records.hardware import Ceilings
from tests.support.canned_engine import REPLIES, Answer
from tests.support.model_files import write_gguf
from tests.support.real_engines import free_port


@pytest.fixture
def seen(monkeypatch, engine, tmp_path):
    """A canned llama-server. The test says on which port its process is seen, if on any."""
    shape = {"general.architecture": "llama", "llama.block_count": 2, "llama.embedding_length": 64}
    model = write_gguf(tmp_path / "m.gguf", shape, {"blk.0.attn_q.weight": ((1000, 1000), 1)})
    engine.pages = {"/props": b'{"default_generation_settings": {}, "model_path": "m.gguf"}'}
    found = []
    monkeypatch.setattr(ports, "engine_ports", lambda *_, **__: found)
    llama = ENGINES["llama.cpp"]
    return lambda port: found.append(ports.EnginePort(llama, os.getpid(), "127.0.0.1", port, model.parent))


def next_step(output):
    assert output.count("Next step:") == 1
    return output.partition("Next step: ")[2]


def test_it_leads_step_by_step_to_a_set_up_that_lacks_nothing(command, engine, seen):
    seen(engine.server_port)
    assert next_step(command("doctor", engine.url)).startswith("run `meshtrace calibrate`")
    calibration.save(Ceilings(82e9))
    assert next_step(command("doctor", engine.url)) == "start llama-server with --metrics"
    engine.pages["/metrics"] = (REPLIES / "llama-metrics.txt").read_bytes()
    output = command("doctor", f"{engine.url}/v1")
    assert "reads 2 MB per token" in output and output.endswith("No step is needed.")
    assert not engine.received


def test_behind_a_proxy_it_gives_the_setting_and_that_setting_works(command, engine, seen, monkeypatch):
    seen(port := free_port())
    setting = f"{engine.url}=http://127.0.0.1:{port}"
    assert next_step(command("doctor", engine.url)).startswith(f"set MESHTRACE_ENGINE_URL={setting} ")
    monkeypatch.setenv("MESHTRACE_ENGINE_URL", setting)
    assert "is read on this host" in command("doctor", engine.url)


def test_behind_a_tunnel_it_asks_for_a_monitor_paired_with_the_url(command, engine, seen):
    output = command("doctor", engine.url)
    assert "llama-server at" in output
    assert f"MESHTRACE_MONITOR_URL={engine.url}=http://ITS_HOST:9465" in next_step(output)


def test_a_monitor_that_is_down_is_broken(command, engine, seen, monkeypatch):
    monkeypatch.setenv("MESHTRACE_MONITOR_URL", f"http://127.0.0.1:{free_port()}")
    assert "gives no readings" in command("doctor", engine.url, status=1)


def test_an_engine_that_wants_a_key_is_given_one_first(command, engine, seen, monkeypatch):
    seen(engine.server_port)
    refuse = lambda self: self._send(Answer(b"{}", 401, wait_s=0))  # noqa: E731
    monkeypatch.setattr(engine.RequestHandlerClass, "do_GET", refuse)
    assert next_step(command("doctor", engine.url)).startswith(f"set MESHTRACE_ENGINE_API_KEY={engine.url}=")


def test_a_public_address_is_asked_nothing(command, engine, seen, monkeypatch):
    monkeypatch.setattr(ports, "addresses_of", lambda _: {"8.8.8.8"})
    assert "a public address" in command("doctor", engine.url)
    assert not engine.looked_up


def test_a_url_that_is_wrong_is_named_without_its_password(command, seen):
    output = command("doctor", f"http://me:s3cret@127.0.0.1:{free_port()}", status=1)
    assert "nothing answers" in output and "s3cret" not in output
    assert "the engine's URL must be a URL" in command("doctor", "olama", status=2)


@pytest.mark.parametrize(
    ("given", "called"),
    [
        ("http://gpu/v1/chat/completions", "http://gpu:80"),
        ("https://gpu/llm/api/chat?x=1", "https://gpu:443/llm"),
        ("http://[::1]:8000/v1/", "http://[::1]:8000"),
    ],
)
def test_any_form_of_the_url_will_do(given, called):
    assert called_url(given) == called
